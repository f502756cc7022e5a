"""Which score that needs no labels best ranks real runs by their accuracy.

Short runs of `train` differ in length, rate, temperature and views. Each score is taken on validation images, before
any whitening, and is compared with the validation accuracy of the saved encoder by Spearman's correlation.

    python evaluation/label_free_scores.py --data cifar10 path/to/photos
"""

import argparse
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from reporting import cached_result, print_markdown
from scipy.stats import spearmanr

import mirepr
from mirepr.data import load_images
from mirepr.evaluation import effective_rank
from mirepr.evaluation.probes.views import features_of_views, mi_of_views
from mirepr.messages import silenced

IMAGES, HELD_OUT, VIEWS = 3000, 1000, 4
VARIANTS = [
    {},
    {"steps": 5},
    {"steps": 20},
    {"steps": 300},
    {"lr": 1e-3},
    {"lr": 1.0},
    {"optimizer": "adamw"},
    {"optimizer": "adamw", "lr": 0.3},
    {"temperature": 0.03},
    {"temperature": 2.0},
    {"min_scale": 0.9, "color_strength": 0.0},
    {"min_scale": 0.02, "color_strength": 2.0},
    {"loss": "js"},
    {"projection_dim": 4},
]


def lidar(views):
    """From shape (views, images, features), as in Thilak et al. (2024)."""
    means = views.mean(0)
    residuals = (views - means).flatten(0, 1)
    within = residuals.T @ residuals / (len(residuals) - len(means))
    within += 1e-4 * within.trace() / len(within) * torch.eye(len(within))
    root = torch.linalg.inv(torch.linalg.cholesky(within))
    eigenvalues = torch.linalg.eigvalsh(root @ means.T.cov() @ root.T).clamp_min(0)
    return float(torch.special.entr(eigenvalues / eigenvalues.sum()).sum().exp())


def measure(data, variant, images):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = mirepr.train(images, out=folder, image_size=32, **{"steps": 100, **variant})
        metrics, encoder = run.metrics, mirepr.load_encoder(folder)
        checkpoint = torch.load(run.checkpoint_file, weights_only=True)
    plain, views = mirepr.embed(encoder, images.test, whiten=False), features_of_views(encoder, images.test, VIEWS)
    scores = {
        "RankMe": effective_rank(plain),
        "LiDAR": lidar(views.double()),
        "MI of held-out views": mi_of_views(views),
    }
    ranks = [checkpoint["notes"]["first_rank"], *(row["effective_rank"] for row in checkpoint["history"])]
    is_warned = any("collapsing" in str(each.message) for each in caught)
    accuracies = {"knn": metrics["knn_top1"], "linear": metrics["linear_top1"]}
    return {"scores": scores, **accuracies, "logged_ranks": ranks, "is_warned": is_warned}


def sample(split, count):
    return split.select(np.sort(np.random.default_rng(0).permutation(len(split))[:count]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", nargs="+", default=["cifar10"])
    parser.add_argument("--out", type=Path, default=Path("runs/label-free"))
    args = parser.parse_args()
    rows = []
    for data in args.data:
        images = load_images(data, image_size=32).for_scoring(validation=0.2)
        images = replace(images, train=sample(images.train, IMAGES), test=sample(images.test, HELD_OUT))
        with silenced():
            runs = [
                cached_result(args.out, lambda images=images, **x: measure(**x, images=images), data=data, variant=each)
                for each in VARIANTS
            ]
        for probe in ("knn", "linear"):
            accuracies = [run[probe] for run in runs]
            ranks = [spearmanr([run["scores"][name] for run in runs], accuracies)[0] for name in runs[0]["scores"]]
            span = f"{min(accuracies):.1%} to {max(accuracies):.1%}"
            rows.append([Path(data).stem, probe, span, *(f"{value:.2f}" for value in ranks)])
    print_markdown(["data", "probe", "accuracies", *runs[0]["scores"]], rows)


if __name__ == "__main__":
    main()
