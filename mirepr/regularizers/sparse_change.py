"""InfoMax between neighbours that differ in few ways, under a penalty on total correlation."""

import torch
from torch import Tensor, nn

from mirepr.losses import InfoNCELoss
from mirepr.pairs.sparse_critics import LogCritic

# Each row is compared with at most this many others for the penalties, which keeps their memory linear.
_MOST_PARTNERS = 64
_COST_KNEE = 0.2  # nats of distance, below which a latent's cost falls to nothing


class SparseChangeLoss(nn.Module):
    """Disentangles latents from pairs of neighbours, which differ in few of the factors that made them.

    The loss is InfoNCE under a `LogCritic` that learns a weight for each latent. Its pull on neighbours is the
    smoothness term, and is least where each change moves one latent. Two penalties follow. Neither is capped by
    the batch size, so the number of latents in use follows the data. Its parameters must go to the optimiser.

    Args:
        latents: The width of the encoder's output.
        tc_weight: Of the total correlation, taken as the sum of the dependence between every two latents.
        latent_cost: Of a concave cost on each latent's spread. It merges latents that share a factor, and lets
            those that carry nothing die.

    Attributes:
        terms: The last call's "smoothness", "total_correlation" and "contrast", in nats.

    >>> latents = torch.randn(32, 4, requires_grad=True)
    >>> SparseChangeLoss(4)(latents, latents + torch.eye(32, 4)).backward()
    """

    def __init__(self, latents: int, tc_weight: float = 0.3, latent_cost: float = 0.05) -> None:
        super().__init__()
        self.critic = LogCritic(2.7, features=latents)
        self.contrast = InfoNCELoss(critic=self.critic, negatives="cross")
        self.tc_weight, self.latent_cost = tc_weight, latent_cost
        self.terms: dict[str, Tensor] = {}

    def forward(self, latents: Tensor, neighbours: Tensor, *, penalty_scale: float = 1.0) -> Tensor:
        """Both have shape (rows, latents). `penalty_scale` multiplies the penalties, to bring them in slowly."""
        with torch.autocast(latents.device.type, enabled=False):
            dtype = torch.promote_types(latents.dtype, torch.float32)
            latents, neighbours = latents.to(dtype), neighbours.to(dtype)
            contrast = self.contrast(latents, neighbours)
            if len(latents) < 2:
                return contrast
            distances = self.distances_to_others(latents, neighbours)
            tc = pairwise_dependence(distances)
            cost = (distances.mean((0, 1)) / _COST_KNEE).log1p().sum()
            smoothness = self.critic.distances(latents, neighbours).sum(1).mean()
        terms = {"contrast": contrast, "total_correlation": tc, "smoothness": smoothness}
        self.terms = {name: value.detach() for name, value in terms.items()}
        return contrast + penalty_scale * (self.tc_weight * tc + self.latent_cost * cost)

    def distances_to_others(self, latents: Tensor, others: Tensor) -> Tensor:
        """The distance along each latent from each row to those after it, of shape (rows, partners, latents)."""
        partners = min(_MOST_PARTNERS, len(latents) - 1)
        following = torch.cat([others[1:], others[:partners]]).unfold(0, partners, 1).mT
        return self.critic.distances(latents[:, None], following)


def pairwise_dependence(distances: Tensor) -> Tensor:
    """Summed over every two latents: the log of how much likelier two rows are to agree on both than by chance."""
    agreement = (-distances).clamp_min(-30).exp()
    by_row, by_pair = agreement.mean(1), agreement.flatten(0, 1)
    together, by_chance = by_pair.T @ by_pair / len(by_pair), by_row.T @ by_row / len(by_row)
    return (together / by_chance).clamp_min(1).log().triu(1).sum()
