"""One interface to any model that embeds images, text or both."""

import copy
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mirepr.data import Split, load_images
from mirepr.data.images.sources import load_listed
from mirepr.messages import progress_bar
from mirepr.models.modules import evaluating, weights_fingerprint
from mirepr.models.pretrained.cache import EmbeddingCache
from mirepr.pairs.kernels import inner_products
from mirepr.provenance import Maker

Modality = Literal["image", "text"]
Role = Literal["query", "document"] | None

# On a CPU. A transformer's tensors for more are too large for the allocator to keep, and are faulted in afresh.
_BATCH_SIZES = {"image": 8, "text": 32}
_SECONDS_BETWEEN_SAVES = 5
_HEAD_ROWS_AT_ONCE = 8192
# Long enough to be cut by most models, and varied enough to show a tokenizer's rules.
_PROBE_TEXT = "The Quick brown fox's 1,234 naïve 東京 jumps! " * 600


@dataclass(frozen=True, eq=False)
class Branch:
    """The part of a model that embeds one kind of item.

    Attributes:
        module: Takes what `prepare` gives as keywords, and returns a row of features for each item. It can be trained.
        prepare: The model's own preprocessing of a `Split`, or of a list of texts and their role.
        settings: Plain values that, beside the weights, decide the features.
        pixel_scale: The raw values that the model takes as black and white.
    """

    modality: Modality
    module: nn.Module
    prepare: Callable[..., dict[str, Any]]
    settings: Any
    batch_size: int | None = None
    pixel_scale: Sequence[float] = (0, 255)
    _known: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def fingerprint(self) -> str:
        """Of the weights as they are now, and of the preprocessing."""
        tensors = [x for x in self.module.state_dict().values() if isinstance(x, Tensor)]
        # Hashing is slow, and these change whenever the weights do.
        stamp = [(0 if x.is_inference() else x._version, x.sum().item()) for x in tensors]
        if self._known.get("stamp") != stamp:
            roles = (None, "query", "document") if self.modality == "text" else ()
            batches = [self.prepare([_PROBE_TEXT], role) for role in roles]
            tokens = [batch[name].tolist() for batch in batches for name in ("input_ids", "text") if name in batch]
            self._known.update(stamp=stamp, hash=weights_fingerprint(self.module, self.settings, tokens))
        return self._known["hash"]

    def with_module(self, module: nn.Module) -> Self:
        """The same preprocessing before another module, such as a trained copy."""
        return replace(self, module=module)

    def followed_by(self, head: nn.Module) -> Self:
        """This branch, and then `head` on its features."""
        return replace(self, module=_Followed(self, head))

    def embed(self, items: Any, role: Role = None, *, cache: bool = True) -> np.ndarray:
        """The float32 features of a `Split` or of a list of texts."""
        if isinstance(self.module, _Followed):
            return self.module.finish(self.module.branch.embed(items, role, cache=cache))
        if self.modality == "image":
            items = load_images(items, scale=self.pixel_scale).train
        keys = self._keys(items, role)
        row_of = {key: row for row, key in enumerate(keys)}  # one row stands for all its copies
        store = EmbeddingCache(self.fingerprint if cache else None)
        features, missing = np.empty((0, 0), np.float32), dict(row_of)

        def keep(rows: Any, values: np.ndarray) -> None:
            nonlocal features
            features = features if len(features) else np.empty((len(keys), values.shape[-1]), np.float32)
            features[rows] = values

        for key, values in store.get(list(row_of)):
            keep(missing.pop(key), values)
        unsaved, last_save = [], time.monotonic()
        try:
            for rows, values in self._computed(items, list(missing.values()), role):
                keep(rows, values)
                unsaved += rows
                if time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES:
                    store.put([keys[row] for row in unsaved], features[unsaved])
                    unsaved, last_save = [], time.monotonic()
        finally:
            if unsaved:
                store.put([keys[row] for row in unsaved], features[unsaved])
        return features if len(row_of) == len(keys) else features[[row_of[key] for key in keys]]

    def _keys(self, items: Any, role: Role) -> list[bytes]:
        if self.modality == "text":
            contents = (f"{role} {text}" for text in items)
        else:
            reading = f"{tuple(items.scale)} {items.channels}"
            contents = (f"{reading} {digest}" for digest in items.digests.tolist())
        return [hashlib.blake2b(each.encode(errors="surrogatepass"), digest_size=16).digest() for each in contents]

    def _computed(self, items: Any, rows: list[int], role: Role) -> Iterator[tuple[list[int], np.ndarray]]:
        is_text, device = self.modality == "text", _device_of(self.module)
        if is_text:
            rows = sorted(rows, key=lambda row: -len(items[row]))  # texts of like lengths need little padding
        size = (self.batch_size or _BATCH_SIZES[self.modality]) * (1 if device.type == "cpu" else 8)
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]

        def prepare(part: list[int]) -> dict[str, Any]:
            return self.prepare([items[row] for row in part], role) if is_text else self.prepare(items.select(part))

        # On a CPU the model has a use for every core, so only other devices gain from reading ahead.
        batches = map(prepare, parts) if device.type == "cpu" else one_ahead(prepare, parts)
        with progress_bar(len(rows), "embedding", f"{self.modality}s") as bar:
            for part, batch in zip(parts, batches, strict=True):
                with evaluating(self.module), torch.autocast(device.type, enabled=False), _FastLinear():
                    moved = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in batch.items()}
                    features = self.module(**moved).float().cpu().numpy()
                yield part, features
                bar.update(len(part))


@dataclass(frozen=True, eq=False)
class Model:
    """What `load_model` returns: a model that embeds images, text, or both in one space.

    Attributes:
        image: The branch for images, or None.
        text: The branch for text, or None.
        description: The model in words.
        source: The name or path that loads it again, if there is one.
        trained_on: The digests of the images that it is known to have trained on, which scores leave out.
        metric: How its embeddings are meant to be compared.
    """

    image: Branch | None = None
    text: Branch | None = None
    description: str = "the model"
    source: str | None = None
    trained_on: np.ndarray | None = field(default=None, repr=False)
    metric: Literal["cosine", "dot"] = "cosine"

    @property
    def maker(self) -> Maker:
        """What files of this model's embeddings record."""
        parts = " ".join(branch.fingerprint for branch in (self.image, self.text) if branch is not None)
        return Maker(hashlib.sha256(parts.encode()).hexdigest()[:16], self.description, self.source)

    def branch(self, modality: Modality) -> Branch:
        if (branch := getattr(self, modality)) is None:
            items, other = ("images", "text") if modality == "image" else ("text", "images")
            raise ValueError(
                f"{self.description} embeds {other} and not {items}: for both, use a CLIP model or a run of `align`"
            )
        return branch

    def embed_images(self, images: Any, *, cache: bool = True) -> np.ndarray:
        """A row of float32 features for each image of a folder, a list of files, or anything else that holds images.

        Args:
            cache: Whether to reuse the features that this model gave the same images before, and keep new ones.
        """
        branch = self.branch("image")
        return branch.embed(all_images(images, branch.pixel_scale), cache=cache)

    def embed_texts(self, texts: str | Iterable[str], role: Role = None, *, cache: bool = True) -> np.ndarray:
        """A row of float32 features for each text.

        Args:
            role: "query" or "document" adds the prompt that the model has for that role, if it has one.
            cache: Whether to reuse the features that this model gave the same texts before, and keep new ones.
        """
        branch, texts = self.branch("text"), [texts] if isinstance(texts, str) else list(texts)
        if role not in (None, "query", "document"):
            raise ValueError(f'role must be "query", "document" or None, got {role!r}')
        if not texts:
            raise ValueError("there are no texts to embed")
        if wrong := [row for row, text in enumerate(texts) if not isinstance(text, str)]:
            raise ValueError(f"text {wrong[0]} (from 0) is not text, but {texts[wrong[0]]!r}")
        return branch.embed([str(text) for text in texts], role, cache=cache)


def all_images(source: Any, scale: Sequence[float]) -> Split:
    """Every image of a folder or a zip, in the order of their names, or those of any other source."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir() or (path.is_file() and path.suffix.lower() == ".zip"):
            return load_listed(path, scale=scale)
    data = load_images(source, scale=scale)
    if data.test is not None:
        raise ValueError("this data has two splits: pass load_images(...).train or .test")
    return data.train


class Half(nn.Module):
    """One method of a model for images and text, with only the parts that it uses. They are shared, not copied."""

    def __init__(self, model: nn.Module, method: str, is_used: Callable[[str], bool]) -> None:
        super().__init__()
        self.model, self.method = copy.copy(model), method
        for registry in ("_modules", "_parameters", "_buffers"):
            parts = vars(model)[registry].items()
            vars(self.model)[registry] = {name: x for name, x in parts if is_used(name) and "logit" not in name}

    def forward(self, **batch: Any) -> Tensor:
        output = getattr(self.model, self.method)(**batch)
        return getattr(output, "pooler_output", output)


class _FastLinear(TorchFunctionMode):
    """Linear layers are most of a transformer's time, and `inner_products` is twice as fast on some CPUs."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.linear or kwargs or args[1].ndim != 2 or not args[0].is_cpu or args[0].is_nested:
            return function(*args, **(kwargs or {}))
        rows, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        products = inner_products(rows.reshape(-1, rows.shape[-1]), weight)
        return (products if bias is None else products.add_(bias)).view(*rows.shape[:-1], -1)


class _Followed(nn.Module):
    def __init__(self, branch: Branch, head: nn.Module) -> None:
        super().__init__()
        self.branch, self.body, self.head = branch, branch.module, head

    def forward(self, **batch: Any) -> Tensor:
        return self.head(self.body(**batch))

    def finish(self, features: np.ndarray) -> np.ndarray:
        """From the body's features. Copies get equal rows, which a product's rounding would not promise."""
        distinct, rows = np.unique(features.view(f"V{features.strides[0]}").ravel(), return_inverse=True)
        parts = torch.from_numpy(distinct.view(np.float32).reshape(len(distinct), -1)).split(_HEAD_ROWS_AT_ONCE)
        with evaluating(self.head):
            return torch.cat([self.head(part.to(_device_of(self.head))).float().cpu() for part in parts]).numpy()[rows]


def _device_of(module: nn.Module) -> torch.device:
    return next(iter(module.state_dict().values()), torch.empty(0)).device


def one_ahead(function: Callable[[Any], Any], jobs: Sequence[Any]) -> Iterator[Any]:
    with ThreadPoolExecutor(1) as thread:
        waiting = [thread.submit(function, job) for job in jobs[:1]]
        for index in range(len(jobs)):
            waiting += [thread.submit(function, job) for job in jobs[index + 1 : index + 2]]
            yield waiting.pop(0).result()
