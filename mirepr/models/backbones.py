"""Building a timm model for a given input, across the families' different conventions."""

import difflib
from typing import Any

import timm
import torch
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from torch import nn

from mirepr.models.convnet import CONVNET, QUICKNET, ConvNet, QuickNet
from mirepr.models.momentnet import MOMENTNET, MomentNet
from mirepr.models.rownet import ROWNET, RowNet

OWN_MODELS: dict[str, Any] = {QUICKNET: QuickNet, CONVNET: ConvNet, MOMENTNET: MomentNet, ROWNET: RowNet}

_WEIGHT_LOCATIONS = ("url", "file", "hf_hub_id", "hf_hub_filename", "source")


def build_backbone(recipe: dict[str, Any], *, download: bool) -> nn.Module:
    """The model with no classifier, for `create_encoder`'s arguments."""
    name, options = timm_arguments(recipe)
    if download and recipe.get("hub_config"):
        name, options = recipe["name"], {key: value for key, value in options.items() if key != "pretrained_cfg"}
    model = _create(name, pretrained=download, **options)
    if has_altered_stem(recipe, model):
        _shrink_stem(model, recipe["image_size"], keep_weights=recipe["pretrained"])
    return model


def timm_arguments(recipe: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and the options with which timm builds the model, before any change to its stem."""
    name, image_size = recipe["name"], recipe["image_size"]
    options = {"num_classes": 0, "in_chans": recipe["in_channels"], **recipe["options"]}
    if config := recipe.get("hub_config"):
        name = config["architecture"]
        options = {**config["model_args"], "pretrained_cfg": config["pretrained_cfg"], **options}
    if image_size is None or name in OWN_MODELS:
        return name, options

    stock = _stock(name, **options)
    if stock.pretrained_cfg.get("fixed_input_size"):
        options["img_size"] = recipe["options"].get("img_size", image_size)
        stem = _first_convolution(stock)[1]
        if recipe["small_stem"] and stem is not None and stem.kernel_size == stem.stride != (1, 1):
            finer = {"patch_size": _patch_size(image_size, stem.stride[0]), **options}
            options = finer if _can_build(name, finer) else options  # some families have one patch size only
    return name, options


def has_altered_stem(recipe: dict[str, Any], model: Any) -> bool:
    """Whether the stem differs from the one that timm builds."""
    is_small = recipe["small_stem"] and recipe["image_size"] is not None and recipe["name"] not in OWN_MODELS
    return bool(is_small) and not model.pretrained_cfg.get("fixed_input_size")


def timm_name(name: str) -> str:
    """A repository on the hub, such as "timm/resnet18.a1_in1k", with the prefix that timm needs."""
    return f"hf-hub:{name}" if "/" in name and ":" not in name else name


def read_hub_config(name: str) -> dict[str, Any] | None:
    """What builds an "hf-hub:" or "local-dir:" model without the hub or the folder. Other names need nothing."""
    if ":" not in name:
        return None
    source, location = timm.models.parse_model_name(name)
    read = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
    try:
        config, architecture, model_args = read(location)
    except (OSError, ValueError) as error:
        raise OSError(f"cannot get the configuration of {name}: {first_line(error)}") from error
    except KeyError as error:
        raise ValueError(f"{name} is not a timm model, since its config.json has no {error}") from error
    portable = {key: value for key, value in config.items() if key not in _WEIGHT_LOCATIONS}
    return {"architecture": architecture, "pretrained_cfg": portable, "model_args": model_args}


def native_image_size(name: str) -> int:
    """The side of the images that the model's pretrained weights were trained on."""
    config = read_hub_config(timm_name(name))
    return (config["pretrained_cfg"] if config else _stock(name).pretrained_cfg)["input_size"][-1]


def _first_convolution(model: nn.Module) -> tuple[str, nn.Conv2d | None]:
    convolutions = ((name, module) for name, module in model.named_modules() if isinstance(module, nn.Conv2d))
    return next(convolutions, ("", None))


def _stock(name: str, **options: Any) -> Any:
    """The model as timm makes it, to look at. It has no weights, and the random state is left as it was."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return _create(name, **{key: value for key, value in options.items() if key != "checkpoint_path"})


def _can_build(name: str, options: dict[str, Any]) -> bool:
    try:
        _stock(name, **options)
    except ValueError:
        return False
    return True


def _create(name: str, *, pretrained: bool = False, **options: Any) -> Any:
    if ":" not in name and name not in OWN_MODELS and not timm.is_model(name):
        nearest = difflib.get_close_matches(name.lower(), [*timm.list_models(), *OWN_MODELS], n=3)
        hint = f"did you mean {' or '.join(map(repr, nearest))}?" if nearest else "see timm.list_models()"
        raise ValueError(f"unknown encoder {name!r}; {hint}")
    if pretrained and ":" not in name and not timm.is_model_pretrained(name.split(".")[0]):
        raise ValueError(f"timm has no pretrained weights for {name}")
    try:
        return OWN_MODELS[name](**options) if name in OWN_MODELS else timm.create_model(name, pretrained, **options)
    except OSError as error:
        raise OSError(f"cannot get the weights of {name}: {first_line(error)}") from error
    except (RuntimeError, TypeError, AssertionError) as error:  # such as a tag or an option that the model lacks
        raise ValueError(f"cannot create {name}: {first_line(error)}") from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _patch_size(image_size: int, stock: int) -> int:
    """A divisor of the image size that gives a ViT about 8 × 8 tokens, and a pyramid four times as many."""
    wanted = max(1, image_size // (8 if stock > 4 else 16))
    return min((size for size in range(1, stock + 1) if image_size % size == 0), key=lambda size: abs(size - wanted))


def _shrink_stem(model: nn.Module, image_size: int, *, keep_weights: bool) -> None:
    """Stop the stem from discarding most of a small image."""
    name, stem = _first_convolution(model)
    if stem is None:
        return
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
