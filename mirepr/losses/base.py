"""The nn.Module that joins an objective to the pair engine."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from mirepr.losses import calls, compiled
from mirepr.losses.inputs import Keys, keys_as_tensor, read_rows
from mirepr.objectives import Estimate, Objective
from mirepr.pairs import Pairs
from mirepr.pairs.bank import MemoryBank
from mirepr.pairs.critics import CosineCritic, Critic
from mirepr.pairs.handles import Findable
from mirepr.pairs.layouts import Pairing
from mirepr.pairs.precision import autocast_half, is_under_autocast, without_autocast
from mirepr.pairs.sets import PairSet

Negatives = Literal["all", "cross"] | None
Weighting = Literal["anchor", "pair"]

_ONE_ROW = "a batch of one row has no negatives, so its loss is zero"
_NO_NEGATIVES = (
    "the ids or labels of a batch leave no negatives, so its loss is zero; some of its rows must differ in them"
)
_NO_POSITIVES = "the labels of a batch leave no positives, so its loss is zero; some of its rows must share a label"


class PairLoss(Findable):
    """An objective over all pairs in a batch, in linear memory.

    Args:
        objective: What to minimise: an instance of a class in `mirepr.objectives`, or of your own.

    >>> from mirepr.objectives import NWJ
    >>> PairLoss(NWJ(), temperature=1.0)(torch.eye(3), torch.eye(3))
    tensor(-0.6321)
    """

    default_temperature = 0.2

    def __init__(
        self,
        objective: Objective,
        temperature: float | None = None,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        *,
        negatives: Negatives = None,
        critic: Critic | None = None,
        weighting: Weighting = "anchor",
        tile_size: int | None = None,
        full_precision: bool = False,
    ) -> None:
        """These arguments are the same for every loss. Its class explains any others.

        Args:
            temperature: T in the default critic, cos(x, y) / T. None takes the loss's own default.
            memory_bank_size: Rows to keep, or (rows, width). As in MoCo, the first view is scored against
                the second views of earlier batches, or against its own batch while the bank is empty.
                One labelled view is scored against the bank and itself, as in cross-batch memory.
            gather_distributed: Whether the batch is that of all ranks together.
            negatives: "all" takes them from every view, as SimCLR does. "cross" takes them from the other
                views, as CLIP does. The default is "all", unless the critic treats x and y differently.
            critic: Scores pairs in place of the cosine. Its parameters are this module's.
            weighting: With labels, whether each "anchor" or each positive "pair" weighs alike.
            tile_size: Rows and columns scored at a time. It changes speed and memory, never the result.
            full_precision: Whether to multiply in float32 under autocast too. Sums are always in float32.
        """
        super().__init__()
        if not isinstance(objective, Objective):
            raise TypeError(
                f"objective must be an Objective, such as InfoNCE(), got {objective!r}; create_loss takes names"
            )
        if objective.uses_baseline:
            name = type(objective).__name__
            raise ValueError(f"{name} needs a learned baseline, which a loss does not have: use NeuralEstimator")
        if negatives not in (None, "all", "cross"):
            raise ValueError(f'negatives must be "all" or "cross", got {negatives!r}')
        if weighting not in ("anchor", "pair"):
            raise ValueError(f'weighting must be "anchor" or "pair", got {weighting!r}')
        if tile_size is not None and tile_size < 1:
            raise ValueError(f"tile_size must be at least 1, got {tile_size}")
        if critic is None:
            critic = CosineCritic(self.default_temperature if temperature is None else temperature)
        elif not isinstance(critic, Critic):
            raise TypeError(f"critic must be one of mirepr's critics, such as BilinearCritic(128), got {critic!r}")
        elif temperature is not None:
            raise ValueError(f"temperature={temperature} belongs to the default critic; give one or the other")
        self.objective = objective
        self.critic = critic
        self.negatives = negatives or ("all" if critic.symmetric else "cross")
        self.memory_bank = MemoryBank(memory_bank_size) if _rows_to_keep(memory_bank_size) else None
        self.gather_distributed = gather_distributed
        self.weighting = weighting
        self.tile_size = tile_size
        self.full_precision = full_precision
        self._warned_of: set[str] = set()

    @property
    def temperature(self) -> Any:
        """The critic's temperature. A fixed one can be set between steps."""
        return self.critic.temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        if not isinstance(self.critic, CosineCritic):
            raise AttributeError(f"{type(self.critic).__name__} has no fixed temperature to set")
        self.critic.temperature = value

    def extra_repr(self) -> str:
        return f"{self.objective}, negatives={self.negatives!r}, gather_distributed={self.gather_distributed}"

    def forward(
        self,
        *views: Tensor,
        ids: Keys = None,
        labels: Keys = None,
        critic: Critic | None = None,
        out0: Tensor | None = None,
        out1: Tensor | None = None,
    ) -> Tensor:
        """The loss on row-aligned views, each of shape (rows, features).

        Args:
            ids: Rows with equal ids are never each other's negatives.
            labels: Rows with equal labels are positives. With labels, one view is enough.
            critic: Takes the place of the loss's own critic for this call.
            out0: lightly's name for the first view.
            out1: lightly's name for the second view.
        """
        features = [z for z in (out0, *views, out1) if z is not None] if out0 is not None or out1 is not None else views
        value = self.minimise(calls.Call("in_batch", features, [ids, labels]), critic)
        if not (value.is_cpu or torch.compiler.is_compiling() or self.gather_distributed or self.memory_bank):
            self._check_keys_on_host(len(features), ids, labels)
        return value

    def one_way(
        self,
        queries: Tensor,
        targets: Tensor,
        *hard_negatives: Tensor,
        ids: Keys = None,
        labels: Keys = None,
        target_labels: Keys = None,
    ) -> Tensor:
        """The loss with only the queries as anchors, as in retrieval.

        Each query's negatives are the other targets and every row of `hard_negatives`. With
        `target_labels`, labels alone decide the positives, and the targets can be any number.
        """
        return self.minimise(calls.Call("one_way", [queries, targets, *hard_negatives], [ids, labels, target_labels]))

    def estimate(self, x: Tensor, y: Tensor, *, ids: Keys = None) -> Estimate:
        """The mutual information between two views, as this objective reads it from one batch.

        Negatives come from the other view alone, since a bound needs them independent of the anchor.
        Nothing in the loss changes, and autocast has no effect.
        """
        if torch.compiler.is_compiling():  # As a decorator, disable would load the compiler on import.
            return torch.compiler.disable(self.estimate)(x, y, ids=ids)
        with torch.no_grad():
            rows = read_rows([x, y], ids, gather=self.gather_distributed)
            with without_autocast(x):
                pairs = Pairing(self.critic, self.tile_size).between(*rows)
                if not torch.as_tensor(pairs.marginal.count_by_anchor).any():
                    raise ValueError("an estimate needs at least two rows with different ids")
                return self.objective.estimate(pairs)

    def minimise(self, call: calls.Call, critic: Critic | None = None) -> Tensor:
        """The loss on the pairs that a call describes. The adapters use this; other code calls the loss itself."""
        first = call.first_view()
        critic = self.critic if critic is None else critic
        half = None if self.full_precision else autocast_half(first)
        # An ordinary graph's backward pass may run under autocast, which would undo products in float32.
        may_be_dense = half is not None or not is_under_autocast(first)
        if torch.compiler.is_compiling() and not (may_be_dense and compiled.can_trace(self, call, critic)):
            return compiled.as_one_operator(self, call, critic, half)
        with without_autocast(first):
            return self.evaluate(call, critic, half, may_be_dense)

    def evaluate(self, call: calls.Call, critic: Critic, half: torch.dtype | None, may_be_dense: bool = True) -> Tensor:
        """`minimise`, once the critic and the products' precision are settled."""
        pairs = call.pairs(self, Pairing(critic, self.tile_size, self.weighting == "anchor", half, may_be_dense))
        negatives = pairs.marginal.count_by_anchor
        if isinstance(negatives, Tensor):
            return self.objective.loss(pairs) * self._has_contrast(pairs, negatives)
        if negatives > 0:
            return self.objective.loss(pairs)
        self._warn_once(_ONE_ROW)
        return pairs.joint.mean().abs() * 0

    def _has_contrast(self, pairs: Pairs, negatives: Tensor) -> Tensor:
        found = {_NO_NEGATIVES: negatives.any()}
        if isinstance(pairs.joint, PairSet):
            found[_NO_POSITIVES] = torch.as_tensor(pairs.joint.count_by_anchor).any()
        if negatives.is_cpu and not torch.compiler.is_compiling():  # elsewhere, asking would wait on the device
            for problem in [problem for problem, has_any in found.items() if not has_any]:
                self._warn_once(problem)
        return torch.stack(list(found.values())).all()

    def _check_keys_on_host(self, views: int, ids: Keys, labels: Keys) -> None:
        """Keys that came from the CPU can be checked there, whatever device the embeddings are on."""
        for name, given in {"ids": ids, "labels": labels}.items():
            if given is not None and (keys := keys_as_tensor(given, name)).is_cpu:
                distinct = len(keys.unique())
                if distinct == 1:
                    self._warn_once(_NO_NEGATIVES)
                elif name == "labels" and views == 1 and distinct == len(keys):
                    self._warn_once(_NO_POSITIVES)

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned_of:
            self._warned_of.add(problem)
            warnings.warn(problem, stacklevel=2)


def _rows_to_keep(size: int | Sequence[int]) -> Any:
    return size[0] if isinstance(size, Sequence) and size else size
