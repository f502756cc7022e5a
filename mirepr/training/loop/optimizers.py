"""timm's optimisers, in a precision that suits the hardware."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import timm.optim
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mirepr.hardware import choose_precision


def create_optimizer(model: nn.Module, name: str, **options: Any) -> torch.optim.Optimizer:
    description = timm.optim.get_optimizer_info(name)
    if description.opt_class is timm.optim.Muon and choose_precision("auto", next(model.parameters()).device) != "bf16":
        description = replace(description, opt_class=_Float32Muon)
    registry = timm.optim.OptimizerRegistry()
    registry.register(description)
    return registry.create_optimizer(model, description.name, **options)


class _Float32Muon(timm.optim.Muon):
    """timm's multiplies in bfloat16 and has no option for it. Emulated, that takes longer than the model does."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with _Float32ForBfloat16():
            super().step()
        return loss


class _Float32ForBfloat16(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") is torch.bfloat16:
            kwargs = {**kwargs, "dtype": torch.float32}
        return function(*args, **kwargs)
