"""Training time and kNN accuracy on CIFAR-10: the CPU preset beside lightly's SimCLR, with the same network.

lightly starts as its documentation has it. Each later row adds some of the preset's choices.

    python evaluation/time_to_accuracy.py --data cifar10 [--run runs/cifar10/cpu/infonce-0]
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path

import torch
from lightly.loss import NTXentLoss
from lightly.transforms import SimCLRTransform
from reporting import describe_hardware, print_markdown
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_pil_image

import mirepr
from mirepr.data import load_images
from mirepr.data.images.loading import default_workers
from mirepr.evaluation import knn_probe
from mirepr.hardware import choose_precision
from mirepr.training.loop.optimizers import create_optimizer
from mirepr.training.loop.run_folder import Run

PRESET = runpy.run_path(str(Path(__file__).parents[1] / "recipes" / "cifar10.py"))["PRESETS"]["cpu"]
CPU = torch.device("cpu")


def train_with_lightly(images, epochs, *, fast, tuned):
    torch.manual_seed(0)
    encoder = mirepr.create_encoder(PRESET["encoder"], image_size=32, projection_dim=128, **PRESET["encoder_options"])
    layout = torch.channels_last if fast else torch.contiguous_format
    encoder.to(memory_format=layout)
    crops = {"input_size": PRESET["view_size"], "min_scale": PRESET["min_scale"]} if tuned else {"input_size": 32}
    transform, pictures = SimCLRTransform(cj_strength=0.5, gaussian_blur=0, **crops), list(map(to_pil_image, images))
    loader = DataLoader(
        pictures,
        batch_size=256,
        shuffle=True,
        drop_last=True,
        num_workers=default_workers(),
        collate_fn=lambda batch: torch.utils.data.default_collate(list(map(transform, batch))),
    )
    if tuned:
        criterion = NTXentLoss(PRESET["temperature"])
        optimizer = create_optimizer(encoder, "muon", lr=PRESET["lr"], weight_decay=0.05, momentum=0.9)
    else:
        criterion, optimizer = NTXentLoss(), torch.optim.SGD(encoder.parameters(), 0.06, 0.9, weight_decay=5e-4)
    schedule, started = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader)), time.perf_counter()
    for views in (batch for _ in range(epochs) for batch in loader):
        with torch.autocast("cpu", torch.bfloat16, enabled=fast and choose_precision("auto", CPU) == "bf16"):
            projections = [encoder(view.contiguous(memory_format=layout)).float() for view in views]
        optimizer.zero_grad()
        criterion(*projections).backward()
        optimizer.step()
        schedule.step()
    return encoder, epochs, time.perf_counter() - started


def from_run(run):
    return mirepr.load_encoder(run.folder), run.metrics["epochs"], run.metrics["train_seconds"]


def row(name, data, encoder, epochs, seconds):
    head, encoder.head = encoder.head.eval(), torch.nn.Identity()
    features = [mirepr.embed(encoder.to(memory_format=torch.channels_last), split) for split in (data.train, data.test)]
    with torch.no_grad():
        projections = [head(torch.from_numpy(x)) for x in features]
    scores = [
        knn_probe(train, data.train.labels, test, data.test.labels).top1 for train, test in (projections, features)
    ]
    return [name, epochs, f"{seconds:.0f}", *(f"{score:.1%}" for score in scores)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--epochs", type=int, default=2, help="for lightly. The preset gets one, of twice the views")
    parser.add_argument("--run", type=Run, help="a finished run of the whole preset, to add as a row")
    args = parser.parse_args()
    data, rows = load_images(args.data), []
    for name, options in {
        "lightly": {"fast": False, "tuned": False},
        "and bfloat16, channels last": {"fast": True, "tuned": False},
        "and Muon, T = 0.13, 16 px views": {"fast": True, "tuned": True},
    }.items():
        rows.append(row(name, data, *train_with_lightly(data.train.images, args.epochs, **options)))
    with tempfile.TemporaryDirectory() as folder:
        short = mirepr.train(data, out=folder, device="cpu", progress=False, **PRESET | {"epochs": 1})
        rows += [row("mirepr", data, *from_run(run)) for run in (short, args.run) if run]
    print(describe_hardware(CPU))
    print_markdown(["", "epochs", "training seconds", "kNN after the head", "kNN before it"], rows)


if __name__ == "__main__":
    main()
