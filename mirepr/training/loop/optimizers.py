"""timm's optimisers, in a precision that suits the hardware."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm.optim
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mirepr.hardware import choose_precision


def create_optimizer(model: nn.Module, name: str, **options: Any) -> torch.optim.Optimizer:
    optimizer = timm.optim.create_optimizer_v2(model, name, **options)
    # Muon multiplies in bfloat16 and has no option for it. Emulated, that takes longer than the model does.
    if isinstance(optimizer, timm.optim.Muon) and choose_precision("auto", next(model.parameters()).device) != "bf16":
        optimizer.step = partial(_step_in_float32, optimizer.step)  # type: ignore[method-assign]
    return optimizer


def _step_in_float32(step: Callable[[], Any], closure: Callable[[], Any] = lambda: None) -> Any:
    with torch.enable_grad():
        loss = closure()
    with _Float32ForBfloat16():
        step()
    return loss


class _Float32ForBfloat16(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") is torch.bfloat16:
            kwargs = {**kwargs, "dtype": torch.float32}
        return function(*args, **kwargs)
