"""An encoder as a folder that timm loads: an architecture of timm's, its arguments and its weights."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from mirepr.files import atomic_write
from mirepr.messages import tell
from mirepr.models.backbones import OWN_MODELS, has_altered_stem, timm_arguments
from mirepr.models.encoder import Encoder
from mirepr.models.export.checking import gives_same_features
from mirepr.models.export.restaging import CONTAINER, Inexpressible, fill_container, restage

TIMM_FILES = ("model.safetensors", "config.json")


class _Candidate(NamedTuple):
    model: Any
    arguments: dict[str, Any]


def write_timm(encoder: Encoder, folder: Path) -> None:
    """Each way to express the encoder is loaded back as a user would load it, and the first that agrees is kept."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        for model, arguments in _candidates(encoder):
            files = _as_files(encoder, model, arguments)
            if _loads_the_same(encoder, files):
                break
        else:
            raise ValueError(f"timm cannot express {_obstacle(encoder)}: use the format onnx, which can")
    (folder / "config.json").unlink(missing_ok=True)  # so that a crash cannot leave it beside other weights
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content)
    if "block_args" in arguments:
        tell(f"timm has no such stem, so the same function is written with the plain blocks of its {CONTAINER}")
    if encoder.whitening is not None:
        tell("the whitening is timm's classifier layer, so load it without num_classes=0")


def _candidates(encoder: Encoder) -> Iterator[_Candidate]:
    if isinstance(encoder.head, nn.Identity):
        for name, arguments in _stock_forms(encoder):
            if (candidate := _in_stock_model(encoder, name, arguments)) is not None:
                yield candidate
    try:
        layers, arguments = restage(encoder)
    except Inexpressible:
        return
    # timm's builder takes its blocks' arguments apart, so it gets a copy.
    model = timm.create_model(CONTAINER, **json.loads(json.dumps(arguments)))
    fill_container(model, layers)
    yield _Candidate(model, arguments)


def _stock_forms(encoder: Encoder) -> Iterator[tuple[str, dict[str, Any]]]:
    if encoder.recipe.get("is_module"):
        if name := getattr(encoder.backbone, "pretrained_cfg", {}).get("architecture"):
            size = {} if encoder.takes_any_size else {"img_size": encoder.image_size}
            yield name, {"in_chans": encoder.in_channels, "num_classes": encoder.backbone.num_classes, **size}
    elif encoder.name not in OWN_MODELS:
        name, arguments = timm_arguments(encoder.recipe)
        arguments = {key: value for key, value in arguments.items() if key not in ("pretrained_cfg", "checkpoint_path")}
        yield name, arguments


def _in_stock_model(encoder: Encoder, name: str, arguments: dict[str, Any]) -> _Candidate | None:
    """The backbone's weights in timm's own model, with the whitening, which is affine, as its classifier."""
    arguments = {**arguments, "num_classes": encoder.num_features} if encoder.whitening is not None else arguments
    try:
        model = timm.create_model(name, **arguments)
        missing = model.load_state_dict(encoder.backbone.state_dict(), strict=False).missing_keys
    except (TypeError, RuntimeError):  # an argument that the family lacks, or weights of other shapes
        return None
    if encoder.whitening is not None:
        matrix = encoder.whitening.matrix.T
        for part, layer in model.named_modules():
            is_new = f"{part}.weight" in missing and f"{part}.bias" in missing
            if is_new and isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.numel() == matrix.numel():
                layer.load_state_dict(
                    {"weight": matrix.reshape_as(layer.weight), "bias": -matrix @ encoder.whitening.mean}
                )
    return _Candidate(model, arguments)


def _as_files(encoder: Encoder, model: Any, arguments: dict[str, Any]) -> dict[str, bytes]:
    size, classes = encoder.image_size, arguments["num_classes"]
    preprocessing = {
        "input_size": [encoder.in_channels, size, size],
        "fixed_input_size": bool(model.pretrained_cfg.get("fixed_input_size")),
        "mean": encoder.mean.flatten().tolist(),
        "std": encoder.std.flatten().tolist(),
        **encoder.timm_crop,
    }
    config = {
        "architecture": model.pretrained_cfg["architecture"],
        "num_classes": classes,
        "num_features": model.num_features,
        "model_args": {key: value for key, value in arguments.items() if key != "num_classes"},
        "pretrained_cfg": {
            **preprocessing,
            "num_classes": classes,
            "classifier": model.pretrained_cfg.get("classifier"),
        },
        "pixel_scale": list(encoder.pixel_scale or (0, 255)),
    }
    tensors: dict[str, Tensor] = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    return dict(zip(TIMM_FILES, [safetensors.torch.save(tensors), json.dumps(config, indent=2).encode()], strict=True))


def _loads_the_same(encoder: Encoder, files: dict[str, bytes]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / name).write_bytes(content)
        try:
            model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
            return gives_same_features(encoder, lambda pixels: model(encoder.normalized(pixels)))
        except RuntimeError:  # a stock stem that leaves too few pixels for the later layers
            return False


def _obstacle(encoder: Encoder) -> str:
    if encoder.recipe.get("is_module"):
        return f"your own module, {encoder.name}"
    if not isinstance(encoder.head, nn.Identity):
        return f"{encoder.name} followed by a projection head"
    stem = " with a stem for small images" if has_altered_stem(encoder.recipe, encoder.backbone) else ""
    return f"{encoder.name}{stem} at {encoder.image_size} px"
