"""An epoch's batches of views. They depend on the seed and the epoch alone, so a run can resume exactly."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from lightly.transforms import SimCLRViewTransform
from torch import Tensor

from mirepr.data import BatchAugment, ImageData
from mirepr.data.images.files import ImageFile, ImageFiles
from mirepr.data.images.loading import read_in_workers
from mirepr.training.loop.processes import Ranks, derived_seed
from mirepr.training.settings import Settings

# Images stay on a GPU if they take no more than this share of its memory.
_GPU_SHARE = 0.25


class ViewBatches:
    """Yields this rank's part of each batch: the first views of its images, then their second, and so on."""

    def __init__(self, data: ImageData, settings: Settings, ranks: Ranks, workers: int | None) -> None:
        self.images, self.seed, self.ranks, self.workers = data.train.images, settings.seed, ranks, workers
        self.views = settings.views
        self.batch_size = min(settings.batch_size, len(self.images))
        if self.batch_size < 2 * ranks.count:
            raise ValueError(f"a batch needs two images for each process, got {self.batch_size} for {ranks.count}")
        self.own = slice(*(self.batch_size * rank // ranks.count for rank in (ranks.own, ranks.own + 1)))
        min_scale, color_strength = (0.2, 0.5) if isinstance(self.images, Tensor) else (0.08, 1.0)
        self.augment = BatchAugment(
            settings.view_size or data.image_size,
            min_scale=min_scale if settings.min_scale is None else settings.min_scale,
            color_strength=color_strength if settings.color_strength is None else settings.color_strength,
            flip_probability=0.5 * settings.flip,
        )
        if isinstance(self.images, Tensor) and _fits(self.images, ranks.device):
            self.images = self.images.to(ranks.device)

    def __len__(self) -> int:
        return len(self.images) // self.batch_size

    def epoch(self, epoch: int) -> Iterator[Tensor]:
        # The images that do not fill a last batch wait for another epoch's shuffle.
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.images))
        batches = order[: len(self) * self.batch_size].reshape(len(self), -1)[:, self.own]
        if isinstance(self.images, Tensor):
            return self._from_memory(self.images, batches, epoch)
        return self._from_disk(self.images, batches, epoch)

    def _from_memory(self, images: Tensor, batches: np.ndarray, epoch: int) -> Iterator[Tensor]:
        device = self.ranks.device
        generator = torch.Generator(device).manual_seed(derived_seed(self.seed, epoch))
        for rows in torch.as_tensor(np.tile(batches, self.views), device=images.device):
            # Every rank draws for the whole batch, so the views do not depend on how many ranks there are.
            draws = torch.rand(
                self.views, self.batch_size, self.augment.draws_per_image, generator=generator, device=device
            )
            yield self.augment(images[rows].to(device), draws[:, self.own].flatten(0, 1))

    def _from_disk(self, images: ImageFiles, batches: np.ndarray, epoch: int) -> Iterator[Tensor]:
        jobs = ([(images.files[row], derived_seed(self.seed, epoch, row)) for row in rows] for rows in batches)
        pin_memory = self.ranks.device.type == "cuda"
        return read_in_workers(_FileViews(self.augment, self.views), jobs, workers=self.workers, pin_memory=pin_memory)


def _fits(images: Tensor, device: torch.device) -> bool:
    return device.type != "cuda" or images.nbytes <= _GPU_SHARE * torch.cuda.mem_get_info(device)[1]


@dataclass(frozen=True)
class _FileViews:
    """uint8 views of each file, by lightly's SimCLR transform."""

    augment: BatchAugment
    count: int

    def __call__(self, job: list[tuple[ImageFile, int]]) -> Tensor:
        size, min_scale = self.augment.size, self.augment.min_scale
        transform = SimCLRViewTransform(
            size,
            cj_strength=self.augment.color_strength,
            min_scale=min_scale,
            hf_prob=self.augment.flip_probability,
            normalize=None,
        )
        views = torch.empty(self.count, len(job), 3, size, size, dtype=torch.uint8)
        # The transform draws from the global generators, which are the caller's if there are no workers.
        numpy_state = np.random.get_state()
        with torch.random.fork_rng(devices=[]):
            for row, (file, seed) in enumerate(job):
                torch.default_generator.manual_seed(seed)
                np.random.seed(seed)
                image = file.read(at_least=round(size / min_scale**0.5))
                for view in views:
                    view[row] = transform(image).mul_(255).round_()
        np.random.set_state(numpy_state)
        return views.flatten(0, 1)
