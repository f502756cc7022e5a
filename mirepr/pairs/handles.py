"""Modules that can be found by their `id`, which is how an operator in a compiled graph refers to one."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

_LIVE: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


class Findable(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        if not torch.compiler.is_compiling():  # where a module is only imagined
            _LIVE[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _LIVE[id(self)] = self


def find(handle: int) -> Any:
    return _LIVE[handle]
