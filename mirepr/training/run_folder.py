"""A run's folder: what it holds, and when a run may start, resume or be replaced there."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mirepr.files import atomic_write, check_format_version, write_json
from mirepr.models.encoder import ENCODER_FILE, Encoder, load_encoder

FORMAT_VERSION = 1


class Run:
    """The files of one run."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.settings_file = self.folder / "settings.json"
        self.checkpoint_file = self.folder / "last.ckpt"
        self.log_file = self.folder / "log.csv"
        self.curves_file = self.folder / "curves.png"
        self.encoder_file = self.folder / ENCODER_FILE
        self.tensorboard_folder = self.folder / "tensorboard"
        self.metrics_file = self.folder / "metrics.json"  # written last, so it marks a finished run

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def is_finished(self) -> bool:
        return self.metrics_file.exists()

    @property
    def metrics(self) -> dict[str, Any]:
        return json.loads(self.metrics_file.read_bytes())

    @property
    def settings(self) -> dict[str, Any]:
        return self._description()["settings"]

    @property
    def data_source(self) -> str:
        """The path or name that the run's images came from."""
        if (source := self._description()["data"]) is None:
            raise ValueError(f"{self.folder} was trained on arrays in memory, so its data must be given")
        return source

    def load_encoder(self) -> Encoder:
        return load_encoder(self.encoder_file)

    @contextmanager
    def claimed(self, settings: dict[str, Any], notes: dict[str, Any], *, overwrite: bool) -> Iterator[None]:
        """Hold the folder for a run with these settings. `notes` are stored, and not compared on resuming."""
        if self.folder.exists() and not self.folder.is_dir():
            raise FileExistsError(f"{self.folder} is a file, and a run needs a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise FileExistsError(f"another process is training in {self.folder}") from error
        with lock:
            if overwrite:
                for path in self._results():
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            elif self._results():
                self._check_same(settings)
            elif self.settings_file.exists():
                self._description()  # a run that failed before its first checkpoint has nothing to lose
            if not self._results():
                write_json(self.settings_file, {"format_version": FORMAT_VERSION, "settings": settings, **notes})
            yield

    def write_log(self, history: list[dict[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(history[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        with atomic_write(self.log_file) as file:
            file.write(text.getvalue().encode())

    def _results(self) -> list[Path]:
        paths = (self.metrics_file, self.checkpoint_file, self.encoder_file, self.log_file, self.curves_file)
        return [path for path in (*paths, self.tensorboard_folder) if path.exists()]

    def _description(self) -> dict[str, Any]:
        try:
            description = json.loads(self.settings_file.read_bytes())
            version, _ = description["format_version"], description["settings"]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            in_the_way = ", ".join(path.name for path in self._results() or [self.settings_file])
            raise FileExistsError(
                f"{self.folder} is not a mirepr run, and has {in_the_way}: choose another folder, or use overwrite"
            ) from error
        check_format_version(version, FORMAT_VERSION, self.settings_file)
        return description

    def _check_same(self, settings: dict[str, Any]) -> None:
        stored = self.settings
        changes = [
            f"{key} was {stored[key]!r}, not {settings.get(key)!r}"
            for key in stored
            if stored[key] != settings.get(key)
        ]
        if changes:
            raise FileExistsError(
                f"{self.folder} holds a run with other settings ({'; '.join(changes)}): "
                "choose another folder, or use overwrite to replace it"
            )
