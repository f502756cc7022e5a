"""Training time and kNN accuracy on CIFAR-10: `train`'s defaults beside lightly's SimCLR and mirepr's first preset.

Every encoder is scored with and without the same whitening.

    python evaluation/time_to_accuracy.py --data cifar10
    python evaluation/time_to_accuracy.py --data cifar10 --only defaults --steps 300 1400
"""

import argparse
import tempfile
import time

import torch
from lightly.loss import NTXentLoss
from lightly.transforms import SimCLRTransform
from reporting import describe_hardware, print_markdown
from torch.utils.data import DataLoader, default_collate

import mirepr
from mirepr.data import load_images
from mirepr.data.images.workers import default_workers
from mirepr.hardware import choose_precision

CPU = torch.device("cpu")
FIRST_PRESET = {
    "encoder": "convnet",
    "encoder_options": {"strides": (1, 2, 1, 2, 1)},
    "keep_head": True,
    "min_scale": 0.1,
    "epochs": 10,
    "batch_size": 128,
}


def with_lightly(data, epochs):
    """lightly's documented pipeline, given our net, temperature, precision and memory layout."""
    torch.manual_seed(0)
    encoder = mirepr.create_encoder("quicknet", image_size=32, normalize=True, projection_dim=128)
    encoder.to(memory_format=torch.channels_last)
    transform = SimCLRTransform(32, cj_strength=0.5, gaussian_blur=0, normalize=None)
    loader = DataLoader(
        list(data.train.pictures()),
        batch_size=256,
        shuffle=True,
        drop_last=True,
        num_workers=default_workers(),
        collate_fn=lambda batch: default_collate(list(map(transform, batch))),
    )
    criterion, optimizer = NTXentLoss(0.13), torch.optim.SGD(encoder.parameters(), 0.06, 0.9, weight_decay=5e-4)
    schedule, started = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader)), time.perf_counter()
    for views in (batch for _ in range(epochs) for batch in loader):
        with torch.autocast("cpu", torch.bfloat16, enabled=choose_precision("auto", CPU) == "bf16"):
            projections = [encoder(view.contiguous(memory_format=torch.channels_last)).float() for view in views]
        optimizer.zero_grad()
        criterion(*projections).backward()
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - started
    encoder.head, encoder.num_features = torch.nn.Identity(), 4 * encoder.backbone.width
    scores = mirepr.probe(encoder, data, whiten=True, device="cpu", progress=False)
    return {**scores, "steps": epochs * len(loader), "train_seconds": seconds}


def with_mirepr(data, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return mirepr.train(data, out=folder, device="cpu", progress=False, **settings).metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--steps", type=int, nargs="+", default=[250], help="the lengths to try the defaults at")
    parser.add_argument("--epochs", type=int, default=1, help="the length of lightly's run")
    parser.add_argument("--only", nargs="+", choices=["defaults", "lightly", "preset"])
    args = parser.parse_args()

    data, results = load_images(args.data), []
    wanted = args.only or ["defaults", "lightly", "preset"]
    if "defaults" in wanted:
        results += [("the defaults", with_mirepr(data, steps=steps)) for steps in args.steps]
    if "lightly" in wanted:
        results.append(("lightly's SimCLR", with_lightly(data, args.epochs)))
    if "preset" in wanted:
        results.append(("the first preset", with_mirepr(data, **FIRST_PRESET)))
    rows = [
        [name, x["steps"], f"{x['train_seconds']:.0f}", f"{x['backbone_knn_top1']:.1%}", f"{x['knn_top1']:.1%}"]
        for name, x in results
    ]
    print(describe_hardware(CPU))
    print_markdown(["", "steps", "training seconds", "kNN before whitening", "kNN"], rows)


if __name__ == "__main__":
    main()
