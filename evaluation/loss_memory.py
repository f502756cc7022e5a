"""Peak memory that one forward and backward pass adds, at D = 128 in float32.

On a CPU each figure is the growth of a fresh process's peak resident size, which needs Linux.

    python evaluation/loss_memory.py [--device cuda]
"""

import argparse
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from reporting import describe_hardware, print_markdown

from mirepr import create_loss
from mirepr.hardware import choose_device


def added_megabytes(call, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def kilobytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kilobytes("VmRSS")
    call()
    return (kilobytes("VmHWM") - before) / 2**10


def measure(name, pairs, device, case="plain", rank=0, rendezvous=None):
    rows = pairs // 2 if rendezvous else pairs
    x, y = (torch.randn(rows, 128, device=device, requires_grad=True) for _ in range(2))
    keys = {} if case == "plain" else {"ids": torch.randint(pairs, (rows,), device=device)}
    if rendezvous:
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
        dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    if name == "lightly":
        from lightly.loss import NTXentLoss

        loss = NTXentLoss()
    else:
        loss = create_loss(name, memory_bank_size=pairs * ("bank" in case), gather_distributed=bool(rendezvous))
    if "bank" in case:
        loss.load_state_dict(
            {"memory_bank.features": torch.randn(pairs, 128)}
            | {f"memory_bank.{key}": torch.arange(pairs) for key in ("ids", "labels")}
        )
    return added_megabytes(lambda: loss(x, y, **keys).backward(), device)


def in_fresh_processes(name, pairs, device, case="plain"):
    if device.type == "cuda":
        return f"{measure(name, pairs, device, case):,.0f}"
    ranks = 2 if "ranks" in case else 1
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
    ):
        rendezvous = f"{folder}/rendezvous" if ranks > 1 else None
        jobs = [pool.submit(measure, name, pairs, device, case, rank, rendezvous) for rank in range(ranks)]
        return f"{max(job.result() for job in jobs):,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto", type=choose_device)
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs, at a tiny size")
    args = parser.parse_args()
    device = args.device
    print(f"Megabytes. {describe_hardware(device)}\n")
    sizes = (16, 32) if args.tiny else (8192, 32768)
    names = ("infonce",) if args.tiny else ("infonce", "pcc", "drfc", "rje", "js")
    rows = [["lightly", in_fresh_processes("lightly", sizes[0], device), ""]]
    rows += [[name, *(in_fresh_processes(name, pairs, device) for pairs in sizes)] for name in names]
    cases = ["ids and a bank as large", *(["ids, 2 ranks"] if device.type == "cpu" else [])]
    rows += [[f"pcc: {case}", *(in_fresh_processes("pcc", pairs, device, case) for pairs in sizes)] for case in cases]
    print_markdown(["pairs", *(f"{pairs:,}" for pairs in sizes)], rows)


if __name__ == "__main__":
    main()
