import math

import pytest
import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss
from reference import (
    VARIANTS,
    assert_same_value_and_gradients,
    cosine,
    make_loss,
    random_views,
    reference_loss,
    score_queries,
)
from safetensors.torch import load, save

from mirepr import InfoNCELoss


def held(loss):
    return loss.state_dict()["memory_bank.features"]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("size", [4, (4, 3)])
def test_a_bank_scores_its_newest_rows_and_no_others(variant, size, device):
    loss, seen, steps = make_loss(variant, memory_bank_size=size), [], []
    for rows in (3, 3, 5, 1):
        x, y = random_views(rows, 3, device=device)
        if seen:
            expected = reference_loss(
                loss, score_queries(x, y, cosine(loss.temperature), lambda _, bank=seen[-4:]: bank)
            )
        else:
            expected = make_loss(variant)(x, y)
        steps.append((loss(x, y), expected, [x, y]))
        seen += y.detach()
        assert torch.equal(held(loss), torch.stack(seen[-4:]))
    for step in steps:  # after the bank has moved on
        assert_same_value_and_gradients(*step)


def test_a_full_bank_equals_lightly(device):
    ours, theirs = InfoNCELoss(0.1, (16, 8)), NTXentLoss(0.1, (16, 8)).to(device)
    for step in range(6):
        views = random_views(8, 8, dtype=torch.float32, device=device)
        found, expected = ours(*views), theirs(*views)
        if step >= 2:
            assert_same_value_and_gradients(found, expected, views, 1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_bank_respects_ids(variant, device):
    loss, (x, y, first, second) = make_loss(variant, memory_bank_size=6), random_views(3, count=4, device=device)
    loss(first, first)
    loss(second, second, ids=[0, 1, 2])
    ids = [2, 9, 0]

    def negatives(i):
        return [*first.detach(), *(row for key, row in enumerate(second.detach()) if key != ids[i])]

    expected = reference_loss(loss, score_queries(x, y, cosine(loss.temperature), negatives))
    assert_same_value_and_gradients(loss(x, y, ids=ids), expected, [x, y])


def test_a_bank_holds_no_negative_with_the_anchors_label():
    loss, (x, y) = InfoNCELoss(1.0, memory_bank_size=3), random_views(3)
    loss(x, y, labels=[5, 5, 6])
    scores = F.normalize(x[:1]) @ F.normalize(torch.stack([x[1], y[2]])).T
    assert loss(x[:1], x[1:2], labels=[5]).item() == pytest.approx(F.cross_entropy(scores, torch.tensor([0])).item())


def test_a_saved_bank_goes_on_where_it_was():
    loss, restored = InfoNCELoss(memory_bank_size=5), InfoNCELoss(memory_bank_size=5)
    loss(*random_views(3), ids=[0, 1, 2])
    restored.load_state_dict(load(save(loss.state_dict())))
    for _ in range(3):
        views = random_views(3)
        assert restored(*views, ids=[2, 3, 4]) == loss(*views, ids=[2, 3, 4])


def test_a_lightly_checkpoint_loads():
    loss = InfoNCELoss(memory_bank_size=(8, 4))
    loss(*random_views(3))
    loss.load_state_dict(NTXentLoss(memory_bank_size=(8, 4)).state_dict())
    assert held(loss).shape == (0, 4)


def test_a_bank_stays_still_outside_training():
    loss = InfoNCELoss(memory_bank_size=8)
    loss(*random_views(3))
    before = held(loss)
    loss.eval()(*random_views(3))
    with torch.no_grad():
        loss.train()(*random_views(3))
    assert torch.equal(held(loss), before)


def test_a_nan_step_does_not_spoil_later_ones(device):
    loss, (x, y) = InfoNCELoss(memory_bank_size=8), random_views(3, device=device)
    assert loss(x, y * math.nan).isnan()
    assert loss(x, y).isfinite()


def test_a_wrong_width_or_number_of_views_is_named():
    loss = InfoNCELoss(memory_bank_size=(8, 5))
    with pytest.raises(ValueError, match=r"width 5, got \(3, 4\)"):
        loss(*random_views(3))
    with pytest.raises(ValueError, match="two views"):
        loss(*random_views(3, 5, count=3))
