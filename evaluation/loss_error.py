"""The error of the losses under autocast, against float64, as a share of their hosts' error in the same mode.

Each figure is a ratio of root-mean-square errors over 20 batches of 256 pairs at D = 512. Below 1, mirepr errs less.

    python evaluation/loss_error.py [--device cuda]
"""

import argparse

import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss
from loss_speed import half_precision
from open_clip.loss import ClipLoss, SigLipLoss
from reporting import describe_hardware, print_markdown

from mirepr import InfoNCELoss
from mirepr.adapters import OpenClipLoss
from mirepr.hardware import choose_device

LOSSES = {
    "`ClipLoss`, scale 14": (OpenClipLoss("infonce"), ClipLoss(), [14.0]),
    "`ClipLoss`, scale 100": (OpenClipLoss("infonce"), ClipLoss(), [100.0]),
    "`SigLipLoss`, scale 10, bias −10": (OpenClipLoss("pcc"), SigLipLoss(), [10.0, -10.0]),
    "`SigLipLoss`, scale 100, bias −10": (OpenClipLoss("pcc"), SigLipLoss(), [100.0, -10.0]),
    "`NTXentLoss`, T = 0.5": (InfoNCELoss(0.5), NTXentLoss(0.5), []),
    "`NTXentLoss`, T = 0.01": (InfoNCELoss(0.01), NTXentLoss(0.01), []),
}
# The typical cosine of matching rows, and of other rows.
COSINES = [(0.1, 0.0), (0.5, 0.0), (0.4, 0.3), (0.96, 0.95)]


def unit_rows(matching, other, device):
    common, shared = torch.randn(512, device=device), torch.randn(256, 512, device=device)
    signal = other**0.5 * common + (matching - other) ** 0.5 * shared
    return [F.normalize(signal + (1 - matching) ** 0.5 * torch.randn_like(shared)) for _ in range(2)]


def value_and_gradient(value, inputs):
    return value.detach().double(), torch.cat([x.flatten() for x in torch.autograd.grad(value, inputs)]).double()


def error_ratios(ours, host, scalars, cosines, device):
    squares = torch.zeros(2, 2, dtype=torch.float64, device=device)
    for _ in range(20):
        inputs = [*unit_rows(*cosines, device), *(torch.tensor(x, device=device) for x in scalars)]
        inputs = [x.requires_grad_() for x in inputs]
        exact = value_and_gradient(host(*(x.double() for x in inputs)), inputs)
        for sums, loss in zip(squares, (ours, host), strict=True):
            with torch.autocast(device.type, half_precision(device)):
                value = loss(*inputs)
            found = value_and_gradient(value, inputs)
            sums += torch.stack([(x - truth).square().sum() for x, truth in zip(found, exact, strict=True)])
    return " / ".join(f"{ratio:.2f}" for ratio in (squares[0] / squares[1]).sqrt())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto", type=choose_device)
    device = parser.parse_args().device
    torch.manual_seed(0)
    print(f"Value / gradient, by the cosines of matching rows and of other rows. {describe_hardware(device)}\n")
    rows = [[name, *(error_ratios(*losses, each, device) for each in COSINES)] for name, losses in LOSSES.items()]
    print_markdown(["host", *(f"{matching}, {other}" for matching, other in COSINES)], rows)
