"""An epoch's batches of views. They depend on the seed and the epoch alone, so a run can resume exactly."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mirepr.data.images.augment import BatchAugment
from mirepr.data.images.crops import CropJob, Decoded, box_shares, do_crop_job
from mirepr.data.images.preprocessing import as_floats, as_tensor
from mirepr.data.images.split import Split
from mirepr.data.images.store import Store
from mirepr.data.images.transforms import UserTransform
from mirepr.data.images.workers import Workers, derived_seed, generators_restored, total_memory

# Images stay on a GPU if they take no more than this share of its memory.
_GPU_SHARE = 0.25
# A job's views should stay in the processor's cache.
_VALUES_PER_JOB = 2**20
_IMAGES_PER_JOB = 64
# Crops start and end at whole pixels, so a smaller image would have too few places for them.
_SMALLEST_KEPT_SIDE = 64


class ViewBatch(NamedTuple):
    views: Tensor  # pixels from 0 to 1: the first views of the images, then their second, and so on
    rows: np.ndarray  # of the images


class ViewBatches:
    """One rank's part of each batch. The views are the same wherever the images are stored, and for any rank count.

    Args:
        transform: A `BatchAugment`, or a callable that turns one image into a view or a list of views.
        views: How many to make of each image, unless the transform makes several itself.
        batch_size: The images in a batch, over all the ranks.
    """

    def __init__(
        self,
        images: Split,
        transform: BatchAugment | Callable[[Any], Any],
        *,
        views: int = 2,
        batch_size: int,
        seed: int = 0,
        rank: int = 0,
        rank_count: int = 1,
        device: torch.device | str = "cpu",
        workers: int | None = None,
    ) -> None:
        self.images, self.seed, self.device = images, seed, torch.device(device)
        self.batch_size = min(batch_size, len(images))
        if self.batch_size < 2 * rank_count:
            raise ValueError(f"a batch needs two images for each process, got {self.batch_size} for {rank_count}")
        if images.shapes.max() < 2:
            raise ValueError("the images are 1 × 1 pixels, so there is nothing in them to crop or to learn from")
        self._own = slice(*(self.batch_size * each // rank_count for each in (rank, rank + 1)))
        self._on_device: Tensor | None = None
        self._dropped: deque[np.ndarray] = deque(maxlen=3)

        self._make: Callable[[np.ndarray, int, int], Iterator[Tensor]]
        if isinstance(transform, BatchAugment) and type(transform).__call__ is BatchAugment.__call__:
            self.views, self.size = views, transform.size
            self._check_memory()
            # The smallest crop should still have the view's pixels.
            needed = max(_SMALLEST_KEPT_SIDE, math.ceil(self.size / math.sqrt(transform.min_scale)))
            at_least = None if images.store.is_stacked else needed
            self._decoded = Decoded(images.store, at_least, workers)
            self._workers = Workers(do_crop_job, workers)
            self._make = partial(self._from_stacks if images.store.is_stacked else self._from_crops, transform)
        else:
            user = UserTransform(transform, images, views)
            self.views, self.size = user.views, user.size
            self._check_memory()
            work = partial(_transform_each, images.store, user, getattr(transform, "at_least", None))
            self._decoded = Decoded(images.store, None, 0)
            self._workers = Workers(work, workers, runs_user_code=True)
            self._make = self._from_callable

    def __len__(self) -> int:
        return len(self.images) // self.batch_size

    def epoch(self, epoch: int, start: int = 0) -> Iterator[ViewBatch]:
        """The epoch's batches, from number `start` on."""
        # The images that do not fill a last batch wait for another epoch's shuffle.
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.images))
        batches = order[: len(self) * self.batch_size].reshape(len(self), -1)[start:, self._own]
        yield from map(ViewBatch, self._make(batches, epoch, start), batches)

    def close(self) -> None:
        """End the workers. They start again if another epoch is read."""
        self._decoded.close()
        self._workers.close()

    def _check_memory(self) -> None:
        count = self.views * (self._own.stop - self._own.start)
        if (size := 4 * count * self.images.channels * self.size**2) > total_memory() / 4:
            raise MemoryError(
                f"a batch of {count:,} views at {self.size:,} px would take {size / 1e9:,.0f} GB: "
                "lower the views, their size or the batch size"
            )

    def _draws(self, augment: BatchAugment, epoch: int, start: int, device: torch.device) -> Iterator[Tensor]:
        """Of shape (views, own rows, draws). Every rank draws for the whole batch, so their number does not matter."""
        generator = torch.Generator(device).manual_seed(derived_seed(self.seed, epoch))
        shape = (self.views, self.batch_size, augment.draws_per_image)
        every = (torch.rand(shape, generator=generator, device=device)[:, self._own] for _ in range(len(self)))
        return islice(every, start, None)

    def _jobs(self, count: int) -> list[slice]:
        step = min(_IMAGES_PER_JOB, max(1, _VALUES_PER_JOB // (self.images.channels * self.size**2)))
        return [slice(start, start + step) for start in range(0, count, step)]

    def _from_stacks(self, augment: BatchAugment, batches: np.ndarray, epoch: int, start: int) -> Iterator[Tensor]:
        """Small images of one shape are cropped a batch at a time, on the device."""
        draws = self._draws(augment, epoch, start, self.device)
        for stack, drawn in zip(self._stacks(self.images.rows[batches]), draws, strict=True):
            yield augment(stack.to(self.device).repeat(self.views, 1, 1, 1), drawn.flatten(0, 1))

    def _stacks(self, batches: np.ndarray) -> Iterable[Tensor]:
        store = self.images.store
        if store.held is None:
            return (torch.from_numpy(np.stack(images)) for images in self._decoded.map(batches))
        held, is_cuda = store.held, self.device.type == "cuda"
        if is_cuda and store.is_8_bit and held.nbytes <= _GPU_SHARE * torch.cuda.mem_get_info(self.device)[1]:
            if self._on_device is None:
                self._on_device = as_tensor(store.to_pixels(held)).to(self.device)
            return (self._on_device[rows] for rows in torch.as_tensor(batches, device=self.device))
        return (torch.from_numpy(store.to_pixels(held[rows])) for rows in batches)

    def _from_crops(self, augment: BatchAugment, batches: np.ndarray, epoch: int, start: int) -> Iterator[Tensor]:
        """Other images are cropped one by one, in threads. On a GPU, the other steps then take a batch at a time."""
        batches, parts, cpu = self.images.rows[batches], self._jobs(batches.shape[1]), torch.device("cpu")
        white = 255 if self.images.store.is_8_bit else 1
        images = self._decoded.map((rows[part] for rows in batches for part in parts), len(parts))
        under_way: deque[tuple[Tensor, Tensor]] = deque()

        def jobs() -> Iterator[CropJob]:
            for rows, draws in zip(batches, self._draws(augment, epoch, start, cpu), strict=True):
                boxes = box_shares(augment, draws, self.images.store.shapes[rows])
                views = self._empty_views((*draws.shape[:2], self.images.channels, self.size, self.size))
                under_way.append((views, draws))
                for part in parts:
                    finish = partial(augment.finish, white=white) if self.device == cpu else None
                    yield CropJob(next(images), boxes[:, part], draws[:, part], finish, views[:, part])

        # A CPU has no time to spare while it trains, so only for a GPU is a whole batch made ahead.
        done = self._workers.map(jobs(), 0 if self.device == cpu else len(parts))
        for _ in batches:
            for _ in parts:
                next(done)
            views, draws = (each.flatten(0, 1).to(self.device) for each in under_way.popleft())
            yield views if self.device == cpu else augment.finish(views, draws, white)

    def _empty_views(self, shape: tuple[int, ...]) -> Tensor:
        """Fresh memory takes as long to touch as the views take to make, so a batch that was dropped is used again."""
        holds_bytes = self.device.type != "cpu" and self.images.store.is_8_bit
        memory = self._dropped.pop() if self._dropped else np.empty(shape, np.uint8 if holds_bytes else np.float32)
        lent = memory.view()
        weakref.finalize(lent, self._dropped.append, memory)
        return torch.from_numpy(lent)

    def _from_callable(self, batches: np.ndarray, epoch: int, start: int) -> Iterator[Tensor]:
        parts, stored = self._jobs(batches.shape[1]), self.images.rows
        jobs = (
            [(stored[row], derived_seed(self.seed, epoch, row)) for row in rows[part]]
            for rows in batches
            for part in parts
        )
        made = self._workers.map(jobs, len(parts))
        for _ in batches:
            views = [as_floats(torch.from_numpy(next(made)).to(self.device)) for _ in parts]
            yield torch.cat(views, dim=1).flatten(0, 1)


def _transform_each(
    store: Store, transform: UserTransform, at_least: int | None, job: list[tuple[int, int]]
) -> np.ndarray:
    with generators_restored():
        views = [transform(store.pixels(row, at_least), seed) for row, seed in job]
    if len({each.dtype for each in views}) > 1:
        views = [as_floats(torch.from_numpy(each)).numpy() for each in views]
    return np.stack(views, axis=1)
