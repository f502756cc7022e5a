"""lightly's SimCLR and MoCo set-ups under Lightning, with only the loss line changed."""

import copy
import inspect

import pytest
import pytorch_lightning as pl
import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import MoCoProjectionHead, SimCLRProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from lightly.transforms import SimCLRTransform
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_pil_image

from mirepr import InfoNCELoss, create_encoder, create_loss, list_losses
from mirepr.data import load_images

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


class SimCLR(pl.LightningModule):
    head = SimCLRProjectionHead

    def __init__(self, criterion):
        super().__init__()
        torch.manual_seed(0)
        self.model = nn.Sequential(create_encoder("convnet", channels=(8, 32), strides=(2, 2)), self.head(32, 32, 16))
        self.criterion, self.losses = criterion, []

    def keys(self, images):
        return self.model(images)

    def training_step(self, batch, _):
        loss = self.criterion(self.model(batch[0]), self.keys(batch[1]))
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.06)


class MoCo(SimCLR):
    head = MoCoProjectionHead

    def __init__(self, criterion):
        super().__init__(criterion)
        self.momentum_model = copy.deepcopy(self.model)
        deactivate_requires_grad(self.momentum_model)

    def keys(self, images):
        update_momentum(self.model, self.momentum_model, m=0.99)
        return self.momentum_model(images).detach()


@pytest.fixture(scope="module")
def batches():
    torch.manual_seed(0)
    transform = SimCLRTransform(input_size=16, gaussian_blur=0, min_scale=0.7, cj_strength=0.3)
    return DataLoader([transform(to_pil_image(x)) for x in load_images().train.images[:64]], batch_size=32)


def fitted(module, batches, epochs):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=epochs, accelerator="cpu", enable_model_summary=False, **options).fit(module, batches)
    return module


@pytest.mark.parametrize("name", list_losses())
def test_the_constructor_starts_as_lightlys(name):
    assert list(inspect.signature(type(create_loss(name))).parameters)[:3] == list(
        inspect.signature(NTXentLoss).parameters
    )


def test_simclr_trains_to_lightlys_weights(batches):
    ours, theirs = (fitted(SimCLR(loss), batches, 2) for loss in (InfoNCELoss(), NTXentLoss()))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)


def test_moco_trains_to_lightlys_weights_from_the_same_full_bank(batches):
    ours, theirs = InfoNCELoss(memory_bank_size=(64, 16)), NTXentLoss(memory_bank_size=(64, 16))
    rows = torch.randn(64, 16, requires_grad=True)
    ours(rows, rows), theirs(rows, rows)
    ours, theirs = (fitted(MoCo(loss), batches, 2) for loss in (ours, theirs))
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", list_losses())
@pytest.mark.parametrize(("method", "options"), [(SimCLR, {}), (MoCo, {"memory_bank_size": (32, 16)})])
def test_every_loss_learns(name, method, options, batches):
    losses = fitted(method(create_loss(name, **options)), batches, 15).losses
    assert sum(losses[-2:]) < sum(losses[2:4]) - 0.1
