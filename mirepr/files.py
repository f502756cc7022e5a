"""Writing files so that a crash leaves the old one or the new one, never a part."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    path = Path(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    def as_text(cell: Any) -> Any:
        """A spreadsheet would run an id such as "=1+1" as a formula."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"[=+@\t\r]|-(?!\d+$)", cell) else cell

    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(map(as_text, row.values()) for row in rows)])
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())


def check_format_version(found: Any, newest: int, path: Path) -> None:
    if not isinstance(found, int) or found > newest:
        raise ValueError(f"{path} has format version {found}, and this mirepr reads up to {newest}: upgrade mirepr")


def printable(text: str) -> str:
    """A user's text, such as a file's name, with nothing in it that could steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
