"""`disentangle`: from images or rows to a few independent latents, with no decoder and no labels."""

from typing import Any

import numpy as np
import torch

from mirepr.data.factored import BUILT_IN
from mirepr.data.images.sources import describe_source
from mirepr.evaluation import mig, plot_information, plot_selectivity
from mirepr.evaluation.disentanglement.factors import read_codes
from mirepr.messages import tell
from mirepr.models.encoder import Encoder, create_encoder
from mirepr.models.momentnet import MOMENTNET
from mirepr.models.rownet import ROWNET
from mirepr.training.loop.fitting import run_task
from mirepr.training.loop.processes import joined_processes
from mirepr.training.loop.resuming import Claim, resumed_settings
from mirepr.training.loop.run_folder import LOOP_FILES, Run
from mirepr.training.objects import name_of
from mirepr.training.schema import takes
from mirepr.training.tasks.disentangle import report
from mirepr.training.tasks.disentangle.modules import InfoMaxModule, LatentModule, SparseChangeModule
from mirepr.training.tasks.disentangle.neighbours import Observations, read_observations
from mirepr.training.tasks.disentangle.settings import DEFAULTS, PAPER_ONLY, SPARSE_ONLY, DisentangleSettings

_PICTURES = ("latents.png", "selectivity.png", "information.png")
_CURVES = {
    "contrast": "InfoNCE between neighbours",
    "information": "I(X;Y) (nats)",
    "total_correlation": "TC (nats)",
    "smoothness": "smoothness (nats)",
}


@takes(DisentangleSettings)
def disentangle(settings: DisentangleSettings) -> Run:
    """Learn a few latents that each follow one factor of the data, and score them if the factors are known.

    It maximises what the latents tell, under penalties on their total correlation and on their change between
    neighbours (Poole et al., 2019; Zimmermann et al., 2021). Neighbours are the pairs that you give. With none,
    each image gets one made by a shift, a turn, a zoom or a change of hue, which is a prior about its factors.
    It resumes as `train` does, and `load_encoder(run.folder)` gives the encoder.

    >>> import tempfile
    >>> rows = np.random.default_rng(0).normal(size=(100, 5)).cumsum(0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     run = disentangle(rows, ordered=True, out=folder, epochs=1, steps_per_epoch=2, progress=False)
    ...     run.metrics["neighbours"]
    'given'
    """
    run = Run(settings.out)
    settings, earlier = resumed_settings(run, "disentangle", settings)
    source = run.data_source if earlier and settings.data is None else settings.data
    with joined_processes(settings.device, alone=True) as processes:
        observations = read_observations(source, settings)
        settings = _with_defaults(settings, observations)
        if (factors := observations.data.factors) is not None:  # what the metrics would refuse should show first
            read_codes(np.zeros((len(factors), settings.latents or 2)), factors)
        torch.manual_seed(settings.seed)
        kind = SparseChangeModule if settings.method == "sparse" else InfoMaxModule
        module = kind(_new_encoder(settings, observations), observations, settings)
        if settings.compile:
            module.encoder.compile()
        tell(observations.describe())
        claim = Claim(
            run,
            "disentangle",
            settings,
            data_fingerprint=observations.fingerprint(),
            files=[*LOOP_FILES, run.encoder_file.name, *_PICTURES],
            data=BUILT_IN if source is None else describe_source(source),
            inputs=[source, settings.factors, settings.pairs],
        )
        run_task(
            claim,
            module,
            processes,
            start=lambda: tell(_describe(settings, observations)),
            finish=lambda: _save_and_score(module, observations, run, processes.device),
            curves=_CURVES,
        )
    return run


def _with_defaults(settings: DisentangleSettings, observations: Observations) -> DisentangleSettings:
    has_pairs = observations.pairs is not None
    if has_pairs and "changes" in settings.given:
        raise ValueError("changes make neighbours, and this data has its own: give one or the other")
    has_neighbours = has_pairs or "changes" in settings.given
    suits_paper = settings.given & PAPER_ONLY or observations.are_rows
    method = settings.method or ("paper" if suits_paper and not has_neighbours else "sparse")
    if foreign := sorted(settings.given & (PAPER_ONLY if method == "sparse" else SPARSE_ONLY)):
        raise ValueError(f"the {method} method has no setting {foreign[0]}")
    if method == "paper" and has_pairs:
        raise ValueError("the paper's method takes no neighbours: leave the method to be chosen")
    chosen = {"method": method, "encoder": ROWNET if observations.are_rows else MOMENTNET, **DEFAULTS[method]}
    if method == "sparse" and not has_pairs:
        images = observations.data.images
        has_colour = images.shape[1] == 3 and bool((images[:1000] != images[:1000, :1]).any())
        chosen["changes"] = ["shift", "turn", "zoom", *(["hue"] if has_colour else [])]
    return settings.with_values({name: value for name, value in chosen.items() if getattr(settings, name) is None})


def _describe(settings: Any, observations: Observations) -> str:
    if settings.method == "paper":
        return f"the paper's method, with {'noise' if observations.are_rows else 'a small warp'} as its prior"
    if observations.pairs is not None:
        return "learning from the given neighbours, which is weak supervision"
    names = [each if isinstance(each, str) else name_of(each) for each in settings.changes]
    return f"making neighbours by {', '.join(names)}. These are a prior: the latents will favour what they change"


def _new_encoder(settings: Any, observations: Observations) -> Encoder:
    images = observations.data.images
    if observations.are_rows != (settings.encoder == ROWNET):
        raise ValueError(f"the encoder {settings.encoder} cannot take {'rows' if observations.are_rows else 'images'}")
    width = {"latents" if settings.encoder in (MOMENTNET, ROWNET) else "num_classes": settings.latents}
    encoder = create_encoder(
        settings.encoder,
        image_size=images.shape[-1],
        in_channels=images.shape[1],
        pretrained=settings.pretrained,
        normalize=True,
        pixel_scale=observations.data.scale,
        **width,
    )
    if observations.are_rows:
        std, encoder.mean = torch.std_mean(images, dim=0)
        encoder.std = std.where(std > 0, 1)
        encoder.recipe["columns"] = observations.columns
    return encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _save_and_score(module: LatentModule, observations: Observations, run: Run, device: torch.device) -> dict[str, Any]:
    encoder, scored = module.encoder.to(device), report.scored_part(observations.data)
    unpruned = report.latents_of(encoder, scored.images)
    is_active = module.are_active(unpruned)
    is_kept = is_active | ~is_active.any()
    with torch.no_grad():
        for parameter in encoder.backbone.get_classifier().parameters():
            parameter[torch.from_numpy(~is_kept)] = 0
    encoder.save(run.encoder_file)

    latents, change = unpruned * is_kept, getattr(module, "change", None)
    changes = change and report.changes_of_latents(encoder, scored.images, change)
    kept = report.share_kept(
        latents, encoder.cpu().normalized(scored.images) if observations.are_rows else scored.images
    )
    report.warn_if_little_is_kept(kept)
    if not observations.are_rows:
        report.draw_sheet(latents, scored.images, changes, run.folder / "latents.png")
    found = {
        "neighbours": "made" if observations.pairs is None else "given",
        "active_latents": int(is_active.sum()),
        "kept_share": kept,
        "images": len(observations.data.images),
        **{name: value for name, value in module.history[-1].items() if name in _CURVES},
    }
    if scored.factors is None:
        return found
    tell("scoring the latents")
    plot_selectivity(latents, scored.factors, scored.factor_names, run.folder / "selectivity.png")
    plot_information(latents, scored.factors, scored.factor_names, run.folder / "information.png")
    found["mig_before_switch_off"] = mig(unpruned, scored.factors).score
    return {**report.score_latents(latents, scored, changes), **found, "built_in_data": scored.is_built_in}
