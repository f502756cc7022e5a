"""What the engine promises to an objective of the user's own, and objectives whose exponentials can overflow."""

import math

import pytest
import torch
import torch.nn.functional as F
from reference import ENGINES, assert_every_engine_gives, assert_same_value_and_gradients, engine, random_views

from mirepr import ConcatCritic, DotCritic, PairLoss, PCCLoss
from mirepr.objectives import Objective
from mirepr.objectives.registry import ESTIMATOR_NAMES, objective_factory
from mirepr.pairs import Pairs
from mirepr.pairs.layouts import Pairing
from mirepr.pairs.rows import Rows


def loss_of(function, **options):
    custom = type("Custom", (Objective,), {"loss": lambda _, pairs: function(pairs), "estimate": None})
    return PairLoss(custom(), **{"temperature": 1.0, "negatives": "cross", **options})


def negative_scores(x, y):
    return (F.normalize(x) @ F.normalize(y).T)[~torch.eye(len(x), dtype=torch.bool)]


def test_a_captured_tensor_gets_its_gradient_or_an_error():
    (x, y), gain = random_views(6), torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    expected = (gain * negative_scores(x, y)).sin().mean()
    captured = loss_of(lambda pairs: pairs.marginal.mean(lambda f: (gain * f).sin()))
    assert_same_value_and_gradients(captured(x, y), expected, [x, y, gain])
    with engine("tiles"), pytest.raises(ValueError, match="pass that tensor as an argument"):
        captured(x, y)
    passed = loss_of(lambda pairs: pairs.marginal.mean(lambda f, gain: (gain * f).sin(), gain))
    assert_every_engine_gives(lambda: passed(x, y), expected, [x, y, gain])


@pytest.mark.parametrize("temperature", [1.0, 0.02])
def test_moments_of_any_powers_in_any_order(temperature):
    powers, (x, y) = (3, 0.5, 2), random_views(6)
    scores = negative_scores(x, y) / temperature
    expected = sum(place * (power * scores).exp().mean().log() for place, power in enumerate(powers, 1))

    def weighted(pairs):
        return sum(place * each for place, each in enumerate(pairs.marginal.log_mean_exp(*powers), 1))

    assert_every_engine_gives(lambda: loss_of(weighted, temperature=temperature)(x, y), expected, [x, y])


def test_a_sum_under_no_grad_does_not_cost_a_later_one_its_gradient():
    def twice(pairs):
        with torch.no_grad():
            pairs.marginal.log_mean_exp(1)
        return pairs.marginal.log_mean_exp(1)[0]

    x, y = random_views(6)
    assert_every_engine_gives(lambda: loss_of(twice)(x, y), negative_scores(x, y).exp().mean().log(), [x, y])


@pytest.mark.parametrize("path", ENGINES)
def test_mapped_pairs_include_the_bias_and_the_offset(path):
    x, y = random_views(6)
    expected = (2 * x @ y.T + 0.75).tanh()
    with engine(path), torch.no_grad():
        pairs = Pairing(DotCritic(2.0, 1.0)).between(Rows(x), Rows(y)).shifted(torch.tensor(-0.25)).mapped(torch.tanh)
        found = pairs.joint.mean(), pairs.marginal.mean()
    torch.testing.assert_close(found, (expected.diagonal().mean(), expected[~torch.eye(6, dtype=torch.bool)].mean()))


def test_a_function_with_no_slope_adds_no_gradient():
    x, y = random_views(6)
    loss = loss_of(lambda pairs: pairs.marginal.mean(lambda f: (f > 0).double()) + pairs.marginal.mean())
    scores = negative_scores(x, y)
    assert_every_engine_gives(lambda: loss(x, y), (scores > 0).double().mean() + scores.mean(), [x, y])


def test_a_scoring_network_has_right_second_derivatives():
    def curvature():
        first = torch.autograd.grad(loss(x, y), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs, materialize_grads=True)

    loss, (x, y) = PCCLoss(critic=ConcatCritic(4, hidden=8)).double(), random_views(6)
    inputs = [x, y, *loss.parameters()]
    expected = curvature()
    with engine("tiles", edge=9):
        torch.testing.assert_close(curvature(), expected)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize("score", [89.0, -89.0, 1000.0])
@pytest.mark.parametrize("path", ENGINES[::2])
def test_every_objective_stays_finite_at_extreme_scores(name, score, path):
    objective, x = objective_factory(name)(), torch.ones(5, 1, requires_grad=True)
    with engine(path):
        pairs = Pairing(DotCritic(score)).one_way(Rows(x), Rows(x))
        pairs = Pairs(pairs.joint, pairs.marginal, torch.zeros(5))
        value = objective.loss(pairs)
        assert value.isfinite()
        (gradient,) = torch.autograd.grad(value, x)
        assert gradient.isfinite().all()
        assert name not in ("nwj", "tuba", "dm1") or score < 0 or (gradient > 0).all()  # which lowers the scores
        with torch.no_grad():
            assert math.isfinite(objective.estimate(pairs).mi)
