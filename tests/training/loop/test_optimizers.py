import timm.optim
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mirepr.training.loop.optimizers import create_optimizer


class ProductTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "addmm" in str(function):
            self.seen.add(args[0].dtype)
        return function(*args, **(kwargs or {}))


def muon_step(create):
    torch.manual_seed(0)
    model = torch.nn.Linear(24, 16, bias=False)
    before, optimizer = model.weight.detach().clone(), create(model, "muon", lr=0.1)

    def closure():
        assert torch.zeros(1, dtype=torch.bfloat16).dtype == torch.bfloat16
        (loss := model(torch.randn(64, 24)).square().mean()).backward()
        return loss

    with ProductTypes() as types:
        assert optimizer.step(closure=closure) > 0
    return model.weight.detach() - before, types.seen


def test_muon_uses_bfloat16_only_where_the_processor_has_it(monkeypatch):
    expected, _ = muon_step(timm.optim.create_optimizer_v2)
    for is_supported, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda answer=is_supported: answer)
        update, seen = muon_step(create_optimizer)
        assert seen == {dtype}
        assert (update - expected).norm() < 0.05 * expected.norm()
