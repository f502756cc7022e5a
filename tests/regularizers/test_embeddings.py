import math

import pytest
import torch
from reference import assert_same_value_and_gradients
from torch.distributions import Normal
from torch.utils._python_dispatch import TorchDispatchMode

from mirepr.regularizers import AdversarialLoss, BarberAgakovLoss, CLUBLoss, TotalCorrelationLoss


def fitted(loss, draw, steps=300):
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(*draw(256)).backward()
        optimizer.step()
        schedule.step()
    return float(loss(*draw(20_000)).detach())


def correlated(rows, rho=0.8):
    z = torch.randn(rows, 1)
    return z, rho * z + math.sqrt(1 - rho**2) * torch.randn(rows, 1)


def noisy_bit(rows):
    bit = torch.randint(2, (rows,))
    return (bit ^ (torch.rand(rows) < 0.1))[:, None].float(), bit


def test_gaussian_total_correlation_has_the_closed_form_and_its_gradient(device):
    z = torch.cat(correlated(20_000), dim=1).double().to(device).requires_grad_()
    value = TotalCorrelationLoss()(z * torch.tensor([1e3, 1e-3], device=device))
    assert float(value.detach()) == pytest.approx(-math.log(1 - 0.8**2) / 2, abs=0.02)
    assert_same_value_and_gradients(value, -torch.corrcoef(z.T).logdet() / 2, [z], 1e-3)


@pytest.mark.parametrize(("rows", "width"), [(128, 6), (64, 32), (32, 200)])
def test_independent_columns_read_zero_at_any_size(rows, width):
    values = torch.stack([TotalCorrelationLoss()(torch.randn(rows, width)) for _ in range(100)])
    assert values.mean().abs() < 4 * values.std() / 10 < 0.5


def test_constant_and_copied_columns_keep_it_finite():
    z = torch.randn(64, 3, requires_grad=True)
    with_constant = torch.cat([z, torch.full((64, 1), 7.3)], dim=1)
    torch.testing.assert_close(TotalCorrelationLoss()(with_constant), TotalCorrelationLoss()(z))
    value = TotalCorrelationLoss()(z.repeat(1, 2))
    assert value > 10
    assert torch.autograd.grad(value, z)[0].isfinite().all()


def test_a_critic_finds_dependence_that_has_no_correlation():
    def reading(draw):
        return fitted(TotalCorrelationLoss("critic", features=2, hidden=32), lambda rows: [draw(rows)])

    def bent(rows):
        x, y = correlated(rows)
        return torch.cat([x, torch.special.ndtri(torch.erf(y.abs() / 2**0.5).clamp(1e-6, 1 - 1e-6))], dim=1)

    assert TotalCorrelationLoss()(bent(20_000)).abs() < 0.01 < 0.15 < reading(bent)
    assert reading(lambda rows: torch.cat(correlated(rows), dim=1)) == pytest.approx(0.511, abs=0.06)
    assert reading(lambda rows: torch.rand(rows, 2)) == pytest.approx(0, abs=0.02)


def test_barber_agakov_reaches_the_conditional_entropy():
    continuous, discrete = BarberAgakovLoss(1, dims=1, hidden=16), BarberAgakovLoss(1, classes=2, hidden=16)
    assert fitted(continuous, correlated) == pytest.approx(float(Normal(0.0, 0.6).entropy()), abs=0.02)
    assert fitted(discrete, noisy_bit) == pytest.approx(-0.9 * math.log(0.9) - 0.1 * math.log(0.1), abs=0.02)


def test_club_reaches_its_gaussian_closed_form():
    assert fitted(CLUBLoss(1, dims=1, hidden=16), correlated) == pytest.approx(0.8**2 / (1 - 0.8**2), rel=0.06)


@pytest.mark.parametrize("kind", [{"classes": 3}, {"dims": 2}])
def test_club_and_the_adversary_send_each_gradient_where_it_belongs(kind, device):
    z = torch.randn(6, 4, dtype=torch.float64, device=device, requires_grad=True)
    target = (torch.randn(6, 2).double() if "dims" in kind else torch.tensor([0, 1, 2, 0, 0, 1])).to(device)
    club, adversary = (loss(4, **kind).to(z) for loss in (CLUBLoss, AdversarialLoss))
    others = sum(club.log_q(z, target.roll(shift, 0)).mean() for shift in range(1, 6)) / 5
    assert_same_value_and_gradients(club(z, target), club.log_q(z, target).mean() - others, [z])
    for loss in club, adversary:
        found, expected = (
            torch.autograd.grad(x, list(loss.parameters())) for x in (loss(z, target), -loss.log_q(z, target).mean())
        )
        torch.testing.assert_close(found, expected)
    reversed_, plain = (
        torch.autograd.grad(x, z)[0] for x in (adversary(z, target, 2), adversary.log_q(z, target).mean())
    )
    torch.testing.assert_close(reversed_, 2 * plain)


def test_a_wrong_target_is_named():
    with pytest.raises(TypeError, match="whole numbers"):
        BarberAgakovLoss(2, classes=3)(torch.randn(4, 2), torch.rand(4))
    with pytest.raises(ValueError, match=r"\(4, 3\), got \(4, 2\)"):
        CLUBLoss(2, dims=3)(torch.randn(4, 2), torch.rand(4, 2))


class TF32Products(TorchDispatchMode):
    """Rounds the inputs of float32 products to ten bits, as a GPU does with TF32 switched on."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default and args[0].dtype == torch.float32:
            args = [((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for x in args]
        return function(*args, **(kwargs or {}))


def test_total_correlation_of_low_rank_features_is_right_with_tf32():
    z = (torch.randn(64, 8) @ torch.randn(8, 32)).requires_grad_()
    expected = TotalCorrelationLoss()(z.double())
    with TF32Products():
        found = TotalCorrelationLoss()(z)
        (gradient,) = torch.autograd.grad(found, z)
    assert found.dtype == torch.float32
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (gradient - torch.autograd.grad(expected, z)[0]).norm() < 0.01 * gradient.norm()
