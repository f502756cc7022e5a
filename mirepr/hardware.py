"""Choosing the device and precision that suit this machine."""

import torch

PRECISIONS = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def choose_device(device: str | torch.device = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        return torch.device(next(kind for kind, found in available.items() if found))
    kind, _, index = str(device).partition(":")
    if not available.get(kind) or (index and not (index.isdigit() and int(index) < torch.cuda.device_count())):
        usable = ", ".join(kind for kind, found in available.items() if found)
        raise ValueError(f"device {str(device)!r} is not available; this machine has {usable}")
    return torch.device(device)


def choose_precision(precision: str, device: torch.device) -> str:
    """Half precision where the hardware has instructions for it. Elsewhere it is slower than float32."""
    if precision != "auto":
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be auto, {', '.join(PRECISIONS)}, got {precision!r}")
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "16"
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)  # torch has no public way to ask
    return "bf16" if device.type == "cpu" and has_instructions() else "32"
