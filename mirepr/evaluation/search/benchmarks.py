"""Scoring a model on a search benchmark: a corpus, queries and judgements."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from mirepr.arrays import reading
from mirepr.data.images.items import find_key
from mirepr.data.keys import as_keys
from mirepr.data.tables.file_names import match_file_names
from mirepr.data.tables.frames import is_frame_file, read_frame
from mirepr.evaluation.search.exact import Metric
from mirepr.evaluation.search.from_files import File, check_outputs
from mirepr.evaluation.search.index import Index
from mirepr.evaluation.search.judgements import Judgements, as_judgements, rows_named
from mirepr.evaluation.search.results import RetrievalResult
from mirepr.evaluation.search.retrieving import retrieval, whole_numbers
from mirepr.evaluation.search.trec_runs import RUN_DEPTH, write_run
from mirepr.messages import tell
from mirepr.models.pretrained.loading import load_model
from mirepr.models.pretrained.model import Model, Role, all_images

_STEMS = {"corpus": ("corpus", "collection", "documents", "docs", "images"), "queries": ("queries", "topics")}
_ID_NAMES = "_id id docid doc_id docno pid corpus-id qid query_id query-id".split()  # noqa: SIM905
_TEXT_NAMES = ("text", "contents", "content", "body", "abstract", "passage", "document", "query", "question")


class _Texts(NamedTuple):
    ids: list[str]
    bodies: list[str]
    whole: list[str]  # each with its title


def score_benchmark(
    model: Any,
    folder: File | None = None,
    *,
    corpus: Any = None,
    queries: Any = None,
    qrels: Any = None,
    split: str = "test",
    ks: Sequence[int] = (1, 5, 10, 100),
    metric: Metric | None = None,
    ties: Literal["average", "trec"] = "average",
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    max_tokens: int | None = None,
    run: File | None = None,
    save: File | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> RetrievalResult:
    """Embed a benchmark's corpus and its judged queries, and score the search as trec_eval does.

    Args:
        model: Anything that `load_model` takes.
        folder: As BEIR lays one out: corpus.jsonl, queries.jsonl, and qrels/test.tsv or one file named like qrels.
        corpus: In place of the folder's: a table of id, text and any title, a dict from id to text, or a folder of
            images, which the judgements name by file.
        queries: In place of the folder's: a table of id and text, or a dict.
        qrels: In place of the folder's: judgements in TREC's or BEIR's format, or a dict.
        split: Which of the folder's judgements to use, if it has several.
        ks: The cut-offs.
        metric: "cosine" or "dot". The default is the model's own.
        ties: "average" takes the mean over the orders of tied items, and "trec" orders them by id.
        query_prompt: Text to put before each query, such as "query: ". The default is the model's own, if it has one.
        document_prompt: The same for each document.
        max_tokens: The length that texts are cut to. The default is the model's own.
        run: A file for each query's best 1,000 items, in TREC's format.
        save: A .json file for each query's scores, which `compare_retrieval` reads.
        overwrite: Whether to replace files that exist.
        device: Where the model runs.

    >>> score_benchmark("sentence-transformers/all-MiniLM-L6-v2", "scifact/").ndcg_at[10]  # doctest: +SKIP
    """
    ks = whole_numbers(ks, "ks", 1)
    given = {"corpus": corpus, "queries": queries, "qrels": qrels}
    corpus, queries, qrels = (_find(folder, name, split) if x is None else x for name, x in given.items())
    check_outputs([(run, None), (save, ".json")], [corpus, queries, qrels], overwrite)
    judgements, every_query = as_judgements(qrels), _read_texts(queries, "queries")
    judged = np.flatnonzero(rows_named(every_query.ids, list(set(judgements.queries)), "qrels") >= 0)
    if not judged.size:
        raise ValueError(
            f"qrels names none of the queries: it has {judgements.queries[0]!r}, and they {every_query.ids[0]!r}"
        )
    asked = _Texts(*([values[row] for row in judged] for values in every_query))

    if isinstance(corpus, str | os.PathLike) and not is_frame_file(corpus):
        images, itself = all_images(corpus, (0, 255)), np.full(len(judged), -1)
        ids = images.names.tolist()
        judgements = _by_file(judgements, ids)
        _check_judged(judgements, ids, len(judged))
        loaded = load_model(model, device, max_tokens=max_tokens)
        query_features, features = _embedded(loaded, asked.whole, None, query_prompt), loaded.embed_images(images)
    else:
        documents = _read_texts(corpus, "corpus")
        ids, itself = documents.ids, _own_documents(asked, documents)
        _check_judged(judgements, ids, len(judged))
        loaded = load_model(model, device, max_tokens=max_tokens)
        query_features = _embedded(loaded, asked.whole, "query", query_prompt)
        features = _embedded(loaded, documents.whole, "document", document_prompt)

    metric = metric or loaded.metric
    options: dict[str, Any] = {"metric": metric, "ties": ties, "leave_out": itself, "matching": ()}
    result = retrieval(query_features, features, asked.ids, ids, ks, qrels=judgements, both_directions=False, **options)
    if save is not None:
        result.save(save, overwrite=overwrite)
    if run is not None:
        matches = Index(features, ids, metric=metric).search(query_features, RUN_DEPTH, leave_out=itself)
        write_run(run, asked.ids, matches, overwrite=overwrite)
    return result


def _by_file(judgements: Judgements, files: list[str]) -> Judgements:
    """With each item under the name of the file that it means, if there is one."""
    found = zip(judgements.items, match_file_names(judgements.items, files), strict=True)
    return judgements._replace(items=[files[row] if row >= 0 else item for item, row in found])


def _check_judged(judgements: Judgements, ids: list[str], queries: int) -> None:
    """Before the corpus is embedded, which may take hours."""
    if set(judgements.items).isdisjoint(ids):
        raise ValueError(f"qrels names none of the corpus: it has {judgements.items[0]!r}, and the corpus {ids[0]!r}")
    tell(f"Scoring {queries:,} judged queries against a corpus of {len(ids):,}.")


def _embedded(model: Model, texts: list[str], role: Role, prompt: str | None) -> np.ndarray:
    return model.embed_texts(texts, role) if prompt is None else model.embed_texts([prompt + text for text in texts])


def _own_documents(queries: _Texts, documents: _Texts) -> np.ndarray:
    """Some benchmarks take their queries from the corpus. Others only number both from 1, so ids alone do not tell."""
    rows = rows_named(queries.ids, documents.ids, "the corpus's ids")
    is_same = [
        row >= 0 and text in (documents.bodies[row], documents.whole[row])
        for text, row in zip(queries.bodies, rows, strict=True)
    ]
    return np.where(is_same, rows, -1)


def _find(folder: File | None, name: str, split: str) -> Path:
    if folder is None:
        raise ValueError(f"give the benchmark's folder, or --{name}")
    if not (root := Path(folder).expanduser()).is_dir():
        raise FileNotFoundError(f"there is no benchmark folder at {root}")
    paths = sorted(path for path in root.iterdir() if not path.name.startswith("."))
    if name == "qrels":
        named = [path for path in paths if "qrel" in path.name.lower()]
        found = [file for path in named for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
        of_split = [path for path in found if split.lower() in re.split(r"[\W_]", path.name.lower())]
        is_unsplit = len(found) == 1 and found[0].parent == root and split == "test"
        candidates = found if is_unsplit else of_split
    else:
        found = candidates = [path for path in paths if path.name.lower().partition(".")[0] in _STEMS[name]]
    if len(candidates) != 1:
        listed = f"has {', '.join(str(path.relative_to(root)) for path in found)}" if found else "has none"
        which = f" for the {split} split" * (name == "qrels")
        raise ValueError(f"{root} needs one file of {name}{which}, and {listed}: name it with --{name}")
    tell(f"The {name} file is {candidates[0]}.")
    return candidates[0]


def _read_texts(source: Any, name: str) -> _Texts:
    if isinstance(source, Mapping):
        records = [{"_id": key, **(x if isinstance(x, Mapping) else {"text": x})} for key, x in source.items()]
        frame = pd.DataFrame(records, dtype=object)
    else:
        frame = source if isinstance(source, pd.DataFrame) else read_frame(source, text=True)
    is_file = isinstance(source, str | os.PathLike)
    if (
        is_file
        and len(frame.columns) == 2
        and not any(find_key(list(frame.columns), x) for x in (_ID_NAMES, _TEXT_NAMES))
    ):
        frame = read_frame(source, text=True, header=False).set_axis(["id", "text"], axis=1)  # as MS MARCO's are
    with reading(source if is_file else name):
        columns = list(frame.columns)
        id_column, body, title = (find_key(columns, names) for names in (_ID_NAMES, _TEXT_NAMES, ["title"]))
        if id_column is None or (body or title) is None:
            raise ValueError(f"it needs the columns _id and text, and has {columns[:10]}")
        ids = as_keys(frame[id_column], str(id_column)).text().tolist()
        rows_named([], ids, "its ids")
    titles, bodies = ([""] * len(ids) if x is None else frame[x].fillna("").astype(str).tolist() for x in (title, body))
    return _Texts(ids, bodies, [f"{first} {rest}".strip() for first, rest in zip(titles, bodies, strict=True)])
