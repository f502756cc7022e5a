"""`export`: an encoder as a timm folder or an ONNX file."""

import copy
import os
from pathlib import Path
from typing import Literal

from torch import nn

from mirepr.files import check_output
from mirepr.messages import tell
from mirepr.models.encoder import Encoder, load_encoder
from mirepr.models.export.to_onnx import write_onnx
from mirepr.models.export.to_timm import TIMM_FILES, write_timm


def export(
    encoder: str | os.PathLike[str] | Encoder,
    out: str | os.PathLike[str] | None = None,
    *,
    format: Literal["timm", "onnx"] | None = None,
    module: nn.Module | None = None,
    overwrite: bool = False,
) -> Path:
    """Write an encoder in a form that needs no mirepr, check that it gives the same features, and return its path.

    Args:
        encoder: A run's folder, an encoder's file, or an `Encoder`.
        out: The folder to write in, or for ONNX a file that ends in .onnx. The default is in the run's folder.
        format: "timm" is a folder for `timm.create_model("local-dir:...", pretrained=True)`. "onnx" is one file
            that takes pixels from 0 to 1, and needs the extra `onnx`. The default is timm, unless `out` ends in .onnx.
        module: For a run that trained a module of your own, one of the same architecture, as in `load_encoder`.
        overwrite: Whether to replace an earlier export.

    >>> import tempfile, timm, mirepr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = export(mirepr.create_encoder("test_resnet"), folder)
    ...     timm.create_model(f"local-dir:{path}", pretrained=True).num_features
    96
    """
    names_onnx_file = out is not None and Path(out).suffix.lower() == ".onnx"
    format = format or ("onnx" if names_onnx_file else "timm")
    if format not in ("timm", "onnx"):
        raise ValueError(f'format must be "timm" or "onnx", got {format!r}')
    if format == "timm" and names_onnx_file:
        raise ValueError(f"the timm format is a folder, and {out} names an ONNX file")
    target = _default_folder(encoder, format) if out is None else Path(out).expanduser()
    target = target / "model.onnx" if format == "onnx" and not names_onnx_file else target
    for file in [target] if format == "onnx" else [target / name for name in TIMM_FILES]:
        check_output(file, overwrite=overwrite, inputs=[encoder])

    model = _as_encoder(encoder, module).cpu().float().eval()
    (write_onnx if format == "onnx" else write_timm)(model, target)
    if model.pixel_scale is not None and tuple(model.pixel_scale) != (0, 255):
        black, white = model.pixel_scale
        tell(f"give it pixels from 0 to 1 on the training images' scale, where {black:g} is 0 and {white:g} is 1")
    return target


def _default_folder(encoder: str | os.PathLike[str] | Encoder, format: str) -> Path:
    if isinstance(encoder, nn.Module) or Path(encoder).expanduser().is_file():
        raise ValueError("only a run has a folder of its own to export to: say where to write, with out")
    return Path(encoder).expanduser() / format


def _as_encoder(encoder: str | os.PathLike[str] | Encoder, module: nn.Module | None) -> Encoder:
    if isinstance(encoder, Encoder):
        return copy.deepcopy(encoder)
    if isinstance(encoder, nn.Module):
        raise TypeError("export needs the size of the images too: pass mirepr.create_encoder(module, image_size=...)")
    return load_encoder(encoder, module=copy.deepcopy(module))
