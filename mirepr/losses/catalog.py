"""The losses. `PairLoss` documents the arguments that they share."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal

from mirepr.losses.base import Negatives, PairLoss, Weighting
from mirepr.names import look_up
from mirepr.objectives import DCL, DRFC, DV, JS, PCC, RJE, RPC, InfoNCE, Objective, SupCon
from mirepr.objectives.registry import LOSS_ALIASES, LOSS_NAMES, REGISTRY
from mirepr.pairs.critics import Critic


class _PlainLoss(PairLoss):
    """A loss whose objective has no settings. The positional arguments are NTXentLoss's."""

    _objective: Objective

    def __init__(
        self,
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
        super().__init__(
            self._objective,
            temperature,
            memory_bank_size,
            gather_distributed,
            negatives=negatives,
            critic=critic,
            weighting=weighting,
            tile_size=tile_size,
            full_precision=full_precision,
        )


class InfoNCELoss(_PlainLoss):
    """InfoNCE, also called CPC or NT-Xent (van den Oord et al. 2018). It equals lightly's `NTXentLoss()`.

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


class SupConLoss(_PlainLoss):
    """Supervised contrastive learning (Khosla et al. 2020). It equals pytorch-metric-learning's `SupConLoss()`.

    It differs from InfoNCE where an anchor has several positives, all of which are in each denominator here.

    >>> import torch
    >>> SupConLoss()(torch.ones(3, 3).triu(), labels=[0, 0, 1])
    tensor(0.1882)
    """

    default_temperature = 0.1
    _objective = SupCon()


class DCLLoss(_PlainLoss):
    """Decoupled contrastive learning (Yeh et al. 2022). It equals lightly's `DCLLoss()`.

    It is InfoNCE with the positive left out of the denominator, so its value can be negative.

    >>> import torch
    >>> a, b = torch.eye(3), torch.ones(3, 3).triu()
    >>> DCLLoss()(a, b)
    tensor(-1.1345)
    """

    default_temperature = 0.1
    _objective = DCL()


class PCCLoss(_PlainLoss):
    """Probabilistic classifier coding (Tsai et al. 2020), on f = s − log E_Q e^s − log K for s = cos / T.

    A critic with a bias of its own is used as it is, which gives SigLIP's loss.

    >>> import torch
    >>> a, b = torch.eye(3), torch.ones(3, 3).triu()
    >>> PCCLoss()(a, b)
    tensor(1.7612)
    """

    _objective = PCC()


class JSLoss(_PlainLoss):
    """The Jensen-Shannon objective of Deep InfoMax (Hjelm et al. 2019), on f = cos / T.

    >>> import torch
    >>> a, b = torch.eye(3), torch.ones(3, 3).triu()
    >>> JSLoss()(a, b)
    tensor(2.0474)
    """

    _objective = JS()


class DVLoss(_PlainLoss):
    """Donsker and Varadhan's bound, which MINE maximises (Belghazi et al. 2018), on f = cos / T.

    >>> import torch
    >>> a, b = torch.eye(3), torch.ones(3, 3).triu()
    >>> DVLoss()(a, b)
    tensor(-1.0574)
    """

    _objective = DV()


class DRFCLoss(PairLoss):
    """Density-ratio fitting coding (Tsai et al. 2020), on r = cos / T. It costs O(N·D²), not O(N²·D).

    Args:
        alpha: The share of the joint distribution in the ratio's denominator. The paper's is 0.

    >>> import torch
    >>> a, b = torch.eye(3), torch.ones(3, 3).triu()
    >>> DRFCLoss()(a, b)
    tensor(-1.0297)
    """

    def __init__(
        self,
        temperature: float | None = None,
        memory_bank_size: int | Sequence[int] = 0,
        gather_distributed: bool = False,
        *,
        alpha: float = 0.0,
        negatives: Negatives = None,
        critic: Critic | None = None,
        weighting: Weighting = "anchor",
        tile_size: int | None = None,
        full_precision: bool = False,
    ) -> None:
        super().__init__(
            DRFC(alpha),
            temperature,
            memory_bank_size,
            gather_distributed,
            negatives=negatives,
            critic=critic,
            weighting=weighting,
            tile_size=tile_size,
            full_precision=full_precision,
        )


class RPCLoss(PairLoss):
    """Relative predictive coding (Tsai et al. 2021), on f = cos / T. Like D-RFC, it costs O(N·D²).

    Args:
        alpha: The weight of E_Q f.
        beta: The weight of E_P f² / 2.
        gamma: The weight of E_Q f² / 2.

    >>> import torch
    >>> a, b = torch.eye(3), torch.ones(3, 3).triu()
    >>> RPCLoss()(a, b)
    tensor(0.6291)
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
        negatives: Negatives = None,
        critic: Critic | None = None,
        weighting: Weighting = "anchor",
        tile_size: int | None = None,
        full_precision: bool = False,
    ) -> None:
        super().__init__(
            RPC(alpha, beta, gamma),
            temperature,
            memory_bank_size,
            gather_distributed,
            negatives=negatives,
            critic=critic,
            weighting=weighting,
            tile_size=tile_size,
            full_precision=full_precision,
        )


class RJELoss(PairLoss):
    """The reverse Jensen estimator (Wunder et al. 2021), for s = cos / T.

    Args:
        form: "a" scores f = s − log E_Q e^s − log ρ − k, where ρ = E_Q e^(2s) / (E_Q e^s)². "b" scores f = s.
        c: Form (a)'s ratio of a to b, above 1.
        k: Form (a)'s depth. At c = 2 the objective is about 4.8·e^(−k) below Donsker-Varadhan's.
        a: Form (b)'s larger constant.
        b: Form (b)'s smaller constant. The objective is a bound only while b ≥ ρ.

    >>> import torch
    >>> a, b = torch.eye(3), torch.ones(3, 3).triu()
    >>> RJELoss()(a, b)
    tensor(-0.4292)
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
        negatives: Negatives = None,
        critic: Critic | None = None,
        weighting: Weighting = "anchor",
        tile_size: int | None = None,
        full_precision: bool = False,
    ) -> None:
        super().__init__(
            RJE(form, c, k, a, b),
            temperature,
            memory_bank_size,
            gather_distributed,
            negatives=negatives,
            critic=critic,
            weighting=weighting,
            tile_size=tile_size,
            full_precision=full_precision,
        )


_CLASSES = {name: globals()[str(REGISTRY[name].loss)] for name in LOSS_NAMES}


def list_losses() -> list[str]:
    """The names that `create_loss` takes.

    >>> list_losses()
    ['infonce', 'pcc', 'drfc', 'rje', 'js', 'rpc', 'dv', 'supcon', 'dcl']
    """
    return list(LOSS_NAMES)


def loss_name(name: str) -> str:
    """The one of `list_losses` that a name or an alias stands for."""
    return look_up(name, LOSS_NAMES, "loss", LOSS_ALIASES)


def create_loss(name: str, **options: Any) -> PairLoss:
    """A loss by name.

    Args:
        name: One of `list_losses`, in any letter case.
        options: The arguments of its class. Every class takes `temperature`, `memory_bank_size`, `gather_distributed`,
            `negatives`, `critic`, `weighting`, `tile_size` and `full_precision`, as `PairLoss` explains them.

    >>> create_loss("D-RFC", temperature=0.05).temperature
    0.05
    """
    name = loss_name(name)
    known = inspect.signature(_CLASSES[name]).parameters
    if unknown := [option for option in options if option not in known]:
        raise TypeError(f"the {name} loss has no option {unknown[0]!r}; it takes {', '.join(known)}")
    return _CLASSES[name](**options)
