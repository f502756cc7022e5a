"""One description of a task's arguments gives its signature, flags, help, bounds and stored settings.

A task's arguments are the fields of a dataclass, each annotated with an `About`. Nothing here imports torch,
so that `--help` is quick.
"""

import copy
import difflib
import functools
import inspect
import json
import math
import numbers
import os
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, ParamSpec, Self, TypeVar, Union, get_args, get_origin

from mirepr.messages import silenced
from mirepr.training.config import read_config
from mirepr.training.objects import describe_object


@dataclass(frozen=True)
class About:
    """What a task says about one of its arguments.

    Attributes:
        help: Sentences that stand alone, for `--help` and for `help()`.
        group: The heading that `--help` lists it under.
        when_none: What a default of None stands for, in a few words.
        least: The smallest value allowed. `above`, `most` and `below` are the other bounds.
        is_stored: Whether it decides the result, so that a run stores it and resumes only with the same.
        earlier: The value that does what runs did before this setting existed, if that is not the default.
        on_command_line: Whether it is a flag, is given only by `--set NAME=VALUE`, or is not offered.
    """

    help: str
    group: str = "Options"
    when_none: str | None = None
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None
    choices: tuple[str, ...] = ()
    is_stored: bool = True
    earlier: Any = ...
    on_command_line: Literal["flag", "set", "no"] = "flag"


class Argument(NamedTuple):
    name: str
    annotation: Any
    about: About
    default: Any  # MISSING if the argument is required
    is_positional: bool

    @property
    def kinds(self) -> tuple[Any, ...]:
        """The classes that its annotation allows."""
        is_union = get_origin(self.annotation) in (Union, UnionType)
        return tuple(
            get_origin(kind) or kind for kind in (get_args(self.annotation) if is_union else [self.annotation])
        )


_HOW = "How it runs (these may change when a run resumes)"


def runtime(text: str, **more: Any) -> About:
    """An argument that says how a run is carried out, and does not decide its result."""
    return About(text, _HOW, is_stored=False, **more)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every schema. `given` names the arguments that the caller set."""

    progress: Annotated[bool, runtime("Show a progress bar, and notes on what was found and chosen.")] = True
    given: frozenset[str] = field(default=frozenset(), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for argument in arguments_of(type(self)):
            object.__setattr__(self, argument.name, _checked(argument, getattr(self, argument.name)))

    def with_values(self, values: Mapping[str, Any], *, as_given: bool = False) -> Self:
        """A checked copy with these values. They count as chosen by mirepr, unless `as_given`."""
        changed = copy.copy(self)
        vars(changed).update(values, given=self.given | set(values) if as_given else self.given)
        changed.__post_init__()
        return changed


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    """The arguments of every task that makes a run."""

    seed: Annotated[int, About("The seed of every random choice.", least=0, below=2**32)] = 0
    config: Annotated[
        str | os.PathLike[str] | None,
        About(
            "A YAML, TOML or JSON file of settings, or a run's settings.json. Settings given beside it win.",
            is_stored=False,
        ),
    ] = None
    overwrite: Annotated[bool, About("Replace the run that is in the folder already.", is_stored=False)] = False
    device: Annotated[Any, runtime("Where to compute: auto, cpu, cuda, cuda:1 or mps. auto takes any GPU.")] = "auto"
    precision: Annotated[
        str,
        runtime(
            "The model's arithmetic: auto, 32, bf16 or 16. auto takes half precision where the hardware has it.",
            choices=("auto", "32", "bf16", "16"),
        ),
    ] = "auto"
    compile: Annotated[bool, runtime("Use torch.compile, which takes about a minute and pays on long runs.")] = False
    workers: Annotated[
        int | None, runtime("How many workers read images from disk.", when_none="one per core", least=0, most=1024)
    ] = None
    tensorboard: Annotated[bool, runtime("Write TensorBoard logs into the run's folder too.")] = False

    def stored(self) -> dict[str, Any]:
        """The settings that decide the result, as JSON's values. An object is stored as a description of it."""
        names = [argument.name for argument in arguments_of(type(self)) if argument.about.is_stored]
        return {name: _as_json(name, getattr(self, name)) for name in names}


def arguments_of(schema: Any) -> list[Argument]:
    """A task's own arguments, then those that it inherits."""
    order = [name for owner in schema.__mro__ for name in inspect.get_annotations(owner)]
    found = []
    for each in sorted((each for each in fields(schema) if each.init), key=lambda each: order.index(each.name)):
        annotation, about = get_args(each.type)
        default = each.default if each.default_factory is MISSING else each.default_factory()
        found.append(Argument(each.name, annotation, about, default, not each.kw_only))
    return sorted(found, key=lambda argument: not argument.is_positional)


_Arguments = ParamSpec("_Arguments")
_Settings = TypeVar("_Settings", bound=Settings)
_Result = TypeVar("_Result")


def takes(
    schema: Callable[_Arguments, _Settings],
) -> Callable[[Callable[[_Settings], _Result]], Callable[_Arguments, _Result]]:
    """Turns a function of a task's settings into one that takes each of them as an argument."""
    arguments = arguments_of(schema)
    signature = inspect.Signature([_parameter(argument) for argument in arguments])

    def decorate(task: Callable[[_Settings], _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(task, assigned=("__module__", "__name__", "__qualname__"))
        def call(*positional: Any, **named: Any) -> _Result:
            from_file = read_config(named["config"]) if named.get("config") else {}
            _refuse_unknown([*named, *from_file], list(signature.parameters))
            try:
                values = from_file | signature.bind_partial(*positional, **named).arguments
                signature.bind(**values)
            except TypeError as error:
                raise TypeError(f"{task.__name__}: {error}") from None
            # Where None is the default it asks mirepr to choose, as leaving the argument out does.
            values = {name: x for name, x in values.items() if not (x is signature.parameters[name].default is None)}
            settings = schema(**values).with_values(values, as_given=True)  # type: ignore[call-arg]
            with silenced(not settings.progress):
                return task(settings)

        returned = inspect.signature(task).return_annotation
        call.__signature__ = signature.replace(return_annotation=returned)  # type: ignore[attr-defined]
        call.__doc__ = _documented(inspect.getdoc(task) or "", arguments)
        return call

    return decorate


def _parameter(argument: Argument) -> inspect.Parameter:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if argument.is_positional else inspect.Parameter.KEYWORD_ONLY
    default = inspect.Parameter.empty if argument.default is MISSING else argument.default
    return inspect.Parameter(argument.name, kind, default=default, annotation=argument.annotation)


def _documented(docstring: str, arguments: list[Argument]) -> str:
    """The docstring, with every argument listed before its example."""
    prose, prompt, example = docstring.partition(">>>")
    lines = ["Args:"]
    for name, _, about, *_ in arguments:
        default = f" Default: {about.when_none}." if about.when_none else ""
        lines.append(
            textwrap.fill(f"{name}: {about.help}{default}", 110, initial_indent=" " * 4, subsequent_indent=" " * 8)
        )
    return "\n\n".join([prose.strip(), "\n".join(lines), prompt + example]).strip()


def _refuse_unknown(names: list[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            raise TypeError(f"there is no setting {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else ""))


_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a dict"}


def _checked(argument: Argument, value: Any) -> Any:
    """The value as its annotation has it, such as a float for NumPy's, or for YAML's "1e-3"."""
    name, about, kinds = argument.name, argument.about, argument.kinds
    if Any in kinds or (value is None and NoneType in kinds):
        return value
    if about.choices:
        if (choice := str(value).lower()) not in about.choices:
            raise ValueError(f"{name} must be one of {', '.join(about.choices)}, got {value!r}")
        return choice
    if float in kinds and isinstance(value, str | numbers.Real):
        with suppress(ValueError):
            value = float(value)
    elif int in kinds and isinstance(value, numbers.Integral):
        value = int(value)
    elif bool in kinds and isinstance(value, numbers.Integral) and value in (0, 1):
        value = bool(value)
    elif dict in kinds and isinstance(value, Mapping):
        value = dict(value)
    if not isinstance(value, kinds):
        raise ValueError(f"{name} must be {_KIND_NAMES.get(kinds[0], f'a {kinds[0].__name__}')}, got {value!r}")
    if isinstance(value, int | float):
        _check_bounds(name, value, about)
    return value


def _check_bounds(name: str, value: float, about: About) -> None:
    tests = {
        "at least": (about.least, lambda bound: value >= bound),
        "above": (about.above, lambda bound: value > bound),
        "at most": (about.most, lambda bound: value <= bound),
        "below": (about.below, lambda bound: value < bound),
    }
    bounds = {f"{words} {bound:,}": holds(bound) for words, (bound, holds) in tests.items() if bound is not None}
    if not (all(bounds.values()) and math.isfinite(value)):
        raise ValueError(f"{name} must be {' and '.join(bounds) or 'finite'}, got {value!r}")


def _as_json(name: str, value: Any) -> Any:
    def convert(unusual: Any) -> Any:
        if isinstance(unusual, os.PathLike):
            return os.fspath(unusual)
        if isinstance(unusual, numbers.Number):
            return unusual.item()  # type: ignore[attr-defined]
        if callable(unusual):
            return describe_object(unusual)
        raise ValueError(f"{name} is stored with the run, so it cannot hold a {type(unusual).__name__}")

    return json.loads(json.dumps(value, default=convert))
