"""An epoch's batches of views. They depend on the seed and the epoch alone, so a run can resume exactly."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, tee
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mirepr.data.images.augment import BatchAugment
from mirepr.data.images.crops import Decoded, box_shares, crop_into
from mirepr.data.images.filling import BatchFiller
from mirepr.data.images.preprocessing import as_floats, as_tensor
from mirepr.data.images.split import Split
from mirepr.data.images.store import Store
from mirepr.data.images.transforms import UserTransform
from mirepr.data.images.workers import derived_seed, generators_restored, total_memory

# Images stay on a GPU if they take no more than this share of its memory.
_GPU_SHARE = 0.25
# For fewer images, starting processes takes longer than it saves.
_WORTH_FORKING = 128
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

        self._make: Callable[[np.ndarray, int, int], Iterator[Tensor]]
        store, is_on_cpu = images.store, self.device.type == "cpu"
        # A subclass with a call of its own is run as any other callable is.
        is_users = type(transform).__call__ is not BatchAugment.__call__
        if is_users or not isinstance(transform, BatchAugment):
            user = UserTransform(transform, images, views)
            self.views, self.size, self._make = user.views, user.size, self._from_callable
            fill = partial(_fill_transformed, images, user, getattr(transform, "at_least", None))
            shape, dtype = self._checked_shape(), np.dtype(np.float32)
        elif store.is_stacked:
            self.views, self.size, self._make = views, transform.size, partial(self._from_stacks, transform)
            fill = partial(_fill_whole, store, Decoded(images, None))
            shape, dtype = (1, *self._checked_shape()[1:3], *store.shapes[0]), store.pixel_type
        else:
            self.views, self.size, self._make = views, transform.size, partial(self._from_crops, transform)
            # The smallest crop should still have the view's pixels.
            at_least = max(_SMALLEST_KEPT_SIDE, math.ceil(self.size / math.sqrt(transform.min_scale)))
            fill = partial(_fill_cropped, store, Decoded(images, at_least), transform if is_on_cpu else None)
            shape, dtype = self._checked_shape(), np.dtype(np.float32) if is_on_cpu else store.pixel_type
        runs_user_code, is_many = is_users or store.runs_user_code, len(images) >= _WORTH_FORKING
        self._filler = BatchFiller(fill, shape, dtype, workers, is_python_bound=is_many, runs_user_code=runs_user_code)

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
        self._filler.close()

    def _checked_shape(self) -> tuple[int, ...]:
        shape = (self.views, self._own.stop - self._own.start, self.images.channels, self.size, self.size)
        if (size := 4 * math.prod(shape)) > total_memory() / 4:
            raise MemoryError(
                f"a batch of {shape[0] * shape[1]:,} views at {self.size:,} px would take {size / 1e9:,.0f} GB: "
                "lower the views, their size or the batch size"
            )
        return shape

    def _draws(self, augment: BatchAugment, epoch: int, start: int, device: torch.device) -> Iterator[Tensor]:
        """Of shape (views, own rows, draws). Every rank draws for the whole batch, so their number does not matter."""
        generator = torch.Generator(device).manual_seed(derived_seed(self.seed, epoch))
        shape = (self.views, self.batch_size, augment.draws_per_image)
        every = (torch.rand(shape, generator=generator, device=device)[:, self._own] for _ in range(len(self)))
        return islice(every, start, None)

    def _filled(self, inputs: Iterable[tuple[np.ndarray, ...]]) -> Iterator[Tensor]:
        # A CPU has no time to spare while it trains, so only for a GPU are batches made ahead.
        batches = self._filler.batches(inputs, runs_ahead=self.device.type != "cpu")
        return (batch.flatten(0, 1).to(self.device) for batch in batches)

    def _from_stacks(self, augment: BatchAugment, batches: np.ndarray, epoch: int, start: int) -> Iterator[Tensor]:
        """Small images of one shape are cropped a batch at a time, on the device."""
        for stack, draws in zip(self._stacks(batches), self._draws(augment, epoch, start, self.device), strict=True):
            yield augment(stack.repeat(self.views, 1, 1, 1), draws.flatten(0, 1))

    def _stacks(self, batches: np.ndarray) -> Iterable[Tensor]:
        store, held = self.images.store, self.images.store.held
        if held is None:
            return self._filled((rows[None],) for rows in batches)
        batches, is_cuda = self.images.rows[batches], self.device.type == "cuda"
        if is_cuda and store.is_8_bit and held.nbytes <= _GPU_SHARE * torch.cuda.mem_get_info(self.device)[1]:
            if self._on_device is None:
                self._on_device = as_tensor(store.to_pixels(held)).to(self.device)
            return (self._on_device[rows] for rows in torch.as_tensor(batches, device=self.device))
        return (torch.from_numpy(store.to_pixels(held[rows])).to(self.device) for rows in batches)

    def _from_crops(self, augment: BatchAugment, batches: np.ndarray, epoch: int, start: int) -> Iterator[Tensor]:
        """Other images are cropped one by one, by the workers. On a GPU, the other steps take a batch at a time."""
        store = self.images.store
        for_workers, for_device = tee(self._draws(augment, epoch, start, torch.device("cpu")))
        inputs = (
            (rows[None], box_shares(augment, draws, store.shapes[self.images.rows[rows]]), draws.numpy())
            for rows, draws in zip(batches, for_workers, strict=True)
        )
        for views, draws in zip(self._filled(inputs), for_device, strict=True):
            is_finished = self.device.type == "cpu"
            yield views if is_finished else augment.finish(views, draws.flatten(0, 1).to(self.device), _white(store))

    def _from_callable(self, batches: np.ndarray, epoch: int, start: int) -> Iterator[Tensor]:
        return self._filled(
            (rows[None], np.array([[derived_seed(self.seed, epoch, x) for x in rows]])) for rows in batches
        )


def _white(store: Store) -> int:
    return 255 if store.is_8_bit else 1


def _fill_whole(store: Store, decoded: Decoded, out: Tensor, rows: np.ndarray) -> None:
    with store.isolated():
        for place, row in zip(out[0], rows[0], strict=True):
            place.copy_(decoded[row])


def _fill_cropped(
    store: Store,
    decoded: Decoded,
    finisher: BatchAugment | None,
    out: Tensor,
    rows: np.ndarray,
    boxes: np.ndarray,
    draws: np.ndarray,
) -> None:
    with store.isolated():
        images = [decoded[row] for row in rows[0]]
    for view, place in enumerate(out):
        crops = crop_into(place if finisher is None else torch.empty_like(place), images, boxes[view])
        if finisher is not None:
            finisher.finish(crops, torch.from_numpy(draws[view]), _white(store), out=place)


def _fill_transformed(
    images: Split, transform: UserTransform, at_least: int | None, out: Tensor, rows: np.ndarray, seeds: np.ndarray
) -> None:
    with generators_restored():
        for column, (row, seed) in enumerate(zip(images.rows[rows[0]], seeds[0].tolist(), strict=True)):
            out[:, column] = as_floats(torch.from_numpy(transform(images.store.pixels(row, at_least), seed)))
