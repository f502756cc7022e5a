"""Losses under torch.compile(fullgraph=True)."""

import copy

import pytest
import torch
from reference import assert_same_value_and_gradients, gradient_of, make_loss, random_views
from torch import nn

from mirepr import (
    BilinearCritic,
    ConcatCritic,
    InfoMaxTCLoss,
    InfoNCELoss,
    LearnedCosineCritic,
    PairLoss,
    PCCLoss,
    TotalCorrelationLoss,
    create_loss,
    list_losses,
)
from mirepr.adapters import MetricLearningLoss, OpenClipLoss, SentenceTransformersLoss
from mirepr.objectives import DV
from mirepr.pairs import precision

TRACED_OR_NOT = pytest.mark.parametrize("tile_size", [None, 3], ids=["one tile", "many tiles"])


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return []


@pytest.fixture
def compiled(graphs):
    """Compiles with a back end that runs each graph as it is, and lists it in `graphs`."""
    return lambda function: torch.compile(
        function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )


def is_opaque(graph):
    return any("loss_and_gradients" in str(node.target) for node in graph.graph.nodes)


@pytest.mark.parametrize("name", list_losses())
@TRACED_OR_NOT
def test_every_loss_compiles_once_even_on_a_temperature_schedule(name, tile_size, compiled, graphs, device):
    loss = make_loss(name, tile_size=tile_size)
    step = compiled(loss)
    for temperature in (0.5, 0.2, 0.02):
        loss.temperature, views = temperature, random_views(6, device=device)
        assert_same_value_and_gradients(step(*views), loss(*views), views)
    assert [is_opaque(graph) for graph in graphs] == [tile_size is not None]


@pytest.mark.parametrize(("name", "tile_size"), [("rje", None), ("infonce", None), ("pcc", 3)])
def test_any_batch_size_takes_one_more_graph_of_the_same_length(name, tile_size, compiled, graphs):
    loss = make_loss(name, tile_size=tile_size)
    step = compiled(loss)
    for rows in (5, 6, 7, 11):
        views = random_views(rows)
        assert_same_value_and_gradients(step(*views), loss(*views), views)
    assert len(graphs) == 2
    assert tile_size is None or max(len(graph.graph.nodes) for graph in graphs) < 15


def test_one_tile_has_a_second_derivative_and_more_tiles_say_that_they_have_none(compiled):
    def curvature(loss):
        (first,) = torch.autograd.grad(loss(*views), views[0], create_graph=True)
        return gradient_of(first.square().sum(), views)

    views = random_views(6)
    torch.testing.assert_close(curvature(compiled(PCCLoss())), curvature(PCCLoss()))
    with pytest.raises(RuntimeError, match="no second derivative"):
        curvature(compiled(PCCLoss(tile_size=3)))


KEYS = torch.tensor([0, 1, 1, 3, 1, 0])
BILINEAR = BilinearCritic(4).double()
CALLS = {
    "ids and labels": (PCCLoss, lambda loss, x, y, z, s: loss(x, y, z, ids=KEYS.roll(1), labels=KEYS)),
    "hard negatives": (InfoNCELoss, lambda loss, x, y, z, s: loss.one_way(x, y, z[:2], ids=KEYS)),
    "learned": (lambda **o: PCCLoss(critic=LearnedCosineCritic(bias=-2), **o), lambda loss, x, y, z, s: loss(x, y)),
    "network": (lambda **o: PCCLoss(critic=ConcatCritic(4, hidden=8), **o), lambda loss, x, y, z, s: loss(x, y)),
    "critic of one call": (
        lambda **o: InfoNCELoss(negatives="cross", **o),
        lambda loss, x, y, z, s: loss(x, y, critic=BILINEAR),
    ),
    "ClipLoss": (OpenClipLoss, lambda loss, x, y, z, s: loss(x, y, s.exp(), output_dict=True)["contrastive_loss"]),
    "SigLipLoss": (lambda **o: OpenClipLoss("pcc", **o), lambda loss, x, y, z, s: loss(x, y, 2.0, -s)),
    "metric learning": (lambda **o: MetricLearningLoss("supcon", **o), lambda loss, x, y, z, s: loss(x, KEYS / 2)),
    "sentence-transformers": (
        lambda **o: SentenceTransformersLoss(passing_model(), **o),
        lambda loss, *columns: loss([{"input_ids": KEYS[:, None] + i, "embedding": columns[i]} for i in range(3)]),
    ),
}


def passing_model():
    return type("Model", (nn.Module,), {"forward": lambda _, column: {"sentence_embedding": column["embedding"]}})()


@pytest.mark.parametrize("case", CALLS)
@TRACED_OR_NOT
def test_every_kind_of_call_compiles(case, tile_size, compiled, graphs):
    (build, call), scalar = CALLS[case], torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    loss, inputs = copy.deepcopy(build(tile_size=tile_size)).double(), [*random_views(6, count=3), scalar]
    found = compiled(lambda *inputs: call(loss, *inputs))(*inputs)
    assert_same_value_and_gradients(found, call(loss, *inputs), [*inputs, *loss.parameters(), BILINEAR.weight])
    assert [is_opaque(graph) for graph in graphs] == [tile_size is not None]


def test_a_bank_fills_with_no_recompiling_and_rests_without_gradients(graphs):
    plain, ours = InfoNCELoss(memory_bank_size=10), InfoNCELoss(memory_bank_size=10)
    step = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for index in range(4):
        views = random_views(4)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = step(*views)
        assert_same_value_and_gradients(found, plain(*views), views)
    with torch.no_grad():
        assert step(*views[::-1]) == plain(*views[::-1])
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@TRACED_OR_NOT
def test_two_losses_of_one_class_do_not_share_a_graph(tile_size, compiled):
    views = random_views(6)
    for alpha in (0.0, 0.5):
        loss = create_loss("drfc", alpha=alpha, tile_size=tile_size)
        assert_same_value_and_gradients(compiled(loss)(*views), loss(*views), views)


def test_the_regularizers_compile(compiled):
    def step(x):
        return infomax(lambda rows: rows[:, :2], x) + total_correlation(x)

    infomax, total_correlation = InfoMaxTCLoss(perturbation=torch.tanh), TotalCorrelationLoss()
    (x,), values = random_views(12, count=1), []
    for function in compiled(step), step:
        torch.manual_seed(0)
        values.append(function(x))
    assert_same_value_and_gradients(*values, [x])


def test_a_batch_of_one_warns(compiled):
    with pytest.warns(UserWarning, match="no negatives"):
        assert compiled(InfoNCELoss())(*random_views(1)) == 0


def test_an_objectives_own_tensor_gets_its_gradient_or_an_error(compiled):
    class Weighted(DV):
        def loss(self, pairs):
            return super().loss(pairs) * weight

    weight = torch.tensor(2.0, requires_grad=True)
    with pytest.raises(ValueError, match="as a parameter"):
        compiled(PairLoss(Weighted(), tile_size=3))(*random_views(6))


@pytest.mark.parametrize(("tile_size", "full_precision"), [(None, False), (None, True), (3, False)])
def test_autocast_means_the_same(tile_size, full_precision, graphs, monkeypatch):
    monkeypatch.setattr(precision, "CPU_HAS_BFLOAT16", True)
    loss, views = InfoNCELoss(tile_size=tile_size, full_precision=full_precision), random_views(6, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = torch.compile(loss, fullgraph=True, backend="aot_eager")(*views), loss(*views)
    assert_same_value_and_gradients(found, expected, views, 1e-6)


def test_inductor_gives_the_same_step(graphs, device):
    def step(x, y):
        return small(x[:4], y[:4]) + large(x, y)

    small, large, views = InfoNCELoss(), PCCLoss(tile_size=3), random_views(6, dtype=torch.float32, device=device)
    found = torch.compile(step, fullgraph=True)(*views)
    expected = step(*views)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, views)], [expected, *torch.autograd.grad(expected, views)]
    )
