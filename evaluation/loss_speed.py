"""Forward and backward time of the losses and adapters, beside their peers in the same run.

python evaluation/loss_speed.py [--device cuda] [--tables lightly autocast ...]
"""

import argparse
import itertools
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from reporting import describe_hardware, median_seconds, print_markdown

from mirepr import create_loss, list_losses
from mirepr.adapters import MetricLearningLoss, OpenClipLoss, SentenceTransformersLoss
from mirepr.hardware import choose_device, choose_precision
from mirepr.pairs.rows import Rows


def views(pairs, width, device, dtype=torch.float32):
    """Unit rows whose pairs agree about as well as they do in training."""
    shared = torch.randn(pairs, width, device=device)
    return [F.normalize(shared + torch.randn_like(shared)).to(dtype).requires_grad_() for _ in range(2)]


def step(loss, *inputs, half=None, **options):
    leaves = [x for x in inputs if x.requires_grad]

    def forward_and_backward():
        with torch.autocast(inputs[0].device.type, half) if half else nullcontext():
            value = loss(*inputs, **options)
        return torch.autograd.grad(value, leaves)

    return forward_and_backward


def sizes(args, on_cpu, on_gpu=None):
    return [16] if args.tiny else on_cpu if on_gpu is None or args.device.type == "cpu" else on_gpu


def timed(args, calls):
    return median_seconds(
        calls, args.device, rounds=1 if args.tiny else args.rounds, seconds_each=0 if args.tiny else 0.05
    )


def compiled(loss, args, **options):
    return torch.compile(loss, dynamic=False, fullgraph=True, **({"backend": "eager"} if args.tiny else options))


def half_precision(device):
    return torch.float16 if choose_precision("auto", device) == "16" else torch.bfloat16


def compared(times, name, peer):
    return f"{milliseconds(times[name])} ({times[peer] / times[name]:.1f}×)"


def milliseconds(seconds):
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def against_lightly(args):
    from lightly.loss import NTXentLoss

    losses, rows = {name: create_loss(name) for name in list_losses()}, []
    for pairs in sizes(args, (32, 250, 256, 1100, 4096), (256, 8192)):
        inputs = views(pairs, 128, args.device)
        times = timed(args, {name: step(x, *inputs) for name, x in {"lightly": NTXentLoss(), **losses}.items()})
        rows.append([f"{pairs:,}", milliseconds(times["lightly"]), *(compared(times, x, "lightly") for x in losses)])
    print_markdown(["pairs", "lightly", *losses], rows)


def dense_infonce(x, y):
    z = F.normalize(torch.cat([x, y]))
    scores = (z @ z.T / 0.5).masked_fill(torch.eye(len(z), dtype=torch.bool, device=z.device), -torch.inf)
    return F.cross_entropy(scores, torch.arange(len(z), device=z.device).roll(len(x)))


def against_compiled(args):
    rows = []
    for pairs in sizes(args, (256, 4096)):
        torch.compiler.reset()
        inputs, ours = views(pairs, 128, args.device), create_loss("infonce")
        losses = {
            "dense": dense_infonce,
            "peer": compiled(dense_infonce, args),
            "ours": ours,
            "both": compiled(ours, args),
        }
        torch.testing.assert_close(losses["peer"](*inputs), losses["both"](*inputs))
        times = timed(args, {name: step(loss, *inputs) for name, loss in losses.items()})
        cells = [milliseconds(times["dense"]), milliseconds(times["peer"])]
        rows.append([f"{pairs:,}", *cells, compared(times, "ours", "peer"), compared(times, "both", "peer")])
    print_markdown(["pairs", "dense", "dense, compiled", "infonce", "infonce, compiled"], rows)


def open_clip_forms(pairs, width, device):
    """The host's loss, our name for it, and its inputs. CLIP's scale soon reaches 100, which is the slower case."""
    from open_clip.loss import ClipLoss, SigLipLoss

    for host, name, scalars in (ClipLoss(cache_labels=True), "infonce", [100.0]), (SigLipLoss(), "pcc", [10.0, -10.0]):
        yield (
            host,
            name,
            [*views(pairs, width, device), *(torch.tensor(x, device=device).requires_grad_() for x in scalars)],
        )


def open_clip_under_autocast(args):
    rows, half = [], half_precision(args.device)
    all_pairs = sizes(args, (256, 1024, 4096), (256, 8192))
    for width, pairs in itertools.product((512, 768), all_pairs):
        torch.compiler.reset()
        rows.append([width, f"{pairs:,}"])
        for host, name, inputs in open_clip_forms(pairs, width, args.device):
            losses = {"host": host, "ours": OpenClipLoss(name)}
            if pairs == all_pairs[-1]:
                losses["compiled"] = compiled(host, args)
            times = timed(args, {key: step(loss, *inputs, half=half) for key, loss in losses.items()})
            rows[-1] += [milliseconds(times["host"]), compared(times, "ours", "host")]
            if "compiled" in times:
                rows[-1].append(f"{milliseconds(times['compiled'])} ({times['compiled'] / times['ours']:.1f}×)")
            else:
                rows[-1].append("")
    print_markdown(
        ["D", "pairs", "ClipLoss", "infonce", "ClipLoss, compiled", "SigLipLoss", "pcc", "SigLipLoss, compiled"], rows
    )


def open_clip_in_float32(args):
    rows = []
    for width, pairs in itertools.product((128, 512), sizes(args, (256, 4096), (256, 8192))):
        rows.append([width, f"{pairs:,}"])
        for host, name, inputs in open_clip_forms(pairs, width, args.device):
            times = timed(args, {"host": step(host, *inputs), "ours": step(OpenClipLoss(name), *inputs)})
            rows[-1] += [milliseconds(times["host"]), compared(times, "ours", "host")]
    print_markdown(["D", "pairs", "ClipLoss", "infonce", "SigLipLoss", "pcc"], rows)


def fused_by_the_compiler(args):
    """What a GPU would gain from fused kernels, with the batch as one tile, and from replaying them as a CUDA graph."""
    rows, half = [], half_precision(args.device)
    for pairs in sizes(args, (256,), (256, 8192)):
        for host, name, inputs in open_clip_forms(pairs, 512, args.device):
            torch.compiler.reset()
            losses = {
                "host": host,
                "eager": OpenClipLoss(name),
                "fused": compiled(OpenClipLoss(name, tile_size=pairs), args),
                "replayed": compiled(OpenClipLoss(name, tile_size=pairs), args, mode="reduce-overhead"),
            }
            times = timed(args, {key: step(loss, *inputs, half=half) for key, loss in losses.items()})
            ours = [compared(times, key, "host") for key in ("eager", "fused", "replayed")]
            rows.append([type(host).__name__, f"{pairs:,}", milliseconds(times["host"]), *ours])
    print_markdown(["D = 512", "pairs", "host", "eager", "fused", "fused and replayed"], rows)


def with_options(args):
    from lightly.loss import NTXentLoss

    (pairs,), device, names = sizes(args, (1000,)), args.device, ("infonce", "pcc", "drfc", "rje", "js")
    bank = {"memory_bank_size": (16 * pairs, 128)}
    cases = {
        "plain": (views(pairs, 128, device), {}, {}),
        "autocast": (views(pairs, 128, device, half_precision(device)), {}, {}),
        "D = 2,048": (views(pairs, 2048, device), {}, {}),
        "T = 0.01": (views(pairs, 128, device), {"temperature": 0.01}, {}),
        "ids": (views(pairs, 128, device), {}, {"ids": torch.randint(pairs, (pairs,), device=device)}),
        f"a bank of {16 * pairs:,}": (views(pairs, 128, device), bank, {}),
    }
    rows = []
    for case, (inputs, options, keys) in cases.items():
        half = half_precision(device) if case == "autocast" else None
        losses = {name: create_loss(name, **options) for name in names}
        for loss in losses.values() if options is bank else ():
            loss.memory_bank.push(Rows(torch.randn(16 * pairs, 128, device=device)))
        calls = {name: step(loss, *inputs, half=half, **keys) for name, loss in losses.items()}
        times = timed(args, {**calls, "lightly": step(NTXentLoss(**options).to(device), *inputs, half=half)})
        rows.append([case, milliseconds(times["lightly"]), *(compared(times, x, "lightly") for x in names)])
    print_markdown([f"{pairs:,} pairs", "lightly", *names], rows)


def against_other_hosts(args):
    from lightly.loss import DCLLoss
    from pytorch_metric_learning.losses import NTXentLoss, SupConLoss
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def ranking(loss):
        return lambda *columns: loss.compute_loss_from_embeddings(list(columns), None)

    def add_row(case, host, ours, inputs):
        times = timed(args, {"host": step(host, *inputs), "ours": step(ours, *inputs)})
        rows.append([case, milliseconds(times["host"]), compared(times, "ours", "host")])

    rows, model, device = [], torch.nn.Identity(), args.device
    for size in sizes(args, (64, 4096)):
        losses = map(ranking, (MultipleNegativesRankingLoss(model), SentenceTransformersLoss(model)))
        columns = [*views(size, 384, device), views(size, 384, device)[0]]
        add_row(f"`MultipleNegativesRankingLoss`: {size:,} triplets, D = 384", *losses, columns)
    for host, name, all_sizes in (NTXentLoss(), "infonce", (64, 256)), (SupConLoss(), "supcon", (256, 2048)):
        for size in sizes(args, all_sizes):
            inputs = [views(size, 128, device)[0], torch.arange(size, device=device) // 4]
            case = f"pytorch-metric-learning's `{type(host).__name__}`: {size:,} rows, 4 to a class"
            add_row(case, host, MetricLearningLoss(name), inputs)
    for size in sizes(args, (256, 2048)):
        add_row(f"lightly's `DCLLoss`: {size:,} pairs", DCLLoss(), create_loss("dcl"), views(size, 128, device))
    print_markdown(["", "host", "mirepr"], rows)


TABLES = {
    "lightly": against_lightly,
    "autocast": open_clip_under_autocast,
    "float32": open_clip_in_float32,
    "compiled": against_compiled,
    "options": with_options,
    "hosts": against_other_hosts,
    "fused": fused_by_the_compiler,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto", type=choose_device)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=[name for name in TABLES if name != "fused"])
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each method takes")
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs, at a tiny size")
    args = parser.parse_args()
    print(f"Milliseconds, and mirepr's speed relative to the peer. {describe_hardware(args.device)}\n")
    for table in args.tables:
        TABLES[table](args)
