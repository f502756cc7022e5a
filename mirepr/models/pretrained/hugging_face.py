"""Models of the transformers library: CLIP, SigLIP and their kin, and image encoders such as DINOv2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mirepr.data import Split
from mirepr.models.pretrained.model import Branch, Half, Role

_IMAGE_SETTINGS = ("size", "crop_size", "crop_pct", "resample", "image_mean", "image_std", "do_center_crop")


@contextmanager
def _only_errors() -> Iterator[None]:
    """Sound models load with pages of warnings. The one that matters, of missing weights, is an error here."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity(max(level, logging.ERROR))
    try:
        yield
    finally:
        logging.set_verbosity(level)


@_only_errors()
def transformers_branches(name: str, max_tokens: int | None) -> dict[str, Branch]:
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    model, loading = AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    missing = sorted(loading["missing_keys"])
    if untrained := [key for key in missing if not key.startswith("pooler.")]:
        raise ValueError(f"its files lack {len(untrained)} of its weights, such as {untrained[0]}")
    processor = AutoImageProcessor.from_pretrained(name)
    stored = processor.to_dict()
    settings = [{key: stored.get(key) for key in _IMAGE_SETTINGS}, _activation(model.config, "vision_config")]

    def prepare_images(images: Split) -> dict[str, Tensor]:
        return dict(processor(images=list(images.pictures()), return_tensors="pt"))

    if not hasattr(model, "get_text_features"):
        return {"image": Branch("image", _Pooled(model, has_pooler=not missing), prepare_images, settings)}

    tokenizer = AutoTokenizer.from_pretrained(name)
    limits = model.config.text_config.max_position_embeddings, tokenizer.model_max_length, max_tokens
    length = min(limit for limit in limits if limit is not None)
    # SigLIP reads its features off the last place, and has only ever seen text padded to the full length.
    is_padded = model.config.model_type.startswith("siglip")
    if is_padded and max_tokens is not None:
        raise ValueError("it was trained on text of one length, so max_tokens cannot be set")

    def prepare_texts(texts: list[str], role: Role = None) -> dict[str, Tensor]:
        padding = "max_length" if is_padded else "longest"
        return dict(tokenizer(texts, padding=padding, truncation=True, max_length=length, return_tensors="pt"))

    image = Half(model, "get_image_features", lambda part: not part.startswith("text"))
    text = Half(model, "get_text_features", lambda part: not part.startswith("vis"))
    return {
        "image": Branch("image", image, prepare_images, settings),
        "text": Branch("text", text, prepare_texts, _activation(model.config, "text_config")),
    }


def _activation(config: Any, part: str) -> str | None:
    return getattr(getattr(config, part, config), "hidden_act", None)


class _Pooled(nn.Module):
    """A classifier's files have no weights for the pooler, and its own head reads the first token."""

    def __init__(self, model: Any, *, has_pooler: bool) -> None:
        super().__init__()
        self.model = model
        if not has_pooler:
            model.pooler = None

    def forward(self, **batch: Tensor) -> Tensor:
        output = self.model(**batch)
        if not hasattr(output, "pooler_output"):
            raise ValueError(f"a {self.model.config.model_type} model gives no single embedding for an image")
        return output.last_hidden_state[:, 0] if output.pooler_output is None else output.pooler_output.flatten(1)
