"""Building a timm model for a given input, across the families' different conventions."""

import difflib
from typing import Any

import timm
import torch
from torch import nn

from mirepr.models.convnet import CONVNET, ConvNet
from mirepr.models.momentnet import MOMENTNET, MomentNet

_OWN = {CONVNET: ConvNet, MOMENTNET: MomentNet}


def build_backbone(recipe: dict[str, Any], *, download: bool) -> nn.Module:
    """The model with no classifier, for `create_encoder`'s arguments."""
    name, image_size = recipe["name"], recipe["image_size"]
    options = {"num_classes": 0, "in_chans": recipe["in_channels"], **recipe["options"]}
    if image_size is None or name in _OWN:
        return _create(name, pretrained=download, **options)

    stock = _stock(name, **options)
    stem = _first_convolution(stock)[1]
    is_fixed_size = stock.pretrained_cfg.get("fixed_input_size")
    if is_fixed_size:
        options.setdefault("img_size", image_size)
        if recipe["small_stem"] and stem.kernel_size == stem.stride != (1, 1):
            options.setdefault("patch_size", _patch_size(image_size, stem.stride[0]))
    model = _create(name, pretrained=download, **options)
    if recipe["small_stem"] and not is_fixed_size:
        _shrink_stem(model, image_size, keep_weights=recipe["pretrained"])
    return model


def native_image_size(name: str) -> int:
    """The side of the images that the model's pretrained weights were trained on."""
    return _stock(name).pretrained_cfg["input_size"][-1]


def _stock(name: str, **options: Any) -> Any:
    """The model as timm makes it, to look at. The random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        return _create(name, **options)


def _create(name: str, *, pretrained: bool = False, **options: Any) -> Any:
    if name in _OWN and not pretrained:
        return _OWN[name](**options)
    if ":" not in name and name not in _OWN and not timm.is_model(name):
        nearest = difflib.get_close_matches(name.lower(), [*timm.list_models(), *_OWN], n=3)
        hint = f"did you mean {' or '.join(map(repr, nearest))}?" if nearest else "see timm.list_models()"
        raise ValueError(f"unknown encoder {name!r}; {hint}")
    if pretrained and ":" not in name and not timm.is_model_pretrained(name.split(".")[0]):
        raise ValueError(f"timm has no pretrained weights for {name}")
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except OSError as error:
        raise OSError(f"cannot get the weights of {name}: {error}") from error
    except RuntimeError as error:  # such as a tag that the model does not have
        raise ValueError(f"timm cannot create {name}: {error}") from error


def _patch_size(image_size: int, stock: int) -> int:
    """A divisor of the image size that gives a ViT about 8 × 8 tokens, and a pyramid four times as many."""
    wanted = max(1, image_size // (8 if stock > 4 else 16))
    return min((size for size in range(1, stock + 1) if image_size % size == 0), key=lambda size: abs(size - wanted))


def _first_convolution(model: nn.Module) -> tuple[str, nn.Conv2d]:
    return next((name, module) for name, module in model.named_modules() if isinstance(module, nn.Conv2d))


def _shrink_stem(model: nn.Module, image_size: int, *, keep_weights: bool) -> None:
    """Stop the stem from discarding most of a small image."""
    name, stem = _first_convolution(model)
    is_patchwise = stem.kernel_size == stem.stride
    stride = max(1, stem.stride[0] // 2) if is_patchwise else 1
    kernel = stride if is_patchwise else min(3, stem.kernel_size[0])
    if keep_weights or type(stem) is not nn.Conv2d:  # a subclass pads or standardises in its own way
        stem.stride = (stride, stride)
    else:
        shape = (stem.in_channels, stem.out_channels, kernel, stride, 0 if is_patchwise else kernel // 2)
        model.set_submodule(name, nn.Conv2d(*shape, bias=stem.bias is not None))
    if image_size <= 48:
        for name, module in model.named_modules():
            if isinstance(module, nn.MaxPool2d) and name.split(".")[0] in ("maxpool", "stem"):
                model.set_submodule(name, nn.Identity())
                break
