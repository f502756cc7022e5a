"""The paper's method of `disentangle` beside its ablations, β-VAE and β-TCVAE, scored by the same code.

The VAEs have `disentangle`'s encoder and optimiser, and train for as long as its slowest run did.

    python evaluation/dsprites_baselines.py [--data path/to/a/subset.npz]
    python evaluation/dsprites_baselines.py --methods beta-vae:1 beta-vae:2 beta-tcvae:4 --seeds 101 --seconds 100
"""

import argparse
import math
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from reporting import cached_result, print_markdown
from torch import nn
from torch.distributions import Normal

from mirepr import create_encoder, disentangle, embed
from mirepr.data import load_factored
from mirepr.evaluation import mig
from mirepr.hardware import choose_precision
from mirepr.regularizers import bottleneck_penalty
from mirepr.training.loop.optimizers import create_optimizer
from mirepr.training.tasks.disentangle.modules import ACTIVE_SD
from mirepr.training.tasks.disentangle.report import score_latents, scored_part

LATENTS, BATCH_SIZE = 10, 128
ABLATIONS = {"default": {}, "no-tc": {"tc_weight": 0.0}, "pixel-noise": {"shift": 0.0, "rotation": 0.0, "stretch": 0.0}}
SCORES = {
    "mig": "MIG",
    "mig_before_switch_off": "MIG, unused latents kept",
    "dci": "DCI",
    "sap": "SAP",
    "factorvae_score": "FactorVAE",
}


def make_decoder():
    return nn.Sequential(
        *(nn.Linear(LATENTS, 256), nn.ReLU(), nn.Linear(256, 512), nn.ReLU(), nn.Unflatten(1, (32, 4, 4))),
        *(nn.ConvTranspose2d(32, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.ReLU()),
        *(nn.Conv2d(16, 4, 3, 1, 1), nn.PixelShuffle(2)),
    )


def minibatch_total_correlation(posterior, codes):
    """By minibatch-weighted sampling (Chen et al. 2018), up to a constant."""
    log_densities = posterior.log_prob(codes[:, None])
    return (log_densities.sum(2).logsumexp(1) - log_densities.logsumexp(1).sum(1)).mean()


def train_vae(source, kind, beta, seconds, seed):
    torch.manual_seed(seed)
    data = load_factored(source)
    encoder = create_encoder("momentnet", image_size=32, in_channels=1, normalize=True, latents=2 * LATENTS)
    model = nn.ModuleList([encoder, decoder := make_decoder()]).to(memory_format=torch.channels_last)
    optimizer = create_optimizer(model, "muon", lr=3e-3, momentum=0.9)
    use_bfloat16, started = choose_precision("auto", torch.device("cpu")) == "bf16", time.perf_counter()
    while (done := (time.perf_counter() - started) / seconds) < 1:
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * min(1, 2 * (1 - done))
        images = data.images[torch.randint(len(data.images), (BATCH_SIZE,))] / 255
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            mean, log_variance = encoder(images).chunk(2, dim=1)
            posterior = Normal(mean, (log_variance / 2).exp(), validate_args=False)
            logits = decoder(codes := posterior.rsample()).float()
        rate = bottleneck_penalty(posterior)
        extra = rate if kind == "beta-vae" else minibatch_total_correlation(posterior, codes)
        misfit = F.binary_cross_entropy_with_logits(logits, images, reduction="sum") / BATCH_SIZE
        optimizer.zero_grad()
        (misfit + rate + (beta - 1) * min(1, 5 * done) * extra).backward()
        optimizer.step()

    scored = scored_part(data)
    means, log_variances = torch.from_numpy(embed(encoder, scored.images)).chunk(2, dim=1)
    is_active = means.std(0) >= ACTIVE_SD * (log_variances / 2).exp().mean(0)
    before = {"mig_before_switch_off": mig(means, scored.factors).score, "train_seconds": seconds}
    return score_latents((means * is_active).numpy(), scored) | before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="dsprites")
    parser.add_argument("--out", type=Path, default=Path("runs/dsprites"))
    parser.add_argument("--methods", nargs="+", default=[*ABLATIONS, "beta-vae:2", "beta-tcvae:4"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--seconds", type=int, help="for each VAE")
    args = parser.parse_args()

    def ours(method, seed):
        return disentangle(
            args.data, out=args.out / f"{method}-{seed}", method="paper", seed=seed, progress=False, **ABLATIONS[method]
        ).metrics

    def vae(method, seed):
        seconds = args.seconds or math.ceil(max(ours("default", each)["train_seconds"] for each in args.seeds))
        kind, beta = method.split(":")
        return cached_result(
            args.out, train_vae, source=args.data, kind=kind, beta=float(beta), seconds=seconds, seed=seed
        )

    rows = []
    for method in args.methods:
        runs = [(ours if method in ABLATIONS else vae)(method, seed) for seed in args.seeds]
        columns = [sorted(run[name] for run in runs) for name in SCORES]
        cells = [f"{statistics.median(x):.2f} ({x[0]:.2f} to {x[-1]:.2f})" for x in columns]
        rows.append([method, *cells, f"{statistics.median(run['train_seconds'] for run in runs):.0f}"])
    print_markdown(["median (range)", *SCORES.values(), "training seconds"], rows)


if __name__ == "__main__":
    main()
