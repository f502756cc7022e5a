import math

import pytest
import torch
from reference import assert_same_value_and_gradients
from torch import nn
from torch.distributions import Normal

from mirepr.regularizers import (
    AffineWarp,
    Constraint,
    InfoMaxTCLoss,
    MarginalLowerBound,
    PixelNoise,
    batch_lower_bound,
    bottleneck_penalty,
    leave_one_out_upper_bound,
    smoothness_penalty,
    total_correlation_bound,
)


def channel(rows, latents, std, correlation=0.0):
    """Means of unit variance with this correlation, and noise of this SD."""
    means = correlation**0.5 * torch.randn(rows, 1) + (1 - correlation) ** 0.5 * torch.randn(rows, latents)
    posterior = Normal(means, torch.full_like(means, std))
    return posterior, posterior.sample()


def test_the_bounds_equal_dense_loops_in_value_and_gradient(device):
    inputs = [torch.randn(7, 3, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2)]
    posterior = Normal(inputs[0], (inputs[1] / 3).exp())
    codes = posterior.rsample()

    def ratio(latents, leave_out):
        def density(i, j):
            return Normal(posterior.loc[j], posterior.scale[j]).log_prob(codes[i])[latents].sum().exp()

        means = [sum(density(i, j) for j in range(7) if j != i or not leave_out) / (7 - leave_out) for i in range(7)]
        return sum((density(i, i) / means[i]).log() for i in range(7)) / 7

    lower, each = ratio([0, 1, 2], False), sum(ratio([latent], True) for latent in range(3))
    assert_same_value_and_gradients(batch_lower_bound(posterior, codes), lower, inputs)
    assert_same_value_and_gradients(leave_one_out_upper_bound(posterior, codes), ratio([0, 1, 2], True), inputs)
    assert_same_value_and_gradients(total_correlation_bound(posterior, codes), each - lower, inputs)


def test_the_bounds_enclose_a_gaussian_channels_information_and_total_correlation():
    posterior, codes = channel(4000, 3, std=1, correlation=0.7)
    log_det = float(torch.logdet(torch.full((3, 3), 0.7) + 1.3 * torch.eye(3)))
    lower, upper = batch_lower_bound(posterior, codes), leave_one_out_upper_bound(posterior, codes)
    assert log_det / 2 - 0.05 < lower < upper < log_det / 2 + 0.05
    each = leave_one_out_upper_bound(posterior, codes, each_latent=True)
    assert each.tolist() == pytest.approx([math.log(2) / 2] * 3, abs=0.04)
    assert float(total_correlation_bound(posterior, codes)) == pytest.approx((3 * math.log(2) - log_det) / 2, abs=0.03)


def test_identical_posteriors_have_no_total_correlation():
    posterior = Normal(torch.zeros(8, 10), torch.ones(8, 10))
    assert total_correlation_bound(posterior, posterior.sample()).abs() < 1e-6


def test_the_learned_marginal_passes_the_batchs_cap():
    bound, truth = MarginalLowerBound(4, hidden=32), 2 * math.log(1 + 1 / 0.25**2)
    optimizer = torch.optim.Adam(bound.parameters(), 3e-3)
    for _ in range(200):
        optimizer.zero_grad()
        (-bound(*channel(64, 4, std=0.25))).backward()
        optimizer.step()
    assert batch_lower_bound(*channel(64, 4, std=0.25)) <= math.log(64) < truth - 1
    with torch.no_grad():
        assert float(sum(bound(*channel(64, 4, std=0.25)) for _ in range(200)) / 200) == pytest.approx(truth, abs=0.3)


def test_the_penalties_equal_the_gaussian_divergence():
    posterior, other = Normal(torch.ones(5, 2), torch.full((5, 2), 0.5)), Normal(torch.zeros(5, 2), 2.0)
    assert float(smoothness_penalty(posterior, other)) == pytest.approx(2 * (math.log(4) + 1.25 / 8 - 0.5))
    assert float(bottleneck_penalty(posterior)) == pytest.approx(2 * (math.log(2) + 1.25 / 2 - 0.5))


def test_the_whole_loss_on_a_linear_encoder_has_its_closed_form(device):
    loss = InfoMaxTCLoss(2, 3, perturbation=PixelNoise(0.5)).to(device)
    value = loss(lambda x: x.repeat(1, 2), torch.randn(4000, 1, device=device))
    information, tc, smoothness = math.log(3) / 2, math.log(2) - math.log(3) / 2, 0.25
    assert [float(x) for x in loss.terms.values()] == pytest.approx([information, tc, smoothness], abs=0.03)
    assert float(value) == pytest.approx(2 * tc + 3 * smoothness - information, abs=0.1)


@pytest.mark.parametrize("budget", [0.05, 0.4])
def test_a_multiplier_brings_the_penalty_to_its_budget(budget):
    encoder, seen = nn.Linear(2, 2), []
    loss = InfoMaxTCLoss(0, smoothness_budget=budget, perturbation=PixelNoise(0.3))
    optimizer = torch.optim.Adam(encoder.parameters(), 0.05)
    for _ in range(500):
        optimizer.zero_grad()
        loss(encoder, torch.randn(64, 2)).backward()
        optimizer.step()
        seen.append(float(loss.terms["smoothness"]))
    assert sum(seen[-200:]) / 200 == pytest.approx(budget, rel=0.15)


def test_a_multiplier_rests_in_eval_mode_and_is_saved():
    constraint = Constraint(1, budget=0.1)
    constraint(torch.tensor(5.0))
    assert (weight := float(constraint.state_dict()["weight"])) > 1
    constraint.eval()(torch.tensor(5.0))
    assert constraint.weight == weight


def test_a_warp_turns_an_image_about_its_subject_and_shifts_it_as_told():
    images = torch.full((2000, 1, 32, 32), 0.2)
    images[:, :, 8:12, 14:24] = 1
    before = images.clone()

    def centres(warp):
        mass = warp(images)[:, 0] - 0.2
        return torch.stack([mass.sum(d) @ torch.arange(32.0) for d in (1, 2)]) / mass.sum((1, 2))

    turned, shifted = centres(AffineWarp(0, 1, 0, 0)), centres(AffineWarp(0.1, 0, 0, 0))
    assert (turned - torch.tensor([[18.5], [9.5]])).abs().max() < 0.1
    assert shifted.std(1).tolist() == pytest.approx([1.6, 1.6], rel=0.1)
    assert torch.equal(images, before)


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match="PixelNoise takes any shape"):
        InfoMaxTCLoss()(nn.Identity(), torch.randn(4, 3))
    with pytest.raises(ValueError, match=r"\(4, 3\) and \(5, 3\)"):
        batch_lower_bound(channel(4, 3, 1)[0], torch.randn(5, 3))
