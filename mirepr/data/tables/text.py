"""Opening text files, which may be compressed."""

import bz2
import gzip
import io
import lzma
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from mirepr.arrays import reading
from mirepr.messages import tell

BLOCK_BYTES = 2**22
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# In order of preference. UTF-16 counts only after its byte-order mark.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def format_of(path: Path) -> str:
    """The suffix that names the format: ".csv" for "a.CSV.gz"."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def read_blocks(path: Path, encoding: str | None = None, content: bytes | None = None) -> Iterator[bytes]:
    """Runs of whole lines in UTF-8, from the file or from `content` in its place."""
    decompress = COMPRESSIONS.get(path.suffix.lower())
    with path.open("rb") if content is None else io.BytesIO(content) as stored:
        file = decompress(stored) if decompress else stored
        # ASCII is the same in each of the encodings, so the choice waits for the first block that has more.
        while encoding is None and (block := file.read(BLOCK_BYTES) + file.readline()):
            if block.isascii():
                yield _with_line_feeds(block)
            else:
                encoding = _encoding_of(block, path)
                file.seek(file.tell() - len(block))
        try:
            text = io.TextIOWrapper(file, encoding=encoding or "utf_8", newline="\n")
        except LookupError:
            raise ValueError(f"there is no encoding named {encoding!r}: try one such as utf-8 or cp1251") from None
        with text:
            while lines := text.read(BLOCK_BYTES) + text.readline():
                yield _with_line_feeds(lines.removeprefix("\ufeff").encode())


def read_lines(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """The lines of a text file that are not blank, without the spaces around them."""
    path = Path(path).expanduser()
    with reading(path):
        lines = (line.decode().strip() for block in read_blocks(path, encoding) for line in block.splitlines())
        return [line for line in lines if line]


def _with_line_feeds(block: bytes) -> bytes:
    return block if b"\n" in block else block.replace(b"\r", b"\n")


def _encoding_of(block: bytes, path: Path) -> str:
    whole_units = block + b"\0" * (len(block) % 2)  # a line of UTF-16 has one more byte
    # Its own ranking takes some short UTF-8 for Windows-1252, so only its list of possible encodings is used.
    possible = from_bytes(whole_units, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    encoding = min((match.encoding for match in possible), key=_ENCODINGS.index, default="utf_8")
    if encoding == "cp1252":
        tell(f"{path} is not UTF-8, and is read as Windows-1252. If its letters look wrong, give --encoding")
    return encoding
