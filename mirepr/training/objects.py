"""What a run remembers of a caller's module or function, which it cannot store and so asks for again."""

import hashlib
import inspect
import json
from enum import Enum
from functools import partial
from typing import Any

_DEEPEST = 12


def describe_object(value: Any) -> dict[str, str]:
    """Its name, and a hash of how it was made. Weights and other state are left out, since training changes them."""
    outline = json.dumps(_outline(value, _DEEPEST), sort_keys=True)
    return {"object": name_of(value), "arguments": hashlib.sha256(outline.encode()).hexdigest()[:8]}


def find_object(stored: Any) -> str | None:
    """The name of an object that a stored setting describes, if it describes any."""
    if isinstance(stored, dict) and stored.keys() == {"object", "arguments"}:
        return stored["object"]
    parts = stored.values() if isinstance(stored, dict) else stored if isinstance(stored, list) else ()
    return next(filter(None, map(find_object, parts)), None)


def name_of(value: Any) -> str:
    """A function's or a class's own name, or else that of the object's class."""
    return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else type(value).__name__


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, str | int | float | Enum):
        return str(value)
    if isinstance(value, list | tuple) and depth:
        return [_outline(item, depth - 1) for item in value]
    if isinstance(value, partial):
        return _outline([value.func, value.args, sorted(value.keywords.items())], depth)
    if not callable(value):
        return None
    if inspect.isroutine(value) or inspect.isclass(value) or not depth:
        return name_of(value)
    # By convention an object keeps each of its constructor's arguments under the same name.
    parts = {name: getattr(value, name, None) for name in inspect.signature(type(value).__init__).parameters}
    parts |= dict(value.named_children()) if hasattr(value, "named_children") else {}
    parts |= {name: x for name, x in getattr(value, "__dict__", {}).items() if name in ("transform", "transforms")}
    return [name_of(value), {name: _outline(part, depth - 1) for name, part in parts.items()}]
