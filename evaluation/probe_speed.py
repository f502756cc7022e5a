"""The probes beside lightly's and scikit-learn's, embedding beside the model alone, and the whole of a run's scoring.

python evaluation/probe_speed.py --data cifar10 --photos flowers/
"""

import argparse
import time

import numpy as np
import timm
import torch
import torch.nn.functional as F
from lightly.utils.benchmarking import knn_predict
from reporting import describe_hardware, median_seconds, print_markdown
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import mirepr
from mirepr.data import load_images
from mirepr.evaluation import knn_probe, linear_probe
from mirepr.evaluation.scoring import embed_sample, score_sample
from mirepr.messages import silenced
from mirepr.models.lookup import find_encoder


def row(task, peer_name, ours, peer, rounds):
    times = median_seconds({"ours": ours, "peer": peer}, rounds=rounds, warm_up=rounds > 1)
    return [task, f"{times['ours']:.3g}", peer_name, f"{times['peer']:.3g}", f"{times['peer'] / times['ours']:.2f}×"]


def knn_row(train_x, train_y, test_x, test_y, rounds):
    def lightly():
        bank, labels = F.normalize(torch.from_numpy(train_x)).T.contiguous(), torch.from_numpy(train_y)
        for batch in F.normalize(torch.from_numpy(test_x)).split(256):
            knn_predict(batch, bank, labels, int(train_y.max()) + 1, knn_k=200)

    def ours():
        knn_probe(train_x, train_y, test_x, test_y, k=200)

    task = f"`knn_probe`, {len(train_x):,} × {train_x.shape[1]}, {len(test_x):,} test rows"
    return row(task, "lightly `knn_predict`", ours, lightly, rounds)


def linear_row(train_x, train_y, test_x, test_y):
    scores = {}

    def ours():
        scores["ours"] = linear_probe(train_x, train_y, test_x, test_y).top1

    def grid_search():
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        grid = {"logisticregression__C": np.logspace(-4, 2, 7)}
        search = GridSearchCV(model, grid, cv=ShuffleSplit(1, test_size=0.2, random_state=0))
        with threadpool_limits(1):  # NumPy's and SciPy's thread pools would otherwise fight, and take ten times as long
            scores["peer"] = search.fit(train_x, train_y).score(test_x, test_y)

    found = row(f"`linear_probe`, {len(train_x):,} × {train_x.shape[1]}", "`GridSearchCV`", ours, grid_search, 1)
    return [f"{found[0]} ({scores['ours']:.1%})", found[1], f"{found[2]} ({scores['peer']:.1%})", *found[3:]]


def embedding_row(encoder, pixels, batch_size):
    """The model alone gets its batches ready made, in the layout that suits it best."""
    ready = encoder.normalized(pixels / 255).contiguous(memory_format=torch.channels_last).split(batch_size)

    @torch.no_grad()
    def alone():
        for batch in ready:
            encoder.backbone(batch)

    task = f"`embed`, {encoder.name}, {len(pixels):,} images of {encoder.image_size} px in memory"
    return row(task, "the model alone", lambda: mirepr.embed(encoder, pixels, whiten=False), alone, 2)


def photo_row(encoder, photos):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(encoder.backbone))

    @torch.no_grad()
    def with_timm():
        pictures = [transform(picture) for picture in photos.pictures(workers=0)]
        for batch in torch.stack(pictures).split(8):
            encoder.backbone(batch)

    task = f"`embed`, {encoder.name}, {len(photos):,} JPEG files"
    return row(task, "timm's transform and model", lambda: mirepr.embed(encoder, photos), with_timm, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="cifar10", help="small labelled images with a test split")
    parser.add_argument("--photos", required=True, help="a folder or zip of photos")
    parser.add_argument("--encoder", default="quicknet", help="a run's folder, or a model with random weights")
    args = parser.parse_args()
    data, photos = load_images(args.data), load_images(args.photos).train.select(np.arange(128))
    encoder = find_encoder(args.encoder, pretrained=False, image_size=data.image_size, device="cpu")

    start = time.perf_counter()
    sample = embed_sample(encoder, data, whiten=True)
    embedded = time.perf_counter()
    score_sample(sample)
    seconds = f"{embedded - start:.1f} s to embed and whiten, and {time.perf_counter() - embedded:.1f} s to probe"

    train_x, train_y = sample.plain_train_features, sample.train.labels
    test_x, test_y = sample.plain_test_features, sample.test.labels
    small = [np.ascontiguousarray(x[:: len(train_x) // 2000]) for x in (train_x, train_y, test_x, test_y)]
    narrow = [np.ascontiguousarray(x[:, :256]) if x.ndim == 2 else x for x in small]
    resnet = find_encoder("resnet18.a1_in1k", device="cpu")
    squares = (next(photos.batches(224, len(photos))) * 255).byte()
    with silenced():
        rows = [
            knn_row(*narrow, rounds=5),
            knn_row(*small, rounds=5),
            knn_row(train_x, train_y, test_x[::5].copy(), test_y[::5], rounds=1),
            linear_row(*narrow),
            embedding_row(encoder, data.test.images[:1024], 128),
            embedding_row(resnet, squares, 8),
            photo_row(resnet, photos),
        ]
    print(f"Seconds. {describe_hardware(torch.device('cpu'))}\n")
    print_markdown(["task", "mirepr", "peer", "its time", "speed"], rows)
    print(f"\nScoring {len(sample.train):,} + {len(sample.test):,} images of {encoder.name}: {seconds}.")


if __name__ == "__main__":
    main()
