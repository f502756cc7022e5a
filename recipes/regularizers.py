"""Each regularizer on a small task, with and without it, over three seeds. The data is scikit-learn's 8 × 8 digits.

python recipes/regularizers.py
"""

import argparse
from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from results import print_markdown
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from torch import Tensor, nn
from torch.distributions import Normal

from mirepr import InfoNCELoss, TotalCorrelationLoss, estimate_mi
from mirepr.cli.summaries import mean_and_sd
from mirepr.evaluation import knn_probe
from mirepr.regularizers import AdversarialLoss, BarberAgakovLoss, CLUBLoss, bottleneck_penalty

DIGITS = load_digits()
ORDER = np.random.default_rng(0).permutation(len(DIGITS.data))
X, TEST_X = torch.tensor(DIGITS.data[ORDER] / 16).float().split(1200)
Y, TEST_Y = torch.tensor(DIGITS.target[ORDER]).split(1200)
Results = dict[str, float]


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, outputs))


def minimise(*losses: tuple[Callable[[Tensor], Tensor], Iterable[nn.Module], float], steps: int = 1500) -> None:
    """Takes turns on each loss, which has its own modules and learning rate, and is given a batch's rows."""
    optimizers = [
        torch.optim.Adam(nn.ModuleList(own).parameters(), lr, (0.5, 0.99), fused=True) for _, own, lr in losses
    ]
    for _ in range(steps):
        rows = torch.randint(len(X), (128,))
        for (loss, *_), optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()


def infogan(weight: float) -> Results:
    """A GAN whose generator also takes a class and a continuous code."""
    generator, discriminator = nn.Sequential(mlp(16 + 10 + 1, 64), nn.Sigmoid()), mlp(64, 1)
    keep_class, keep_style = BarberAgakovLoss(64, classes=10), BarberAgakovLoss(64, dims=1)

    def draw(count: int) -> tuple[Tensor, Tensor, Tensor]:
        code, style = torch.randint(10, (count,)), torch.randn(count, 1)
        return generator(torch.cat([torch.randn(count, 16), F.one_hot(code, 10), style], dim=1)), code, style

    def tell_apart(rows: Tensor) -> Tensor:
        return (F.softplus(-discriminator(X[rows])) + F.softplus(discriminator(draw(len(rows))[0].detach()))).mean()

    def deceive(rows: Tensor) -> Tensor:
        images, code, style = draw(len(rows))
        information = -keep_class(images, code) - 0.1 * keep_style(images, style)
        return F.softplus(-discriminator(images)).mean() - weight * information

    minimise((tell_apart, [discriminator], 2e-3), (deceive, [generator, keep_class, keep_style], 2e-3), steps=2500)
    images, code, style = draw(2000)
    return {
        "I(image; class code)": estimate_mi(images, code).mi,
        "I(image; continuous code)": estimate_mi(images, style).mi,
    }


def bottleneck(weight: float) -> Results:
    """A classifier through eight noisy latents, with 30% of its training labels replaced at random."""
    encoder, classifier = mlp(64, 16), nn.Linear(8, 10)
    labels = Y.where(torch.rand(len(Y)) > 0.3, torch.randint_like(Y, 10))

    def posterior(x: Tensor) -> Normal:
        mean, log_std = encoder(x).chunk(2, dim=1)
        return Normal(mean, log_std.clamp_min(-7).exp())

    def loss(rows: Tensor) -> Tensor:
        codes = posterior(X[rows])
        return F.cross_entropy(classifier(codes.rsample()), labels[rows]) + weight * bottleneck_penalty(codes)

    minimise((loss, [encoder, classifier], 3e-3), steps=3000)
    accuracy = (classifier(posterior(TEST_X).mean).argmax(1) == TEST_Y).float().mean()
    return {"test accuracy": float(accuracy), "rate": float(bottleneck_penalty(posterior(TEST_X)).detach())}


def remove_nuisance(weight: float, kind: type[AdversarialLoss | CLUBLoss]) -> Results:
    """Half of the digits get stripes. A new network then tries to tell which, from the classifier's features."""
    encoder, classifier, penalty = mlp(64, 16), nn.Linear(16, 10), kind(16, classes=2, hidden=32)

    def encode(x: Tensor) -> tuple[Tensor, Tensor]:
        is_striped = torch.randint(2, (len(x),))
        return encoder(x + is_striped[:, None] * (torch.arange(64) % 2 - 0.5)), is_striped

    def loss(rows: Tensor) -> Tensor:
        z, is_striped = encode(X[rows])
        return F.cross_entropy(classifier(z), Y[rows]) + weight * penalty(z, is_striped)

    def catch_up(rows: Tensor) -> Tensor:
        z, is_striped = encode(X[rows])
        return -penalty.log_q(z.detach(), is_striped).mean()

    # The predictor must keep ahead of the encoder, or the encoder only moves the nuisance out of its sight.
    minimise((loss, [encoder, classifier], 5e-4), *[(catch_up, [penalty], 5e-3)] * 2)
    with torch.no_grad():
        train, test = encode(X), encode(TEST_X)
        accuracy = (classifier(test[0]).argmax(1) == TEST_Y).float().mean()
    leak = MLPClassifier(learning_rate_init=0.01, max_iter=1000, random_state=0).fit(*train).score(*test)
    return {"test accuracy": float(accuracy), "accuracy on the nuisance": leak}


def independent_features(weight: float) -> Results:
    """Contrastive learning on noisy copies, with the penalty on the 16 features before the head."""
    encoder, head, contrast, penalty = mlp(64, 16), mlp(16, 32), InfoNCELoss(0.2), TotalCorrelationLoss()

    def loss(rows: Tensor) -> Tensor:
        first, second = (encoder(X[rows] + 0.3 * torch.randn(len(rows), 64)) for _ in range(2))
        return contrast(head(first), head(second)) + weight * penalty(first)

    minimise((loss, [encoder, head], 2e-3), steps=800)
    train, test = encoder(X).detach(), encoder(TEST_X).detach()
    return {"total correlation": float(penalty(test)), "kNN accuracy": knn_probe(train, Y, test, TEST_Y, k=10).top1}


TASKS: dict[str, tuple[Callable[[float], Results], float]] = {
    "BarberAgakovLoss": (infogan, 1),
    "bottleneck_penalty": (bottleneck, 0.2),
    "AdversarialLoss": (lambda weight: remove_nuisance(weight, AdversarialLoss), 1),
    "CLUBLoss": (lambda weight: remove_nuisance(weight, CLUBLoss), 1),
    "TotalCorrelationLoss": (independent_features, 0.3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()

    def run(task: Callable[[float], Results], weight: float, seed: int) -> Results:
        torch.manual_seed(seed)
        return task(weight)

    rows = []
    for name in args.tasks:
        task, weight = TASKS[name]
        both = [[run(task, each, seed) for seed in args.seeds] for each in (0, weight)]
        for measure in both[0][0]:
            rows.append([f"`{name}`", measure, *(mean_and_sd([x[measure] for x in runs], 2) for runs in both)])
    print_markdown(["regularizer", "measure", "without", "with"], rows)


if __name__ == "__main__":
    main()
