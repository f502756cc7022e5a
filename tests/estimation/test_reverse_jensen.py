import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mirepr import DotCritic, RJELoss
from mirepr.estimation import reverse_jensen as bounds

samples = st.lists(st.just(0.0) | st.floats(1e-3, 1e3), min_size=1, max_size=30).map(np.array)
constants, powers = st.none() | st.floats(0.1, 1e4), st.floats(1.1, 8)
concave = st.sampled_from([np.log1p, np.sqrt, np.tanh, lambda z: z / (1 + z), lambda z: z])


def is_rising(*values):
    return all(low <= high + 1e-9 * max(1, abs(high)) for low, high in itertools.pairwise(values))


def test_zeta_has_its_closed_form_and_the_default_a_makes_it_largest():
    assert bounds.zeta(8, 2) == pytest.approx((1 - math.sqrt(2 / 8)) / 8)
    assert bounds.zeta(1.5, 2) == 0
    x = np.array([1.0, 2, 9])
    best = max(bounds.zeta(a, bounds.moment_ratio(x, 3), 3) for a in np.linspace(1, 20, 5000))
    assert bounds.concave_lower_bound(np.sign, x, p=3) == pytest.approx(best, rel=1e-5)


@given(concave, samples, constants, powers)
def test_lemmas_1_and_2(f, x, a, p):
    assert is_rising(bounds.concave_lower_bound(f, x, a, p), f(x).mean(), f(x.mean()))
    assert is_rising(bounds.bounded_concave_lower_bound(f, x), f(x).mean())


def test_lemma_2_is_tight_on_one_spike():
    x = np.array([0, 0, 0, 0, 5.0])
    assert bounds.bounded_concave_lower_bound(np.log1p, x) == pytest.approx(np.log1p(x).mean())


@given(st.floats(1, 6), samples, constants, powers)
def test_lemma_3_holds_with_the_moments_of_f(power, x, a, p):
    assert is_rising((x**power).mean(), bounds.convex_upper_bound(lambda z: z**power, x, a, p))


def test_lemma_3_fails_with_the_moments_of_x():
    x = np.array([1.0] * 999 + [20])
    printed = (x.mean() / bounds.zeta(3, bounds.moment_ratio(x))) ** 10 / 3
    assert printed < (x**10).mean() < bounds.convex_upper_bound(lambda z: z**10, x)


@given(st.sampled_from([lambda z: 1 / z, lambda z: np.exp(-z)]), samples, st.floats(0.1, 5), constants, powers)
def test_lemma_4(f, z, start, a, p):
    assert is_rising(f(z + start).mean(), bounds.decreasing_upper_bound(f, z + start, start, a, p), f(start))


@given(samples, constants, powers)
def test_theorem_1(x, a, p):
    assert is_rising(math.log(x.mean() + 1e-3), *bounds.log_mean_upper_bounds(x + 1e-3, a, p))


def test_theorem_1s_gap_has_no_limit():
    gaps = [bounds.log_mean_upper_bounds([math.exp(n)], a=4)[0] - n for n in (10, 100)]
    assert gaps == pytest.approx([7 * n - math.log(4) for n in (10, 100)], abs=1e-3)


@given(samples, st.randoms())
def test_theorem_2_holds_and_is_tighter_than_printed(z, random):
    above, below = 1 + z, 1 + np.array(random.sample(list(z), len(z))) ** 0.5

    def printed(values):
        return values.mean() ** (4 / 27 / (1 + values.max() / values.mean()))

    low, high = bounds.geometric_mean_bounds(above, below)
    middle = np.exp(np.log(above / below).mean())
    assert is_rising(printed(above) / below.mean(), low, middle, high, above.mean() / printed(below))


def test_the_rje_loss_is_theorem_1():
    x, y = torch.randn(2, 9, 3, dtype=torch.float64)
    ratios = (x @ y.T).exp()[~torch.eye(9, dtype=torch.bool)]
    b = bounds.moment_ratio(ratios)
    expected = bounds.log_mean_upper_bounds(ratios, a=3 * b)[0] - float((x * y).sum(1).mean())
    assert float(RJELoss(form="b", a=3 * b, b=b, critic=DotCritic())(x, y)) == pytest.approx(expected)


def test_values_outside_a_statement_are_refused():
    with pytest.raises(ValueError, match="at least 0"):
        bounds.concave_lower_bound(np.sqrt, [1, -1])
