"""Loading a file of weights that any program wrote into a backbone."""

import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

# Where training programs keep the weights in a checkpoint.
_NESTS = ("state_dict", "model", "model_state_dict")


def load_weights(backbone: Any, name: str, path: Path) -> None:
    """Fill every weight of the backbone from the file, or refuse. The file's keys may share a prefix."""
    tensors, wanted = _read_tensors(path), backbone.state_dict()
    needed = [key for key in wanted if not key.endswith("num_batches_tracked")]
    prefixes = [key.removesuffix(needed[0]) for key in tensors if key.endswith(needed[0])]
    whole = [prefix for prefix in prefixes if all(prefix + key in tensors for key in needed)]
    if not whole:
        missing = next(key for key in needed if not prefixes or prefixes[0] + key not in tensors)
        raise ValueError(f"{path} does not hold the weights of {name}: it has no {missing}")
    if len(whole) > 1:
        raise ValueError(f"{path} holds {name} under both {whole[0]!r} and {whole[1]!r}: save the one to use alone")

    found = {key.removeprefix(whole[0]): tensor for key, tensor in tensors.items() if key.startswith(whole[0])}
    # A classifier or a projection head may be left over. A layer inside the backbone means another architecture.
    parts = {part for part, module in backbone.named_children() if module.state_dict()}
    spare = [key for key in found if key not in wanted and key.partition(".")[0] in parts]
    if extra := [key for key in spare if not _is_in_identity(backbone, key)]:
        raise ValueError(f"{path} does not hold the weights of {name}, which has no {extra[0]}")
    for key in needed:
        if found[key].shape != wanted[key].shape:
            shapes = f"{tuple(found[key].shape)} there and {tuple(wanted[key].shape)} here"
            raise ValueError(f"{path} does not fit {name} at this image size and number of bands: {key} is {shapes}")
    backbone.load_state_dict({key: found.get(key, tensor) for key, tensor in wanted.items()})


def _is_in_identity(backbone: nn.Module, key: str) -> bool:
    """timm leaves an identity where it takes a classifier out."""
    return any(isinstance(x, nn.Identity) and key.startswith(f"{name}.") for name, x in backbone.named_modules())


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file of weights at {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors: save the model's state_dict() alone"
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, and not a model's state_dict()")
    nested = next((content[key] for key in _NESTS if isinstance(content.get(key), dict)), content)
    return {str(key): value for key, value in nested.items() if isinstance(value, Tensor)}
