"""Embeddings on disk, so that each model sees each image or text once."""

import sqlite3
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np

from mirepr.data.images.sources import data_folder

_KEYS_PER_QUERY = 500
_SECONDS_TO_WAIT = 60


class EmbeddingCache:
    """One model's embeddings, each under a key made from its item's content.

    Every `put` is one SQLite transaction, so stopped work is kept, and processes can share the file.

    Args:
        fingerprint: Of the model's weights and preprocessing. With None, nothing is kept.
    """

    def __init__(self, fingerprint: str | None) -> None:
        self.path = None if fingerprint is None else data_folder() / "embeddings" / f"{fingerprint}.sqlite"

    def get(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
        """Those of `keys` that it has, with their embeddings."""
        if self.path is None:
            return
        with self._unless_broken(), self._opened() as database:
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                part = keys[start : start + _KEYS_PER_QUERY]
                query = f"SELECT key, vector FROM embeddings WHERE key IN ({','.join('?' * len(part))})"
                yield from ((key, np.frombuffer(vector, "<f4")) for key, vector in database.execute(query, part))

    def put(self, keys: Sequence[bytes], embeddings: np.ndarray) -> None:
        if self.path is None:
            return
        rows = zip(keys, (row.tobytes() for row in embeddings.astype("<f4")), strict=True)
        with self._unless_broken(), self._opened() as database, database:
            database.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", rows)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        assert self.path is not None
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # embeddings give their items away
        with closing(sqlite3.connect(self.path, timeout=_SECONDS_TO_WAIT)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, vector BLOB NOT NULL)")
            yield database

    @contextmanager
    def _unless_broken(self) -> Iterator[None]:
        """A full disk or a damaged file costs only time."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            message = (
                f"cannot keep embeddings in {self.path} ({error}): delete it, or set MIREPR_DATA to another folder"
            )
            warnings.warn(message, stacklevel=1)
            self.path = None
