"""What the recipes and benchmarks share: results that are kept on disk, and tables of them."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from mirepr.arrays import fingerprint
from mirepr.files import write_json


def cached_result(folder: Path, compute: Callable[..., Any], **settings: Any) -> Any:
    """``compute(**settings)``, from a file in `folder` if it was computed before."""
    description = json.dumps(settings, sort_keys=True, default=str)
    path = folder / f"{fingerprint(bytearray(description.encode()))}.json"
    if not path.exists():
        write_json(path, {"settings": json.loads(description), "result": compute(**settings)})
    return json.loads(path.read_bytes())["result"]


def print_markdown(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
