import pytest
import torch
import torch.nn.functional as F
from open_clip import CLIP
from open_clip.loss import ClipLoss, SigLipLoss
from open_clip.task import CLIPTask, DistillCLIPTask
from reference import assert_same_value_and_gradients, random_views

from mirepr import list_losses
from mirepr.adapters import OpenClipLoss


def small_model(bias=None):
    vision = {"image_size": 8, "patch_size": 4, "width": 32, "head_width": 16, "layers": 1}
    text = {"context_length": 4, "vocab_size": 50, "width": 32, "heads": 2, "layers": 1}
    return CLIP(16, vision, text, output_dict=True, init_logit_bias=bias)


@pytest.mark.parametrize(
    ("name", "host", "bias"), [("infonce", ClipLoss, None), ("infonce", ClipLoss, -3.0), ("pcc", SigLipLoss, -10.0)]
)
@pytest.mark.parametrize("scale", [10.0, 100.0])
@pytest.mark.parametrize("rows", [5, 600])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_it_equals_the_host(name, host, bias, scale, rows, shape, device):
    # The rows are not of unit length, so normalising them again would show.
    image, text = (torch.randn(rows, 16, device=device).div(5).requires_grad_() for _ in range(2))
    scale, bias = (x and torch.full(shape, x, device=device, requires_grad=True) for x in (scale, bias))
    arguments = {"image_features": image, "text_features": text, "logit_scale": scale, "logit_bias": bias}
    found, expected = (loss(**arguments, output_dict=True) for loss in (OpenClipLoss(name), host()))
    assert found.keys() == expected.keys()
    inputs = [x for x in arguments.values() if x is not None]
    assert_same_value_and_gradients(found["contrastive_loss"], expected["contrastive_loss"], inputs, 1e-5)


def test_drfcs_closed_form_counts_the_bias():
    scalars = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (3.0, -0.5)]
    image, text, scale, bias = inputs = [*random_views(30), *scalars]
    ratios = scale * image @ text.T + bias
    expected = ratios[~torch.eye(30, dtype=bool)].square().mean() / 2 - ratios.diag().mean()
    assert_same_value_and_gradients(OpenClipLoss("drfc")(*inputs), expected, inputs)


@pytest.mark.parametrize("name", list_losses())
@pytest.mark.parametrize("bias", [None, -2.0])
def test_a_real_model_learns_to_match(name, bias):
    model = small_model(bias)
    images, tokens = torch.randn(16, 3, 8, 8), torch.randint(49, (16, 4)).index_fill(1, torch.tensor(3), 49)
    loss, optimizer = OpenClipLoss(name), torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(80):
        optimizer.zero_grad()
        out = model(images, tokens)
        sum(loss(**out, output_dict=True).values()).backward()
        optimizer.step()
        matches = ((out["image_features"] @ out["text_features"].T).argmax(1) == torch.arange(16)).sum()
        if matches >= 14:
            break
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert model.logit_scale.grad != 0
    assert matches >= 14


def test_plain_numbers_serve_as_scale_and_bias():
    image, text = (F.normalize(x) for x in random_views(5))
    torch.testing.assert_close(
        OpenClipLoss("pcc")(image, text, 2.0, -1.0).float(), SigLipLoss()(image, text, 2.0, torch.tensor(-1.0)).float()
    )


def test_a_temperature_is_refused():
    with pytest.raises(ValueError, match="model's scale"):
        OpenClipLoss("pcc", temperature=0.1)


def test_the_hosts_task_takes_it():
    model, batch = small_model(), {"image": torch.randn(4, 3, 8, 8), "text": torch.randint(49, (4, 4))}
    found, expected = (CLIPTask(model, loss=loss).training_forward(batch)[0]["loss"] for loss in (OpenClipLoss(), None))
    assert_same_value_and_gradients(found, expected, list(model.parameters()), 1e-4)


def test_distillation_and_captions_are_refused():
    batch = {"image": torch.randn(4, 3, 8, 8), "text": torch.randint(49, (4, 4))}
    with pytest.raises(ValueError, match="keep open_clip's DistillClipLoss"):
        DistillCLIPTask(small_model(), small_model(), loss=OpenClipLoss()).training_forward(batch)
    with pytest.raises(ValueError, match="keep open_clip's CoCaLoss"):
        OpenClipLoss()(**small_model()(**batch), logits=torch.randn(4, 3, 50), labels=batch["text"][:, 1:])
