"""What every registered loss must do."""

import copy
import gc
import math
import pickle
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import (
    ENGINES,
    VARIANTS,
    assert_every_engine_gives,
    assert_same_value_and_gradients,
    cosine,
    engine,
    gradient_of,
    make_loss,
    random_views,
    reference_loss,
    score_queries,
    score_views,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mirepr import DotCritic

pytestmark = pytest.mark.parametrize("variant", VARIANTS)
both_negatives = pytest.mark.parametrize("negatives", ["all", "cross"])


@pytest.fixture(params=["dense", "tiles", "GPU tiles"])
def each_engine(request):
    with engine(request.param, edge=4):
        yield request.param


on_each_engine = pytest.mark.usefixtures("each_engine")


@both_negatives
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"ids": [7, 3, 7, -1, 3, 5]},
        {"labels": [0, 1, 1, 3, 1, 0]},
        {"ids": [0, 0, 1, 2, 3, 4], "labels": [0, 1, 1, 3, 1, 0]},
    ],
    ids=["plain", "ids", "labels", "both"],
)
@pytest.mark.parametrize("count", [2, 3])
def test_equals_the_papers_loop(variant, negatives, keys, count, device):
    loss, views = make_loss(variant, negatives=negatives), random_views(6, count=count, device=device)
    expected = reference_loss(loss, score_views(views, cosine(loss.temperature), negatives, **keys))
    assert_every_engine_gives(lambda: loss(*views, **keys), expected, views)


def test_one_view_averages_over_the_anchors_that_have_a_positive(variant, device):
    loss, views, labels = make_loss(variant), random_views(4, count=1, device=device), [0, 1, 1, 3]
    expected = reference_loss(loss, score_views(views, cosine(loss.temperature), labels=labels))
    assert_every_engine_gives(lambda: loss(*views, labels=labels), expected, views)


@pytest.mark.parametrize("ids", [None, [0, 1, 1, 2, 0, 3]])
def test_one_way_with_hard_negatives(variant, ids, device):
    loss, (x, y, hard) = make_loss(variant), random_views(6, count=3, device=device)
    keys = ids or range(6)
    anchors = score_queries(
        x, y, cosine(loss.temperature), lambda i: [*(y[j] for j in range(6) if keys[j] != keys[i]), *hard[:3]]
    )
    assert_every_engine_gives(
        lambda: loss.one_way(x, y, hard[:3], ids=ids), reference_loss(loss, anchors), [x, y, hard]
    )


@both_negatives
def test_gradcheck(variant, negatives):
    loss = make_loss(variant, negatives=negatives, tile_size=3)
    assert torch.autograd.gradcheck(loss, random_views(4, width=3))


@both_negatives
@pytest.mark.parametrize("keys", [{}, {"labels": [0, 1, 1, 3, 0]}], ids=["plain", "labels"])
def test_second_derivatives_equal_finite_differences(variant, negatives, keys):
    loss, views = make_loss(variant, negatives=negatives), random_views(5, width=3)
    direction = torch.randn(2, 5, 3, dtype=torch.float64)

    def gradient_at(step):
        moved = [x + step * change for x, change in zip(views, direction, strict=True)]
        return gradient_of(loss(*moved, **keys), moved)

    expected = (gradient_at(1e-6) - gradient_at(-1e-6)) / 2e-6
    for name in ENGINES:
        with engine(name):
            first = torch.stack(torch.autograd.grad(loss(*views, **keys), views, create_graph=True))
            assert (gradient_of((first * direction).sum(), views) - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("name", ENGINES)
def test_backward_can_run_twice_and_be_scaled(variant, name):
    loss, views = make_loss(variant, temperature=0.02), random_views(6)
    expected = gradient_of(loss(*views), views)
    with engine(name):
        value = loss(*views)
        torch.testing.assert_close(
            [gradient_of(value * -3, views), gradient_of(value, views)], [-3 * expected, expected]
        )


@settings(max_examples=25)
@given(
    rows=st.integers(2, 12),
    count=st.integers(2, 3),
    tile_size=st.integers(2, 20),
    negatives=st.sampled_from(["all", "cross"]),
    temperature=st.sampled_from([0.5, 0.02]),
    key=st.sampled_from([None, "ids", "labels"]),
    path=st.sampled_from(ENGINES[1:]),
)
def test_any_tile_size_gives_the_dense_result(variant, rows, count, tile_size, negatives, temperature, key, path):
    torch.manual_seed(rows)
    views, keys = random_views(rows, count=count), {key: torch.randint(4, (rows,))} if key else {}
    assume(not key or len(keys[key].unique()) > 1)
    tiled, dense = (
        make_loss(variant, temperature=temperature, negatives=negatives, tile_size=x) for x in (tile_size, 99)
    )
    expected = dense(*views, **keys)
    with engine(path):
        assert_same_value_and_gradients(tiled(*views, **keys), expected, views, 1e-7)


@both_negatives
@pytest.mark.parametrize("temperature", [0.2, 0.02])
def test_float32_fast_paths_agree_with_float64(variant, negatives, temperature, device):
    views = [x.detach().mul(1 + i).requires_grad_() for i, x in enumerate(random_views(401, 32, device=device))]
    loss = make_loss(variant, temperature=temperature, negatives=negatives)
    assert_same_value_and_gradients(loss(*(x.float() for x in views)), loss(*views), views, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [40, 100])
def test_full_precision_ignores_autocast_and_half_inputs(variant, dtype, rows, device):
    loss, views = make_loss(variant, full_precision=True), random_views(rows, 8, dtype=dtype, device=device)
    expected = make_loss(variant)(*(x.float() for x in views))
    assert make_loss(variant)(*views) == expected
    with torch.autocast(device.type, dtype):
        found = loss(*views)
        assert found.dtype == torch.float32
        assert found.item() == pytest.approx(expected.item(), abs=2e-6, rel=2e-6)
        gradient = torch.autograd.grad(found, views[0])[0]
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, views[0])[0])


@pytest.mark.parametrize(
    ("temperature", "dtype"), [(0.01, torch.float32), (0.07, torch.float16), (0.005, torch.float32)]
)
@pytest.mark.parametrize("swapped", [False, True])
@on_each_engine
def test_low_temperatures_stay_finite(variant, temperature, dtype, swapped, device):
    x = torch.eye(2, dtype=dtype, device=device, requires_grad=True)
    value = make_loss(variant, temperature=temperature)(x, x.flip(0) if swapped else x)
    assert value.isfinite()
    assert torch.autograd.grad(value, x)[0].isfinite().all()


@pytest.mark.parametrize("score", [17, 89, -89])
@on_each_engine
def test_extreme_scores_stay_finite(variant, score, device):
    x = torch.ones(3, 1, device=device, requires_grad=True)
    value = make_loss(variant, critic=DotCritic(score))(x, x)
    assert value.isfinite()
    assert torch.autograd.grad(value, x)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_row_of_zeros_has_an_ordinary_gradient(variant, dtype, device):
    x, y = random_views(8, dtype=dtype, device=device)
    x.data[2] = 0
    value = make_loss(variant)(x, y)
    assert value.isfinite()
    assert torch.autograd.grad(value, x)[0].abs().max() < 100


@pytest.mark.filterwarnings("ignore:.*no negatives")
@both_negatives
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{}, {"ids": [0, 0, 1, 2]}, {"ids": [0, 0, 0, 0]}, {"labels": [0, 0, 1, 2]}])
@on_each_engine
def test_nan_in_gives_nan_out(variant, negatives, bad, options, device):
    x, y = random_views(4, dtype=torch.float32, device=device)
    y.data[3, 0] = bad
    assert make_loss(variant, negatives=negatives)(x, y, **options).isnan()


def test_the_batch_size_may_change(variant):
    loss, (x, y) = make_loss(variant), random_views(4)
    loss(x, y).backward()
    assert loss(x[:3], y[:3]) == make_loss(variant)(x[:3], y[:3])


@both_negatives
def test_a_batch_of_one_warns_once_and_gives_zero(variant, negatives, device):
    loss, (x, y) = make_loss(variant, negatives=negatives), random_views(1, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss(x, y)
        value = loss(x, y)
    assert ["no negatives" in str(each.message) for each in caught] == [True]
    value.backward()
    assert value == 0
    assert not x.grad.any()


@pytest.mark.parametrize("temperature", [0.2, 0.01])
@pytest.mark.parametrize(
    ("count", "keys", "lacking"),
    [
        (2, {"ids": [1, 1, 1]}, "negatives"),
        (2, {"labels": [1, 1, 1]}, "negatives"),
        (1, {"labels": [0, 1, 2]}, "positives"),
    ],
)
def test_keys_that_leave_nothing_to_contrast_give_zero(variant, temperature, count, keys, lacking, device, each_engine):
    loss, views = (
        make_loss(variant, temperature=temperature),
        random_views(3, count=count, dtype=torch.float32, device=device),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value = loss(*views, **keys) + loss(*views, **keys)
    # Where even the keys are on a GPU, checking them would wait for it.
    assert [f"no {lacking}" in str(each.message) for each in caught] == ([] if each_engine == "GPU tiles" else [True])
    value.backward()
    assert value == 0
    assert (views[0].grad == 0).all()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.ones(3, 4), torch.ones(2, 4)), {}, r"\(3, 4\) and \(2, 4\)"),
        ((torch.ones(3, 4), torch.ones(3, 5)), {}, r"\(3, 4\) and \(3, 5\)"),
        ((torch.ones(3), torch.ones(3)), {}, r"\(3,\)"),
        ((torch.ones(0, 4), torch.ones(0, 4)), {}, "empty"),
        ((torch.ones(3, 4).long(), torch.ones(3, 4)), {}, "int64"),
        (([torch.ones(3, 4)] * 2,), {}, "one argument per view"),
        ((torch.ones(3, 4),), {}, "labels="),
        ((torch.ones(3, 4),) * 2, {"ids": [1, 2]}, r"ids must have shape \(3,\)"),
        ((torch.ones(3, 4),) * 2, {"ids": ["a", "b", "c"]}, "integers"),
        ((torch.ones(3, 4),) * 2, {"labels": [0.5, 1, 2]}, "integers"),
    ],
)
def test_bad_input_is_named(variant, arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_loss(variant)(*arguments, **options)


@pytest.mark.parametrize("temperature", [0, -0.5, math.nan])
def test_a_bad_temperature_is_named(variant, temperature):
    with pytest.raises(ValueError, match=f"got {temperature}"):
        make_loss(variant, temperature=temperature)


def test_it_owns_nothing_changes_nothing_and_can_be_copied(variant):
    loss, views = make_loss(variant), random_views(5)
    before = [x.detach().clone() for x in views]
    value = loss(*views)
    value.backward()
    assert not loss.state_dict()
    assert all(map(torch.equal, views, before))
    assert copy.deepcopy(loss)(*views) == pickle.loads(pickle.dumps(loss))(*views) == value


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_each_engine
def test_it_works_without_gradients(variant, mode):
    loss, views = make_loss(variant), random_views(5)
    expected = loss(*views, labels=[0, 1, 1, 2, 0])
    with mode():
        assert loss(*views, labels=[0, 1, 1, 2, 0]) == expected


@on_each_engine
def test_it_works_under_activation_checkpointing(variant):
    loss, views = make_loss(variant), random_views(3)
    assert_same_value_and_gradients(checkpoint(loss, *views, use_reentrant=False), loss(*views), views)


@both_negatives
@pytest.mark.parametrize("key", [None, "ids", "labels"])
@pytest.mark.parametrize("tile_size", [None, 5])
def test_it_never_reads_a_value_from_the_device(variant, negatives, key, tile_size):
    """A meta tensor has no values, so anything that would wait on a GPU fails here."""
    views = [torch.empty(6, 4, device="meta", requires_grad=True) for _ in range(2)]
    keys = {key: torch.empty(6, dtype=torch.long, device="meta")} if key else {}
    make_loss(variant, negatives=negatives, temperature=0.01, tile_size=tile_size)(*views, **keys).backward()
    assert views[0].grad.shape == (6, 4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "options",
    [{}, {"tile_size": 8}, {"negatives": "cross", "temperature": 0.01, "tile_size": 8}, {"memory_bank_size": 32}],
)
@pytest.mark.parametrize("keys", [{}, {"ids": list(range(20))}, {"labels": [0, 1] * 10}])
def test_it_never_waits_on_a_gpu(variant, options, keys):
    loss, views = make_loss(variant, **options), random_views(20, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = [loss(*views, **keys) for _ in range(2)]
        sum(values).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert views[0].grad.isfinite().all()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("keys", [{}, {"ids": torch.arange(256) // 2}, {"labels": torch.arange(256) % 2}])
def test_no_tensor_grows_with_the_square_of_the_batch(variant, keys):
    views = random_views(256, 16)
    with LargestTensor() as largest:
        make_loss(variant, tile_size=90)(*views, **keys).backward()
    assert largest.size == 2 * 256 * 16


def test_a_kept_loss_holds_no_features_or_scores_after_backward(variant):
    def live_floats():
        return sum(x.numel() for x in gc.get_objects() if type(x) is torch.Tensor)

    loss, views = make_loss(variant), random_views(100, 16)
    gc.freeze()  # hides everything older, which would take long to search
    try:
        value = loss(*views)
        assert live_floats() > 1000
        torch.autograd.grad(value, views)
        assert live_floats() < 100
    finally:
        gc.unfreeze()
