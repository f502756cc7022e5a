"""Models of the open_clip library."""

import re
from pathlib import Path

import torch
from torch import Tensor

from mirepr.data import Split
from mirepr.models.pretrained.model import Branch, Half, Role


def split_name(name: str) -> tuple[str, str] | None:
    """The architecture and the weights in a name such as "ViT-B-32/openai", if it is one of open_clip's."""
    try:
        import open_clip
    except ImportError:
        return None
    architecture, weights = [*re.split("[/:]", name, maxsplit=1), ""][:2]
    return (architecture, weights) if architecture in open_clip.list_models() else None


def open_clip_branches(name: str, max_tokens: int | None) -> dict[str, Branch]:
    """From an architecture with its weights, or a name that starts with "hf-hub:" or "local-dir:"."""
    import open_clip

    if max_tokens is not None:
        raise ValueError("it was trained on text of one length, so max_tokens cannot be set")
    architecture, weights = split_name(name) or (name, None)
    tags = [] if weights is None else open_clip.list_pretrained_tags_by_model(architecture)
    if weights is not None and weights not in tags and not Path(weights).is_file():
        raise ValueError(f"write {architecture}/WEIGHTS, where WEIGHTS is a checkpoint or one of: {', '.join(tags)}")
    # OpenAI's weights need their own activation, and open_clip only warns if the architecture has another.
    is_quick = weights in tags and open_clip.get_pretrained_cfg(architecture, weights).get("quick_gelu", False)
    model, transform = open_clip.create_model_from_pretrained(architecture, weights, force_quick_gelu=is_quick)
    tokenizer = open_clip.get_tokenizer(architecture)

    def prepare_images(images: Split) -> dict[str, Tensor]:
        return {"image": torch.stack([transform(picture) for picture in images.pictures()])}

    def prepare_texts(texts: list[str], role: Role = None) -> dict[str, Tensor]:
        return {"text": tokenizer(texts)}

    activations = sorted({name for part in model.modules() if "GELU" in (name := type(part).__name__)})
    image = Half(model, "encode_image", lambda part: part == "visual")
    text = Half(model, "encode_text", lambda part: part not in ("visual", "text_decoder"))
    return {
        "image": Branch("image", image, prepare_images, [activations, model.visual.preprocess_cfg]),
        "text": Branch("text", text, prepare_texts, activations),
    }
