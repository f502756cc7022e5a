"""What a loss can be asked for, and the pairs that each request stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mirepr.losses.inputs import Keys, check_embeddings, check_widths, read_rows
from mirepr.pairs import Pairs
from mirepr.pairs.layouts import Pairing
from mirepr.pairs.rows import Rows

if TYPE_CHECKING:
    from mirepr.losses.base import PairLoss


@dataclass
class Call:
    """A request as a name, tensors and flags, which is all that an operator in a compiled graph can carry."""

    kind: str  # the function below that makes its pairs
    features: Sequence[Tensor]
    keys: Sequence[Any] = ()  # that function's further arguments, none of which gets a gradient
    flags: Sequence[bool] = ()

    def first_view(self) -> Tensor:
        check_embeddings(self.features[:1])
        return self.features[0]

    def pairs(self, loss: "PairLoss", pairing: Pairing) -> Pairs:
        if loss.memory_bank is not None and self.kind != "in_batch":
            raise ValueError(f"{self.kind} does not use a memory bank; call the loss itself, or set memory_bank_size=0")
        return _KINDS[self.kind](loss, pairing, self.features, *self.keys, *self.flags)


def _in_batch(loss: "PairLoss", pairing: Pairing, features: Sequence[Tensor], ids: Keys, labels: Keys) -> Pairs:
    views, bank = read_rows(features, ids, labels, gather=loss.gather_distributed), loss.memory_bank
    if len(views) == 1 and labels is None:
        raise ValueError("one view has no positives: pass a second view, or labels=")
    if bank is None:
        return _among_views(pairing, views, loss.negatives)

    if len(views) > 2:
        raise ValueError(f"a memory bank takes two views, queries and keys, or one with labels, got {len(views)}")
    if len(views) == 1:
        pairs = pairing.against_memory(views[0], bank.behind(views[0]))
    elif (earlier := bank.read(views[1].features)).size:
        pairs = pairing.one_way(views[0], views[1], [earlier], y_are_negatives=False)
    else:
        pairs = _among_views(pairing, views, loss.negatives)
    if loss.training and torch.is_grad_enabled():
        bank.push(views[-1])
    return pairs


def _among_views(pairing: Pairing, views: list[Rows], negatives: str) -> Pairs:
    if negatives == "cross" and len(views) == 1:
        raise ValueError('one view has no other view to take negatives from: use negatives="all"')
    if negatives == "cross" and len(views) == 2:
        return pairing.between(*views)
    check_widths(views)
    return pairing.within(views, same_view=negatives == "all")


def _one_way(
    loss: "PairLoss", pairing: Pairing, features: Sequence[Tensor], ids: Keys, labels: Keys, target_labels: Keys
) -> Pairs:
    (queries, targets, *hard_negatives), gather = features, loss.gather_distributed
    if target_labels is None:
        x, y = read_rows([queries, targets], ids, labels, gather=gather)
    elif labels is None or ids is not None:
        raise ValueError("target_labels needs labels for the queries, and cannot be combined with ids")
    else:
        (x,) = read_rows([queries], labels=labels, gather=gather)
        (y,) = read_rows([targets], labels=target_labels, gather=gather)
    extra = [read_rows([z], gather=gather)[0] for z in hard_negatives]
    y, *extra = [Rows(rows.features.to(x.features.dtype), *rows[1:]) for rows in (y, *extra)]
    check_widths([y, *extra])
    return pairing.one_way(x, y, extra)


def _ranking(
    loss: "PairLoss",
    pairing: Pairing,
    features: Sequence[Tensor],
    texts: Tensor | None,
    guides: Tensor | None,
    limits: Tensor | None,
    contrast_anchors: bool,
    contrast_positives: bool,
) -> Pairs:
    """`texts` has an id for each row and column. `Pairing.ranking` explains the rest."""
    columns = read_rows(features, gather=loss.gather_distributed)
    if (shard := columns[0].shard) is not None:
        texts, guides, limits = [x if x is None else shard.gather(x) for x in (texts, guides, limits)]
    if (
        texts is not None
        and texts.is_cpu
        and not torch.compiler.is_compiling()
        and len(texts.unique()) == texts.numel()
    ):
        texts = None
    if texts is None and guides is None:
        return pairing.one_way(columns[0], columns[1], columns[2:])
    if texts is not None:
        columns = [rows._replace(ids=texts[:, place]) for place, rows in enumerate(columns)]
    return pairing.ranking(
        columns, guides, limits, contrast_anchors=contrast_anchors, contrast_positives=contrast_positives
    )


def _listed(
    loss: "PairLoss",
    pairing: Pairing,
    features: Sequence[Tensor],
    anchors_of_positives: Tensor,
    positives: Tensor,
    anchors_of_negatives: Tensor,
    negatives: Tensor,
    without_repeats: bool,
) -> Pairs:
    x, y = [read_rows([z], gather=False)[0] for z in features]
    lists = [(anchors_of_positives, positives), (anchors_of_negatives, negatives)]
    if without_repeats:
        cells = [(rows * y.size + columns).unique() for rows, columns in lists]
        lists = [(each // y.size, each % y.size) for each in cells]
    return pairing.listed(x, y, *lists)


_KINDS: dict[str, Any] = {"in_batch": _in_batch, "one_way": _one_way, "ranking": _ranking, "listed": _listed}
