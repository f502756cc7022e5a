"""Telling the user what mirepr found and chose, in the same way from Python and from the commands."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mirepr.files import printable

_is_silenced = ContextVar("is_silenced", default=False)


class _UnlessConfigured(logging.Handler):
    """Prints to standard error, unless the program has set up logging and so has its own place for messages."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(_logger.handlers) == 1 and not logging.getLogger().handlers and not _is_silenced.get():
            print(record.getMessage(), file=sys.stderr)


_logger = logging.getLogger("mirepr")
_logger.addHandler(_UnlessConfigured())
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def is_first_process() -> bool:
    """Under torchrun, only one process speaks."""
    return os.environ.get("RANK", "0") == "0"


def tell(message: str) -> None:
    """Log a line at the level INFO, to the logger named "mirepr"."""
    if is_first_process():
        _logger.info(printable(message))


@contextmanager
def silenced(is_on: bool = True) -> Iterator[None]:
    """Prints no notes and no progress bars in the block. Warnings, and a program's own logging, go on."""
    token = _is_silenced.set(is_on or _is_silenced.get())
    try:
        yield
    finally:
        _is_silenced.reset(token)


def progress_bar(total: int, description: str, unit: str = "rows") -> Any:
    """A tqdm bar that appears once the work has taken two seconds. Use it in `with`, and call its `update`."""
    from tqdm.auto import tqdm

    is_hidden = _is_silenced.get() or not is_first_process() or not _logger.isEnabledFor(logging.INFO)
    # A log file keeps every redraw, so there the bar is drawn seldom.
    interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    return tqdm(total=total, desc=description, unit=f" {unit}", delay=2, mininterval=interval, disable=is_hidden)
