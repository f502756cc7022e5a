"""Run by test_distributed.py. Each argument is a group of ranks, as the numbers of rows that they hold."""

import copy
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from reference import VARIANTS, make_loss
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mirepr import BilinearCritic, ConcatCritic, GradientCache, InfoNCELoss, LearnedCosineCritic
from mirepr.adapters import OpenClipLoss, SentenceTransformersLoss
from mirepr.pairs import sweeps
from mirepr.training.loop.processes import joined_processes

# For each case: the loss's options, and its call on three views and a key per row.
CASES = {
    "all": (dict, lambda loss, z, _: loss(*z[:2])),
    "cross": (lambda: {"negatives": "cross", "temperature": 0.02}, lambda loss, z, _: loss(*z[:2])),
    "ids": (dict, lambda loss, z, keys: loss(*z[:2], ids=keys)),
    "cross labels": (lambda: {"negatives": "cross"}, lambda loss, z, keys: loss(*z[:2], labels=keys)),
    "three views": (lambda: {"negatives": "cross"}, lambda loss, z, _: loss(*z)),
    "one view": (dict, lambda loss, z, keys: loss(z[0], labels=keys)),
    "hard negatives": (dict, lambda loss, z, _: loss.one_way(*z)),
    "bank": (lambda: {"memory_bank_size": 4}, lambda loss, z, keys: loss(*z[:2], ids=keys) + loss(*z[1:], ids=keys)),
    "labelled bank": (lambda: {"memory_bank_size": 14}, lambda loss, z, keys: sum(loss(x, labels=keys) for x in z[:2])),
    "learned": (lambda: {"critic": LearnedCosineCritic(bias=-2)}, lambda loss, z, _: loss(*z[:2])),
    "concatenated": (lambda: {"critic": ConcatCritic(3, hidden=4)}, lambda loss, z, _: loss(*z[:2])),
}


class Model(nn.Module):
    def __init__(self, loss, call):
        super().__init__()
        self.encoder, self.loss, self.call = nn.Linear(5, 3), loss, call

    def forward(self, views, keys):
        return self.call(self.loss, self.encoder(views), keys)


def assert_agree(found, expected, model, alone, case):
    found.backward()
    expected.backward()
    ours, theirs = (
        [value, *(x.grad for x in each.parameters())] for value, each in ((found, model), (expected, alone))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-8, msg=lambda text: f"{case}: {text}")


def check_losses(views, keys, own):
    for variant in VARIANTS:
        for case, (options, call) in CASES.items():
            alone = Model(make_loss(variant, tile_size=3, **options()), call).double()
            model = copy.deepcopy(alone)
            model.loss.gather_distributed = True
            wrapped = DistributedDataParallel(model)
            assert_agree(wrapped(views[:, own], keys[own]), alone(views, keys), model, alone, f"{variant}, {case}")
        found = make_loss(variant, gather_distributed=True).estimate(*views[:2, own], ids=keys[own])
        assert abs(found.mi - make_loss(variant).estimate(*views[:2], ids=keys).mi) < 1e-9


def check_open_clip_gathers_by_default(views, own):
    for name in ("infonce", "pcc"):
        alone = Model(None, lambda _, z, __: z).double()
        alone.scale, alone.bias = nn.Parameter(torch.tensor(2.0).double()), nn.Parameter(torch.tensor(-1.0).double())
        model = copy.deepcopy(alone)
        wrapped = DistributedDataParallel(model)
        found = OpenClipLoss(name)(*wrapped(views[:2, own], None), model.scale.exp(), model.bias)
        expected = OpenClipLoss(name, gather_distributed=False)(*alone(views[:2], None), alone.scale.exp(), alone.bias)
        assert_agree(found, expected, model, alone, f"open_clip {name}")


def check_gradient_cache(views, own):
    alone = nn.Linear(5, 3).double()
    alone.register_buffer("synchronised", torch.zeros(1))  # DDP broadcasts it in each forward pass that it sees
    model = copy.deepcopy(alone)
    cache = GradientCache(DistributedDataParallel(model), InfoNCELoss(gather_distributed=True), chunk_size=2)
    for _ in range(2):
        assert_agree(cache(*views[:2, own]), InfoNCELoss()(*alone(views[:2])), model, alone, "gradient cache")


class TextModel(nn.Embedding):
    def forward(self, column):
        return {"sentence_embedding": super().forward(column["input_ids"]).mean(1)}


def check_sentence_transformers(rows, own):
    """Two of three tokens make a text, so many are duplicates. The critic starts differently on each rank."""
    tokens, guide = torch.randint(3, (3, rows, 2)), TextModel(3, 4).double()
    for options in ({}, {"guide": guide, "margin": 0.01}, {"mini_batch_size": 2}):
        alone = SentenceTransformersLoss(TextModel(3, 3), critic=BilinearCritic(3), **options).double()
        alone._critic_is_in_step = True  # it stands for a single process
        loss = copy.deepcopy(alone)
        loss.loss.gather_distributed, loss._critic_is_in_step = True, False
        loss.loss.critic.weight.data += dist.get_rank()
        loss.model = DistributedDataParallel(loss.model)
        found, expected = loss({"input_ids": x[own]} for x in tokens), alone({"input_ids": x} for x in tokens)
        assert_agree(found, expected, loss, alone, f"sentence-transformers with {list(options)}")


def check_second_derivatives(views, own):
    def curvature(rows, gather):
        x, y = (view[rows].requires_grad_() for view in views[:2].clone())
        loss = make_loss("pcc", gather_distributed=gather)(x, y) / (dist.get_world_size() if gather else 1)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad((first * views[2, rows]).sum(), [x, y])

    torch.testing.assert_close(curvature(own, True), [x[own] for x in curvature(slice(None), False)])


def check_compiled(views, own):
    alone = Model(make_loss("pcc"), lambda loss, z, _: loss(*z[:2])).double()
    model = copy.deepcopy(alone)
    model.loss.gather_distributed = True
    model.loss.compile(fullgraph=True, backend="eager")
    wrapped = DistributedDataParallel(model)
    assert_agree(wrapped(views[:, own], None), alone(views, None), model, alone, "compiled")


def check_each_rank_scores_its_own_rows(views, own):
    with mock.patch.object(sweeps, "inner_products", wraps=sweeps.inner_products) as products:
        InfoNCELoss(gather_distributed=True, negatives="cross")(*views[:2, own])
    scored = sum(len(call.args[0]) * len(call.args[1]) for call in products.call_args_list)
    assert scored == (own.stop - own.start) * views.shape[1]


def check_everything(sizes):
    rank = dist.get_rank()
    torch.manual_seed(0)
    views, keys = torch.randn(3, sum(sizes), 5, dtype=torch.float64), torch.arange(sum(sizes)) % 3
    own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    check_losses(views, keys, own)
    check_open_clip_gathers_by_default(views, own)
    check_gradient_cache(views, own)
    check_sentence_transformers(sum(sizes), own)
    check_second_derivatives(views, own)
    check_compiled(views, own)
    check_each_rank_scores_its_own_rows(views, own)
    dist.barrier()


def run_rank(rank, sizes, port):
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": len(sizes),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})  # as torchrun sets them
    with joined_processes("cpu"):
        check_everything(sizes)
    # A gloo thread that outlives its group can abort the process as Python exits.
    assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
    print("all cases agree", flush=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


if __name__ == "__main__":
    # Forked ranks share this process's imports, the compiler's too, which take longer than the checks.
    torch.compile(make_loss("pcc", tile_size=1), backend="eager")(*torch.ones(2, 2, 1))
    for group in sys.argv[1:]:
        sizes = [int(size) for size in group.split(",")]
        method = "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
        torch.multiprocessing.start_processes(run_rank, (sizes, free_port()), len(sizes), start_method=method)
