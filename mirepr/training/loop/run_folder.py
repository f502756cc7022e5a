"""A run's folder: what it holds, and when a run may start, resume or be replaced there."""

import csv
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from mirepr.data.tables.paired import PairedData
from mirepr.files import check_format_version, write_csv, write_json
from mirepr.models.storage import model_file

FORMAT_VERSION = 1


class Run:
    """The files of one run."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.settings_file = self.folder / "settings.json"
        self.checkpoint_file = self.folder / "last.ckpt"
        self.log_file = self.folder / "log.csv"
        self.curves_file = self.folder / "curves.png"
        self.encoder_file = model_file(self.folder, "encoder")
        self.aligner_file = model_file(self.folder, "aligner")
        self.pairs_file = self.folder / "pairs.csv"
        self.selectivity_file = self.folder / "selectivity.png"
        self.information_file = self.folder / "information.png"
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
        if (source := self._description().get("data")) is None:
            raise ValueError(f"{self.folder} was trained on arrays in memory, so its data must be given")
        return source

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

    def write_pairs(self, data: PairedData, pmi: np.ndarray, **more: np.ndarray) -> None:
        """A line for each pair, in the order of the data."""
        columns = {"row": np.arange(len(pmi)), **({} if data.ids is None else {"id": data.ids}), **more, "pmi": pmi}
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        write_csv(self.pairs_file, [dict(zip(columns, row, strict=True)) for row in rows])

    def read_pairs(self) -> dict[str, np.ndarray]:
        """The columns that `write_pairs` wrote, as text."""
        with self.pairs_file.open(encoding="utf-8", newline="") as file:
            return {name: np.array(values) for name, *values in zip(*csv.reader(file), strict=True)}

    def _results(self) -> list[Path]:
        models = (self.checkpoint_file, self.encoder_file, self.aligner_file)
        records = (self.log_file, self.pairs_file, self.tensorboard_folder)
        plots = (self.curves_file, self.selectivity_file, self.information_file)
        return [path for path in (self.metrics_file, *models, *records, *plots) if path.exists()]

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
        if stored.keys() != settings.keys():
            raise FileExistsError(f"{self.folder} holds another command's run: choose another folder, or use overwrite")
        changes = [
            f"{key} was {stored[key]!r}, not {settings[key]!r}" for key in stored if stored[key] != settings[key]
        ]
        if changes:
            raise FileExistsError(
                f"{self.folder} holds a run with other settings ({'; '.join(changes)}): "
                "choose another folder, or use overwrite to replace it"
            )
