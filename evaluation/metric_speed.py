"""The four disentanglement metrics beside disent's, on the same codes, and the memory of `InfoMaxTCLoss`.

The codes are noisy mixtures of dSprites' factors, looked up by image, so that neither side pays for an encoder.

    python evaluation/metric_speed.py
"""

import time

import numpy as np
import torch
from disent import metrics
from disent.dataset import DisentDataset
from disent.dataset.data import GroundTruthData
from loss_memory import added_megabytes
from reporting import describe_hardware, print_markdown

from mirepr import InfoMaxTCLoss
from mirepr.evaluation import dci, factorvae_score, mig, sap
from mirepr.regularizers import PixelNoise

SIZES, CPU = (3, 6, 10, 16, 16), torch.device("cpu")
OTHER_ROWS = (1000, 500_000)
PAIRS = {
    mig: (metrics.metric_mig, "mig.discrete_score"),
    sap: (metrics.metric_sap, "sap.score"),
    factorvae_score: (metrics.metric_factor_vae, "factor_vae.eval_accuracy"),
    dci: (metrics.metric_dci, "dci.disentanglement"),
}


class Indices(GroundTruthData):
    factor_names, factor_sizes, img_shape = tuple("abcde"), SIZES, (1, 1, 1)

    def _get_observation(self, index):
        return torch.tensor(index)


def timed(call, *arguments):
    started = time.perf_counter()
    return call(*arguments), time.perf_counter() - started


def main():
    print(describe_hardware(CPU))
    encoder, loss = torch.nn.Linear(64, 32), InfoMaxTCLoss(perturbation=PixelNoise())
    megabytes = added_megabytes(lambda: loss(encoder, torch.randn(1024, 64)).backward(), CPU)
    print(f"InfoMaxTCLoss, 1,024 rows and 32 latents: {megabytes:.0f} MB added\n")

    random, factors = np.random.default_rng(0), np.indices(SIZES).reshape(len(SIZES), -1).T
    mixing = np.eye(len(SIZES), 8) + 0.2 * random.normal(size=(len(SIZES), 8))
    codes = (factors / factors.std(0) @ mixing + 0.15 * random.normal(size=(len(factors), 8))).astype(np.float32)
    np.random.seed(0)
    subsets = [random.integers(len(codes), size=size) for size in OTHER_ROWS]
    rows, totals = [], np.zeros(2 + len(subsets))
    for ours, (theirs, key) in PAIRS.items():
        found, seconds = timed(ours, codes, factors)
        expected, their_seconds = timed(theirs, DisentDataset(Indices()), lambda x: torch.from_numpy(codes[x.cpu()]))
        times = [timed(ours, codes[part], factors[part])[1] for part in subsets]
        totals += (times := [seconds, their_seconds, *times])
        rows.append([f"`{ours.__name__}`", f"{found.score:.3f}", f"{expected[key]:.3f}", *(f"{x:.3g}" for x in times)])
    rows.append([f"all four ({totals[1] / totals[0]:.0f}×)", "", "", *(f"{x:.3g}" for x in totals)])
    print_markdown(["", "score", "disent's", "seconds", "disent's", *(f"{x:,} rows" for x in OTHER_ROWS)], rows)


if __name__ == "__main__":
    main()
