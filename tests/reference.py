"""The objectives as slow loops, written from the papers and sharing no code with the library."""

import math
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import exp, log, sigmoid

from mirepr import create_loss, list_losses
from mirepr.pairs import grid

# Every registered loss at its defaults, and the settings that change a formula.
VARIANTS = {name: (name, {}) for name in list_losses()} | {
    "rje-b": ("rje", {"form": "b"}),
    "rje-deep": ("rje", {"k": 3.0, "c": 3.0}),
    "drfc-relative": ("drfc", {"alpha": 0.3}),
}


# The engine's paths, which a small batch would not otherwise reach.
ENGINES = ("dense", "kept tiles", "tiles", "GPU tiles")


@contextmanager
def engine(name, edge=6):
    """With "GPU tiles", tensors deny being on the CPU, so a GPU's code runs on their values.

    In float64 a tile has two thirds of `edge`.
    """
    tiling = grid.Tiling(edge, edge, kept_tiles=10**6 if name == "kept tiles" else 0, dense_edge=0)
    with (
        nullcontext() if name == "dense" else mock.patch.multiple(grid, CPU_TILING=tiling, GPU_TILING=tiling),
        mock.patch.object(torch.Tensor, "is_cpu", False, create=True) if name == "GPU tiles" else nullcontext(),
    ):
        yield


def make_loss(variant, **options):
    name, settings = VARIANTS[variant]
    return create_loss(name, **settings, **options)


def cosine(temperature):
    return lambda x, y: x @ y / (x.norm() * y.norm() * temperature)


def score_views(views, score, negatives="all", ids=None, labels=None):
    """For each anchor, the scores of its positives and of its negatives."""
    cells = [(view, row) for view in range(len(views)) for row in range(len(views[0]))]
    ids = range(len(views[0])) if ids is None else ids
    labels = range(len(views[0])) if labels is None else labels
    anchors = []
    for view, row in cells:
        positive, negative = [], []
        for other_view, other in cells:
            if (other_view, other) == (view, row) or (negatives == "cross" and other_view == view):
                continue
            x, y = views[view][row], views[other_view][other]
            value = score(x, y) if view <= other_view else score(y, x)
            if labels[row] == labels[other]:
                positive.append(value)
            elif ids[row] != ids[other]:
                negative.append(value)
        anchors.append((positive, negative))
    return anchors


def score_queries(queries, targets, score, negatives_of):
    return [([score(x, targets[i])], [score(x, y) for y in negatives_of(i)]) for i, x in enumerate(queries)]


def mean(values):
    return sum(values) / len(values)


def reference_loss(loss, anchors, *, has_bias=False):
    """What `loss` should give for these scores. Only its kind and its settings are read."""
    settings, name = loss.objective, type(loss.objective).__name__
    negatives = [f for _, negative in anchors for f in negative]
    per_positive = len(negatives) / sum(len(positive) for positive, _ in anchors)

    def e_p(function):
        return mean([mean([function(f) for f in positive]) for positive, _ in anchors if positive])

    def e_q(function):
        return mean([function(f) for f in negatives])

    if name == "InfoNCE":
        return -mean([mean([log(exp(f) / (exp(f) + sum(map(exp, n)))) for f in p]) for p, n in anchors if p])
    if name == "SupCon":
        return -mean([mean([log(exp(f) / sum(map(exp, p + n))) for f in p]) for p, n in anchors if p])
    if name == "DCL":
        return -mean([mean([log(exp(f) / sum(map(exp, n))) for f in p]) for p, n in anchors if p])
    if name == "JS":
        return -e_p(lambda f: log(sigmoid(f))) - e_q(lambda f: log(1 - sigmoid(f)))
    if name == "PCC":
        b = 0 if has_bias else -log(e_q(exp)) - math.log(per_positive)
        return -e_p(lambda f: log(sigmoid(f + b))) - per_positive * e_q(lambda f: log(1 - sigmoid(f + b)))
    if name == "DRFC":
        alpha = settings.alpha
        return -(e_p(lambda r: r) - alpha / 2 * e_p(lambda r: r**2) - (1 - alpha) / 2 * e_q(lambda r: r**2))
    if name == "RPC":
        squares = settings.beta * e_p(lambda f: f**2) + settings.gamma * e_q(lambda f: f**2)
        return -(e_p(lambda f: f) - settings.alpha * e_q(lambda f: f) - squares / 2)
    if name == "DV":
        return -(e_p(lambda f: f) - log(e_q(exp)))
    assert name == "RJE", f"{name} needs a reference"
    rho = e_q(lambda f: exp(2 * f)) / e_q(exp) ** 2
    if settings.form == "a":
        a, b, offset = settings.c * rho, rho, -log(e_q(exp)) - log(rho) - settings.k
    else:
        a, b, offset = settings.a, settings.b, 0
    m, soft = e_q(lambda f: exp(f + offset)), e_q(lambda f: torch.log1p(exp(f + offset)))
    return -(e_p(lambda f: f + offset) + log(1 / m + a) - a / (1 - (b / a) ** 0.5) * soft)


def random_views(rows, width=4, count=2, dtype=torch.float64, device="cpu"):
    shared = torch.randn(rows, width, dtype=dtype)
    return [(shared + torch.randn_like(shared)).to(device).requires_grad_() for _ in range(count)]


def gradient_of(value, inputs):
    return torch.cat(
        [x.flatten() for x in torch.autograd.grad(value, inputs, retain_graph=True, materialize_grads=True)]
    )


def assert_same_value_and_gradients(found, expected, inputs, tolerance=1e-9, expected_gradient=None):
    """Gradients are compared as one vector, relative to its length."""
    assert abs(found.item() - expected.item()) <= tolerance * max(1, abs(expected.item()))
    theirs = gradient_of(expected, inputs) if expected_gradient is None else expected_gradient
    assert theirs.norm() > 0
    assert (gradient_of(found, inputs) - theirs).norm() <= tolerance * theirs.norm()


def assert_every_engine_gives(compute, expected, inputs, tolerance=1e-9):
    expected_gradient = gradient_of(expected, inputs)
    for name in ENGINES:
        with engine(name):
            assert_same_value_and_gradients(compute(), expected, inputs, tolerance, expected_gradient)
