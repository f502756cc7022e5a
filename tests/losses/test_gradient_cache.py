import copy
import math
import weakref

import pytest
import torch
from reference import VARIANTS, make_loss
from torch import nn

from mirepr import GradientCache, InfoNCELoss
from mirepr.losses.gradient_cache import encode_in_chunks


def make_encoder(norm=nn.BatchNorm1d):
    return nn.Sequential(nn.Linear(5, 16), norm(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 4)).double()


def chunks_seen(encoder, rows, inputs, chunk_size):
    """The row numbers in each chunk that the encoder is given."""
    seen = []
    encoder.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][:, 0].long().tolist()))
    numbered = torch.arange(rows, dtype=torch.float64)[:, None].expand(rows, 5)
    GradientCache(encoder, lambda *_: None, chunk_size)(*[numbered] * inputs)
    return seen


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("towers", [1, 2])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_it_equals_one_backward_pass_over_the_same_chunks(variant, towers, norm, device):
    plain = nn.ModuleList(make_encoder(norm) for _ in range(towers)).to(device)
    cached, inputs = copy.deepcopy(plain), torch.randn(2, 4, 5, dtype=torch.float64, device=device)

    chunks = chunks_seen(make_encoder(norm), rows=4, inputs=2, chunk_size=2)
    assert chunks[:2] == [[0, 1], [2, 3]]
    assert (chunks[2:] == chunks[:2]) == (norm is nn.LayerNorm)

    torch.manual_seed(1)
    embeddings = []
    for index, (x, (first, second)) in enumerate(zip(inputs, [chunks[:2], chunks[2:]], strict=True)):
        encoder = plain[index % towers]
        embeddings.append(torch.cat([encoder(x[first]), encoder(x[second])])[torch.tensor(first + second).argsort()])
    expected = make_loss(variant)(*embeddings, ids=[0, 1, 2, 0])
    expected.backward()
    next_draw = torch.rand(1, device=device)

    torch.manual_seed(1)
    found = GradientCache(cached, make_loss(variant), chunk_size=2)(*inputs, ids=[0, 1, 2, 0])
    found.backward()
    assert found == expected
    assert torch.rand(1, device=device) == next_draw
    torch.testing.assert_close(gradients(cached), gradients(plain))
    torch.testing.assert_close(cached.state_dict(), plain.state_dict())  # BatchNorm saw each chunk once


def test_it_holds_one_chunks_activations():
    def saved_bytes(step):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            step()
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}.values())

    encoder, x, loss = (
        nn.Sequential(nn.Linear(2, 500), nn.ReLU(), nn.Linear(500, 2)),
        torch.randn(256, 2),
        InfoNCELoss(),
    )
    whole = saved_bytes(lambda: loss(encoder(x), encoder(x)))
    assert saved_bytes(lambda: GradientCache(encoder, loss, 16)(x, x)) < whole / 15


def test_it_takes_dicts_and_autocast(device):
    class Tower(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"] * batch["mask"] * batch["gain"])

    plain = Tower(5, 4).to(device)
    cached = copy.deepcopy(plain)
    a, b = ({"x": torch.randn(7, 5, device=device), "mask": torch.rand(7, 1, device=device), "gain": 2} for _ in "ab")
    with torch.autocast(device.type, torch.bfloat16):
        values = InfoNCELoss()(plain(a), plain(b)), GradientCache(cached, InfoNCELoss(), 3)(a, b)
    sum(values).backward()
    torch.testing.assert_close(gradients(cached), gradients(plain), rtol=0.03, atol=0.01)


def test_batchnorm_is_never_left_a_single_row():
    x = torch.randn(9, 5, dtype=torch.float64)
    assert GradientCache(make_encoder(), InfoNCELoss(), 4)(x, x).isfinite()


def test_batchnorms_statistics_do_not_give_pairs_away():
    chunks = chunks_seen(make_encoder(), rows=64, inputs=3, chunk_size=8)
    assert {len(set(first) & set(later)) for first in chunks[:8] for later in chunks[8:]} == {1}
    assert max(len(set(second) & set(third)) for second in chunks[8:16] for third in chunks[16:]) < 5

    class OnlyStatistics(nn.BatchNorm1d):
        """Says nothing of a row, and everything of its chunk."""

        def forward(self, x):
            return (x - super().forward(x) * x.std(0, correction=0)).round(decimals=3)

    x = torch.randn(64, 32)
    assert GradientCache(OnlyStatistics(32), InfoNCELoss(0.1, negatives="cross"), 8)(x, x) > math.log(64)


def test_dealt_chunks_keep_their_memory_format():
    encoder, images = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten()), torch.randn(8, 4, 4, 3).permute(0, 3, 1, 2)
    formats = []
    encoder.register_forward_pre_hook(
        lambda _, x: formats.append(x[0].is_contiguous(memory_format=torch.channels_last))
    )
    GradientCache(encoder, InfoNCELoss(), 4)(images, images)
    assert formats == [True] * 4


def test_second_derivatives_and_a_second_backward_pass_are_right():
    def curvature(encoder, value):
        (first,) = torch.autograd.grad(value, encoder[0].weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), encoder[0].weight)

    encoder, (x, y) = make_encoder().eval(), torch.randn(2, 6, 5, dtype=torch.float64)
    found, expected = GradientCache(encoder, InfoNCELoss(), 2)(x, y), InfoNCELoss()(encoder(x), encoder(y))
    torch.testing.assert_close(curvature(encoder, found), curvature(encoder, expected))


def test_no_chunks_activations_outlive_it_through_a_view_or_a_dict():
    activations = []

    class Tower(nn.Linear):
        def forward(self, batch):
            assert all(earlier() is None for earlier in activations)
            batch["tokens"] = super().forward(batch["x"])
            activations.append(weakref.ref(batch["tokens"]))
            return batch["tokens"][:, 0]

    encode_in_chunks([Tower(5, 4)], [{"x": torch.randn(6, 3, 5)}], 2)
    assert len(activations) == 3


@pytest.mark.parametrize("autocast", [False, True])
def test_keeping_no_graph_changes_nothing(autocast, device):
    def step(encoder, lean):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            value = InfoNCELoss()(*encode_in_chunks([encoder], inputs, 4, lean=lean))
        value.backward()
        return value, gradients(encoder)[1:], encoder.state_dict(), torch.rand(1, device=device)

    encoder, inputs = make_encoder().float().to(device), list(torch.randn(2, 14, 5, device=device))
    encoder.unused = nn.Parameter(torch.ones(1, device=device))
    other, tolerance = copy.deepcopy(encoder), 0.02 if autocast else 1e-6  # the sums are in another order
    torch.testing.assert_close(step(encoder, True), step(other, False), rtol=0, atol=tolerance)
    assert encoder.unused.grad is None
