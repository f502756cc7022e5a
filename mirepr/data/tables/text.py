"""Opening text files, which may be compressed."""

import bz2
import gzip
import io
import lzma
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from mirepr.arrays import reading
from mirepr.messages import tell

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# In order of preference. UTF-16 counts only after its byte-order mark.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_BLOCK_BYTES = 2**20


def format_of(path: Path) -> str:
    """The suffix that names the format: ".csv" for "a.CSV.gz"."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def open_text(path: Path, encoding: str | None = None, content: bytes | None = None) -> IO[str]:
    """The text of the file, or of `content` in its place. Line ends stay as they are."""
    decompress = COMPRESSIONS.get(path.suffix.lower())
    source = path if content is None else io.BytesIO(content)
    file = decompress(source) if decompress else path.open("rb") if content is None else source
    try:
        encoding = encoding or _encoding_of(file, path)
        text = io.TextIOWrapper(file, encoding=encoding, newline="\n")
        if text.read(1) != "\ufeff":
            text.seek(0)
    except LookupError:
        file.close()
        raise ValueError(f"there is no encoding named {encoding!r}: try one such as utf-8 or cp1251") from None
    except BaseException:
        file.close()
        raise
    return text


def read_lines(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """The lines of a text file that are not blank, without the spaces around them."""
    path = Path(path).expanduser()
    with reading(path), open_text(path, encoding) as file:
        return [line.strip() for line in io.StringIO(file.read(), newline=None) if line.strip()]


def _encoding_of(file: Any, path: Path) -> str:
    blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
    telling = next((block for block in blocks if not block.isascii()), b"")
    file.seek(0)
    whole_units = telling + b"\0" * (len(telling) % 2)
    # Its own ranking takes some short UTF-8 for Windows-1252, so only its list of possible encodings is used.
    possible = from_bytes(whole_units, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    encoding = min((match.encoding for match in possible), key=_ENCODINGS.index, default="utf_8")
    if encoding == "cp1252":
        tell(f"{path} is not UTF-8, and is read as Windows-1252. If its letters look wrong, give --encoding")
    return encoding
