"""Image encoders on timm backbones or on a user's own module, and their files."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from mirepr.data.images.preprocessing import Preprocessing
from mirepr.models.backbones import build_backbone, first_line, read_hub_config, timm_name
from mirepr.models.convnet import QUICKNET
from mirepr.models.modules import evaluating, weights_fingerprint
from mirepr.models.rownet import ROWNET
from mirepr.models.storage import find_file, holds_model, load_module, read_recipe, save_module
from mirepr.models.weights import load_weights
from mirepr.models.whitening import Whitening
from mirepr.provenance import Maker

SMALL_IMAGE_SIZE = 64
LARGEST_IMAGE_SIZE = 4096

_CROP_KEYS = ("crop_pct", "crop_mode", "interpolation")
_PLAIN_PIXELS = {"mean": (0.0,), "std": (1.0,), "input_size": (224,)}


class Encoder(nn.Module):
    """Maps images of shape (N, in_channels, image_size, image_size) to (N, num_features).

    Attributes:
        backbone: The timm model, or the module that was given.
        head: The projection head that follows it, or an identity.
        whitening: The linear map that comes last, or None.
        normalize: Whether float images are pixels from 0 to 1, which the encoder normalises. If not,
            they are passed on as they are. uint8 images are always pixels.
        pixel_scale: The raw values that were black and white in the training images, or None for 0 and 255.
    """

    mean: Tensor
    std: Tensor
    whitening: Whitening | None

    def __init__(self, backbone: Any, recipe: dict[str, Any]) -> None:
        super().__init__()
        self.backbone = backbone
        self.recipe = recipe
        self.name: str = recipe["name"]
        self.in_channels: int = recipe["in_channels"]
        self.image_size: int = recipe["image_size"] or self._config["input_size"][-1]
        self.normalize: bool = recipe["normalize"]
        self.pixel_scale: Sequence[float] | None = recipe.get("pixel_scale")
        weight = next((x for x in backbone.parameters() if x.is_floating_point()), torch.empty(0))
        for name in ("mean", "std"):
            values = torch.tensor(self._config[name], dtype=torch.float32)
            by_channel = values if len(values) == self.in_channels else values.mean().repeat(self.in_channels)
            self.register_buffer(name, by_channel[:, None, None].to(weight))
        width, projection_dim = self._measure_width(), recipe["projection_dim"]
        make_head = backbone.projection_head if self.name == QUICKNET else partial(projection_head, width)
        self.head = make_head(projection_dim).to(weight) if projection_dim else nn.Identity()
        self.num_features: int = projection_dim or width
        self.set_whitening(Whitening(self.num_features) if recipe.get("whitened") else None)

    @property
    def is_pretrained(self) -> bool:
        """Whether it began with weights that may have been trained."""
        flags = (self.recipe.get(key) for key in ("pretrained", "is_continued", "is_module"))
        return any(flags) or "checkpoint_path" in self.recipe["options"]

    @property
    def takes_rows(self) -> bool:
        """Whether it takes rows of features, of shape (N, in_channels), as `disentangle` makes for a table."""
        return self.name == ROWNET

    @property
    def takes_any_size(self) -> bool:
        return not self._config.get("fixed_input_size")

    @property
    def crop(self) -> dict[str, Any] | None:
        """How pictures are fitted to the input, in timm's terms, or None for their exact central square."""
        return self.recipe.get("crop")

    @property
    def preprocessing(self) -> Preprocessing | None:
        """`crop`, as `Split.batches` takes it."""
        return None if self.crop is None else Preprocessing(**self.crop, mean=tuple(self.mean.flatten().tolist()))

    @property
    def timm_crop(self) -> dict[str, Any]:
        """`crop`, or what comes nearest in timm to the central square."""
        return self.crop or {"crop_pct": 1.0, "crop_mode": "center", "interpolation": "bilinear"}

    @property
    def _config(self) -> dict[str, Any]:
        return getattr(self.backbone, "pretrained_cfg", None) or _PLAIN_PIXELS

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)
        return features if self.whitening is None else self.whitening(features)

    def features(self, images: Tensor) -> Tensor:
        """The features before any whitening."""
        if self.takes_rows and images.ndim == 2:
            images = images.to(self.mean.dtype)[:, :, None, None]
        if images.ndim != 4 or images.shape[1] != self.in_channels:
            raise ValueError(f"the encoder takes shape (N, {self.in_channels}, H, W), got {tuple(images.shape)}")
        if images.dtype == torch.uint8:
            images = self.normalized(images / 255)
        elif self.normalize:
            images = self.normalized(images)
        return self.head(self.backbone(images).reshape(images.shape[0], -1))

    def from_pixels(self, pixels: Tensor) -> Tensor:
        """The same for pixels from 0 to 1, whatever `normalize` says."""
        return self.features(pixels if self.normalize else self.normalized(pixels))

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """The encoder's output for pixels from 0 to 1, whatever `normalize` says."""
        return self(pixels if self.normalize else self.normalized(pixels))

    def normalized(self, pixels: Tensor) -> Tensor:
        """Pixels from 0 to 1 as the backbone takes them."""
        return (pixels - self.mean).div_(self.std).to(self.mean.dtype)

    def set_whitening(self, whitening: Whitening | None) -> None:
        """Make this map the encoder's last step, or with None remove the one that it has."""
        self.whitening = None if whitening is None else whitening.to(self.mean.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `load_encoder` rebuilds this encoder from."""
        facts = {"input_size": self.image_size, "whitened": self.whitening is not None}
        save_module(self, "encoder", {**self.recipe, **facts}, path)

    def maker(self, source: str | None = None) -> Maker:
        """What files of this encoder's embeddings record. `source` is the path or name that loads it again."""
        return after_whitening(self.plain_maker(source), self.whitening)

    def plain_maker(self, source: str | None = None) -> Maker:
        """The same for its features before any whitening."""
        scale = [float(value) for value in self.pixel_scale or (0, 255)]
        preprocessing = [self.image_size, scale, self.crop, self.mean.tolist(), self.std.tolist()]
        architecture = [self.recipe["small_stem"], _without_checkpoint(self.recipe)["options"]]
        space = weights_fingerprint(nn.ModuleList([self.backbone, self.head]), preprocessing, architecture)
        name = self.name if source is None or timm_name(source) == self.name else f"{source}, a {self.name}"
        return Maker(space, f"{name} at {self.image_size} px", source)

    def _measure_width(self) -> int:
        # timm's own num_features leaves out a head's hidden layer, as MobileNets have.
        blank = self.mean.new_zeros(2, self.in_channels, self.image_size, self.image_size)
        try:
            with evaluating(self.backbone):
                output = self.backbone(blank)
        except (RuntimeError, AssertionError) as error:
            images = f"{self.in_channels}-channel images of {self.image_size} px"
            raise ValueError(f"{self.name} cannot take {images}: {first_line(error) or 'it refuses them'}") from error
        if not isinstance(output, Tensor) or output.shape[:1] != (2,):
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(f"an encoder must return a tensor of shape (N, features), and {self.name} gives {found}")
        return output[0].numel()


class FromPixels(nn.Module):
    """An encoder as a module that takes pixels from 0 to 1, whatever its `normalize` says."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: Tensor) -> Tensor:
        return self.encoder.embed_pixels(pixels)


def after_whitening(maker: Maker, whitening: Whitening | None) -> Maker:
    """What made features that `maker` made and `whitening` then mapped."""
    if whitening is None:
        return maker
    return Maker(weights_fingerprint(whitening, maker.space), f"{maker.description}, whitened", maker.source)


def projection_head(features: int, projection_dim: int) -> nn.Module:
    from lightly.models.modules import SimCLRProjectionHead

    return SimCLRProjectionHead(features, min(max(features, 256), 2048), projection_dim)


def create_encoder(
    name: str | nn.Module = "resnet18",
    *,
    image_size: int | None = None,
    in_channels: int = 3,
    pretrained: bool | str | os.PathLike[str] = False,
    small_stem: bool | None = None,
    normalize: bool = False,
    projection_dim: int | None = None,
    pixel_scale: Sequence[float] | None = None,
    **options: Any,
) -> Encoder:
    """An image encoder from any timm model, from one of mirepr's small nets, or from your own module.

    Args:
        name: A timm model's name, which may start with "hf-hub:" or "local-dir:"; "quicknet" or "convnet", which
            suit a CPU; or a module from images to features, which is used as it is and not copied.
        image_size: The side of the input. The default is the model's own.
        in_channels: The number of bands in the images.
        pretrained: True to download the model's published weights, or the path of a run or a file of weights.
        small_stem: Whether the first layers keep more resolution. By default they do up to 64 px, unless
            pretrained weights expect the stock stem.
        normalize: Whether float inputs are pixels from 0 to 1. By default they are normalised already,
            as timm's and lightly's transforms make them.
        projection_dim: If set, the encoder ends in SimCLR's projection head, of this width.
        pixel_scale: The raw values that are black and white in images of more than 8 bits, for `embed` to use.
        options: Passed to `timm.create_model`.

    >>> encoder = create_encoder("mobilenetv4_conv_small", image_size=32)
    >>> encoder.num_features, encoder(torch.rand(2, 3, 32, 32)).shape
    (1280, torch.Size([2, 1280]))
    """
    if in_channels < 1 or (image_size is not None and not 1 <= image_size <= LARGEST_IMAGE_SIZE):
        limits = f"image_size must be from 1 to {LARGEST_IMAGE_SIZE:,} and in_channels at least 1"
        raise ValueError(f"{limits}, got {image_size} and {in_channels}")
    recipe: dict[str, Any] = {
        "name": name,
        "image_size": image_size,
        "in_channels": in_channels,
        "small_stem": bool(small_stem),
        "pretrained": bool(pretrained),
        "normalize": normalize,
        "projection_dim": projection_dim,
        "pixel_scale": pixel_scale and list(pixel_scale),
        "options": options,
    }
    if isinstance(name, nn.Module):
        if pretrained or small_stem or options:
            raise ValueError("pretrained, small_stem and timm's options apply to a model's name, and not to a module")
        return _around_module(name, recipe)
    if not isinstance(name, str):
        raise TypeError(f"an encoder comes from a model's name or a torch.nn.Module, got {type(name).__name__}")

    recipe["name"] = timm_name(name)
    recipe["hub_config"] = read_hub_config(recipe["name"])
    if isinstance(pretrained, str | os.PathLike):
        return _from_weights(Path(pretrained).expanduser(), recipe, small_stem)
    if small_stem is None and not pretrained and image_size is not None and image_size <= SMALL_IMAGE_SIZE:
        small = {**recipe, "small_stem": True}
        with suppress(ValueError):  # some families work with their stock stem only
            return Encoder(build_backbone(small, download=False), small)
    backbone = build_backbone(recipe, download=bool(pretrained))
    return Encoder(backbone, {**recipe, "crop": _timm_crop(backbone) if pretrained else None})


def _around_module(module: nn.Module, recipe: dict[str, Any]) -> Encoder:
    config = getattr(module, "pretrained_cfg", None) or {}
    is_timms_size = "input_size" in config and recipe["image_size"] in (None, config["input_size"][-1])
    crop = _timm_crop(module) if is_timms_size else None
    return Encoder(module, {**recipe, "name": type(module).__name__, "is_module": True, "crop": crop})


def _from_weights(path: Path, recipe: dict[str, Any], small_stem: bool | None) -> Encoder:
    path = find_file(path, "encoder") if path.is_dir() else path
    recipe["pretrained"] = False  # a small stem is then the usual one, as in checkpoints that were trained on CIFAR
    if is_ours := holds_model(path, "encoder"):
        saved = read_recipe(path, "encoder")
        # The stem and the options that the weights were trained with are part of them.
        recipe |= {key: saved.get(key) for key in ("pretrained", "crop")}
        recipe |= {key: recipe[key] or saved.get(key) for key in ("image_size", "pixel_scale")}
        recipe["small_stem"] = saved["small_stem"] if small_stem is None else small_stem
        is_same_model = saved["name"].partition(".")[0] == recipe["name"].partition(".")[0]
        recipe["options"] = {**(_without_checkpoint(saved)["options"] if is_same_model else {}), **recipe["options"]}
    backbone = build_backbone(recipe, download=False)
    load_weights(backbone, recipe["name"], path)
    encoder = Encoder(backbone, {"crop": _timm_crop(backbone), **recipe, "is_continued": True})
    if is_ours:  # another tag of the same model may normalise in another way
        with safetensors.safe_open(path, "pt") as file:
            encoder.mean, encoder.std = file.get_tensor("mean"), file.get_tensor("std")
    return encoder


def _timm_crop(backbone: Any) -> dict[str, Any] | None:
    config = backbone.pretrained_cfg
    return {key: config[key] for key in _CROP_KEYS} if all(key in config for key in _CROP_KEYS) else None


def _without_checkpoint(recipe: dict[str, Any]) -> dict[str, Any]:
    """The weights are in our file, so timm has no need to open the ones that it started from."""
    return {**recipe, "options": {key: x for key, x in recipe["options"].items() if key != "checkpoint_path"}}


def load_encoder(
    path: str | os.PathLike[str], *, device: str | torch.device = "cpu", module: nn.Module | None = None
) -> Encoder:
    """A saved encoder, in eval mode. One that `train` made takes pixels, as uint8 or as floats from 0 to 1.

    Args:
        path: A run's folder, or the safetensors file that `Encoder.save` wrote.
        device: Where to put the encoder.
        module: If the encoder was made from a module of your own, one of the same architecture. The file holds
            weights and no code, and they are loaded into this module.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     create_encoder("convnet").save(f"{folder}/encoder.safetensors")
    ...     load_encoder(folder).num_features
    256
    """
    path = os.fspath(path)

    def build(recipe: dict[str, Any]) -> Encoder:
        recipe = _without_checkpoint(recipe)
        if recipe.get("is_module") and module is None:
            how = f"load it in Python with mirepr.load_encoder({path!r}, module={recipe['name']}(...))"
            raise ValueError(f"{path} holds the weights of your own module, and not its code: {how}")
        if not recipe.get("is_module") and module is not None:
            raise ValueError(f"{path} holds a {recipe['name']}, which mirepr builds itself, so it takes no module")
        return Encoder(build_backbone(recipe, download=False) if module is None else module, recipe)

    return load_module(path, "encoder", build).to(device)
