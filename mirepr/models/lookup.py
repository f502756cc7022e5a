"""Getting an encoder from whatever a user names it by: a timm name, a module, a run's folder or a file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from mirepr.hardware import choose_device
from mirepr.models.backbones import native_image_size
from mirepr.models.encoder import Encoder, create_encoder, load_encoder
from mirepr.models.storage import holds_model, read_recipe

Model = str | os.PathLike[str] | nn.Module

_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


class Input(NamedTuple):
    """The images that a model takes. A field is None where the data decides it."""

    image_size: int | None = None
    in_channels: int | None = None
    pixel_scale: Sequence[float] | None = None


def is_saved_encoder(model: Model) -> bool:
    """Whether it names a path. "timm/resnet18.a1_in1k" is a model on the hub, unless there is such a folder."""
    if isinstance(model, nn.Module):
        return False
    path = Path(model).expanduser()
    if not isinstance(model, str) or path.suffix.lower() in _WEIGHT_SUFFIXES:
        return True
    if len(path.parts) == 1:  # a folder that happens to be called resnet18 does not hide the model
        return path.is_file() or any((path / name).exists() for name in ("encoder.safetensors", "settings.json"))
    return path.exists() or not (":" in model[2:] or model.startswith("timm/"))


def expected_input(model: Model, pretrained: bool | str | os.PathLike[str] = False) -> Input:
    """What the model requires of its images, to be known before they are read."""
    if isinstance(model, Encoder):
        return Input(model.image_size, model.in_channels, model.pixel_scale or (0, 255))
    if isinstance(model, nn.Module):
        config = getattr(model, "pretrained_cfg", None) or {}
        size = getattr(getattr(model, "patch_embed", None), "img_size", None) or config.get("input_size")
        return Input(size[-1] if size and config.get("fixed_input_size") else None)
    if is_saved_encoder(model):
        return _saved_input(model)
    if isinstance(pretrained, str | os.PathLike) and holds_model(pretrained, "encoder"):
        return _saved_input(pretrained)
    return Input(native_image_size(str(model)), None, (0, 255)) if pretrained else Input()


def trainable_encoder(
    model: Model,
    *,
    image_size: int,
    in_channels: int,
    pixel_scale: Sequence[float] | None = None,
    pretrained: bool | str | os.PathLike[str] = False,
    projection_dim: int | None = None,
    options: dict[str, Any] | None = None,
) -> Encoder:
    """An encoder of pixels from 0 to 1, in train mode and with no whitening. A module is used, and not copied."""
    if isinstance(model, Encoder) or is_saved_encoder(model):
        if options or isinstance(pretrained, str | os.PathLike):
            raise ValueError("an encoder that is built already takes no encoder options, and no other weights")
        earlier = model if isinstance(model, Encoder) else _load(model)
        if (earlier.image_size, earlier.in_channels) != (image_size, in_channels):
            taken = f"{earlier.in_channels}-channel images of {earlier.image_size} px"
            raise ValueError(f"the encoder to start from takes {taken}, got {in_channels} channels and {image_size} px")
        encoder = _continued(earlier, pixel_scale, projection_dim)
    else:
        assert not isinstance(model, os.PathLike)
        images = {"image_size": image_size, "in_channels": in_channels, "pixel_scale": pixel_scale}
        arguments: dict[str, Any] = {**images, "pretrained": pretrained, "projection_dim": projection_dim}
        encoder = create_encoder(model, normalize=True, **arguments, **(options or {}))
    encoder.recipe["crop"] = encoder.timm_crop  # so that it sees the same pixels once it is exported
    return encoder.train()


def _continued(earlier: Encoder, pixel_scale: Sequence[float] | None, projection_dim: int | None) -> Encoder:
    changes = {"normalize": True, "projection_dim": projection_dim, "whitened": False, "is_continued": True}
    encoder = Encoder(earlier.backbone, {**earlier.recipe, **changes, "pixel_scale": pixel_scale and list(pixel_scale)})
    encoder.mean, encoder.std = earlier.mean, earlier.std
    if projection_dim == earlier.recipe["projection_dim"]:
        encoder.head = earlier.head
    earlier.set_whitening(None)  # it would not suit the backbone once that has moved
    return encoder


def find_encoder(
    model: str | os.PathLike[str],
    *,
    pretrained: bool | str | os.PathLike[str] = True,
    image_size: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> Encoder:
    """The encoder at a path, or the timm model of that name, ready to embed."""
    target = choose_device(device)
    if is_saved_encoder(model):
        if not isinstance(pretrained, bool):
            raise ValueError(f"{model} has weights of its own, so it takes no others")
        encoder = _load(model)
        if image_size not in (None, encoder.image_size):
            raise ValueError(f"{model} takes images of {encoder.image_size} px, so image_size cannot be {image_size}")
    else:
        in_channels = expected_input(model, pretrained).in_channels or 3
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            encoder = create_encoder(str(model), image_size=image_size, in_channels=in_channels, pretrained=pretrained)
    return encoder.eval().to(target, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _saved_input(path: Any) -> Input:
    _check_is_ours(path)
    recipe = read_recipe(path, "encoder")
    image_size = recipe["image_size"] or recipe.get("input_size") or native_image_size(recipe["name"])
    return Input(image_size, recipe["in_channels"], recipe.get("pixel_scale") or (0, 255))


def _load(path: Any) -> Encoder:
    _check_is_ours(path)
    return load_encoder(path)


def _check_is_ours(path: Any) -> None:
    if Path(path).expanduser().is_file() and not holds_model(path, "encoder"):
        way = "for a file of weights alone, name their timm model and give the file as the pretrained weights"
        raise ValueError(f"{path} is damaged, or is not an encoder that mirepr saved; {way}")
