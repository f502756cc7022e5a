import itertools
import math

import pytest
import torch

from mirepr import ConcatCritic, L1Critic, LogCritic, create_loss, list_losses
from mirepr.regularizers import OneChange, SparseChangeLoss


@pytest.mark.parametrize("name", list_losses())
@pytest.mark.parametrize(("critic", "shape"), [(L1Critic(0.7), lambda x: x), (LogCritic(0.7, features=3), torch.log1p)])
def test_a_sparse_critic_gives_any_loss_its_formulas_scores_in_any_tiles(name, critic, shape):
    class Plain(torch.nn.Module):
        floats_per_pair = 1

        def forward(self, x, y):
            return -0.7 * sum(shape((x[..., i] - y[..., i]).abs()) for i in range(3))

    plain = ConcatCritic(3)
    plain.scorer, plain.embed = Plain(), lambda z, side: z
    views = torch.randn(2, 11, 3, dtype=torch.float64, requires_grad=True)
    expected = create_loss(name, critic=plain)(*views)
    for tile_size in (None, 4):
        found = create_loss(name, critic=critic, negatives="cross", tile_size=tile_size)(*views)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x, views, retain_graph=True) for x in (found, expected)))


def test_the_loss_and_its_gradient_equal_a_plain_loop():
    rows, width = 7, 3
    loss = SparseChangeLoss(width, tc_weight=0.4, latent_cost=0.2).double()
    gains = torch.nn.init.normal_(loss.critic.scorer.log_gains, std=0.3)
    x, y = views = torch.randn(2, rows, 1, dtype=torch.float64) + 0.3 * torch.randn(2, rows, width, requires_grad=True)

    def distance(a, b, i):
        return loss.critic.scorer.weight * gains[i].exp() * (x[a, i] - y[b, i]).abs().log1p()

    def score(a, b):
        return -sum(distance(a, b, i) for i in range(width))

    def mean(values):
        return torch.stack(list(values)).mean()

    def agreement(a, *latents):
        return mean(math.prod((-distance(a, b, i)).exp() for i in latents) for b in range(rows) if b != a)

    contrast = mean(
        sum((score(a, b) if forward else score(b, a)).exp() for b in range(rows)).log() - score(a, a)
        for a in range(rows)
        for forward in (True, False)
    )
    tc = sum(
        (mean(agreement(a, i, j) for a in range(rows)) / mean(agreement(a, i) * agreement(a, j) for a in range(rows)))
        .log()
        .clamp_min(0)
        for i, j in itertools.combinations(range(width), 2)
    )
    others = list(itertools.permutations(range(rows), 2))
    cost = sum((mean(distance(a, b, i) for a, b in others) / 0.2).log1p() for i in range(width))
    found, expected = loss(x, y), contrast + 0.4 * tc + 0.2 * cost
    assert tc > 0
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z, [views, gains], retain_graph=True) for z in (found, expected)))


def test_each_made_change_alters_one_thing():
    images = torch.tensor([0.1, 0.2, 0.4])[:, None, None].repeat(64, 1, 32, 32)
    images[:, :, 12:18, 14:20] = torch.tensor([0.9, 0.5, 0.2])[:, None, None]

    def facts(batch):
        mass = (batch - batch[:, :, :1, :1]).norm(dim=1)
        places = torch.arange(32.0)
        area = mass.sum((1, 2))
        x, y = mass.sum(1) @ places / area, mass.sum(2) @ places / area
        return torch.stack([x, y, 10 * (area / mass.amax((1, 2))).log()], dim=1)

    for name, expected in {"across": [0], "down": [1], "zoom": [2], "turn": [], "hue": []}.items():
        changed = OneChange([name])(images)
        assert not torch.allclose(changed, images, atol=0.1)
        assert ((facts(changed) - facts(images)).abs().mean(0) > 0.5).nonzero()[:, 0].tolist() == expected
    is_recoloured = ((changed - images).abs().amax(1) > 1e-4)[:, [0, 14], [0, 16]]
    assert is_recoloured.any(0).all()
    assert not is_recoloured.all(1).any()
