"""Graph replay for small batches, and fused steps for large ones."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from reference import VARIANTS, assert_same_value_and_gradients, make_loss, random_views

from mirepr import InfoNCELoss, PCCLoss
from mirepr.adapters import OpenClipLoss
from mirepr.losses import replay
from mirepr.pairs import grid, kernels

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _no_recorded_graphs(monkeypatch):
    monkeypatch.setattr(replay, "_graphs", {})
    monkeypatch.setattr(replay, "_call_counts", {})


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("variant", "temperature", "negatives", "key"),
    [("pcc", 0.2, "all", "ids"), ("rje", 0.02, "cross", None), ("infonce", 0.2, "all", "labels")],
)
def test_fused_steps_equal_plain_ones(variant, temperature, negatives, key, device, monkeypatch):
    loss = make_loss(variant, temperature=temperature, negatives=negatives, tile_size=32)
    views, keys = random_views(64, device=device), {key: torch.arange(64) % 9} if key else {}
    expected = loss(*views, **keys)
    expected_gradients = torch.autograd.grad(expected, views)

    torch.compiler.reset()
    monkeypatch.setattr(grid.Grid, "is_fused", True)
    monkeypatch.setattr(
        grid,
        "fused",
        partial(torch.compile, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"),
    )
    found = loss(*views, **keys)
    torch.testing.assert_close([found, *torch.autograd.grad(found, views)], [expected, *expected_gradients])


def test_a_step_that_cannot_be_compiled_runs_as_it_is(monkeypatch):
    pytest.importorskip("triton")

    def no_compiler(*_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    with pytest.warns(UserWarning, match="will be slower"):
        assert kernels.fused(lambda x: x + 1)(torch.ones(1)) == 2


@needs_cuda
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("key", [None, "ids", "labels"])
def test_replays_follow_their_inputs_and_never_wait(variant, key):
    loss, steps = make_loss(variant), []
    for _ in range(7):
        views, keys = random_views(20, device="cuda"), {key: torch.randint(9, (20,), device="cuda")} if key else {}
        with never_waiting():
            found = loss(*views, **keys) * 3
            torch.autograd.grad(found, views, retain_graph=True)
        steps.append((found, loss(*(x.cpu() for x in views), **keys) * 3, views))
    assert len(replay._graphs) == 1
    for step in steps:  # after later replays have written over the graph's memory
        assert_same_value_and_gradients(*step)


@needs_cuda
@pytest.mark.parametrize("name", ["infonce", "pcc"])
def test_replays_follow_a_learned_scale_and_bias(name):
    loss = OpenClipLoss(name)
    for step in range(7):
        scale, bias = (
            torch.tensor(x, dtype=torch.float64, device="cuda", requires_grad=True) for x in (1.0 + step, -0.5 * step)
        )
        inputs = [*random_views(20, device="cuda"), scale, bias]
        assert_same_value_and_gradients(loss(*inputs), loss(*(x.cpu() for x in inputs)), inputs)
    assert len(replay._graphs) == 1


@needs_cuda
def test_replays_follow_the_temperature():
    loss, views = InfoNCELoss(), random_views(20, device="cuda")
    for loss.temperature in [0.5] * 5 + [0.1] * 5:
        assert_same_value_and_gradients(loss(*views), loss(*(x.cpu() for x in views)), views)


@needs_cuda
def test_a_bank_never_waits():
    loss, views = PCCLoss(memory_bank_size=32), random_views(20, device="cuda")
    with never_waiting():
        for _ in range(3):
            loss(*views, ids=list(range(20))).backward()
    assert loss.memory_bank.rows.size == 32
