"""Under autocast: half-precision products, float32 sums, and no more error than the host's in the same mode."""

import pytest
import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss
from open_clip.loss import ClipLoss, SigLipLoss
from reference import ENGINES, VARIANTS, assert_same_value_and_gradients, engine, gradient_of, make_loss, random_views
from torch.utils._python_dispatch import TorchDispatchMode

from mirepr import DotCritic, InfoNCELoss
from mirepr.adapters import OpenClipLoss
from mirepr.pairs import grid, precision


@pytest.fixture(autouse=True)
def _half_precision_on_any_cpu_and_at_any_size(monkeypatch):
    monkeypatch.setattr(precision, "CPU_HAS_BFLOAT16", True)
    monkeypatch.setattr(grid, "GPU_TILING", grid.GPU_TILING._replace(launch_bound_edge=0))


class InputTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.of_products, self.of_sums = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.split(".")[0].strip("_")
        if name in ("mm", "addmm", "linear_pointwise"):
            self.of_products.add(args[1].dtype)
        elif name in ("sum", "exp", "exp2", "softmax", "logsumexp", "softplus", "sigmoid"):
            self.of_sums.add(args[0].dtype)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("path", ENGINES)
def test_products_are_in_half_precision_and_sums_in_float32(variant, path, device):
    loss, views = make_loss(variant), random_views(12, 32, dtype=torch.float32, device=device)
    expected = loss(*views)
    with engine(path, edge=12), InputTypes() as seen:
        with torch.autocast(device.type, torch.bfloat16):
            found = loss(*views)
        gradient = gradient_of(found, views)
    assert (seen.of_products, seen.of_sums, found.dtype) == ({torch.bfloat16}, {torch.float32}, torch.float32)
    assert found.item() == pytest.approx(expected.item(), rel=0.01, abs=0.01)
    assert (gradient - gradient_of(expected, views)).norm() < 0.02 * gradient.norm()


def test_a_cpu_without_the_instructions_and_float64_inputs_keep_their_precision(monkeypatch):
    loss, doubles, singles = InfoNCELoss(), random_views(8), random_views(8, dtype=torch.float32)
    expected = loss(*doubles), loss(*singles), loss.estimate(*singles)
    with torch.autocast("cpu", torch.bfloat16):
        assert loss(*doubles).item() == pytest.approx(expected[0].item(), abs=1e-12)
        assert loss(*singles).item() != pytest.approx(expected[1].item(), abs=1e-6)
        assert loss.estimate(*singles) == expected[2]
        monkeypatch.setattr(precision, "CPU_HAS_BFLOAT16", False)
        assert loss(*singles).item() == pytest.approx(expected[1].item(), abs=1e-6)


@pytest.mark.parametrize(
    ("ours", "host", "scalars"),
    [
        (OpenClipLoss("infonce"), ClipLoss(), [14.0]),
        (OpenClipLoss("infonce"), ClipLoss(), [100.0]),
        (OpenClipLoss("pcc"), SigLipLoss(), [10.0, -10.0]),
        (OpenClipLoss("pcc"), SigLipLoss(), [100.0, -15.0]),
        (InfoNCELoss(0.1), NTXentLoss(0.1), []),
        (InfoNCELoss(0.01), NTXentLoss(0.01), []),
    ],
)
@pytest.mark.parametrize("rows", [48, 264])
def test_the_error_is_no_larger_than_the_hosts(ours, host, scalars, rows, device):
    def errors(loss, inputs):
        exact = host(*(x.double() for x in inputs))
        with torch.autocast(device.type, torch.bfloat16):
            value = loss(*inputs)
        return torch.stack([(value - exact).abs(), (gradient_of(value, inputs) - gradient_of(exact, inputs)).norm()])

    batches = []
    for _ in range(12):  # a value's error is one draw, which can be small by chance
        shared = torch.randn(rows, 64, device=device) / 2 + 0.3
        inputs = [F.normalize(shared + torch.randn_like(shared)) for _ in range(2)]
        batches.append([x.requires_grad_() for x in (*inputs, *(torch.tensor(x, device=device) for x in scalars))])
    of_ours, of_host = (sum(errors(loss, inputs).square() for inputs in batches) for loss in (ours, host))
    assert (of_ours <= of_host).all()


@pytest.mark.parametrize("scale", [1.0, 64.0])
@pytest.mark.parametrize("path", ENGINES)
def test_scores_of_any_spread_keep_their_value_and_gradients(scale, path):
    """Small whole numbers have exact products, and a row of zeros is far below the others' level."""
    x, y = (torch.randint(-1, 2, (20, 4)).float().index_fill(0, torch.tensor(11), 0).requires_grad_() for _ in "xy")
    loss = InfoNCELoss(critic=DotCritic(scale))
    with engine(path, edge=8), torch.autocast("cpu", torch.bfloat16):
        found = loss(x, y)
    assert_same_value_and_gradients(found, loss(x, y), [x, y], 0.01)
    with engine(path, edge=8), torch.autocast("cpu", torch.bfloat16):
        (first,) = torch.autograd.grad(loss(x, y), x, create_graph=True)
    assert (first.flatten() - gradient_of(found, [x])).norm() < 0.02 * first.norm()


@pytest.mark.parametrize("variant", ["infonce", "js", "pcc"])
def test_in_float16_a_scalers_factor_reaches_the_products(variant):
    loss, views = make_loss(variant, temperature=0.1), random_views(40, 16, dtype=torch.float32)
    expected = gradient_of(loss(*views), views)
    with engine("GPU tiles", edge=30):
        with torch.autocast("cpu", torch.float16), InputTypes() as seen:
            value = loss(*views)
        assert seen.of_products == {torch.float16}
        assert (gradient_of(value * 256, views) / 256 - expected).norm() < 0.005 * expected.norm()
        assert not gradient_of(value * 1e12, views).isfinite().all()  # so that the scaler lowers it
