"""Writing files so that a crash leaves the old one or the new one, never a part."""

import csv
import io
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, replace: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` once it is whole. Without `replace`, the first writer to finish keeps it."""
    path = Path(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            path.touch(exist_ok=False)  # only one process can create a name
        partial.replace(path)
    except OSError as error:
        if error.errno is None:  # the caller's own error, which has its message already
            raise
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def check_output(path: Path, *, overwrite: bool, inputs: Iterable[Any] = (), suffix: str | None = None) -> None:
    """Refuse to write `path` if it is one of `inputs`, or if it exists and `overwrite` is off."""
    if suffix is not None and path.suffix.lower() != suffix:
        raise ValueError(f"{path} must end in {suffix}")
    if not path.exists():
        return
    for source in existing_paths(inputs):
        if source.samefile(path) or (path.is_dir() and source.resolve().is_relative_to(path.resolve())):
            raise FileExistsError(f"writing {path} would destroy the input {source}: choose another name")
    if not overwrite:
        raise FileExistsError(f"{path} exists: choose another name, or use --overwrite")


def existing_paths(values: Iterable[Any]) -> list[Path]:
    """Those of `values` that name a file or a folder. Arrays, models' names and the like are passed over."""
    expanded = (os.path.expanduser(value) for value in values if isinstance(value, str | os.PathLike))  # noqa: PTH111
    return [Path(path) for path in expanded if os.path.exists(path)]  # noqa: PTH110 (Path.exists raises on long text)


def json_text(content: Any, indent: int | None = None) -> str:
    """Valid JSON, which has no NaN or infinity. They become null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(json_text(content, indent=2).encode() + b"\n")


def write_csv(path: Path, rows: list[dict[str, Any]], columns: Iterable[str] = ()) -> None:
    """`columns` come first, and give a file with no rows its header."""

    def as_text(cell: Any) -> Any:
        """A spreadsheet would run an id such as "=1+1" as a formula."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"[=+@\t\r]|-(?!\d+$)", cell) else cell

    text, names = io.StringIO(), list(dict.fromkeys(chain(columns, *rows)))
    csv.writer(text).writerows([map(as_text, names), *([as_text(row.get(name)) for name in names] for row in rows)])
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())


def check_format_version(found: Any, newest: int, path: Path) -> None:
    if not isinstance(found, int) or found > newest:
        raise ValueError(f"{path} has format version {found}, and this mirepr reads up to {newest}: upgrade mirepr")


def printable(text: str) -> str:
    """A user's text, such as a file's name, with nothing in it that could steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
