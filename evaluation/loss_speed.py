"""Forward and backward time of the losses and adapters, beside their peers in the same run.

python evaluation/loss_speed.py [--device cuda] [--tables lightly compiled open_clip options hosts]
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from reporting import describe_hardware, median_seconds, print_markdown

from mirepr import create_loss, list_losses
from mirepr.adapters import MetricLearningLoss, OpenClipLoss, SentenceTransformersLoss
from mirepr.hardware import choose_device
from mirepr.pairs.kernels import inner_products

ONCE = {"rounds": 1, "warm_up": False}  # for calls that take many seconds


def views(pairs, width, device, dtype=torch.float32):
    """Unit rows whose pairs agree about as well as they do in training."""
    shared = torch.randn(pairs, width, device=device)
    return [F.normalize(shared + torch.randn_like(shared)).to(dtype).requires_grad_() for _ in range(2)]


def step(loss, *inputs, **options):
    leaves = [x for x in inputs if x.requires_grad]
    return lambda: torch.autograd.grad(loss(*inputs, **options), leaves)


def compared(times, name, peer):
    return f"{milliseconds(times[name])} ({times[peer] / times[name]:.1f}×)"


def milliseconds(seconds):
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def against_lightly(device):
    from lightly.loss import NTXentLoss

    losses = {name: create_loss(name) for name in list_losses()} | {"rje (b)": create_loss("rje", form="b")}
    rows = []
    for pairs in (256, 8192) if device.type == "cuda" else (32, 256, 1024, 4096):
        inputs = views(pairs, 128, device)
        times = median_seconds({k: step(x, *inputs) for k, x in {"lightly": NTXentLoss(), **losses}.items()}, device)
        rows.append([f"{pairs:,}", milliseconds(times["lightly"]), *(compared(times, x, "lightly") for x in losses)])
    print_markdown(["pairs", "lightly", *losses], rows)


def dense_infonce(x, y):
    z = F.normalize(torch.cat([x, y]))
    scores = (z @ z.T / 0.5).masked_fill(torch.eye(len(z), dtype=torch.bool, device=z.device), -torch.inf)
    return F.cross_entropy(scores, torch.arange(len(z), device=z.device).roll(len(x)))


def against_compiled(device):
    losses = {
        "dense": dense_infonce,
        "compiled": torch.compile(dense_infonce, dynamic=False),
        "ours": create_loss("infonce"),
    }
    rows = []
    for pairs in (256, 4096):
        inputs = views(pairs, 128, device)
        torch.testing.assert_close(losses["compiled"](*inputs), losses["ours"](*inputs))
        times = median_seconds({name: step(loss, *inputs) for name, loss in losses.items()}, device)
        rows.append(
            [
                f"{pairs:,}",
                *(milliseconds(times[x]) for x in ("dense", "compiled")),
                compared(times, "ours", "compiled"),
            ]
        )
    print_markdown(["pairs", "dense", "dense, compiled", "infonce"], rows)


def bare_products(x, y):
    """The three products that any exact method needs: the scores, and the gradient of each side."""
    x, y = x.detach(), y.detach()
    edge = 1024 if x.is_cpu else 8192
    for rows in x.split(edge):
        for columns in y.split(edge):
            scores = inner_products(rows, columns)
            inner_products(scores, columns.T), inner_products(rows.T, scores.T)


def against_open_clip(device):
    from open_clip.loss import ClipLoss, SigLipLoss

    def scalar(value):
        return torch.tensor(value, device=device, requires_grad=True)

    rows = []
    for width in (128, 512):
        for pairs in (256, 8192 if device.type == "cuda" else 4096, 16384):
            inputs = views(pairs, width, device)
            # CLIP's scale starts at 14 and soon reaches 100, which needs the slower, shifted exponentials.
            clip, siglip = [*inputs, scalar(100.0)], [*inputs, scalar(10.0), scalar(-10.0)]
            calls = {
                "clip": step(ClipLoss(cache_labels=True), *clip),
                "infonce": step(OpenClipLoss("infonce"), *clip),
                "siglip": step(SigLipLoss(), *siglip),
                "pcc": step(OpenClipLoss("pcc"), *siglip),
                "products": partial(bare_products, *inputs),
            }
            times = median_seconds(calls, device, **(ONCE if pairs > 8192 and device.type == "cpu" else {}))
            cells = [milliseconds(times["clip"]), compared(times, "infonce", "clip")]
            cells += [milliseconds(times["siglip"]), compared(times, "pcc", "siglip"), milliseconds(times["products"])]
            rows.append([width, f"{pairs:,}", *cells])
    print_markdown(["D", "pairs", "ClipLoss", "infonce", "SigLipLoss", "pcc", "products alone"], rows)


def with_options(device):
    from lightly.loss import NTXentLoss

    pairs, bank = 1000, {"memory_bank_size": (16_000, 128)}
    cases = {
        "plain": (views(pairs, 128, device), {}, {}),
        "bfloat16 inputs": (views(pairs, 128, device, torch.bfloat16), {}, {}),
        "D = 2,048": (views(pairs, 2048, device), {}, {}),
        "T = 0.01": (views(pairs, 128, device), {"temperature": 0.01}, {}),
        "ids": (views(pairs, 128, device), {}, {"ids": torch.randint(pairs, (pairs,), device=device)}),
        "a bank of 16,000": (views(pairs, 128, device), bank, {}),
    }
    rows = []
    for case, (inputs, options, keys) in cases.items():
        calls = {name: step(create_loss(name, **options), *inputs, **keys) for name in list_losses()}
        calls["lightly"] = step(NTXentLoss(**options).to(device), *inputs)
        for call in list(calls.values()) * (16 if options is bank else 0):
            call()
        times = median_seconds(calls, device)
        rows.append([case, milliseconds(times["lightly"]), *(compared(times, x, "lightly") for x in list_losses())])
    print_markdown([f"{pairs:,} pairs", "lightly", *list_losses()], rows)


def against_other_hosts(device):
    from pytorch_metric_learning.losses import NTXentLoss
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def ranking(loss):
        return lambda *columns: loss.compute_loss_from_embeddings(list(columns), None)

    rows, model = [], torch.nn.Identity()
    for pairs in (64, 4096):
        columns = [*views(pairs, 384, device), views(pairs, 384, device)[0]]
        losses = {"host": MultipleNegativesRankingLoss(model), "ours": SentenceTransformersLoss(model)}
        times = median_seconds({name: step(ranking(x), *columns) for name, x in losses.items()}, device)
        case = f"sentence-transformers: {pairs:,} triplets, D = 384"
        rows.append([case, milliseconds(times["host"]), compared(times, "ours", "host")])
    for size in (64, 256):
        inputs = [views(size, 128, device)[0], torch.arange(size, device=device) // 4]
        times = median_seconds(
            {"host": step(NTXentLoss(), *inputs), "ours": step(MetricLearningLoss(), *inputs)}, device
        )
        case = f"pytorch-metric-learning: {size} rows, 4 to a class"
        rows.append([case, milliseconds(times["host"]), compared(times, "ours", "host")])
    print_markdown(["", "host", "infonce"], rows)


TABLES = {
    "lightly": against_lightly,
    "compiled": against_compiled,
    "open_clip": against_open_clip,
    "options": with_options,
    "hosts": against_other_hosts,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto", type=choose_device)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    args = parser.parse_args()
    print(f"Milliseconds, and speed relative to the peer. {describe_hardware(args.device)}\n")
    for table in args.tables:
        TABLES[table](args.device)
