import os
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from lightly.transforms import DINOTransform, SimCLRTransform
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision import transforms
from torchvision.transforms import v2

from mirepr.data import BatchAugment, load_images
from mirepr.data.images.views import ViewBatches

EVERYTHING = BatchAugment(16, vertical_flip_probability=0.5, rotation=20, blur_probability=0.5)
NORMALIZE = transforms.Normalize([0.3, 0.5, 0.6], [0.2, 0.25, 0.3])


def smooth_images(height, width, count=8):
    coarse = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return (torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear") * 255).byte()


def epoch(images, transform, number=0, **options):
    batches = ViewBatches(images, transform, **{"batch_size": 4, "workers": 0} | options)
    found = torch.stack([batch.views for batch in batches.epoch(number)])
    batches.close()
    return found


def noisy(picture):
    return transforms.ToTensor()(picture) * (torch.rand(()) + np.random.rand() + random.random()) / 3


@pytest.mark.parametrize("shape", [(20, 30), (130, 150)])
@pytest.mark.parametrize("transform", [EVERYTHING, noisy])
def test_where_an_image_is_stored_does_not_change_its_views(shape, transform, tmp_path, monkeypatch):
    pixels = smooth_images(*shape)
    monkeypatch.setattr("mirepr.data.images.views._WORTH_FORKING", 1)
    for index, image in enumerate(pixels):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / f"{index}.png")
    expected = epoch(load_images(pixels).train, transform)
    assert torch.equal(epoch(load_images(tmp_path).train, transform), expected)
    for module in ("scanning", "crops"):
        monkeypatch.setattr(f"mirepr.data.images.{module}.memory_for_images", lambda: 0)
    for source in (tmp_path, TensorDataset(pixels)):
        assert torch.equal(epoch(load_images(source).train, transform, workers=2), expected)


def test_large_images_get_the_views_that_small_ones_do(device):
    small, large = (load_images(smooth_images(side, side * 5 // 4)).train for side in (100, 400))
    assert small.store.is_stacked and not large.store.is_stacked
    assert (epoch(large, EVERYTHING, device=device).cpu() - epoch(small, EVERYTHING)).abs().mean() < 0.01


@pytest.mark.parametrize(("side", "transform"), [(20, EVERYTHING), (140, EVERYTHING), (20, noisy)])
def test_views_depend_on_the_seed_and_the_epoch_alone(side, transform):
    images = load_images(smooth_images(side, side, 16)).train
    expected = epoch(images, transform, 1)
    batches, state = ViewBatches(images, transform, batch_size=4, workers=2), torch.get_rng_state()
    next(batches.epoch(0))
    assert torch.equal(torch.stack([batch.views for batch in batches.epoch(1)]), expected)
    assert torch.equal(next(batches.epoch(1, start=3)).views, expected[3])
    assert not torch.equal(epoch(images, transform, 1, seed=1), expected)
    halves = [epoch(images, transform, 1, rank=rank, rank_count=2).unflatten(1, (2, -1)) for rank in (0, 1)]
    torch.testing.assert_close(torch.cat(halves, dim=2).flatten(1, 2), expected)
    assert torch.equal(state, torch.get_rng_state())
    batches.close()


@pytest.mark.parametrize("sides", [[8] * 9, range(8, 17)])
def test_rows_say_whose_views_they_are(sides):
    images = load_images([Image.new("L", (side, 8), 20 * row) for row, side in enumerate(sides)]).train.select(
        slice(1, 9)
    )
    batches = list(ViewBatches(images, BatchAugment(4, color_probability=0), views=3, batch_size=4).epoch(0))
    for views, rows in batches:
        assert (views[:, 0, 0, 0] * 255 / 20).round().tolist() == np.tile(rows + 1, 3).tolist()
    assert sorted(row for batch in batches for row in batch.rows) == list(range(8))


def test_files_are_decoded_once_for_all_the_workers(photo_folder, monkeypatch):
    monkeypatch.setattr("mirepr.data.images.views._WORTH_FORKING", 1)
    images = load_images(photo_folder).train
    expected, batches = epoch(images, EVERYTHING, 1, batch_size=3), ViewBatches(images, EVERYTHING, batch_size=3)
    list(batches.epoch(0))
    batches.close()
    monkeypatch.delattr("mirepr.data.images.items.decode")
    assert torch.equal(torch.stack([batch.views for batch in batches.epoch(1)]), expected)
    batches.close()


def test_batches_that_are_kept_stay_as_they_were(photo_folder):
    batches = ViewBatches(load_images(photo_folder).train, EVERYTHING, batch_size=2, workers=0)
    kept = [(batch.views[1:], batch.views[1:].clone()) for batch in batches.epoch(0)]
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("transform", [EVERYTHING, noisy])
def test_another_device_gets_its_views_there(transform, photo_folder, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which the meta device lacks
    batches = ViewBatches(
        load_images(photo_folder, image_size=16).train, transform, batch_size=4, device="meta", workers=1
    )
    assert [(views.device.type, views.shape) for views, _ in batches.epoch(0)] == [("meta", (8, 3, 16, 16))] * 7
    batches.close()


def test_deep_bands_keep_their_levels_in_views():
    for side in (8, 140):
        raw = np.arange(4095 - 8 * 13, 4095, dtype=np.uint16).reshape(8, 13, 1, 1) * np.ones((side, side), np.uint16)
        images = load_images(raw, scale=(0, 4095)).train
        views, rows = next(ViewBatches(images, BatchAugment(4, color_probability=0), batch_size=8).epoch(0))
        np.testing.assert_allclose(views[:8, :, 0, 0], raw[rows, :, 0, 0] / 4095, atol=1e-5)


@pytest.mark.parametrize(
    ("normalising", "plain"),
    [
        (SimCLRTransform(12), SimCLRTransform(12, normalize=None)),
        (lambda x: NORMALIZE(transforms.ToTensor()(x)), lambda x: x),
        (v2.Compose([v2.RandomCrop(12), NORMALIZE]), v2.RandomCrop(12)),
        (lambda x: np.asarray(x) / 127.5 - 1, lambda x: x),
        (lambda x: x.float() * 255, lambda x: x),
        (lambda batch: NORMALIZE(batch.flip(3)), v2.RandomHorizontalFlip(1)),
    ],
)
def test_a_transforms_normalisation_is_undone(normalising, plain):
    images = load_images(smooth_images(20, 20)).train
    torch.testing.assert_close(epoch(images, normalising), epoch(images, plain), atol=1e-5, rtol=0)


def test_a_multi_view_transform_sets_the_count():
    images = load_images(smooth_images(20, 20)).train
    batches = ViewBatches(images, DINOTransform(16, local_crop_size=8, n_local_views=3), batch_size=4, workers=0)
    assert (batches.views, next(batches.epoch(0)).views.shape) == (5, (20, 3, 16, 16))


def test_a_transform_that_keeps_each_images_own_size(photo_folder):
    images = load_images(photo_folder, image_size=10).train
    assert epoch(images, transforms.RandomHorizontalFlip()).shape == (7, 8, 3, 10, 10)


@pytest.mark.parametrize(
    ("side", "transform", "error", "message"),
    [
        (1, BatchAugment(1), ValueError, "1 × 1"),
        (8, BatchAugment(10**5), MemoryError, "lower the views"),
        (8, lambda x: (x - x.mean()) / x.std(), ValueError, "no fixed normalisation"),
        (8, lambda x: {"image": x}, ValueError, "returned a dict"),
        (8, lambda x: torch.cat([x, x]), ValueError, "3 bands, and it gives 6"),
        (8, "simclr", TypeError, "callable"),
    ],
)
def test_mistakes_are_named_before_any_batch(side, transform, error, message):
    with pytest.raises(error, match=message):
        ViewBatches(load_images(smooth_images(side, side)).train, transform, batch_size=4)


def test_no_processes_are_started_where_they_would_run_the_script_again(photo_folder, monkeypatch):
    for module in ("scanning", "views"):
        monkeypatch.setattr(f"mirepr.data.images.{module}._WORTH_FORKING", 1)
    expected = [epoch(load_images(photo_folder).train, transform, workers=2) for transform in (EVERYTHING, noisy)]
    monkeypatch.setattr("mirepr.data.images.workers._can_fork", lambda: False)
    monkeypatch.delattr("mirepr.data.images.workers.ProcessPoolExecutor")
    for transform, views in zip((EVERYTHING, noisy), expected, strict=True):
        assert torch.equal(epoch(load_images(photo_folder).train, transform, workers=2), views)


def test_a_killed_worker_is_named():
    parent = os.getpid()
    images = load_images(smooth_images(8, 8)).train
    with pytest.raises(MemoryError, match="lower workers"):
        epoch(images, lambda x: x if os.getpid() == parent else os._exit(1), workers=1)
