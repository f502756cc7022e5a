import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from mirepr.data import load_images

RAW = np.random.default_rng(0).integers(4096, size=(4, 10, 10, 13)).astype(np.uint16)
RAW[0, 0, 0] = 4095
RAW[1] //= 40  # a dark image must stay dark


def pixels(source, **options):
    split = load_images(source, **options).train
    return torch.cat(list(split.batches(split.image_size, 3))).numpy().transpose(0, 2, 3, 1)


def write_deep_colour_png(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b""))


@pytest.mark.parametrize(
    ("suffix", "bands", "write"),
    [
        ("png", 1, lambda path, x: Image.fromarray(x[..., 0]).save(path)),
        ("png", 3, write_deep_colour_png),
        ("tif", 1, lambda path, x: Image.fromarray(x[..., 0]).save(path, compression="tiff_lzw")),
        ("tif", 1, lambda path, x: tifffile.imwrite(path, x[..., 0], byteorder=">")),
        ("tif", 1, lambda path, x: tifffile.imwrite(path, x[..., 0].astype(np.int16))),
        ("tif", 1, lambda path, x: tifffile.imwrite(path, x[..., 0].astype(np.float64))),
        ("tif", 3, lambda path, x: tifffile.imwrite(path, x, photometric="rgb")),
        ("tif", 13, lambda path, x: tifffile.imwrite(path, x)),
        ("tif", 13, lambda path, x: tifffile.imwrite(path, x.transpose(2, 0, 1))),
        ("tif", 5, lambda path, x: tifffile.imwrite(path, x.transpose(2, 0, 1), imagej=True)),
        ("tif", 13, lambda path, x: tifffile.imwrite(path, x, planarconfig="contig", metadata=None)),
        ("tif", 13, lambda path, x: tifffile.imwrite(path, x.transpose(2, 0, 1), planarconfig="separate")),
    ],
)
def test_12_bit_files_keep_every_level_on_one_scale(suffix, bands, write, tmp_path):
    for index, image in enumerate(RAW):
        write(tmp_path / f"{index}.{suffix}", image[..., :bands])
    expected = np.broadcast_to(RAW[..., :bands] / 4095, (4, 10, 10, max(3, bands)))
    np.testing.assert_allclose(pixels(tmp_path), expected, atol=1e-6)
    assert load_images(tmp_path).scale == (0, 4095)


def test_bytes_in_wider_files_and_a_fourth_band_that_is_not_alpha(tmp_path):
    small = (RAW // 16).astype(np.uint8)
    Image.fromarray(small[0, ..., 0].astype(np.int32)).save(tmp_path / "wide.tif")
    np.testing.assert_allclose(pixels(tmp_path / "wide.tif")[0, ..., 0], small[0, ..., 0] / 255, atol=1e-6)
    tifffile.imwrite(tmp_path / "infrared.tif", small[0, ..., :4], photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_allclose(pixels(tmp_path / "infrared.tif")[0], small[0, ..., :4] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("convert", "scale"),
    [
        (lambda x: (x * 9999).round().astype(np.uint16), (0, 9999)),
        (lambda x: (x * 4000 - 1000).round().astype(np.int16), (-1000, 3000)),
        (lambda x: x * 80 - 80, (-80, 0)),
        (lambda x: (x * 3000 + 29000).round().astype(np.uint16), (29000, 32000)),
        (lambda x: x * 2.0**-20, (0, 2.0**-20)),
        (lambda x: x * 6, (0, 6)),
    ],
)
@pytest.mark.parametrize("bands", [3, 13])
def test_an_array_of_any_range_fills_the_scale(convert, scale, bands):
    expected = RAW[..., :bands] / 4095
    expected[2, 0, 0] = 0
    assert load_images(convert(expected)).scale == scale
    np.testing.assert_allclose(pixels(convert(expected)), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((8, 25, 25, 30), (8, 30, 25, 25)),
        ((8, 30, 25, 25), (8, 30, 25, 25)),
        ((8, 20, 16, 13), (8, 13, 20, 16)),
        ((8, 13, 20, 16), (8, 13, 20, 16)),
        ((8, 3, 2, 2), (8, 3, 2, 2)),
        ((16, 16, 3), (1, 3, 16, 16)),
        ((16, 4, 4), (16, 1, 4, 4)),
    ],
)
def test_the_bands_are_found(shape, expected):
    assert load_images(np.zeros(shape, np.uint8)).train.images.shape == expected


def test_an_ambiguous_shape_names_both_readings():
    with pytest.raises(ValueError, match="25 bands first or its 30 bands last.*channels_last"):
        load_images(np.zeros((2, 25, 20, 30)))
    assert load_images(np.zeros((2, 25, 20, 30)), channels_last=True).channels == 30
    with pytest.raises(ValueError, match="one colour image or three grey"):
        load_images(torch.rand(3, 16, 16))


def test_a_stored_scale_holds_for_later_images_but_not_for_plain_pixels():
    scale, dark = load_images(RAW).scale, RAW[1:2]
    np.testing.assert_allclose(pixels(dark, scale=scale), dark / 4095, atol=1e-6)
    np.testing.assert_allclose(pixels(load_images(RAW[2:] // 2).train, scale=scale), RAW[2:] // 2 / 4095, atol=1e-6)
    np.testing.assert_allclose(pixels(RAW / 4095, scale=scale), RAW / 4095, atol=1e-6)
    np.testing.assert_allclose(pixels((RAW // 16).astype(np.uint8), scale=scale), RAW // 16 / 255, atol=1e-6)
    with pytest.warns(UserWarning, match="clipped"):
        load_images(RAW * 16, scale=scale)


def test_a_dark_split_that_was_read_alone_takes_a_stored_scale():
    dark = RAW[1:2]
    np.testing.assert_allclose(pixels(load_images(dark).train, scale=(0, 4095)), dark / 4095, atol=1e-6)


def test_both_splits_share_the_scale():
    data = load_images({"x_train": RAW[:1], "x_test": RAW[1:2]})
    np.testing.assert_allclose(data.test.images, RAW[1:2].transpose(0, 3, 1, 2) / 4095, atol=1e-6)


def test_normalised_floats_are_refused_unless_their_scale_is_given():
    plain = RAW[..., :3] / 4095
    with pytest.raises(ValueError, match="normalised already"):
        load_images(2 * plain - 1)
    np.testing.assert_allclose(pixels(2 * plain - 1, scale=(-1, 1)), plain, atol=1e-6)
