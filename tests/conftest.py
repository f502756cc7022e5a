import signal

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from mirepr.data.builtin.shapes import draw_shapes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_interrupts():
    """A shell starts its background jobs with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _own_data_folder(tmp_path_factory):
    """No test reads or fills the user's own downloads and caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIREPR_DATA", str(tmp_path_factory.mktemp("downloads")))
        yield


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def shapes_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "shapes.npz"
    np.savez(path, **draw_shapes(train=96, test=40))
    return path


@pytest.fixture(scope="session")
def photo_folder(tmp_path_factory):
    """JPEG files of several sizes, in a folder per class, with no test split."""
    root, arrays = tmp_path_factory.mktemp("photos"), draw_shapes(train=30, test=0)
    for index, (pixels, name) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        (root / name).mkdir(exist_ok=True)
        image = Image.fromarray((pixels.transpose(1, 2, 0) * 255).astype(np.uint8))
        image.resize((100 + index, 100)).save(root / name / f"{index}.jpg")
    return root
