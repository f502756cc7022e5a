"""Reading, augmentation, probes and start-up, each beside a peer in the same run, on the CPU.

python evaluation/pipeline_speed.py --data path/to/an/image/folder
"""

import argparse
import subprocess
import sys

import numpy as np
import torch
import torch.nn.functional as F
from lightly.transforms import SimCLRTransform
from lightly.utils.benchmarking.knn import knn_predict
from reporting import describe_hardware, median_seconds, print_markdown
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from mirepr import create_encoder, embed
from mirepr.data import BatchAugment, load_images
from mirepr.evaluation import knn_probe, linear_probe


def row(task, peer_name, ours, peer, rounds=3):
    times = median_seconds({"ours": ours, "peer": peer}, rounds=rounds, warm_up=rounds > 1)
    return [task, f"{times['ours']:.3g}", peer_name, f"{times['peer']:.3g}", f"{times['peer'] / times['ours']:.1f}×"]


def augmentation(images):
    """On one thread, as lightly's transform runs in each worker. Neither blurs."""
    pictures, augment = [to_pil_image(x) for x in images], BatchAugment(32)
    transform = SimCLRTransform(32, cj_strength=0.5, min_scale=0.2, gaussian_blur=0, normalize=None)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    found = row(
        f"two views of {len(images):,} images, one thread",
        "lightly `SimCLRTransform`",
        lambda: [augment(batch.repeat(2, 1, 1, 1)) for batch in images.split(256)],
        lambda: [transform(picture) for picture in pictures],
    )
    torch.set_num_threads(threads)
    return found


def probes(train_x, train_y, test_x, test_y):
    def lightly_knn():
        bank, labels = F.normalize(torch.from_numpy(train_x)).T.contiguous(), torch.from_numpy(train_y)
        for batch in F.normalize(torch.from_numpy(test_x)).split(256):
            knn_predict(batch, bank, labels, int(train_y.max()) + 1)

    def grid_search():
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        grid = {"logisticregression__C": np.logspace(-4, 2, 7)}
        GridSearchCV(model, grid, cv=ShuffleSplit(1, test_size=0.2)).fit(train_x, train_y).score(test_x, test_y)

    arrays, size = (train_x, train_y, test_x, test_y), f"{len(train_x):,} × {train_x.shape[1]}"
    yield row(f"`knn_probe`, {size}", "lightly `knn_predict`", lambda: knn_probe(*arrays), lightly_knn)
    yield row(f"`linear_probe`, {size}", "`GridSearchCV`", lambda: linear_probe(*arrays), grid_search, 1)


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, help="small images, as train/<class>/ and test/<class>/")
    root = parser.parse_args().data
    data = load_images(root)

    def image_folder():
        return [torch.stack([x for x, _ in ImageFolder(f"{root}/{name}", pil_to_tensor)]) for name in ("train", "test")]

    count = len(data.train) + len(data.test)
    rows = [row(f"reading {count:,} files", "torchvision `ImageFolder`", lambda: load_images(root), image_folder, 1)]
    rows.append(augmentation(data.train.images[:2048]))
    torch.manual_seed(0)
    encoder = create_encoder("convnet", image_size=data.image_size)
    arrays = [x for split in (data.train, data.test) for x in (embed(encoder, split), split.labels)]
    rows += [*probes(*(x[::25].copy() for x in arrays)), *probes(*arrays)]
    importing_torch = python("-c", "import torch")
    rows.append(row("importing a loss", "`import torch`", python("-c", "from mirepr import PCCLoss"), importing_torch))
    rows.append(row("`mirepr --help`", "`import torch`", python("-m", "mirepr", "--help"), importing_torch))
    print(f"Seconds. {describe_hardware(torch.device('cpu'))}\n")
    print_markdown(["task", "mirepr", "peer", "its time", "speed"], rows)


if __name__ == "__main__":
    main()
