"""One side of a model that is solved for, not trained: canonical correlation analysis, linear or with a kernel."""

import torch
from torch import Tensor, nn


class ClosedForm(nn.Module):
    """An affine map of scaled features or, if it has landmarks, of a Gaussian kernel's values at them.

    With a `dim` of 0 there is no map, so `ClosedForm(features)` leaves its input as it is.

    Attributes:
        shape: The arguments that build it again.
    """

    mean: Tensor
    gain: Tensor
    landmarks: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, features: int, landmarks: int = 0, dim: int = 0) -> None:
        super().__init__()
        self.shape = [features, landmarks, dim]
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("gain", torch.ones(features))
        self.register_buffer("landmarks", torch.zeros(landmarks, features))
        self.register_buffer("weight", torch.zeros(landmarks or features, dim))
        self.register_buffer("bias", torch.zeros(dim))

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) * self.gain
        if len(self.landmarks):
            lengths = x.square().sum(1, keepdim=True) + self.landmarks.square().sum(1)
            # The floor keeps far rows from giving denormal numbers, which are slow.
            x = torch.addmm(lengths, x, self.landmarks.T, beta=-1, alpha=2).clamp(-60, 0).exp()
        return x @ self.weight + self.bias if len(self.bias) else x

    def with_map(self, weight: Tensor, bias: Tensor) -> "ClosedForm":
        """The same scaling and landmarks, followed by this map."""
        features, landmarks, _ = self.shape
        form = ClosedForm(features, landmarks, len(bias))
        form.load_state_dict(self.state_dict() | {"weight": weight, "bias": bias})
        return form
