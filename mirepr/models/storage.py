"""A model as one safetensors file, which holds its weights and the recipe that rebuilds it."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import nn

from mirepr.files import atomic_write, check_format_version

FORMAT_VERSION = 1

_Model = TypeVar("_Model", bound=nn.Module)


def model_file(folder: Path, kind: str) -> Path:
    return folder / f"{kind}.safetensors"


def save_module(model: nn.Module, kind: str, recipe: dict[str, Any], path: str | os.PathLike[str]) -> None:
    tensors = {name: x.detach().cpu().contiguous().clone() for name, x in model.state_dict().items()}
    description = json.dumps({"format_version": FORMAT_VERSION, **recipe})
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, {f"mirepr.{kind}": description}))


def load_module(path: str | os.PathLike[str], kind: str, build: Callable[[dict[str, Any]], _Model]) -> _Model:
    """From a file or a run's folder, in eval mode."""
    path = Path(path).expanduser()
    file = model_file(path, kind) if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(f"there is no {kind} at {file}; a run writes one when it finishes")
    try:
        with safetensors.safe_open(file, "pt") as content:
            recipe = json.loads((content.metadata() or {})[f"mirepr.{kind}"])
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(f"{file} is damaged, or is not an {kind} that mirepr saved") from error
    check_format_version(recipe.pop("format_version"), FORMAT_VERSION, file)
    with torch.random.fork_rng(devices=[]):
        model = build(recipe)
    model.load_state_dict(safetensors.torch.load_file(file))
    return model.eval()
