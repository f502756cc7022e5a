"""The losses. `PairLoss` documents the arguments that they share."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

from mirepr.losses.base import PairLoss, PairOptions
from mirepr.names import look_up
from mirepr.objectives import DRFC, DV, JS, PCC, RJE, RPC, InfoNCE, Objective
from mirepr.objectives.registry import LOSS_ALIASES, LOSS_NAMES, REGISTRY


class _PlainLoss(PairLoss):
    """A loss whose objective has no settings. The positional arguments are NTXentLoss's."""

    _objective: Objective

    def __init__(
        self,
        temperature: float | None = None,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        **options: Unpack[PairOptions],
    ) -> None:
        super().__init__(self._objective, temperature, memory_bank_size, gather_distributed, **options)


class InfoNCELoss(_PlainLoss):
    """InfoNCE, also called CPC or NT-Xent. At its defaults it equals lightly's ``NTXentLoss()``.

    >>> import torch
    >>> a = torch.tensor([[1.0, 0], [0, 1], [1, 1]])
    >>> b = torch.tensor([[1.0, 0.5], [-1, 1], [0, 2]])
    >>> InfoNCELoss()(a, b)
    tensor(1.2278)
    >>> InfoNCELoss(negatives="cross")(a, b)
    tensor(0.7939)
    """

    default_temperature = 0.5
    _objective = InfoNCE()


class PCCLoss(_PlainLoss):
    """Probabilistic classifier coding, on f = s − log E_Q e^s − log K for s = cos / T.

    A critic with a bias of its own is used as it is, which gives SigLIP's loss.
    """

    _objective = PCC()


class JSLoss(_PlainLoss):
    """The Jensen-Shannon objective, on f = cos / T."""

    _objective = JS()


class DVLoss(_PlainLoss):
    """Donsker and Varadhan's bound, which MINE maximises, on f = cos / T."""

    _objective = DV()


class DRFCLoss(PairLoss):
    """Density-ratio fitting coding, on r = cos / T. It costs O(N·D²), not O(N²·D).

    Args:
        alpha: The share of the joint distribution in the ratio's denominator. The paper's is 0.
    """

    def __init__(
        self,
        temperature: float | None = None,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        *,
        alpha: float = 0.0,
        **options: Unpack[PairOptions],
    ) -> None:
        super().__init__(DRFC(alpha), temperature, memory_bank_size, gather_distributed, **options)


class RPCLoss(PairLoss):
    """Relative predictive coding, on f = cos / T. Like D-RFC, it costs O(N·D²).

    Args:
        alpha: The weight of E_Q f.
        beta: The weight of E_P f² / 2.
        gamma: The weight of E_Q f² / 2.
    """

    def __init__(
        self,
        temperature: float | None = None,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        *,
        alpha: float = RPC.alpha,
        beta: float = RPC.beta,
        gamma: float = RPC.gamma,
        **options: Unpack[PairOptions],
    ) -> None:
        super().__init__(RPC(alpha, beta, gamma), temperature, memory_bank_size, gather_distributed, **options)


class RJELoss(PairLoss):
    """The reverse Jensen estimator, for s = cos / T.

    Args:
        form: "a" scores f = s − log E_Q e^s − log ρ − k, where ρ = E_Q e^(2s) / (E_Q e^s)². "b" scores f = s.
        c: Form (a)'s ratio of a to b, above 1.
        k: Form (a)'s depth. At c = 2 the objective is about 4.8·e^(−k) below Donsker-Varadhan's.
        a: Form (b)'s larger constant.
        b: Form (b)'s smaller constant. The objective is a bound only while b ≥ ρ.
    """

    def __init__(
        self,
        temperature: float | None = None,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        *,
        form: Literal["a", "b"] = "a",
        c: float = RJE.c,
        k: float = RJE.k,
        a: float = RJE.a,
        b: float = RJE.b,
        **options: Unpack[PairOptions],
    ) -> None:
        super().__init__(RJE(form, c, k, a, b), temperature, memory_bank_size, gather_distributed, **options)


def list_losses() -> list[str]:
    """The names that `create_loss` takes.

    >>> list_losses()
    ['infonce', 'pcc', 'drfc', 'rje', 'js', 'rpc', 'dv']
    """
    return list(LOSS_NAMES)


def create_loss(name: str, **options: Any) -> PairLoss:
    """A loss by name, in any letter case. `options` go to its constructor.

    >>> create_loss("D-RFC", temperature=0.05).temperature
    0.05
    """
    entry = REGISTRY[look_up(name, LOSS_NAMES, "loss", LOSS_ALIASES)]
    return globals()[entry.loss](**options)
