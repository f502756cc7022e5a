import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform
from torchvision.transforms.functional import rgb_to_grayscale

from mirepr.data import load_images
from mirepr.data.images.preprocessing import Preprocessing

NOISE = np.random.default_rng(0).integers(256, size=(100, 3, 6, 6), dtype=np.uint8)


def contents(split):
    return {image.numpy().tobytes() for image in split.images}


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(-1, 2)), max_size=150), st.floats(0.05, 0.5))
def test_no_image_is_in_two_of_training_validation_and_test(more, share):
    rows, labels = np.array([(row, row % 3) for row in range(30)] + more).T
    data = load_images({"images": NOISE[rows], "labels": labels})
    final, tuning = data.for_scoring(), data.for_scoring(share)
    parts = [contents(split) for split in (tuning.train, tuning.test, final.test)]
    assert sum(map(len, parts)) == len(set.union(*parts)) == len(set(rows))
    assert contents(final.train) == parts[0] | parts[1]


def test_copies_across_a_users_splits_are_counted_and_never_validated_on():
    arrays = {"x_train": NOISE[:20], "y_train": np.arange(20) % 2, "x_test": NOISE[10:25], "y_test": np.arange(15) % 2}
    with pytest.warns(UserWarning, match="10 of the 15 test images are copies"):
        data = load_images(arrays)
    assert data.for_scoring().test is data.test
    assert not contents(data.for_scoring(0.5).test) & contents(data.test)


@pytest.mark.parametrize("labels", [[-1, 0, 1, -1], [np.nan, 0, 1, np.nan], [float("nan"), "a", "b", None]])
def test_a_missing_label_is_no_class(labels):
    data = load_images({"images": NOISE[:4], "labels": labels})
    assert (data.train.labels.tolist(), len(data.classes)) == ([-1, 0, 1, -1], 2)


def test_a_class_that_only_the_test_split_has_is_named():
    with pytest.warns(UserWarning, match="only the test split.*owl"):
        load_images({"x_train": NOISE[:2], "y_train": ["a", "b"], "x_test": NOISE[2:4], "y_test": ["a", "owl"]})


def test_selecting_copies_no_pixels_and_leaves_the_callers_array_alone():
    given = NOISE.transpose(0, 2, 3, 1).copy()
    split = load_images(given).train.select([5, 3])
    assert np.shares_memory(split.store.held, given)
    assert np.array_equal(split.images, NOISE[[5, 3]])
    assert np.array_equal(given, NOISE.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("classes", "bands", "is_text"),
    [(range(10), 1, True), (range(10), 3, False), (range(4), 1, False), ("ABC", 3, True), (["cat", "A"], 1, False)],
)
def test_digits_and_letters_are_known(classes, bands, is_text):
    assert load_images({"x": NOISE[:20, :bands], "y": np.resize(list(classes), 20)}).is_text == is_text


@pytest.mark.parametrize(("name", "is_text"), [("KMNIST", True), ("SVHN", True), ("FashionMNIST", False)])
def test_data_sets_of_digits_are_known_by_name(name, is_text):
    methods = {"__len__": lambda _: 4, "__getitem__": lambda _, row: NOISE[row]}
    assert load_images(type(name, (), methods)()).is_text == is_text


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "interpolation"), [(24, "bicubic"), ((120, 90), "bilinear")])
def test_preprocessing_equals_timms(crop_mode, size, interpolation, photo_folder):
    options = {"crop_pct": 0.9, "crop_mode": crop_mode, "interpolation": interpolation}
    split = load_images(photo_folder).train.select(slice(0, 30, 7))
    transform = create_transform(size if isinstance(size, int) else (3, *size), normalize=False, **options)
    expected = torch.stack([transform(Image.open(photo_folder / name)) / 255 for name in split.names])
    assert torch.equal(torch.cat(list(split.batches(size, 2, preprocessing=Preprocessing(**options)))), expected)


@pytest.mark.parametrize("crop_mode", ["center", "border"])
def test_deep_bands_are_preprocessed_as_bytes_are(crop_mode):
    smooth = NOISE[:2, :1, :, :5] // 2 + 64
    steps = Preprocessing(0.8, crop_mode, "bicubic")
    expected = next(load_images(smooth).train.batches(9, 2, preprocessing=steps))
    deep = load_images(np.repeat(smooth.astype(np.uint16) * 257, 7, axis=1), scale=(0, 65535), channels_last=False)
    torch.testing.assert_close(
        next(deep.train.batches(9, 2, preprocessing=steps)), expected.expand(-1, 7, -1, -1), atol=0.006, rtol=0
    )


def test_bands_are_converted_only_where_that_is_right():
    colour, grey = load_images(NOISE).train, load_images(NOISE[:, :1]).train
    torch.testing.assert_close(next(colour.batches(6, 100, channels=1)), rgb_to_grayscale(colour.images / 255))
    assert torch.equal(next(grey.batches(6, 100, channels=3)), grey.images.expand(-1, 3, -1, -1) / 255)
    with pytest.raises(ValueError, match="13 bands, and these have 3"):
        colour.batches(6, 100, channels=13)


def test_a_picture_is_the_whole_file(photo_folder):
    split = load_images(photo_folder, image_size=16).train
    assert split.picture(7).tobytes() == Image.open(photo_folder / split.names[7]).tobytes()


@pytest.mark.parametrize("size", [4, 6, 9])
def test_plain_preprocessing_of_squares_is_timms_up_to_rounding(size):
    split = load_images(NOISE).train
    transform = create_transform(size, normalize=False, crop_pct=1.0, interpolation="bilinear")
    expected = torch.stack([transform(picture) / 255 for picture in split.pictures()])
    found = next(split.batches(size, 100, preprocessing=Preprocessing()))
    torch.testing.assert_close(found, expected, atol=1.01 / 255, rtol=0)
