"""The nn.Module that joins an objective to the pair engine."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypedDict, TypeVar

import torch
from torch import Tensor, nn

from mirepr.losses.inputs import Keys, describe_shapes, read_rows
from mirepr.objectives import Estimate, Objective
from mirepr.pairs import Pairs
from mirepr.pairs.bank import MemoryBank
from mirepr.pairs.critics import CosineCritic, Critic
from mirepr.pairs.layouts import Pairing
from mirepr.pairs.rows import Rows
from mirepr.pairs.sets import TiledPairs

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Method = Callable[Concatenate[Any, _Arguments], _Result]


class PairOptions(TypedDict, total=False):
    """The keyword options that every loss passes on to `PairLoss`."""

    negatives: Literal["all", "cross"] | None
    critic: Critic | None
    weighting: Literal["anchor", "pair"]
    tile_size: int | None


def _in_full_precision_and_eager(method: _Method[_Arguments, _Result]) -> _Method[_Arguments, _Result]:
    """Shields a method from autocast, and from torch.compile, which would unroll the tile loops."""

    def shielded(self: Any, *args: Any, **kwargs: Any) -> _Result:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if first is None or first.is_meta or not torch.is_autocast_enabled(first.device.type):
            return method(self, *args, **kwargs)
        with torch.autocast(first.device.type, enabled=False):
            return method(self, *args, **kwargs)

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> _Result:
        # As a decorator, torch.compiler.disable would load the compiler on import.
        call = torch.compiler.disable(shielded) if torch.compiler.is_compiling() else shielded
        return call(self, *args, **kwargs)

    return wrapper


class PairLoss(nn.Module):
    """An objective over all pairs in a batch, in linear memory.

    Args:
        objective: What to minimise.
        temperature: T in the default critic, cos(x, y) / T. None takes the loss's own default.
        memory_bank_size: Rows to keep, or (rows, width). As in MoCo, the first view is scored against
            the second views of earlier batches, or against its own batch while the bank is empty.
        gather_distributed: Whether the batch is that of all ranks together.
        negatives: "all" takes them from every view, as SimCLR does. "cross" takes them from the other
            views, as CLIP does. The default is "all", unless the critic treats x and y differently.
        critic: Scores pairs in place of the cosine. Its parameters are this module's.
        weighting: With labels, whether each "anchor" or each positive "pair" weighs alike.
        tile_size: Rows and columns scored at a time. It changes speed and memory, never the result.
    """

    default_temperature = 0.2

    def __init__(
        self,
        objective: Objective,
        temperature: float | None = None,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        *,
        negatives: Literal["all", "cross"] | None = None,
        critic: Critic | None = None,
        weighting: Literal["anchor", "pair"] = "anchor",
        tile_size: int | None = None,
    ) -> None:
        super().__init__()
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
        self.memory_bank = MemoryBank(memory_bank_size) if memory_bank_size else None
        self.gather_distributed = gather_distributed
        self.weighting = weighting
        self.tile_size = tile_size
        self._has_warned = False

    @property
    def temperature(self) -> Any:
        """The critic's temperature. A fixed one can be set between steps."""
        return self.critic.temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        if not isinstance(self.critic, CosineCritic):
            raise AttributeError(f"{type(self.critic).__name__} has no fixed temperature to set")
        self.critic = CosineCritic(value)

    def extra_repr(self) -> str:
        return f"{self.objective}, negatives={self.negatives!r}, gather_distributed={self.gather_distributed}"

    @_in_full_precision_and_eager
    def forward(self, *views: Tensor, ids: Keys = None, labels: Keys = None, critic: Critic | None = None) -> Tensor:
        """The loss on row-aligned views, each of shape (rows, features).

        Args:
            ids: Rows with equal ids are never each other's negatives.
            labels: Rows with equal labels are positives. With labels, one view is enough.
            critic: Takes the place of the loss's own critic for this call.
        """
        rows = read_rows(views, ids, labels, gather=self.gather_distributed)
        pairing, bank = self._pairing(critic), self.memory_bank
        if bank is None:
            return self._minimised(self._in_batch(pairing, rows))

        if len(rows) != 2:
            raise ValueError(f"a memory bank takes two views, queries and keys, got {len(rows)}")
        queries, keys = rows
        earlier = bank.read(keys.features)
        if earlier.size:
            pairs = pairing.one_way(queries, keys, [earlier], y_are_negatives=False)
        else:
            pairs = self._in_batch(pairing, rows)
        if self.training and torch.is_grad_enabled():
            bank.push(keys)
        return self._minimised(pairs)

    @_in_full_precision_and_eager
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
        if self.memory_bank is not None:
            raise ValueError("one_way does not use a memory bank; call the loss itself, or set memory_bank_size=0")
        gather = self.gather_distributed
        if target_labels is None:
            x, y = read_rows([queries, targets], ids, labels, gather=gather)
        elif labels is None or ids is not None:
            raise ValueError("target_labels needs labels for the queries, and cannot be combined with ids")
        else:
            (x,) = read_rows([queries], labels=labels, gather=gather)
            (y,) = read_rows([targets], labels=target_labels, gather=gather)
        extra = [read_rows([z], gather=gather)[0] for z in hard_negatives]
        y, *extra = (rows._replace(features=rows.features.to(x.features.dtype)) for rows in (y, *extra))
        _check_widths([y, *extra])
        return self._minimised(self._pairing().one_way(x, y, extra))

    @_in_full_precision_and_eager
    @torch.no_grad()
    def estimate(self, x: Tensor, y: Tensor, *, ids: Keys = None) -> Estimate:
        """The mutual information between two views, as this objective reads it from one batch.

        Negatives come from the other view alone, since a bound needs them independent of the anchor.
        Nothing in the loss changes.
        """
        pairs = self._pairing().between(*read_rows([x, y], ids, gather=self.gather_distributed))
        if not torch.as_tensor(pairs.marginal.count_by_anchor).any():
            raise ValueError("an estimate needs at least two rows with different ids")
        return self.objective.estimate(pairs)

    def _pairing(self, critic: Critic | None = None) -> Pairing:
        return Pairing(critic or self.critic, self.tile_size, self.weighting == "anchor")

    def _in_batch(self, pairing: Pairing, views: list[Rows]) -> Pairs:
        if len(views) == 1 and views[0].labels is None:
            raise ValueError("one view has no positives: pass a second view, or labels=")
        if self.negatives == "cross" and len(views) == 1:
            raise ValueError('one view has no other view to take negatives from: use negatives="all"')
        if self.negatives == "cross" and len(views) == 2:
            return pairing.between(*views)
        _check_widths(views)
        return pairing.within(views, same_view=self.negatives == "all")

    def _minimised(self, pairs: Pairs) -> Tensor:
        negatives = pairs.marginal.count_by_anchor
        if not isinstance(negatives, Tensor):
            return self.objective.loss(pairs) if negatives else self._nothing_to_contrast(pairs)
        # Ids or labels may leave no negatives or no positives, and asking would wait on the device.
        usable = negatives.any()
        if isinstance(pairs.joint, TiledPairs):
            usable = usable & torch.as_tensor(pairs.joint.count_by_anchor).any()
        return self.objective.loss(pairs) * usable

    def _nothing_to_contrast(self, pairs: Pairs) -> Tensor:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn("a batch of one row has no negatives, so its loss is zero", stacklevel=2)
        return pairs.joint.mean().abs() * 0


def _check_widths(parts: Sequence[Rows]) -> None:
    if len({rows.features.shape[1] for rows in parts}) > 1:
        shapes = describe_shapes([rows.features for rows in parts])
        raise ValueError(f"cannot pair embeddings of shapes {shapes}")
