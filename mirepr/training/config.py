"""Reading a task's settings from a file."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from mirepr.training.objects import find_object


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a YAML, TOML or JSON file. Names may be spelled as flags are, such as batch-size."""
    import yaml

    path = Path(path).expanduser()
    parsers: dict[str, Any] = {
        ".yaml": yaml.safe_load,
        ".yml": yaml.safe_load,
        ".toml": tomllib.loads,
        ".json": json.loads,
    }
    if path.suffix.lower() not in parsers:
        raise ValueError(f"cannot read {path}: a file of settings must end in .yaml, .toml or .json")
    try:
        content = parsers[path.suffix.lower()](path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise ValueError(f"cannot read {path}: it must map the names of settings to their values")
    if "format_version" in content and isinstance(content.get("settings"), dict):
        return _settings_of_run(content, path)
    return {str(name).lower().lstrip("-").replace("-", "_"): value for name, value in content.items()}


def _settings_of_run(record: dict[str, Any], path: Path) -> dict[str, Any]:
    settings = {name: value for name, value in record["settings"].items() if name != "data_fingerprint"}
    for name, value in settings.items():
        if found := find_object(value):
            raise ValueError(f"cannot take settings from {path}: its {name} was a Python object, {found}")
    return settings | ({"data": record["data"]} if record.get("data") else {})
