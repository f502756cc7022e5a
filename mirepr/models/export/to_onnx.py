"""An encoder as one ONNX file, from pixels to features."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from mirepr.files import atomic_write
from mirepr.models.backbones import first_line
from mirepr.models.encoder import Encoder, FromPixels
from mirepr.models.export.checking import example_pixels, gives_same_features

_MOST_BYTES = 2**31 - 2**24  # of weights, in a protocol buffer of at most 2 GiB


def write_onnx(encoder: Encoder, path: Path) -> None:
    """The input `pixels` is float32 of shape (batch, channels, size, size), and the output is `features`."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError('exporting to ONNX needs an extra: pip install "mirepr[onnx]"') from error
    if sum(tensor.nbytes for tensor in encoder.state_dict().values()) > _MOST_BYTES:
        raise ValueError(f"{encoder.name} is past the 2 GiB that one ONNX file holds: use the format timm")

    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                FromPixels(encoder).eval(),
                (example_pixels(encoder, 2),),
                input_names=["pixels"],
                output_names=["features"],
                dynamic_shapes={"pixels": {0: torch.export.Dim("batch")}},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(f"ONNX cannot express {encoder.name}: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    described = {"pixel_scale": list(encoder.pixel_scale or (0, 255)), **encoder.timm_crop}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in described.items()})
    program.model.metadata_props["made_by"] = encoder.maker().as_json()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    if not gives_same_features(encoder, lambda x: torch.from_numpy(session.run(None, {"pixels": x.numpy()})[0])):
        raise ValueError(f"{encoder.name} gives other features in ONNX Runtime, so nothing was written")
    with atomic_write(path) as file:
        file.write(content)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its remarks are about torch's own internals, and the result is checked afterwards."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
