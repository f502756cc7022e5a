"""Reading text files, which may be compressed."""

import bz2
import gzip
import io
import lzma
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from mirepr.arrays import reading
from mirepr.messages import tell

BLOCK_BYTES = 2**22
MAX_TEXT_BYTES, MAX_LINE_BYTES = 2**33, 2**26
# For what is held whole: a JSON document, a workbook, or a list of lines.
MAX_WHOLE_BYTES = 2**30
_COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# In order of preference. UTF-16 counts only after its byte-order mark.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def format_of(path: Path) -> str:
    """The suffix that names the format: ".csv" for "a.CSV.gz"."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSIONS else name.suffix


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it holds over {limit / 2**30:g} GB, the limit for its format: save it as .parquet or .npy")


def read_blocks(
    path: Path, encoding: str | None = None, content: bytes | None = None, *, is_held_whole: bool = False
) -> Iterator[bytes]:
    """Runs of whole lines in UTF-8, from the file or from `content` in its place."""
    limit, longest_line = (MAX_WHOLE_BYTES,) * 2 if is_held_whole else (MAX_TEXT_BYTES, MAX_LINE_BYTES)
    check_size(path.stat().st_size if content is None else len(content), limit)
    decompress, size = _COMPRESSIONS.get(path.suffix.lower()), 0
    with path.open("rb") if content is None else io.BytesIO(content) as stored:
        for block in _decoded(decompress(stored) if decompress else stored, path, encoding, longest_line):
            size += len(block)
            check_size(size, limit)
            yield block if b"\n" in block else block.replace(b"\r", b"\n")


def open_text(path: Path, encoding: str | None = None, content: bytes | None = None) -> IO[str]:
    """The whole text, in memory."""
    whole = b"".join(read_blocks(path, encoding, content, is_held_whole=True))
    return io.TextIOWrapper(io.BytesIO(whole), encoding="utf-8")


def read_lines(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """The lines of a text file that are not blank, without the spaces around them."""
    path = Path(path).expanduser()
    with reading(path), open_text(path, encoding) as file:
        return [line for line in map(str.strip, file) if line]


def _decoded(file: Any, path: Path, encoding: str | None, longest_line: int) -> Iterator[bytes]:
    def whole_lines(source: Any) -> Any:
        block, rest = source.read(BLOCK_BYTES), source.readline(longest_line)
        if len(rest) == longest_line:
            raise ValueError(f"it has a line of over {longest_line // 2**20} MB, which is the limit")
        return block + rest

    # ASCII is the same in each of the encodings, so the choice waits for the first block that has more.
    while encoding is None and (block := whole_lines(file)):
        if block.isascii():
            yield block
        else:
            encoding = _encoding_of(block, path)
            file.seek(file.tell() - len(block))
    try:
        text = io.TextIOWrapper(file, encoding=encoding or "utf_8", newline="\n")
    except LookupError:
        raise ValueError(f"there is no encoding named {encoding!r}: try one such as utf-8 or cp1251") from None
    with text:
        while lines := whole_lines(text):
            yield lines.removeprefix("\ufeff").encode()


def _encoding_of(block: bytes, path: Path) -> str:
    whole_units = block + b"\0" * (len(block) % 2)  # a line of UTF-16 has one more byte
    # Its own ranking takes some short UTF-8 for Windows-1252, so only its list of possible encodings is used.
    possible = from_bytes(whole_units, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    encoding = min((match.encoding for match in possible), key=_ENCODINGS.index, default="utf_8")
    if encoding == "cp1252":
        tell(f"{path} is not UTF-8, and is read as Windows-1252. If its letters look wrong, give --encoding")
    return encoding
