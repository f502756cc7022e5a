import math

import pytest
import torch
from reference import VARIANTS, assert_same_value_and_gradients, make_loss, random_views, reference_loss, score_views

from mirepr import BilinearCritic, ConcatCritic, InfoNCELoss, LearnedCosineCritic, SeparableCritic, create_loss


def concatenated(critic, x, y):
    left, right = critic.first_layer
    return critic.scorer.layers(torch.cat([left.weight, right.weight], 1) @ torch.cat([x, y]) + left.bias)[0]


CRITICS = {
    "temperature and bias": (
        lambda: LearnedCosineCritic(0.3, bias=-1),
        lambda critic, x, y: torch.cosine_similarity(x, y, dim=0) * critic.log_scale.exp() + critic.bias,
    ),
    "bilinear": (lambda: BilinearCritic(3), lambda critic, x, y: x @ critic.weight @ y),
    "separable": (lambda: SeparableCritic(3, hidden=8), lambda c, x, y: c.towers[0](x) @ c.towers[1](y)),
    "concatenated": (lambda: ConcatCritic(3, hidden=8), concatenated),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", CRITICS)
def test_a_learned_critic_equals_its_formula(variant, kind, device):
    make, formula = CRITICS[kind]
    critic, views = make().to(device, torch.float64), random_views(5, 3, device=device)
    loss = make_loss(variant, critic=critic, tile_size=2)
    anchors = score_views(views, lambda x, y: formula(critic, x, y), loss.negatives)
    expected = reference_loss(loss, anchors, has_bias=critic.bias is not None)
    found = loss(*views)
    assert_same_value_and_gradients(found, expected, [*views, *loss.parameters()])
    found.backward()
    assert all(parameter.grad is not None for parameter in critic.parameters())  # as DDP needs


@pytest.mark.parametrize("make", [BilinearCritic, SeparableCritic, ConcatCritic])
@pytest.mark.parametrize("name", ["infonce", "pcc"])
def test_a_learned_critic_finds_the_mi_between_sides_of_different_widths(make, name):
    def sample(rows):
        x = torch.randn(rows, 3)
        return x, 0.7 * x[:, :2] + math.sqrt(0.51) * torch.randn(rows, 2)

    loss = create_loss(name, critic=make(3, 2) if make is BilinearCritic else make(3, 2, hidden=24))
    optimizer = torch.optim.Adam(loss.parameters(), lr=0.01)
    for _ in range(200):
        optimizer.zero_grad()
        loss(*sample(64)).backward()
        optimizer.step()
    truth = -math.log(0.51)
    # A bilinear score lacks the quadratic terms of the true one.
    assert (0.4 if make is BilinearCritic else 0.85) * truth < loss.estimate(*sample(1000)).mi < 1.15 * truth


def test_misuse_is_named():
    with pytest.raises(ValueError, match='negatives="cross"'):
        InfoNCELoss(critic=BilinearCritic(4), negatives="all")(*random_views(3))
    with pytest.raises(ValueError, match=r"5 features for y, got shape \(3, 4\)"):
        InfoNCELoss(critic=ConcatCritic(4, 5))(*random_views(3))
