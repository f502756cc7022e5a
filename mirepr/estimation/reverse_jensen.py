"""The reverse Jensen inequalities of Wunder et al. (2021), for X drawn evenly from the values `x`.

`f` maps arrays elementwise. Any p > 1 and a > 0 give a bound, and `a` defaults to the one that makes ζ largest.
docs/reverse-jensen.md says where these differ from the printed statements.

>>> x = np.array([1.0, 2, 6])
>>> bool(concave_lower_bound(np.log1p, x) <= np.log1p(x).mean() <= np.log1p(x.mean()))
True
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mirepr.arrays import as_numpy

_Function = Callable[[Any], Any]


def moment_ratio(x: Any, p: float = 2) -> float:
    """b = E X^p / (E X)^p."""
    x = _at_least(0, x)
    return float(np.mean((x / x.mean()) ** p)) if x.any() else 1.0


def zeta(a: float, b: float, p: float = 2) -> float:
    """ζ = max(0, 1 − b^(1/p) · a^(−1/q)) / a, where 1/p + 1/q = 1."""
    if not (a > 0 and p > 1):
        raise ValueError(f"a must be above 0 and p above 1, got {a} and {p}")
    return max(0.0, 1 - b ** (1 / p) * a ** (1 / p - 1)) / a


def concave_lower_bound(f: _Function, x: Any, a: float | None = None, p: float = 2) -> float:
    """Lemma 1: E f(X) ≥ ζ · f(a · E X), for a concave f ≥ 0 with f(0) = 0."""
    a, scale = _a_and_zeta(x, a, p)
    return float(scale * f(a * _at_least(0, x).mean()))


def bounded_concave_lower_bound(f: _Function, x: Any) -> float:
    """Lemma 2: E f(X) ≥ f(a · E X) / a for the same f, where a = max X / E X."""
    x = _at_least(0, x)
    return float(f(x.max()) * x.mean() / x.max()) if x.any() else 0.0


def convex_upper_bound(f: _Function, x: Any, a: float | None = None, p: float = 2) -> float:
    """Lemma 3: E f(X) ≤ f(E X / ζ) / a, for a convex, increasing f with f(0) = 0. Here b is that of f(X)."""
    x = _at_least(0, x)
    a, scale = _a_and_zeta(f(x), a, p)
    return float(f(x.mean() / scale) / a) if scale else math.inf


def decreasing_upper_bound(f: _Function, x: Any, start: float, a: float | None = None, p: float = 2) -> float:
    """Lemma 4: a bound on E f(X), for a convex, decreasing f and X ≥ start. Here b is that of X − start."""
    return float(f(start) - concave_lower_bound(lambda z: f(start) - f(start + z), _at_least(start, x) - start, a, p))


def log_mean_upper_bounds(x: Any, a: float | None = None, p: float = 2) -> tuple[float, float]:
    """Theorem 1: log E X ≤ E log(1 + X) / ζ − log(1 / E X + a) ≤ the same with log(1 + E X)."""
    x, (a, scale) = _at_least(0, x), _a_and_zeta(x, a, p)
    if not (scale and x.any()):
        return math.inf, math.inf
    offset = math.log(1 / x.mean() + a)
    return float(np.log1p(x).mean() / scale - offset), math.log1p(x.mean()) / scale - offset


def geometric_mean_bounds(above: Any, below: Any) -> tuple[float, float]:
    """Theorem 2: bounds on the geometric mean of above / below from the plain means, for values of at least 1.

    The exponent is mean / max, which is over 6.75 times the paper's C(s), and so tighter.
    """
    top, bottom = _at_least(1, above), _at_least(1, below)
    least_top, least_bottom = (side.mean() ** (side.mean() / side.max()) for side in (top, bottom))
    return float(least_top / bottom.mean()), float(top.mean() / least_bottom)


def _a_and_zeta(x: Any, a: float | None, p: float) -> tuple[float, float]:
    b = moment_ratio(x, p)
    if a is None:
        a = (b ** (1 / p) * (2 - 1 / p)) ** (p / (p - 1)) if p > 1 else 1
    return a, zeta(a, b, p)


def _at_least(least: float, x: Any) -> np.ndarray:
    values = as_numpy(x).astype(np.float64)
    if not (values.size and np.isfinite(values).all() and values.min() >= least):
        raise ValueError(f"the values must be finite and at least {least}, got {values!r:.80}")
    return values
