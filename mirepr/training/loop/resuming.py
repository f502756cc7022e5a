"""When a run may start, resume or be replaced in a folder."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from mirepr.files import existing_paths
from mirepr.training.loop.run_folder import LOOP_FILES, Record, Run
from mirepr.training.objects import find_object
from mirepr.training.schema import TaskSettings, arguments_of

_Settings = TypeVar("_Settings", bound=TaskSettings)
_WAY_OUT = "choose another folder, or use overwrite to replace it"


def earlier_record(run: Run, task: str, settings: TaskSettings) -> Record | None:
    """The record of the run that this call resumes, or None if it starts a new one."""
    if run.folder.is_file():
        raise FileExistsError(f"{run.folder} is a file, and a run needs a folder")
    record = run.find_record()
    # A run that failed before its first checkpoint has nothing to resume, and nothing to lose.
    if settings.overwrite or record is None or not run.own_files(record):
        return None
    if record.task != task:
        raise FileExistsError(f"{run.folder} holds a run of {record.task}, not of {task}: {_WAY_OUT}")
    return record


def with_stored_values(settings: _Settings, stored: dict[str, Any], run: Run) -> _Settings:
    """The settings of a resumed run: the stored values, whatever today's defaults are.

    A value that the caller gave and that differs is refused. Objects must be given again.
    """
    ours, values, changes = settings.stored(), {}, []
    for name, _, about, default, _ in arguments_of(type(settings)):
        if not about.is_stored:
            continue
        was = stored.get(name, default if about.earlier is ... else about.earlier)
        if name in settings.given and isinstance(getattr(settings, name), dict):
            # Each entry of a dict of options is a setting in its own right.
            differing = [key for key in ours[name] if ours[name][key] != was.get(key)]
            changes += [_describe_change(f"{name}[{key!r}]", was.get(key), ours[name][key]) for key in differing]
            values[name] = was | getattr(settings, name)
        elif name in settings.given:
            if ours[name] != was:
                changes.append(_describe_change(name, was, ours[name]))
        elif found := find_object(was):
            changes.append(f"{name} was a Python object, {found}, which must be given again")
        else:
            values[name] = was
    if changes:
        raise FileExistsError(f"{run.folder} holds a run with other settings ({'; '.join(changes)}): {_WAY_OUT}")
    return settings.with_values(values)


def _describe_change(name: str, was: Any, now: Any) -> str:
    if (found := find_object(was)) and found == find_object(now):
        return f"{name} was a {found} that was made with other arguments"
    return f"{name} was {found or repr(was)}, not {find_object(now) or repr(now)}"


def resumed_settings(run: Run, task: str, settings: _Settings) -> tuple[_Settings, Record | None]:
    """The settings to go on with, and the record of the run that they resume, if there is one."""
    earlier = earlier_record(run, task, settings)
    return (settings if earlier is None else with_stored_values(settings, earlier.settings, run)), earlier


class Claim:
    """A folder that is held for one run. A run that it replaces stays whole until `take_over` is called.

    Args:
        settings: The run's settings, with every choice made.
        data_fingerprint: A hash of the data. A run resumes only with the same.
        files: The names of the files that the task writes, apart from settings.json and metrics.json.
        data: The path or name that reads the data again.
        inputs: Whatever the task reads. None of it may be among the files that are written or removed.
        on_take_over: Called once, before the first result is saved.
    """

    def __init__(
        self,
        run: Run,
        task: str,
        settings: TaskSettings,
        *,
        data_fingerprint: str,
        files: Iterable[str],
        data: Any = None,
        inputs: Iterable[Any] = (),
        on_take_over: Callable[[], None] = lambda: None,
    ) -> None:
        runtime = {"device": str(settings.device), "precision": settings.precision, "compile": settings.compile}
        self.run, self.settings, self.inputs = run, settings, existing_paths([*inputs, settings.config])
        self.record = Record(task, settings.stored(), data_fingerprint, list(files), data, runtime)
        self._on_take_over = on_take_over
        self._has_taken_over = False

    @property
    def is_resuming(self) -> bool:
        return self._has_taken_over

    @property
    def is_finished(self) -> bool:
        """Whether the scores are there, and so is what they describe. Plots and the loop's files may have gone."""
        results = [name for name in self.record.files if name not in LOOP_FILES and not name.endswith(".png")]
        paths = [self.run.metrics_file, *(self.run.folder / name for name in results)]
        return self.is_resuming and all(path.exists() for path in paths) and bool(self.run.metrics)

    @property
    def identity(self) -> str | None:
        """What marks a checkpoint as this run's. Those of format version 1 have no mark."""
        text = json.dumps([self.record.task, self.record.settings, self.record.data_fingerprint], sort_keys=True)
        return None if self.record.format_version == 1 else hashlib.sha256(text.encode()).hexdigest()[:16]

    def check(self) -> None:
        """Refuse a folder that this run cannot have, and adopt the record of one that it resumes."""
        run, earlier = self.run, earlier_record(self.run, self.record.task, self.settings)
        if earlier is not None:
            with_stored_values(self.settings, earlier.settings, run)
            if earlier.data_fingerprint != self.record.data_fingerprint:
                raise FileExistsError(
                    f"{run.folder} holds a run on other data, or on data that has changed: {_WAY_OUT}"
                )
            self.record, self._has_taken_over = earlier, True
            return
        old = run.find_record()
        olds = [run.settings_file, *run.own_files(old)] if old else []
        in_the_way = [path for path in (*run.own_files(self.record), run.settings_file) if path.exists()]
        for source in self.inputs:
            if run.folder.exists() and any(source.samefile(path) for path in (run.folder, *olds, *in_the_way)):
                raise FileExistsError(f"{source} is an input, so the run cannot write over it: choose another folder")
        if not self.settings.overwrite and (others := [path.name for path in in_the_way if path not in olds]):
            raise FileExistsError(f"{run.folder} is not a mirepr run, and has {', '.join(others)}: {_WAY_OUT}")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other processes out of the folder."""
        self.check()  # before the folder is made, so that a refusal leaves nothing behind
        self.run.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.run.folder / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise FileExistsError(f"another process is training in {self.run.folder}") from error
        with lock:
            self.check()
            if not (self.is_resuming or self.run.settings_file.exists() or self.run.own_files(self.record)):
                self.run.write_record(self.record)
            yield

    def take_over(self) -> None:
        """Call this once there is something to save. It removes the run that this one replaces."""
        if not self._has_taken_over:
            self._on_take_over()
            for record in filter(None, (self.run.find_record(), self.record)):
                self.run.remove(record)
            self.run.write_record(self.record)
            self._has_taken_over = True
