import copy
import math

import pytest
import torch
from reference import assert_same_value_and_gradients, mean
from torch import exp, log, sigmoid

from mirepr import DotCritic, NeuralEstimator, SeparableCritic
from mirepr.estimation.distributions import correlated_gaussians
from mirepr.estimation.neural import READOUTS
from mirepr.objectives.registry import ESTIMATOR_NAMES


def by_the_papers(method, f, log_a, settings):
    """The objective and its read-out, from a dense matrix of scores whose diagonal matches."""
    n, k = len(f), len(f) - 1
    rows = [(f[i, i], [f[i, j] for j in range(n) if j != i]) for i in range(n)]

    def e_p(function=lambda s: s):
        return mean([function(own) for own, _ in rows])

    def e_q(function=exp):
        return mean([function(s) for _, others in rows for s in others])

    def leaving_one_out(own, others):
        return [exp(own) + sum(exp(s) for s in others[:j] + others[j + 1 :]) for j in range(k)]

    dv = e_p() - log(e_q())
    if method in ("dv", "mine"):
        return dv, dv
    if method == "smile":
        js = e_p(lambda s: log(sigmoid(s))) + e_q(lambda s: log(1 - sigmoid(s)))
        return js, e_p() - log(e_q(lambda s: exp(s.clamp(-settings["tau"], settings["tau"]))))
    if method == "dm1":
        return e_p() - (e_q() - 1), e_p()
    if method == "dm2":
        return e_p() - settings["eta"] * log(e_q()) ** 2, dv
    if method == "rpc":
        alpha, beta, gamma = settings.values()
        value = e_p(lambda s: s - beta / 2 * s**2) - e_q(lambda s: alpha * s + gamma / 2 * s**2)
        return value, e_p(lambda s: log((gamma * s + alpha) / (1 - beta * s)))
    if method == "infonce-anchor":
        both = rows + [(f[j, j], [f[i, j] for i in range(n) if i != j]) for j in range(n)]
        matched = mean([mean([log(exp(own) / (1 + s)) for s in leaving_one_out(own, others)]) for own, others in both])
        return (k * matched + mean([-log(1 + sum(map(exp, others))) for _, others in both])) / (k + 1), e_p()
    if method == "nwj":
        return (e_p() - e_q(lambda s: exp(s - 1)),) * 2
    alpha, terms = settings.get("alpha", 0), []
    for (own, others), learned in zip(rows, (1 - alpha) * exp(log_a), strict=True):
        under_p = mean([own - log(alpha * s / k + learned) for s in leaving_one_out(own, others)])
        others = mean(list(map(exp, others)))
        terms.append(1 + under_p - others / (alpha * others + learned))
    return (mean(terms),) * 2


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((name, {}) for name in ("dv", "mine", "nwj", "tuba", "dm1", "infonce-anchor")),
        ("smile", {"tau": 0.3}),
        ("dm2", {"eta": 0.7}),
        ("rpc", {"alpha": 4.0, "beta": 0.05, "gamma": 0.8}),
        ("interpolated", {"alpha": 0.3}),
    ],
)
def test_objectives_and_read_outs_equal_the_papers_loops(method, settings, device):
    x, y = (torch.randn(6, 3, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))
    estimator = NeuralEstimator(method, 3, 3, critic=DotCritic(0.5), **settings).to(x)
    log_a = estimator.baseline(x) if estimator.baseline else None
    objective, readout = by_the_papers(method, 0.5 * x @ y.T + estimator.bias, log_a, settings)
    assert_same_value_and_gradients(estimator(x, y), -objective, [x, y, *estimator.parameters()])
    assert estimator.estimate(x, y).mi == pytest.approx(float(readout.detach()))


def test_mine_divides_its_gradient_by_a_moving_average():
    estimator = NeuralEstimator("mine", 3, 3, critic=DotCritic(), momentum=0.8).double()
    batches = torch.randn(2, 2, 5, 3, dtype=torch.float64, requires_grad=True)
    first, second = ((x @ y.T).exp()[~torch.eye(5, dtype=torch.bool)].mean() for x, y in batches)
    estimator(*batches[0])
    surrogate = second / (0.8 * first + 0.2 * second).detach() - (batches[1, 0] * batches[1, 1]).sum(1).mean()
    torch.testing.assert_close(*(torch.autograd.grad(x, batches) for x in (estimator(*batches[1]), surrogate)))


@pytest.mark.parametrize("method", ESTIMATOR_NAMES)
def test_every_objective_learns_a_gaussians_information(method):
    known = correlated_gaussians(2, 0.5)
    x, y = map(torch.from_numpy, known.sample(300 * 64 + 1500))
    estimator = NeuralEstimator(method, 2, 2, critic=SeparableCritic(2, hidden=32, out=8))
    optimizer = torch.optim.Adam(estimator.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
    for batch in zip(x[1500:].split(64), y[1500:].split(64), strict=True):
        optimizer.zero_grad()
        estimator(*batch).backward()
        optimizer.step()
        schedule.step()
    # Least squares fits small ratios badly, and their logarithms are large.
    tolerance = 0.2 if method in ("drfc", "rpc") else 0.1
    assert estimator.estimate(x[:1500], y[:1500]).mi == pytest.approx(known.mi, abs=tolerance)
    assert estimator.estimate(x[:1500], y[:1500], readout="calibrated").mi == pytest.approx(known.mi, abs=tolerance)


@pytest.mark.parametrize("readout", READOUTS)
def test_every_read_out_of_the_true_pmi_gives_the_truth(readout):
    x, y = (torch.from_numpy(z).double() for z in correlated_gaussians(1, -math.log(0.64) / 2).sample(3000))
    left = torch.cat([0.6 / 0.64 * x, -0.36 / 1.28 * x**2 - math.log(0.8), torch.ones_like(x)], dim=1)
    right = torch.cat([y, torch.ones_like(y), -0.36 / 1.28 * y**2], dim=1)
    estimator = NeuralEstimator("js", 3, 3, critic=DotCritic(), readout=readout)
    assert estimator.estimate(left, right).mi == pytest.approx(-math.log(0.8), abs=0.035)


@pytest.mark.parametrize("method", ESTIMATOR_NAMES)
def test_autocast_changes_nothing(method, device):
    x, y = torch.randn(2, 16, 4, device=device).bfloat16()
    plain = NeuralEstimator(method, 4, 4).to(device)

    def results(estimator, x, y):
        loss = estimator(x, y)
        return [loss, estimator.estimate(x, y).mi, estimator.estimate(x, y, readout="dv").mi, estimator.pmi(x, y)]

    with torch.autocast(x.device.type, torch.bfloat16):
        mixed = results(copy.deepcopy(plain), x, y)
    torch.testing.assert_close(mixed, results(plain, x.float(), y.float()))
    mixed[0].backward()
