"""Known values, and agreement with lightly."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss
from reference import assert_same_value_and_gradients, random_views

from mirepr import DotCritic, DRFCLoss, InfoNCELoss, PCCLoss, RJELoss, create_loss
from mirepr.pairs import softplus

A, B = torch.tensor([[1.0, 0], [0, 1], [1, 1]]), torch.tensor([[1, 0.5], [-1, 1], [0, 2]])


def test_the_hosts_values():
    siglip = PCCLoss(critic=DotCritic(2, torch.tensor(-1.0)))
    assert InfoNCELoss()(A, B) == pytest.approx(1.227805, abs=1e-6)
    assert InfoNCELoss(negatives="cross")(A, B) == pytest.approx(0.793943, abs=1e-6)
    assert InfoNCELoss().one_way(A, B) == pytest.approx(0.820751, abs=1e-6)
    assert siglip(F.normalize(A), F.normalize(B)) == pytest.approx(1.765241, abs=1e-6)


@pytest.mark.parametrize("rows", [2, 32, 700])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.1}, {"temperature": 0.02}])
def test_infonce_equals_lightly(rows, options, device):
    views = [torch.randn(rows, 128, device=device, requires_grad=True) for _ in range(2)]
    assert_same_value_and_gradients(InfoNCELoss(**options)(*views), NTXentLoss(**options)(*views), views, 1e-5)


def test_infonce_at_low_temperatures():
    identity = torch.eye(2)
    assert InfoNCELoss(0.01)(identity, identity) == pytest.approx(0, abs=1e-20)
    assert InfoNCELoss(0.07)(identity.half(), identity.half()) == pytest.approx(0, abs=1e-5)
    x = torch.eye(2, requires_grad=True)
    value = InfoNCELoss(0.005)(x, identity.flip(0))
    value.backward()
    assert value.item() == pytest.approx(200)
    assert x.grad.abs().max() > 10


def test_softplus_keeps_its_relative_precision_in_both_tails():
    x = torch.linspace(-80, 80, 20_001, requires_grad=True)
    found, expected = softplus(x), torch.logaddexp(x.double(), torch.zeros(()))
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x)[0], x.sigmoid(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("negatives", ["all", "cross"])
def test_drfcs_closed_form_equals_its_tiles(negatives):
    loss, views = DRFCLoss(negatives=negatives), random_views(50, 4)
    assert_same_value_and_gradients(loss(*views), loss(*views, ids=torch.arange(50)), views)


def test_the_temperature_can_be_scheduled():
    loss = InfoNCELoss(0.1)
    loss.temperature = 0.5
    assert loss(A, B) == InfoNCELoss(0.5)(A, B)


def test_names():
    assert isinstance(create_loss("CPC"), InfoNCELoss)
    with pytest.raises(ValueError, match="did you mean 'infonce'"):
        create_loss("infnce")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rje", {"c": 1}, "c must be above 1"),
        ("rje", {"form": "b", "a": 2, "b": 2}, "0 < b < a"),
        ("rje", {"form": "c"}, "'c'"),
        ("rje", {"k": math.inf}, "inf"),
        ("drfc", {"alpha": 1}, "alpha"),
        ("js", {"negatives": "both"}, "'both'"),
        ("js", {"tile_size": 0}, "tile_size"),
        ("js", {"memory_bank_size": -4}, "-4"),
        ("js", {"temperature": 0.1, "critic": DotCritic()}, "one or the other"),
    ],
)
def test_bad_settings_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        create_loss(name, **options)


def test_a_compiled_training_step_learns_what_an_eager_one_does(device):
    def trained(wrap):
        torch.manual_seed(0)
        model, loss, x = torch.nn.Linear(8, 4).to(device), RJELoss(), torch.randn(2, 16, 8, device=device)
        step = wrap(lambda x: loss(*model(x).tanh()))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            step(x).backward()
            optimizer.step()
        return model.weight

    torch.compiler.reset()
    torch.testing.assert_close(trained(lambda step: torch.compile(step, backend="aot_eager")), trained(lambda x: x))


def test_a_loss_imports_torch_alone():
    program = """
import sys, mirepr
assert "torch" not in sys.modules
import torch, mirepr.adapters
mirepr.PCCLoss()(torch.randn(4, 2, requires_grad=True), torch.randn(4, 2)).backward()
print(sorted({"timm", "lightly", "sklearn", "faiss", "open_clip", "torch._dynamo"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "[]\n"
