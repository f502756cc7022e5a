"""Known values, and agreement with lightly."""

import inspect
import math
import pydoc
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightly.loss import DCLLoss, NTXentLoss
from reference import assert_same_value_and_gradients, random_views

from mirepr import BilinearCritic, DotCritic, DRFCLoss, InfoNCELoss, PairLoss, PCCLoss, create_loss, list_losses
from mirepr.objectives import TUBA, Objective
from mirepr.objectives.registry import ESTIMATOR_NAMES, REGISTRY, objective_factory
from mirepr.pairs import kernels, softplus
from mirepr.pairs.kernels import sum_of_softplus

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


@pytest.mark.parametrize("rows", [2, 32, 400])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.02}])
def test_dcl_equals_lightly(rows, options, device):
    views = [torch.randn(rows, 128, device=device, requires_grad=True) for _ in range(2)]
    assert_same_value_and_gradients(create_loss("dcl", **options)(*views), DCLLoss(**options)(*views), views, 1e-5)


def test_dcl_gives_an_anchor_with_no_negatives_no_term():
    x, y = random_views(2)
    u, v = F.normalize(x), F.normalize(y)
    loss = create_loss("dcl", temperature=1.0, memory_bank_size=1)
    loss(y, y.flip(0), ids=[1, 0])
    assert_same_value_and_gradients(loss(x, y, ids=[0, 1]), u[1] @ (v[0].detach() - v[1]) / 2, [x, y])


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


@pytest.mark.parametrize("centre", [-60, -9, 0, 30])
def test_a_tiles_sum_of_softplus_keeps_its_relative_precision(centre):
    x = torch.randn(101, 99) * 3 + centre
    assert sum_of_softplus(x).item() == pytest.approx(
        torch.logaddexp(x.double(), torch.zeros(())).sum().item(), 1e-5, 0
    )


def test_products_do_without_onednn_where_it_is_missing_or_switched_off(monkeypatch):
    def refuse(*_):
        raise AssertionError("oneDNN was called")

    x, y = torch.randn(2, 256, 128)
    torch.testing.assert_close(kernels.inner_products(x, y), x @ y.T, atol=1e-4, rtol=0)
    monkeypatch.setattr(kernels, "_ONEDNN_LINEAR", None)
    assert torch.equal(kernels.inner_products(x, y), x @ y.T)
    monkeypatch.setattr(kernels, "_ONEDNN_LINEAR", SimpleNamespace(default=refuse))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert torch.equal(kernels.inner_products(x, y), x @ y.T)


@pytest.mark.parametrize("negatives", ["all", "cross"])
def test_drfcs_closed_form_equals_its_tiles(negatives):
    loss, views = DRFCLoss(negatives=negatives, tile_size=16), random_views(50, 4)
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


@pytest.mark.parametrize("name", list_losses())
def test_help_shows_every_argument(name):
    parameters = inspect.signature(type(create_loss(name))).parameters
    assert all(each.kind is not each.VAR_KEYWORD for each in parameters.values())
    assert parameters.keys() >= inspect.signature(PairLoss).parameters.keys() - {"objective"}
    shown = pydoc.render_doc(type(create_loss(name)))
    assert all(re.search(rf"^ \| +{each}: ", shown, re.MULTILINE) for each in parameters)


def test_the_registry_names_what_each_name_builds():
    assert all(type(create_loss(name).objective).__name__ == REGISTRY[name].objective for name in list_losses())
    assert all(isinstance(objective_factory(name)(), Objective) for name in ESTIMATOR_NAMES)
    assert (create_loss("rje").objective.k, objective_factory("rje")().k, objective_factory("rje-tight")().k) == (
        2,
        6,
        6,
    )


def test_misuse_is_named():
    with pytest.raises(ValueError, match="TUBA needs a learned baseline"):
        PairLoss(TUBA())
    with pytest.raises(TypeError, match="create_loss takes names"):
        PairLoss("infonce")
    with pytest.raises(TypeError, match="no option 'alpha'; it takes temperature"):
        create_loss("pcc", alpha=1)
    with pytest.raises(TypeError, match="LearnedCosineCritic"):
        InfoNCELoss(torch.tensor(0.1, requires_grad=True))


def test_lightlys_keywords_and_empty_bank():
    loss = InfoNCELoss(memory_bank_size=(0, 128))
    assert loss(out0=A, out1=B) == loss(A, out1=B) == loss(A, B) == pytest.approx(1.227805, abs=1e-6)
    assert InfoNCELoss(negatives="cross", critic=BilinearCritic(2, 3))(out1=torch.eye(3), out0=A).isfinite()


@pytest.mark.parametrize(
    "ids",
    [
        np.array([1, 0, 0])[::-1],
        np.array([0, 0, 1], ">i4"),
        np.array([2**63, 2**63, 1], np.uint64),
        pd.Series([0, 0, 1], index=[5, 6, 7]),
        (True, True, False),
    ],
)
def test_keys_may_be_any_array_of_integers(ids):
    assert InfoNCELoss()(A, B, ids=ids) == InfoNCELoss()(A, B, ids=[0, 0, 1]) != InfoNCELoss()(A, B)


def test_keys_from_the_cpu_are_checked_for_embeddings_elsewhere():
    x = torch.empty(3, 2, device="meta")
    with pytest.warns(UserWarning, match="no negatives"):
        InfoNCELoss()(x, x, ids=[4, 4, 4])
    with pytest.warns(UserWarning, match="no positives"):
        InfoNCELoss()(x, labels=torch.arange(3))


def test_a_loss_imports_torch_alone():
    program = """
import sys, mirepr, mirepr.objectives.registry
assert "torch" not in sys.modules
import torch, mirepr.adapters
mirepr.PCCLoss()(torch.randn(4, 2, requires_grad=True), torch.randn(4, 2)).backward()
print(sorted({"timm", "lightly", "sklearn", "faiss", "open_clip", "torch._dynamo"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "[]\n"
