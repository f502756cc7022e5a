"""Read-outs to mutual information, against closed forms."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import VARIANTS, make_loss, random_views

from mirepr import DotCritic, DRFCLoss, InfoNCELoss, JSLoss, PCCLoss, RJELoss, create_loss

CORRELATION = 0.6
GAUSSIAN_MI = -math.log(1 - CORRELATION**2) / 2


def gaussian_features(rows=6000):
    """Features of correlated Gaussians whose inner product is their pointwise mutual information."""
    x = torch.randn(rows, dtype=torch.float64)
    y = CORRELATION * x + math.sqrt(1 - CORRELATION**2) * torch.randn_like(x)
    weight, one = CORRELATION / (1 - CORRELATION**2), torch.ones_like(x)
    left = torch.stack([weight * x, GAUSSIAN_MI - weight * CORRELATION / 2 * x**2, one], 1)
    return left, torch.stack([y, one, -weight * CORRELATION / 2 * y**2], 1)


@pytest.mark.parametrize(("name", "options"), [("infonce", {}), ("pcc", {}), ("js", {}), ("rje", {"k": 8})])
def test_the_true_critic_reads_the_true_mi(name, options):
    estimate = create_loss(name, critic=DotCritic(), **options).estimate(*gaussian_features())
    assert estimate.mi == pytest.approx(GAUSSIAN_MI, abs=0.025)
    assert estimate.is_lower_bound == (name in ("infonce", "js"))


@pytest.mark.parametrize("alpha", [0, 0.1])
def test_drfc_inverts_its_ratio(alpha):
    """Four equally likely symbols, copied: p / q is 4 on a match, and the MI is log 4."""
    symbols = torch.eye(4).repeat(5, 1)
    best_score = 4 / (4 * alpha + 1 - alpha)
    estimate = DRFCLoss(1 / best_score, alpha=alpha).estimate(symbols, symbols)
    assert estimate.mi == pytest.approx(math.log(4))
    assert estimate.ceiling == pytest.approx(math.log(4))


def test_infonce_reports_its_ceiling(device):
    rows = torch.eye(8, device=device)
    estimate = InfoNCELoss(0.01).estimate(rows, rows)
    assert (estimate.mi, estimate.ceiling) == pytest.approx((math.log(8), math.log(8)))
    with_ids = InfoNCELoss(0.01).estimate(rows, rows, ids=[0, 0, 0, 0, 1, 2, 3, 4])
    assert with_ids.ceiling == pytest.approx((math.log(5) + math.log(8)) / 2)


@pytest.mark.parametrize("loss", [InfoNCELoss(), PCCLoss(), JSLoss(), RJELoss(), RJELoss(form="b")], ids=repr)
def test_a_collapsed_encoder_reads_no_information(loss):
    assert loss.estimate(torch.ones(16, 4), torch.ones(16, 4)).mi <= 1e-5


def donsker_varadhan(x, y, temperature):
    scores = torch.cosine_similarity(x[:, None], y[None], dim=-1).detach() / temperature
    return float(scores.diag().mean() - scores[~torch.eye(len(x), dtype=bool)].exp().mean().log())


@given(st.sampled_from("ab"), st.floats(0.01, 2), st.floats(-2, 8), st.floats(1.1, 10), st.integers(0, 99))
def test_rje_never_reads_above_donsker_varadhan(form, temperature, k, c, seed):
    torch.manual_seed(seed)
    x, y = random_views(12)
    assert RJELoss(temperature, form=form, k=k, c=c).estimate(x, y).mi <= donsker_varadhan(x, y, temperature) + 1e-9


@pytest.mark.parametrize("temperature", [1, 0.02])
def test_rjes_gap_follows_k_whatever_rho_is(temperature):
    x, y = random_views(64, dtype=torch.float32)
    gap = donsker_varadhan(x, y, temperature) - RJELoss(temperature, k=5).estimate(x, y).mi
    assert gap == pytest.approx(4.83 * math.exp(-5), rel=0.02)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_estimate_uses_cross_negatives_and_changes_nothing(variant, device):
    loss, views = make_loss(variant, memory_bank_size=8), random_views(6, device=device)
    loss(*views)
    before = loss.state_dict()
    assert loss.estimate(*views) == make_loss(variant, negatives="cross").estimate(*views)
    torch.testing.assert_close(loss.state_dict(), before)
    with pytest.raises(ValueError, match="two rows with different ids"):
        loss.estimate(*views, ids=[0] * 6)
