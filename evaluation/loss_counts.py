"""The operations that a loss dispatches, and the bytes that they read and write, in one forward and backward pass.

These are counts, not times. They are taken on the meta device, which runs the code that a GPU would and holds no
values. Inputs are in bfloat16. The meta device has no autocast, so its rules for a GPU are applied here by hand.
The last column is mirepr with no autocast, or with full_precision=True.

    python evaluation/loss_counts.py
"""

from contextlib import nullcontext
from unittest import mock

import torch
from reporting import print_markdown
from torch.fx.experimental import _config as meta_config
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mirepr import create_loss, list_losses
from mirepr.adapters import OpenClipLoss, SentenceTransformersLoss


class Counter(TorchDispatchMode):
    """Views are free. Every other operation reads all of its inputs and writes all of its outputs."""

    def __init__(self):
        super().__init__()
        self.operations, self.bytes = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.operations.append(function)
            tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
            self.bytes += sum(x.numel() * x.element_size() for x in tensors)
        return result


class AsUnderAutocast(TorchFunctionMode):
    """Autocast's rules on a GPU, for the functions that the hosts call."""

    IN_HALF = ("mm", "matmul", "__matmul__", "einsum")
    IN_FLOAT32 = ("cross_entropy", "logsumexp", "normalize")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.IN_HALF + self.IN_FLOAT32:
            dtype = torch.bfloat16 if function.__name__ in self.IN_HALF else torch.float32
            args = [x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args]
        return function(*args, **(kwargs or {}))


def count(loss, inputs, mode=None):
    # lightly indexes by a mask that leaves out the diagonal. With no values, it counts as keeping every cell.
    with meta_config.patch(meta_nonzero_assume_all_nonzero=True), Counter() as counter:
        with mode or nullcontext():
            value = loss(*inputs)
        torch.autograd.grad(value, [x for x in inputs if x.requires_grad])
    return counter


def embeddings(count, width):
    shape = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    return lambda pairs: [torch.empty(pairs, width, **shape) for _ in range(count)]


def with_scalars(count):
    return lambda pairs: [
        *embeddings(2, 512)(pairs),
        *(torch.empty((), device="meta", requires_grad=True) for _ in range(count)),
    ]


def on_columns(loss):
    return lambda *columns: loss.compute_loss_from_embeddings(list(columns), None)


class Lookup(torch.nn.Module):
    """Stands for a text model, and costs nothing."""

    def forward(self, column):
        return {"sentence_embedding": column["embedding"]}


def on_tokens(loss):
    return lambda *columns: loss(
        [{"embedding": z, "input_ids": z.new_empty(len(z), 32, dtype=torch.long)} for z in columns]
    )


def comparisons():
    """For each host: its name, its loss, its inputs for a number of pairs, and what takes its place."""
    from lightly.loss import NTXentLoss
    from open_clip.loss import ClipLoss, SigLipLoss
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    losses = {name: create_loss(name) for name in list_losses()}
    yield "lightly's NTXentLoss", NTXentLoss(), embeddings(2, 128), losses
    yield "ClipLoss", ClipLoss(), with_scalars(1), {'OpenClipLoss("infonce")': OpenClipLoss("infonce")}
    yield "SigLipLoss", SigLipLoss(), with_scalars(2), {'OpenClipLoss("pcc")': OpenClipLoss("pcc")}
    model = Lookup()
    adapter = SentenceTransformersLoss(model)
    ours = {"SentenceTransformersLoss": on_columns(adapter), "the same, masking duplicates": on_tokens(adapter)}
    host = on_columns(MultipleNegativesRankingLoss(model))
    yield "MultipleNegativesRankingLoss, pairs", host, embeddings(2, 512), ours
    yield "MultipleNegativesRankingLoss, triplets", host, embeddings(3, 512), ours


def counts(loss, inputs, mode):
    small, large = count(loss, inputs(256), mode), count(loss, inputs(8192), mode)
    return [len(small.operations), len(large.operations), f"{large.bytes / 1e9:.1f}"]


def main():
    rows, in_half = [], mock.patch("mirepr.losses.base.autocast_half", return_value=torch.bfloat16)
    for host_name, host, inputs, ours in comparisons():
        rows.append([f"**{host_name}**", *counts(host, inputs, AsUnderAutocast()), ""])
        rows += [[name, *counts(x, inputs, in_half), counts(x, inputs, None)[-1]] for name, x in ours.items()]
    print_markdown(["", "operations at 256 pairs", "at 8,192", "GB at 8,192", "GB with float32 products"], rows)


if __name__ == "__main__":
    main()
