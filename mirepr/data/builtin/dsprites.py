"""dSprites (Matthey, Higgins, Hassabis and Lerchner 2017, Apache-2.0), and subsets in its format."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from mirepr.data.builtin.sprites import SIZES
from mirepr.data.images.sources import download_folder

FILE_NAME = "dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz"
URL = f"https://github.com/google-deepmind/dsprites-dataset/raw/master/{FILE_NAME}"
MD5 = "7da33b31b13a06f4b04a70402ce90c2e"
FACTOR_NAMES = ["colour", *SIZES]
_IMAGES_AT_ONCE = 4096


def download_dsprites() -> Path:
    """The official file, which is fetched once and checked each time."""
    from torchvision.datasets.utils import download_url

    with download_folder("dsprites") as folder:
        try:
            download_url(URL, folder, FILE_NAME, MD5)
        except (OSError, RuntimeError) as error:
            raise OSError(f"cannot download dSprites from {URL} to {folder}: {error}") from error
        return folder / FILE_NAME


def stream_images(path: Path) -> Iterator[Tensor]:
    """Batches of uint8 pixels of shape (N, 1, H, W). The official file's would take 3 GB together."""
    with zipfile.ZipFile(path) as archive, archive.open("imgs.npy") as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if len(shape) != 3 or is_fortran or dtype.kind not in "buif":
            raise ValueError(
                f"imgs must be numbers of shape (N, H, W) in row-major order, got {dtype} of shape {shape}"
            )
        while data := file.read(_IMAGES_AT_ONCE * shape[1] * shape[2] * dtype.itemsize):
            images = np.frombuffer(data, dtype).reshape(-1, 1, *shape[1:])
            if not (images.min() >= 0 and images.max() <= 1):
                raise ValueError("imgs must hold pixels from 0 to 1, as dSprites does; name other pixels images")
            yield torch.from_numpy((images * np.uint8(255)).astype(np.uint8, copy=False))
