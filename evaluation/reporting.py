"""Timing and printing, for the benchmarks beside this file."""

import platform
import re
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from results import cached_result as cached_result
from results import print_markdown as print_markdown


def describe_hardware(device):
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{model[1] if model else platform.processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def median_seconds(calls, device=None, *, rounds=5, seconds_each=0.1, warm_up=True):
    """The median time of each call. They take turns, so a change in the machine's load affects all alike."""

    def timed(call):
        start = time.perf_counter()
        call()
        if device is not None and device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    times = {name: [] for name in calls}
    for call in calls.values() if warm_up else ():
        timed(call)
    for _ in range(rounds):
        for name, call in calls.items():
            deadline = time.perf_counter() + seconds_each
            times[name].append(timed(call))
            while time.perf_counter() < deadline:
                times[name].append(timed(call))
    return {name: statistics.median(values) for name, values in times.items()}
