"""For sentence-transformers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirepr.adapters import tokens
from mirepr.adapters.tokens import Column
from mirepr.losses import create_loss
from mirepr.losses.calls import Call
from mirepr.losses.gradient_cache import encode_in_chunks
from mirepr.pairs.distributed import is_distributed, keep_in_step

HOST_SCALE = 20.0
HOST_SCALE_WITH_GUIDE = 100.0


class SentenceTransformersLoss(nn.Module):
    """Takes the place of `MultipleNegativesRankingLoss`, of its cached form, and of `GISTEmbedLoss`.

    "infonce" equals each. The data set's columns are an anchor, its positive, and any number of hard negatives.
    As in the host, a label column is not used.

    Args:
        model: The `SentenceTransformer` to train.
        name: One of `list_losses`.
        scale: 1 / temperature. With neither given it is the host's: 20, or 100 with a guide.
        mini_batch_size: Texts through the model at a time, so that a batch can be larger than its memory allows.
        mask_duplicates: Whether to leave out of an anchor's negatives any copy of its text or of its positive's, and
            the positives of equal anchors. The host counts them as negatives.
        guide: A second model (Solatorio 2024). A negative is left out if the guide finds it closer to the anchor than
            the positive is.
        margin: With a guide, how much less close a negative must be than the positive.
        margin_strategy: Whether `margin` is a cosine, "absolute", or a share of the positive's, "relative".
        contrast_anchors: With a guide, whether the other anchors are negatives too.
        contrast_positives: With a guide, whether each positive's scores with the other positives are negatives too.
        gather_across_devices: Whether the batch is that of all ranks together.
        options: Further arguments of that loss's class, such as `temperature` or `critic`.

    >>> loss = SentenceTransformersLoss(nn.Identity(), scale=2.0)  # with a SentenceTransformer in practice
    >>> loss.compute_loss_from_embeddings([torch.eye(2), torch.eye(2)])
    tensor(0.1269)
    """

    def __init__(
        self,
        model: nn.Module,
        name: str = "infonce",
        *,
        scale: float | None = None,
        mini_batch_size: int | None = None,
        mask_duplicates: bool = True,
        guide: nn.Module | None = None,
        margin: float = 0.0,
        margin_strategy: Literal["absolute", "relative"] = "absolute",
        contrast_anchors: bool = True,
        contrast_positives: bool = True,
        gather_across_devices: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"the first argument is the model, as in SentenceTransformersLoss(model, {model!r})")
        if mini_batch_size is not None and mini_batch_size < 1:
            raise ValueError(f"mini_batch_size must be at least 1, got {mini_batch_size}")
        _check_guide(guide, margin, margin_strategy)
        options = _loss_options(options, scale, HOST_SCALE if guide is None else HOST_SCALE_WITH_GUIDE)
        self.model = model  # the trainer replaces the attribute of this name with its wrapped model
        self.loss = create_loss(name, **{"gather_distributed": gather_across_devices, **options})
        self.mini_batch_size, self.mask_duplicates = mini_batch_size, mask_duplicates
        self.guide, self.margin, self.margin_strategy = guide, margin, margin_strategy
        self._contrasts = [guide is not None and contrast_anchors, guide is not None and contrast_positives]
        self._decoder = None if guide is None or _reads_the_same_tokens(guide, model) else model.tokenizer
        self._critic_is_in_step = not list(self.loss.parameters())
        self._config = {"name": name, **options, "mini_batch_size": mini_batch_size, "mask_duplicates": mask_duplicates}
        if guide is not None:
            self._config |= {"guide": type(guide).__name__, "margin": margin, "margin_strategy": margin_strategy}

    @property
    def uses_gradient_cache(self) -> bool:
        """The host's `MatryoshkaLoss` asks this, and then wraps `calculate_loss` instead of the model."""
        return self.mini_batch_size is not None

    def forward(self, sentence_features: Iterable[Column], labels: Tensor | None = None) -> Tensor:
        columns = list(sentence_features)
        _check_columns(columns)
        texts = [tokens.padded_tokens(column) for column in columns]
        embeddings = self._embed(self.model, columns)
        keys = [self._text_ids(texts), *self._guidance(columns, texts)]
        if "calculate_loss" not in vars(self):
            return self._on_embeddings(embeddings, keys)
        # A wrapper runs backward as far as the embeddings, and leaves the rest to the trainer's backward pass.
        leaves = [z.detach().requires_grad_() for z in embeddings]
        value = self.calculate_loss([[z] for z in leaves], keys).detach()
        link = sum(
            (z.float() * leaf.grad).sum() for z, leaf in zip(embeddings, leaves, strict=True) if leaf.grad is not None
        )
        return value + (link - link.detach()) if isinstance(link, Tensor) else value

    def calculate_loss(self, parts: Sequence[Sequence[Tensor]], keys: Sequence[Tensor | None]) -> Tensor:
        """The loss on each column's embeddings in parts, with backward already run, as the host's wrappers expect."""
        value = self._on_embeddings([torch.cat(list(column)) for column in parts], keys)
        if value.requires_grad:
            value.backward()
        return value.detach()

    def compute_loss_from_embeddings(self, embeddings: Sequence[Tensor], labels: Tensor | None = None) -> Tensor:
        """The loss on each column's embeddings. With no texts to compare, duplicates are negatives as in the host."""
        _check_columns(embeddings)
        if self.guide is not None:
            raise ValueError("a guide needs the texts, so call the loss itself, with the tokenised columns")
        return self._on_embeddings(embeddings, [None] * 3)

    def get_config_dict(self) -> dict[str, Any]:
        """What the trainer writes on the model card."""
        return {key: x if isinstance(x, str | int | float | None) else repr(x) for key, x in self._config.items()}

    def _on_embeddings(self, embeddings: Sequence[Tensor], keys: Sequence[Tensor | None]) -> Tensor:
        if not self._critic_is_in_step and is_distributed():
            keep_in_step(self.loss.parameters())  # the trainer optimises them, but its DDP wraps the model alone
            self._critic_is_in_step = True
        if all(x is None for x in keys):
            return self.loss.one_way(*embeddings)
        return self.loss.minimise(Call("ranking", embeddings, keys, self._contrasts))

    def _embed(self, model: nn.Module, columns: Sequence[Column]) -> list[Tensor]:
        # The model adds its outputs to the dict that it is given, so it gets a copy.
        if self.mini_batch_size is None:
            return [model(dict(column))["sentence_embedding"] for column in columns]
        if any(map(tokens.is_packed, columns)):
            raise ValueError(
                "mini_batch_size needs a padded row for each text, and this model packs its texts end to end; "
                "for flash attention set model[0].unpad_inputs = False, and for static embeddings drop mini_batch_size"
            )
        ordered, orders = zip(*map(tokens.longest_first, columns), strict=True)
        embeddings = encode_in_chunks(
            [model], ordered, self.mini_batch_size, run=_embed_chunk, lean=not is_distributed()
        )
        return [z if order is None else z[order.argsort()] for z, order in zip(embeddings, orders, strict=True)]

    def _text_ids(self, texts: Sequence[Tensor | None]) -> Tensor | None:
        """An id for each row and column. In a column that is not text, no two are the same."""
        known = [column for column in texts if column is not None]
        if not (self.mask_duplicates and known) or any(len(column) != len(known[0]) for column in known):
            return None
        rank = torch.distributed.get_rank() if is_distributed() else 0
        distinct = (torch.arange(len(known[0]), device=known[0].device) + rank * 2**32) * len(texts)
        return torch.stack([distinct + i if x is None else tokens.text_ids(x) for i, x in enumerate(texts)], dim=1)

    @torch.no_grad()
    def _guidance(self, columns: Sequence[Column], texts: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The guide's embeddings of each row and column, and the cosine above which a row's negative is false."""
        if self.guide is None:
            return [None, None]
        if self._decoder is not None:
            columns = [self._for_guide(column) for column in texts]
        guides = F.normalize(torch.stack(self._embed(self.guide, columns), dim=1).float(), dim=2)
        with_positive = (guides[:, 0] * guides[:, 1]).sum(1)
        return [
            guides,
            with_positive - self.margin * (with_positive.abs() if self.margin_strategy == "relative" else 1),
        ]

    def _for_guide(self, texts: Tensor | None) -> Column:
        if texts is None:
            raise ValueError("a guide with a tokenizer of its own can only read columns of text")
        guide, decoder = self.guide, self._decoder
        rows = [[token for token in row if token >= 0] for row in texts.tolist()]
        column = guide.preprocess(decoder.batch_decode(rows, skip_special_tokens=True))  # type: ignore[union-attr, operator]
        return {name: x.to(texts.device) if isinstance(x, Tensor) else x for name, x in column.items()}


def _embed_chunk(model: nn.Module, chunk: Any) -> Tensor:
    return model(tokens.without_spare_padding(chunk))["sentence_embedding"]


def _reads_the_same_tokens(guide: Any, model: Any) -> bool:
    if not (hasattr(guide, "tokenizer") and hasattr(model, "tokenizer")):
        return True
    is_long_enough = (guide.max_seq_length or math.inf) >= (model.max_seq_length or math.inf)
    is_same_kind = type(guide[0]) is type(model[0])
    if is_long_enough and is_same_kind and guide.tokenizer.get_vocab() == model.tokenizer.get_vocab():
        return True
    if not hasattr(model.tokenizer, "batch_decode"):
        raise ValueError("a model of static embeddings needs a guide of static embeddings, with the same tokenizer")
    return False


def _loss_options(options: dict[str, Any], scale: float | None, default_scale: float) -> dict[str, Any]:
    if options.get("negatives") == "all":
        raise ValueError("an anchor's negatives here are the other columns' texts, so negatives=\"all\" does not apply")
    if options.get("memory_bank_size"):
        raise ValueError("SentenceTransformersLoss has no memory bank: for more negatives, use mini_batch_size")
    if options.keys() & {"temperature", "critic"}:
        if scale is not None:
            raise ValueError("scale is 1 / temperature: give one of scale, temperature and critic")
        return options
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, got {scale}")
    return {**options, "temperature": 1 / (scale or default_scale)}


def _check_guide(guide: Any, margin: float, strategy: str) -> None:
    if not (guide is None or isinstance(guide, nn.Module)):
        raise TypeError(f"guide must be a model, as in guide=SentenceTransformer({guide!r})")
    if guide is None and margin:
        raise ValueError("margin is measured by a guide, so it needs guide=")
    if strategy not in ("absolute", "relative"):
        raise ValueError(f'margin_strategy must be "absolute" or "relative", got {strategy!r}')


def _check_columns(columns: Sequence[Any]) -> None:
    if len(columns) < 2:
        raise ValueError(f"the data set needs an anchor column and a positive column, got {len(columns)}")
