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
    try:
        description = json.dumps({"format_version": FORMAT_VERSION, **recipe})
    except TypeError as error:
        raise ValueError(f"an {kind} can be saved only if its options are plain values: {error}") from error
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, {f"mirepr.{kind}": description}))


def holds_model(path: str | os.PathLike[str], kind: str) -> bool:
    """Whether the file or the run's folder has a model of this kind that mirepr saved."""
    try:
        with safetensors.safe_open(find_file(path, kind), "pt") as content:
            return f"mirepr.{kind}" in (content.metadata() or {})
    except (safetensors.SafetensorError, FileNotFoundError):
        return False


def read_recipe(path: str | os.PathLike[str], kind: str) -> dict[str, Any]:
    """The arguments that rebuild the model of a file or a run's folder."""
    file = find_file(path, kind)
    try:
        with safetensors.safe_open(file, "pt") as content:
            recipe = json.loads((content.metadata() or {})[f"mirepr.{kind}"])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{file} is damaged, or is not an {kind} that mirepr saved") from error
    check_format_version(recipe.pop("format_version", None), FORMAT_VERSION, file)
    return recipe


def load_module(path: str | os.PathLike[str], kind: str, build: Callable[[dict[str, Any]], _Model]) -> _Model:
    """From a file or a run's folder, in eval mode."""
    file, recipe = find_file(path, kind), read_recipe(path, kind)
    with torch.random.fork_rng(devices=[]):
        model = build(recipe)
    tensors = safetensors.torch.load_file(file)
    # Checked first, since loading would change a caller's own module up to the point where it failed.
    saved, built = ({name: x.shape for name, x in state.items()} for state in (tensors, model.state_dict()))
    if differing := sorted(name for name in {*saved, *built} if saved.get(name) != built.get(name)):
        raise ValueError(f"the weights in {file} do not fit the model that was built for them: {differing[0]} differs")
    model.load_state_dict(tensors)
    return model.eval()


def find_file(path: str | os.PathLike[str], kind: str) -> Path:
    path = Path(path).expanduser()
    file = model_file(path, kind) if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(f"there is no {kind} at {file}; a run writes one when it finishes")
    return file
