import pytest
import torch
from pytorch_metric_learning.losses import CrossBatchMemory, NTXentLoss, SupConLoss
from pytorch_metric_learning.miners import BatchHardMiner, MultiSimilarityMiner, TripletMarginMiner
from pytorch_metric_learning.trainers import TwoStreamMetricLoss
from pytorch_metric_learning.utils.loss_and_miner_utils import get_all_pairs_indices
from reference import ENGINES, assert_same_value_and_gradients, engine, gradient_of, random_views

from mirepr import list_losses
from mirepr.adapters import MetricLearningLoss

LABELS = torch.tensor([0, 1, 1, 3, 1, 0, 1, 7])
both_hosts = pytest.mark.parametrize(("name", "host"), [("infonce", NTXentLoss), ("supcon", SupConLoss)])


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}])
@both_hosts
def test_it_equals_the_host_on_unbalanced_classes(name, host, options, device):
    (x,) = random_views(8, count=1, device=device)
    ours, theirs = MetricLearningLoss(name, **options), host(**options)
    assert_same_value_and_gradients(ours(x, LABELS), theirs(x, LABELS), [x])
    labels = LABELS.to(device)
    assert_same_value_and_gradients(ours(x, labels, None, x, labels), theirs(x, labels, None, x, labels), [x])


@pytest.mark.parametrize("rows", [3, 8, 11])
@both_hosts
def test_it_equals_the_host_with_reference_embeddings(name, host, rows, device):
    (x,), (references,) = random_views(8, count=1, device=device), random_views(rows, count=1, device=device)
    arguments = {"ref_emb": references, "ref_labels": torch.arange(rows) % 4}
    found, expected = MetricLearningLoss(name)(x, LABELS, **arguments), host()(x, LABELS, **arguments)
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


@pytest.mark.parametrize("labels", [LABELS, LABELS / 4 - 0.25, LABELS.double() * 1e30, (LABELS + 2**24).float()])
@both_hosts
def test_labels_may_be_floats(name, host, labels):
    (x,) = random_views(8, count=1)
    assert_same_value_and_gradients(MetricLearningLoss(name)(x, labels), host()(x, labels), [x])


def test_float_labels_match_integer_references():
    x, references = random_views(8)
    loss = MetricLearningLoss()
    assert loss(x, LABELS.float(), None, references, LABELS) == loss(x, LABELS, None, references, LABELS.clone())
    with pytest.raises(ValueError, match="NaN"):
        loss(x, LABELS / LABELS)


@both_hosts
@pytest.mark.parametrize("path", ENGINES)
def test_a_bank_equals_cross_batch_memory(name, host, path, device):
    ours, theirs = MetricLearningLoss(name, memory_bank_size=13), CrossBatchMemory(host(), 4, memory_size=13)
    for rows in (8, 3, 6, 8):
        (x,), labels = random_views(rows, count=1, device=device), torch.randint(3, (rows,))
        expected = theirs(x, labels)
        with engine(path):
            assert_same_value_and_gradients(ours(x, labels), expected, [x])


@both_hosts
@pytest.mark.parametrize("miner", [MultiSimilarityMiner(), TripletMarginMiner(0.5), BatchHardMiner()])
@pytest.mark.parametrize("with_references", [False, True])
def test_a_miners_output_is_used(name, host, miner, with_references, device):
    (x, y), labels = random_views(8, device=device), LABELS.to(device)
    references = (y[:7], labels[1:]) if with_references else ()
    arguments = (x, labels, miner(x, labels, *references), *references)
    assert_same_value_and_gradients(MetricLearningLoss(name)(*arguments), host()(*arguments), [x, y])


@pytest.mark.parametrize("name", list_losses())
def test_listing_every_pair_changes_nothing_and_listing_none_gives_zero(name):
    loss, (x,) = MetricLearningLoss(name), random_views(8, count=1)
    assert_same_value_and_gradients(loss(x, None, get_all_pairs_indices(LABELS)), loss(x, LABELS), [x])
    with pytest.warns(UserWarning, match="loss is zero"):
        value = loss(x, LABELS, [torch.empty(0, dtype=torch.long)] * 3)
    assert value == 0
    assert (gradient_of(value, [x]) == 0).all()


def test_a_miners_output_is_refused_with_a_bank():
    with pytest.raises(ValueError, match="miner"):
        MetricLearningLoss(memory_bank_size=8)(torch.randn(8, 4), LABELS, get_all_pairs_indices(LABELS))


@both_hosts
def test_the_two_stream_trainer_reaches_the_hosts_weights(name, host):
    def trained(loss):
        torch.manual_seed(0)
        trunk, data = torch.nn.Linear(4, 3), [(*torch.randn(2, 4), row % 3) for row in range(16)]
        parts = {"trunk": trunk}, {"trunk_optimizer": torch.optim.SGD(trunk.parameters(), 0.05)}
        TwoStreamMetricLoss(*parts, 8, {"metric_loss": loss}, data, dataloader_num_workers=0, data_device="cpu").train()
        return trunk.weight

    torch.testing.assert_close(trained(MetricLearningLoss(name)), trained(host()), rtol=1e-4, atol=1e-4)
