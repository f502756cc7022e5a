import pytest
import torch
from pytorch_metric_learning.losses import NTXentLoss
from pytorch_metric_learning.miners import MultiSimilarityMiner
from reference import assert_same_value_and_gradients, random_views

from mirepr import list_losses
from mirepr.adapters import MetricLearningLoss

LABELS = torch.tensor([0, 1, 1, 3, 1, 0, 1, 7])


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}])
def test_it_equals_the_host_on_unbalanced_classes(options, device):
    (x,) = random_views(8, count=1, device=device)
    ours, theirs = MetricLearningLoss(**options), NTXentLoss(**options)
    assert_same_value_and_gradients(ours(x, LABELS), theirs(x, LABELS), [x])
    labels = LABELS.to(device)
    assert_same_value_and_gradients(ours(x, labels, None, x, labels), theirs(x, labels, None, x, labels), [x])


@pytest.mark.parametrize("rows", [3, 8, 11])
def test_it_equals_the_host_with_reference_embeddings(rows, device):
    (x,), (references,) = random_views(8, count=1, device=device), random_views(rows, count=1, device=device)
    arguments = {"ref_emb": references, "ref_labels": torch.arange(rows) % 4}
    found, expected = MetricLearningLoss()(x, LABELS, **arguments), NTXentLoss()(x, LABELS, **arguments)
    assert_same_value_and_gradients(found, expected, [x, references])


@pytest.mark.parametrize("name", list_losses())
def test_every_loss_draws_classes_together(name):
    x, labels, loss = torch.randn(24, 8, requires_grad=True), torch.arange(24) % 4, MetricLearningLoss(name)
    optimizer = torch.optim.Adam([x], lr=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        loss(x, labels).backward()
        optimizer.step()
    nearest = torch.cosine_similarity(x[:, None], x[None], dim=-1).fill_diagonal_(-2).argmax(1)
    assert torch.equal(labels[nearest], labels)


def test_a_miners_output_is_refused():
    x = torch.randn(8, 4)
    with pytest.raises(ValueError, match="miner"):
        MetricLearningLoss()(x, LABELS, MultiSimilarityMiner()(x, LABELS))
