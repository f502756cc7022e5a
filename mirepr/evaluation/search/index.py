"""Top-k search over a gallery, exact or approximate, that can be saved with its ids."""

import json
import math
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mirepr.arrays import as_features, as_numpy, open_arrays, unit_rows
from mirepr.data.keys import as_keys
from mirepr.data.tables.reading import as_table
from mirepr.data.tables.table import Table, plain_name
from mirepr.evaluation.search.exact import Metric, check_metric, exact_search
from mirepr.evaluation.search.hubness import hubness_bias
from mirepr.files import atomic_write, check_format_version
from mirepr.provenance import Maker, check_same_maker

Kind = Literal["flat", "ivf", "hnsw"]

FORMAT_VERSION = 1
_RECALL_SAMPLE = 500
# Numbers beyond 2 to this power, either way, are scaled so that their products fit in float32.
_MAX_EXPONENT = 20


class Matches(NamedTuple):
    """Each of shape (queries, k), best first. Where an index found fewer, the row is -1 and the id is masked."""

    scores: np.ndarray
    rows: np.ndarray
    ids: np.ndarray


def rows_like(source: Any, name: str, columns: list[str] | None, made_by: Maker | None) -> np.ndarray:
    """Embeddings to compare with a gallery that has these columns and this maker."""
    table = as_table(source, name)
    check_same_maker({table.source: table.made_by, "the gallery": made_by})
    shares_names = set(map(plain_name, columns or ())) & set(map(plain_name, table.names or ()))
    return as_features(table.features_named(columns if shares_names else None), table.source)


def bias_for(gallery: Table, hubness: Any, metric: Metric) -> np.ndarray:
    """From typical queries, or from a bias for each item that is known already."""
    given = as_table(hubness, "hubness")
    if given.features.ndim != 1:
        return hubness_bias(
            gallery.features, rows_like(given, "hubness", gallery.names, gallery.made_by), metric=metric
        )
    if len(given) != len(gallery):
        raise ValueError(f"a hubness bias needs a value for each of the {len(gallery)} items, got {len(given)}")
    return as_features(given.features[:, None], "hubness", keep_float64=True)[:, 0].astype(float)


class Index:
    """A copy of a gallery, to search on FAISS.

    Args:
        gallery: Embeddings, as an array, a tensor, a data frame or a file. The index keeps a table's column names
            and the model that made it, and holds queries to both.
        ids: Numbers or text, one per row. The default is a table's own, or else the row numbers.
        kind: "flat" is exact. "ivf" and "hnsw" are faster on large galleries, and miss some neighbours:
            `measure_recall` says how many.
        metric: "cosine" or "dot".
        effort: Cells that "ivf" visits, or the candidates that "hnsw" keeps. More is slower and misses less.
        hubness: Embeddings of typical queries, such as the training ones. Each item's `hubness_bias` is then taken
            from its scores. The biases themselves will also do.

    Attributes:
        made_by: The model that made the gallery, if it is known.
        bias: What is taken from each item's scores, or None.
        notes: Plain values that are saved with the index.

    >>> index = Index([[1, 0], [0, 1], [1, 1]], ids=["east", "north", "between"])
    >>> index.search([[0.9, 0.1]], k=2).ids.tolist()
    [['east', 'between']]
    """

    def __init__(
        self,
        gallery: Any,
        ids: Any = None,
        *,
        kind: Kind = "flat",
        metric: Metric = "cosine",
        effort: int | None = None,
        hubness: Any = None,
    ) -> None:
        check_metric(metric)
        if kind not in ("flat", "ivf", "hnsw") or (effort is not None and effort < 1):
            raise ValueError(f'kind must be "flat", "ivf" or "hnsw", and effort positive, got {kind!r} and {effort}')
        table = as_table(gallery, "gallery")
        features = as_features(table.features, table.source)
        self.kind, self.metric, self.effort = kind, metric, effort
        self.columns, self.made_by, self.labels = table.names, table.made_by, table.labels
        self.notes: dict[str, Any] = {}
        ids = table.row_names if ids is None else ids
        self.has_ids = ids is not None
        self.ids = _exact_ids(ids, len(features)) if self.has_ids else np.arange(len(features))

        self._scale = _scale_for(features) if metric == "dot" else 1.0
        self.vectors = unit_rows(features) if metric == "cosine" else _divided(features, self._scale)
        self.bias = None if hubness is None else bias_for(table, hubness, metric)
        self._rows = self._with_bias(self.vectors)
        self._approximate = None if kind == "flat" else _build(self._rows, kind)
        self.vectors = self._rows[:, : features.shape[1]]

    def search(self, queries: Any, k: int = 10, *, leave_out: Any = None) -> Matches:
        """The k best items for each query. `leave_out` has, for each query, a gallery row to pass over, or -1."""
        queries, scale = self._prepared(queries, k)
        leave_out = np.full(len(queries), -1) if leave_out is None else as_numpy(leave_out)
        if leave_out.shape != (len(queries),):
            raise ValueError(f"leave_out needs a row for each of {len(queries)} queries, got shape {leave_out.shape}")
        is_leaving = leave_out >= 0
        wanted = min(k + int(is_leaving.any()), len(self.ids))
        scores, rows = (
            exact_search(self._rows)(queries, wanted) if self.kind == "flat" else self._approximately(queries, wanted)
        )
        if is_leaving.any():
            rows[is_leaving[:, None] & (rows == leave_out[:, None])] = -1
            kept = np.argsort(rows < 0, axis=1, kind="stable")[:, : min(k, len(self.ids) - int(is_leaving.all()))]
            scores, rows = (np.take_along_axis(each, kept, 1) for each in (scores, rows))
        missing, ids = rows < 0, self.ids[rows]
        scores = np.where(missing, -np.inf, scores if scale == 1 else scores.astype(float) * scale)
        return Matches(scores, rows, np.ma.array(ids, mask=missing) if missing.any() else ids)

    def measure_recall(self, queries: Any, k: int = 10) -> float:
        """The share of the exact top k that `search` finds, over up to 500 of the queries."""
        queries, k = self._prepared(queries, k)[0], min(k, len(self.ids))
        if self.kind == "flat":
            return 1.0
        sample = queries[np.random.default_rng(0).permutation(len(queries))[:_RECALL_SAMPLE]]
        exact_scores, exact_rows = exact_search(self._rows)(sample, k)
        scores, rows = self._approximately(sample, k)
        # An item that ties with the exact kth is as good as it.
        ties = np.isclose(scores, exact_scores[:, -1:], rtol=1e-6, atol=0)
        return float((ties | np.stack([np.isin(*pair) for pair in zip(rows, exact_rows, strict=True)])).mean())

    def as_table(self, source: str = "the index") -> Table:
        """The gallery again. For the cosine, its rows have length 1."""
        ids = as_keys(self.ids, "ids").text() if self.has_ids else None
        features = _divided(self.vectors, 1 / self._scale)
        return Table(features, ids, self.labels, source=source, names=self.columns, made_by=self.made_by)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = True) -> None:
        """Write one file, which `Index.load` reads."""
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "kind": self.kind, "metric": self.metric}
        about: dict[str, Any] = {"has_ids": self.has_ids, "columns": self.columns, "scale": self._scale}
        about["notes"] = self.notes
        about["labels"] = None if self.labels is None else self.labels.tolist()
        # Text of very uneven lengths and huge integers are objects, which NumPy would pickle.
        is_plain = self.ids.dtype.kind != "O"
        about["ids"] = None if is_plain else self.ids.tolist()
        arrays |= {"effort": self.effort or 0, "ids": self.ids if is_plain else np.arange(len(self.ids))}
        arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        if self.made_by is not None:
            arrays["made_by"] = self.made_by.as_json()
        if self.bias is not None:
            arrays["bias"] = self.bias
        if self._approximate is None:
            arrays["vectors"] = self._rows
        else:
            import faiss

            arrays["faiss"] = faiss.serialize_index(self._approximate)
        with atomic_write(Path(path).expanduser(), replace=overwrite) as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The index that `save` wrote."""
        index, path = cls.__new__(cls), Path(path).expanduser()
        with open_arrays(path) as arrays:
            names = set(arrays)
            if not ({"format_version", "kind", "metric", "effort", "ids"} <= names and {"vectors", "faiss"} & names):
                raise ValueError("it is not an index that mirepr saved")
            check_format_version(int(arrays["format_version"]), FORMAT_VERSION, path)
            index.kind, index.metric = arrays["kind"].item(), arrays["metric"].item()
            index.effort, index.ids = int(arrays["effort"]) or None, arrays["ids"]
            index.made_by = Maker.from_json(arrays["made_by"]) if "made_by" in arrays else None
            index.bias = arrays.get("bias")
            about = json.loads(arrays["about"].tobytes()) if "about" in arrays else {}
            if index.kind == "flat":
                index._rows, index._approximate = arrays["vectors"], None
            else:
                index._approximate = _deserialized(arrays["faiss"])
                index._rows = as_numpy(index._approximate.reconstruct_n(0, len(index.ids)))
        index.vectors = index._rows if index.bias is None else index._rows[:, :-1]
        index.has_ids = about.get("has_ids", not np.array_equal(index.ids, np.arange(len(index.ids))))
        index.ids = np.array(about["ids"], object) if about.get("ids") else index.ids
        index.labels = as_keys(about["labels"], "labels", allow_missing=True).text() if about.get("labels") else None
        index.columns, index._scale, index.notes = about.get("columns"), about.get("scale", 1.0), about.get("notes", {})
        return index

    def _with_bias(self, vectors: np.ndarray) -> np.ndarray:
        """The bias is one more column, which meets a constant in each query."""
        if self.bias is None:
            return vectors
        return np.hstack([vectors, -self.bias[:, None] / self._scale**2], dtype=np.float32)

    def _prepared(self, queries: Any, k: int) -> tuple[np.ndarray, float]:
        """Queries as the stored rows take them, and what their scores must then be multiplied by."""
        queries = rows_like(queries, "queries", self.columns, self.made_by)
        if queries.shape[1] != self.vectors.shape[1] or k < 1:
            raise ValueError(
                f"the index takes rows of width {self.vectors.shape[1]} and k ≥ 1, got {queries.shape} and {k}"
            )
        scale = _scale_for(queries) if self.metric == "dot" else 1.0
        queries = unit_rows(queries) if self.metric == "cosine" else _divided(queries, scale)
        if self.bias is not None:
            queries = np.hstack([queries, np.full((len(queries), 1), self._scale / scale)], dtype=np.float32)
        return queries, scale * self._scale

    def _approximately(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        index: Any = self._approximate
        # Set on the index, since faiss.contrib.torch_utils replaces `search` with one that takes no parameters.
        if self.kind == "hnsw":
            index.hnsw.efSearch = max(k, self.effort or 128)
        else:
            index.nprobe = self.effort or max(8, index.nlist // 16)
        return index.search(queries, k)


def _exact_ids(ids: Any, rows: int) -> np.ndarray:
    keys = as_keys(ids, "ids", rows)
    return keys.text() if keys.is_text else keys.values[keys.codes]


def _scale_for(features: np.ndarray) -> float:
    """A power of two, which changes no score's digits. It is 1 for numbers of any usual size."""
    exponent = math.frexp(max(features.max(), -features.min()))[1]
    return 2.0**exponent if abs(exponent) > _MAX_EXPONENT else 1.0


def _divided(features: np.ndarray, power_of_two: float) -> np.ndarray:
    return features.copy() if power_of_two == 1 else np.ldexp(features, -round(math.log2(power_of_two)))


def _cell_count(rows: int) -> int:
    return max(1, min(int(2 * math.sqrt(rows)), rows // 40))


def _build(vectors: np.ndarray, kind: str) -> Any:
    import faiss

    recipe = "HNSW32" if kind == "hnsw" else f"IVF{_cell_count(len(vectors))},Flat"
    index: Any = faiss.index_factory(vectors.shape[1], recipe, faiss.METRIC_INNER_PRODUCT)
    if kind == "ivf":
        index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, 64
        index.train(vectors)
    index.add(vectors)
    return index


def _deserialized(content: np.ndarray) -> Any:
    import faiss

    try:
        return faiss.deserialize_index(content)
    except RuntimeError as error:
        raise ValueError("it is damaged, or a newer FAISS wrote it") from error
