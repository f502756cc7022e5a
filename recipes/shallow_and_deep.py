"""Do PCC and D-RFC beat CPC? The two tasks of Tsai et al. (2020) under linear evaluation, at a CPU's size.

Shallow: an MLP for each half of an image, and a bilinear critic. The top half's features are scored.
Deep: a timm ResNet's global feature of one view, against each place in its feature map of another.
Only the loss differs between runs. The paper's PCC is "js" here.

    python recipes/shallow_and_deep.py --data cifar10
"""

import argparse
import functools
from pathlib import Path

import timm.optim
import torch
from lightly.models.modules import SimCLRProjectionHead
from results import cached_result, print_markdown
from torch import Tensor, nn

import mirepr
from mirepr.cli.summaries import mean_and_sd
from mirepr.data import BatchAugment, ImageData, load_images
from mirepr.evaluation import linear_probe
from mirepr.hardware import choose_precision

LOSSES = ("cpc", "drfc", "js", "pcc")


class Shallow(nn.Module):
    epochs, batch_size, optimizer = 10, 128, {"opt": "adamw", "lr": 3e-4, "fused": True}

    def __init__(self, loss: str, data: ImageData) -> None:
        super().__init__()
        pixels = data.train.images[0].numel() // 2
        self.top, self.bottom = (
            nn.Sequential(
                *(nn.Flatten(), nn.BatchNorm1d(pixels, affine=False), nn.Linear(pixels, 300), nn.ReLU()),
                *(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 100)),
            )
            for _ in range(2)
        )
        self.criterion = mirepr.create_loss(loss, critic=mirepr.BilinearCritic(100))

    def forward(self, images: Tensor) -> Tensor:
        return self.top(images.chunk(2, dim=2)[0])

    def loss(self, images: Tensor) -> Tensor:
        return self.criterion(self(images), self.bottom(images.chunk(2, dim=2)[1]))


class Deep(nn.Module):
    epochs, batch_size, optimizer = 2, 256, {"opt": "adamw", "lr": 2e-3, "fused": True}

    def __init__(self, loss: str, data: ImageData) -> None:
        super().__init__()
        size = {"image_size": data.image_size, "in_channels": data.channels, "small_stem": False}
        self.encoder = mirepr.create_encoder("resnet18", layers=(1, 1, 1, 1), channels=(64, 64, 128, 128), **size)
        self.global_head, self.local_head = SimCLRProjectionHead(128, 256, 64), SimCLRProjectionHead(64, 128, 64)
        self.criterion, self.augment = mirepr.create_loss(loss, temperature=0.2), BatchAugment(data.image_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(self.encoder.normalized(images))

    def loss(self, images: Tensor) -> Tensor:
        views = self.encoder.normalized(self.augment(images.repeat(2, 1, 1, 1)))
        views = views.contiguous(memory_format=torch.channels_last)
        last, (local,) = self.encoder.backbone.forward_intermediates(views, indices=[2])
        whole = self.global_head(last.mean((2, 3))).chunk(2)
        places = self.local_head(local.flatten(2).mT.flatten(0, 1)).chunk(2)
        rows = torch.arange(len(images))
        keys = {"labels": rows, "target_labels": rows.repeat_interleave(local[0, 0].numel())}
        return sum(self.criterion.one_way(x, y, **keys) for x, y in zip(whole, places[::-1], strict=True)) / 2


TASKS = {"shallow": Shallow, "deep": Deep}


@functools.cache
def read_data(source: str, validation: float | None) -> ImageData:
    data = load_images(source)
    return data.for_scoring(validation) if validation else data.for_scoring()


def accuracy(
    task: str, loss: str | None, epochs: int | None, seed: int, source: str, validation: float | None
) -> float:
    """With no loss, that of the untrained encoder."""
    torch.manual_seed(seed)
    data = read_data(source, validation)
    model = TASKS[task](loss or LOSSES[0], data).to(memory_format=torch.channels_last)
    optimizer = timm.optim.create_optimizer_v2(model, **model.optimizer)
    images, size = data.train.images, min(model.batch_size, len(data.train))
    orders = [torch.randperm(len(images))[: len(images) // size * size] for _ in range(epochs or model.epochs)]
    batches = torch.cat(orders).view(-1, size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for rows in batches if loss else ():
        with torch.autocast("cpu", torch.bfloat16, enabled=choose_precision("auto", images.device) == "bf16"):
            value = model.loss(images[rows] / 255)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        schedule.step()
    return linear_probe(*(x for part in (data.train, data.test) for x in (mirepr.embed(model, part), part.labels))).top1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--out", type=Path, default=Path("runs/shallow-and-deep"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, help="in place of each task's own")
    parser.add_argument("--validation", type=float, help="score on this share of the training set, for tuning")
    args = parser.parse_args()

    def cell(task: str, loss: str | None) -> str:
        settings = {
            "task": task,
            "loss": loss,
            "epochs": args.epochs,
            "source": args.data,
            "validation": args.validation,
        }
        return mean_and_sd([cached_result(args.out, accuracy, seed=seed, **settings) for seed in args.seeds], scale=100)

    rows = [[loss or "untrained", *(cell(task, loss) for task in args.tasks)] for loss in (*LOSSES, None)]
    print_markdown(["linear accuracy (%)", *args.tasks], rows)


if __name__ == "__main__":
    main()
