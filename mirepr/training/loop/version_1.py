"""Reading the settings.json of format version 1, which named neither its task nor its files."""

from typing import Any

_LOOP_FILES = ["last.ckpt", "log.csv", "curves.png"]
# For each task in turn: a setting that no later one has, and its files.
_TASKS = {
    "audit": ("folds", ["pairs.csv"]),
    "align": ("hidden", [*_LOOP_FILES, "aligner.safetensors", "pairs.csv"]),
    "disentangle": ("latents", [*_LOOP_FILES, "encoder.safetensors", "selectivity.png", "information.png"]),
    "train": ("encoder", [*_LOOP_FILES, "encoder.safetensors"]),
}


def migrate_record(content: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Record`. Its version stays 1, since its fingerprint and null settings have that meaning."""
    settings = dict(content["settings"])
    fingerprint = settings.pop("data_fingerprint")
    for task, (telltale, files) in _TASKS.items():
        if telltale in settings:
            return {**content, "task": task, "settings": settings, "data_fingerprint": fingerprint, "files": files}
    raise KeyError("these are no task's settings")
