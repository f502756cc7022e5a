"""The processes of a run: one, or as many as torchrun started."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

# DDP imports this module. If a group exists by then, the module's default arguments keep it alive for good.
import torch.distributed.nn

from mirepr.hardware import choose_device


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1
    per_node: int = 1

    @property
    def is_writer(self) -> bool:
        return self.rank == 0

    def from_writer(self, value: Any) -> Any:
        """The writer's value, on every rank."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]


@contextmanager
def joined_processes(device_name: str | torch.device, *, alone: bool = False) -> Iterator[Processes]:
    """Also restores the caller's random state afterwards. A task that is `alone` refuses torchrun."""
    device, count = choose_device(device_name), int(os.environ.get("WORLD_SIZE", 1))
    if count > 1 and alone:
        raise ValueError("this task runs in one process, so start it without torchrun")
    starts_group = count > 1 and not dist.is_initialized()
    if count > 1:
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}" if device.type == "cuda" else "cpu")
    if starts_group:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield (
            Processes(device, dist.get_rank(), count, int(os.environ.get("LOCAL_WORLD_SIZE", count)))
            if count > 1
            else Processes(device)
        )
    if starts_group:
        # The group's threads stop only once nothing refers to it, and one that is left can abort Python's exit.
        gc.collect()
        dist.destroy_process_group()
