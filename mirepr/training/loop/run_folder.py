"""A run's folder: its files, and the record of what made them."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mirepr import __version__
from mirepr.files import check_format_version, write_json
from mirepr.training.loop.version_1 import migrate_record

FORMAT_VERSION = 2
LOOP_FILES = ("last.ckpt", "log.csv", "curves.png")


@dataclass(frozen=True)
class Record:
    """What a run's settings.json holds.

    Attributes:
        task: The function that made the run, such as "train".
        settings: Every setting that decides the result, with the value that was given or chosen.
        data_fingerprint: A hash of the data's contents.
        files: The names of the run's own files, which are all that overwriting it removes.
        data: The path or name that reads the data again, if it has one.
        runtime: How the run was first carried out. Resuming does not depend on it.
    """

    task: str
    settings: dict[str, Any]
    data_fingerprint: str
    files: list[str]
    data: Any = None
    runtime: dict[str, Any] = field(default_factory=dict)
    mirepr: str = __version__
    format_version: int = FORMAT_VERSION


class Run:
    """The files of one run.

    Attributes:
        folder: Where they are.
        metrics: The scores of a finished run.
        settings: The settings that it was given or that were chosen for it.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.settings_file = self.folder / "settings.json"
        self.checkpoint_file = self.folder / "last.ckpt"
        self.log_file = self.folder / "log.csv"
        self.curves_file = self.folder / "curves.png"
        self.encoder_file = self.folder / "encoder.safetensors"
        self.aligner_file = self.folder / "aligner.safetensors"
        self.tensorboard_folder = self.folder / "tensorboard"
        self.metrics_file = self.folder / "metrics.json"  # written last, so it marks a finished run

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def metrics(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.metrics_file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{self.metrics_file} is damaged: delete it, and the same command will score the run again"
            ) from error

    @property
    def settings(self) -> dict[str, Any]:
        return self.record.settings

    @property
    def data_source(self) -> Any:
        """The path or name that the run's data came from."""
        if (source := self.record.data) is None:
            raise ValueError(f"{self.folder} was trained on data in memory, so its data must be given")
        return source

    @property
    def record(self) -> Record:
        if (record := self.find_record()) is None:
            raise FileNotFoundError(f"{self.folder} is not a mirepr run: its settings.json is missing or damaged")
        return record

    def find_record(self) -> Record | None:
        """The record, in today's format, or None if the folder holds no run."""
        try:
            content = json.loads(self.settings_file.read_bytes())
            version, _ = content["format_version"], dict(content["settings"])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None
        check_format_version(version, FORMAT_VERSION, self.settings_file)
        try:
            return Record(**(migrate_record(content) if version == 1 else content))
        except (KeyError, TypeError):
            return None

    def write_record(self, record: Record) -> None:
        write_json(self.settings_file, asdict(record))

    def own_files(self, record: Record) -> list[Path]:
        """Those of the record's files that exist, starting with the one that marks a finished run."""
        named = [self.metrics_file, *(self.folder / Path(name).name for name in record.files)]
        # The first release did not mark its TensorBoard logs as its own.
        is_unmarked = record.format_version == 1 and record.runtime.get("tensorboard")
        events = self.tensorboard_folder.glob("events.out.tfevents.*" if is_unmarked else "events.*.mirepr")
        return [path for path in dict.fromkeys([*named, *events]) if path.is_file()]

    def remove(self, record: Record) -> None:
        """Delete the record's files, and nothing else in the folder."""
        for path in self.own_files(record):
            path.unlink()
