"""Telling which library a model's name belongs to, and loading it with that."""

import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any, Literal

import timm
import torch

from mirepr.arrays import reading
from mirepr.data.images.items import is_instance
from mirepr.hardware import choose_device
from mirepr.models.backbones import first_line
from mirepr.models.encoder import Encoder
from mirepr.models.lookup import find_encoder, is_saved_encoder
from mirepr.models.pretrained.encoders import encoder_model
from mirepr.models.pretrained.hugging_face import transformers_branches
from mirepr.models.pretrained.model import Branch, Model
from mirepr.models.pretrained.open_clip import open_clip_branches, split_name
from mirepr.models.pretrained.sentences import sentence_branches
from mirepr.models.storage import holds_model

Library = Literal["encoder", "aligned", "open_clip", "transformers", "sentence_transformers"]

_LOADERS = {
    "open_clip": (open_clip_branches, "clip"),
    "transformers": (transformers_branches, "clip"),
    "sentence_transformers": (sentence_branches, "text"),
}


def load_model(model: Any, device: str | torch.device = "auto", *, max_tokens: int | None = None) -> Model:
    """A pretrained model with its own preprocessing, which has `embed_images`, `embed_texts` or both.

    Args:
        model: A name on the Hugging Face hub, or a folder, of a CLIP, SigLIP, open_clip or sentence-transformers
            model, or of any text or image encoder. Or open_clip's architecture and weights, as in
            "ViT-B-32/laion2b_s34b_b79k"; a timm name; or a run of `train` or `align`. An `Encoder` or a
            `SentenceTransformer` is used as it is, where it is.
        device: Where a model that is named runs.
        max_tokens: The length that texts are cut to. The default is the model's own.

    >>> model = load_model("sentence-transformers/all-MiniLM-L6-v2")  # doctest: +SKIP
    >>> model.embed_texts(["a red kite", "the night train"]).shape  # doctest: +SKIP
    (2, 384)
    """
    if max_tokens is not None and max_tokens < 3:
        raise ValueError(f"max_tokens must be at least 3, got {max_tokens}")
    if isinstance(model, Model):
        return model
    if isinstance(model, Encoder):
        return encoder_model(model, None)
    if _is_sentence_transformer(model):
        return _as_model(sentence_branches(model, max_tokens), "the SentenceTransformer", None)
    if not isinstance(model, str | os.PathLike):
        kinds = "a name, a folder, a SentenceTransformer, or an Encoder, which create_encoder makes of any module"
        raise TypeError(f"the model must be {kinds}, got {type(model).__name__}")

    target, (library, name) = choose_device(device), _identify(model)
    if library == "aligned":
        from mirepr.models.pretrained.aligned import load_aligned  # it loads its encoders from here

        return load_aligned(Path(name), target)
    if library == "encoder":
        source = str(Path(name).expanduser().resolve()) if is_saved_encoder(name) else name
        return encoder_model(find_encoder(name, device=target), source)

    load, extra = _LOADERS[library]
    if importlib.util.find_spec(library) is None:
        raise ImportError(f'{model} needs {library}: pip install "mirepr[{extra}]"')
    try:
        with torch.random.fork_rng(devices=[]):
            branches = load(name, max_tokens)
    except Exception as error:  # each library has its own kinds, for files that are absent, damaged or of another model
        raise ValueError(f"cannot load {model}: {first_line(error)}") from error
    for branch in branches.values():
        branch.module.eval().to(target)
    return _as_model(branches, str(model), name)


def _as_model(branches: dict[str, Branch], description: str, source: str | None) -> Model:
    is_dot = "text" in branches and getattr(branches["text"].module, "similarity", None) == "dot"
    return Model(branches.get("image"), branches.get("text"), description, source, metric="dot" if is_dot else "cosine")


def is_pretrained_name(model: Any) -> bool:
    """Whether `load_model` takes it, and it is neither a timm model nor an encoder of our own."""
    if isinstance(model, str | os.PathLike):
        return _identify(model)[0] != "encoder"
    return isinstance(model, Model) or _is_sentence_transformer(model)


def _is_sentence_transformer(model: Any) -> bool:
    return is_instance(model, "sentence_transformers", "SentenceTransformer")


def _identify(model: str | os.PathLike[str]) -> tuple[Library, str]:
    """The library that loads the model, and the name that it takes."""
    given = os.fspath(model)
    name = re.sub("^(hf-hub|local-dir):", "", given)
    path = Path(name).expanduser()
    if holds_model(path, "aligner"):
        return "aligned", str(path.resolve())
    if timm.is_model(name.removeprefix("timm/")) and not re.search("[/:]", name.removeprefix("timm/")):
        return "encoder", given
    if (
        (path / "config.json").is_file()
        or (path / "open_clip_config.json").is_file()
        or (path / "modules.json").is_file()
    ):
        return _identify_files(str(path.resolve()), "local-dir")
    if path.exists():
        return "encoder", given
    if isinstance(model, str) and not name.isalpha() and split_name(name):
        return "open_clip", name
    is_on_hub = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.is_dir()
    return _identify_files(name, "hf-hub") if is_on_hub else ("encoder", given)


def _identify_files(name: str, place: Literal["local-dir", "hf-hub"]) -> tuple[Library, str]:
    def find(file: str) -> Path | None:
        if place == "hf-hub":
            return _from_hub(name, file)
        return Path(name, file) if Path(name, file).is_file() else None

    if find("modules.json"):
        return "sentence_transformers", name
    config = {}
    if file := find("config.json"):
        with reading(file):
            config = json.loads(file.read_bytes())
    if "model_type" in config and "auto_map" not in config:
        reads_images = "vision_config" in config or find("preprocessor_config.json") or find("processor_config.json")
        return ("transformers" if reads_images else "sentence_transformers"), name
    if find("open_clip_config.json"):
        return "open_clip", f"{place}:{name}"
    if "architecture" in config:
        return "encoder", f"{place}:{name}"
    if "auto_map" in config:
        raise ValueError(f"{name} brings code of its own, which mirepr does not run: load it yourself, and pass that")
    if config:
        raise ValueError(f"the config.json of {name} is not that of a transformers, timm or open_clip model")
    raise FileNotFoundError(
        f"there is no model at {name}, on disk or on the Hugging Face hub, or the hub is out of reach"
    )


def _from_hub(repository: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError, HFValidationError

    try:
        return Path(hf_hub_download(repository, file))
    except GatedRepoError as error:
        raise PermissionError(
            f"{repository} is gated: accept its terms on the hub, then run `hf auth login`"
        ) from error
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError):
        return None
