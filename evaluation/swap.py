"""Does swapping the loss line cost accuracy? A SimCLR script as lightly's tutorial has it, on CIFAR-10.

Only the loss differs between runs. Defaults are chosen with --split validation, and reported on test.

    python evaluation/swap.py --data cifar10
    python evaluation/swap.py --split validation --losses lightly "rje:k=0" "rje:k=2"
"""

import argparse
import ast
import itertools
import multiprocessing
import time
from functools import cache

import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from reporting import describe_hardware, print_markdown

from mirepr import create_encoder, create_loss, embed
from mirepr.cli.summaries import mean_and_sd
from mirepr.data import BatchAugment, load_images
from mirepr.evaluation import knn_probe
from mirepr.hardware import choose_device, choose_precision

BATCH_SIZE = 256
ENCODERS = {
    "resnet10": {"name": "resnet18", "layers": (1, 1, 1, 1), "channels": (64, 64, 128, 256), "small_stem": False},
    "convnet": {"name": "convnet"},
}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.06, momentum=0.9, weight_decay=5e-4),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=2e-3),
}


def make_loss(spec):
    """ "lightly", or a name with options, such as "rje:form='b',temperature=0.3"."""
    name, _, options = spec.partition(":")
    options = {key: ast.literal_eval(value) for key, value in (x.split("=") for x in options.split(",") if x)}
    return NTXentLoss(**options) if name == "lightly" else create_loss(name, **options)


@cache
def read_data(source, split):
    data = load_images(source)
    return data.for_scoring(0.1) if split == "validation" else data


def knn_after_training(args, spec, optimizer_name, seed):
    torch.set_num_threads(max(1, multiprocessing.cpu_count() // args.jobs))
    data, device = read_data(args.data, args.split), choose_device(args.device)
    torch.manual_seed(seed)
    encoder = create_encoder(image_size=data.image_size, normalize=True, **ENCODERS[args.encoder])
    model = torch.nn.Sequential(encoder, SimCLRProjectionHead(encoder.num_features, 256, 128))
    model.to(device, memory_format=torch.channels_last)
    criterion, optimizer = make_loss(spec), OPTIMIZERS[optimizer_name](model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    images, augment = data.train.images.to(device), BatchAugment(data.image_size)
    use_bfloat16 = choose_precision("auto", device) == "bf16"

    start = time.perf_counter()
    for _ in range(args.epochs):
        order = torch.randperm(len(images), device=device)
        for rows in order[: len(order) // BATCH_SIZE * BATCH_SIZE].view(-1, BATCH_SIZE):
            views = augment(images[rows.repeat(2)]).contiguous(memory_format=torch.channels_last)
            with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
                projections = model(views)
            optimizer.zero_grad()
            criterion(*projections.float().chunk(2)).backward()
            optimizer.step()
        schedule.step()
    next(model.parameters()).sum().item()  # waits for a GPU
    seconds = time.perf_counter() - start

    train, test = embed(encoder, data.train), embed(encoder, data.test)
    accuracy = 100 * knn_probe(train, data.train.labels, test, data.test.labels, backend="torch").top1
    print(f"{spec} {optimizer_name} seed {seed}: {accuracy:.2f}", flush=True)
    return accuracy, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument(
        "--losses", nargs="+", default=["lightly", "infonce", "pcc", "drfc", "rje", "rje:form='b'", "js", "rpc", "dv"]
    )
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--encoder", choices=ENCODERS, default="resnet10")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()

    runs = list(itertools.product(range(args.seeds), args.losses, args.optimizers))
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        found = pool.starmap(knn_after_training, [(args, spec, name, seed) for seed, spec, name in runs], 1)

    def cell(spec, optimizer):
        accuracies, seconds = zip(
            *(x for run, x in zip(runs, found, strict=True) if run[1:] == (spec, optimizer)), strict=True
        )
        return f"{mean_and_sd(accuracies)} in {min(seconds):.0f} s"

    print(f"kNN accuracy on the {args.split} split: {args.encoder}, {args.epochs} epochs, {args.seeds} seeds")
    print(describe_hardware(choose_device(args.device)))
    print_markdown(
        ["loss", *args.optimizers], [[spec, *(cell(spec, x) for x in args.optimizers)] for spec in args.losses]
    )


if __name__ == "__main__":
    main()
