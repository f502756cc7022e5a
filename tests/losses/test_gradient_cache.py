import copy

import pytest
import torch
from reference import VARIANTS, make_loss
from torch import nn

from mirepr import GradientCache, InfoNCELoss


def make_encoder():
    return nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 4)).double()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("towers", [1, 2])
def test_it_equals_one_backward_pass_over_the_same_chunks(variant, towers, device):
    plain = nn.ModuleList(make_encoder() for _ in range(towers)).to(device)
    cached, inputs = copy.deepcopy(plain), torch.randn(2, 4, 5, dtype=torch.float64, device=device)

    torch.manual_seed(1)
    embeddings = [torch.cat([plain[i % towers](chunk) for chunk in x.split(2)]) for i, x in enumerate(inputs)]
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
