"""A task's settings as a command's flags."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import MISSING
from typing import Annotated, Any

import typer

from mirepr.cli.console import parse_options, reporting_errors
from mirepr.training.schema import Argument, arguments_of


def with_flags_of(schema: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command a flag for each of a task's settings, beside its own parameters.

    The command's `settings` parameter receives those that the user typed, as the task's function takes them.
    A parameter of the command takes the place of a setting with its name.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = {name: x for name, x in inspect.signature(command).parameters.items() if name != "settings"}
        offered = [each for each in arguments_of(schema) if each.name not in own]
        flags = {_flag_name(each): each for each in offered if each.about.on_command_line == "flag"}
        hidden = [each for each in offered if each.about.on_command_line == "set"]

        @functools.wraps(command)
        def call(*, context: typer.Context, more: list[str] | None = None, **values: Any) -> None:
            with reporting_errors():
                settings = parse_options(more)
                for name, argument in flags.items():
                    value, source = values.pop(name), context.get_parameter_source(name)
                    if source is not None and source.name != "DEFAULT":
                        settings[argument.name] = parse_options(value) if dict in argument.kinds else value
            command(settings=settings, **values)

        parameters = [
            _keyword("context", typer.Context),
            *(_flag(name, argument) for name, argument in flags.items()),
            *(x.replace(kind=x.KEYWORD_ONLY) for x in own.values()),
            *([_set_flag(hidden)] if hidden else []),
        ]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {x.name: x.annotation for x in parameters}
        return call

    return decorate


def _keyword(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _flag_name(argument: Argument) -> str:
    """A dict such as loss_options is filled by repeating --loss-option."""
    return argument.name.removesuffix("s") if dict in argument.kinds else argument.name


def _flag(name: str, argument: Argument) -> inspect.Parameter:
    about, kinds, default = argument.about, argument.kinds, argument.default
    kind: Any = next((kind for kind in (bool, float, int) if kind in kinds), str)
    is_path = kind is str and (os.PathLike in kinds or argument.name == "data")
    text, metavar = about.help, "PATH" if is_path else None
    if dict in kinds:
        kind, default, metavar, text = list[str], None, "NAME=VALUE", f"{text} The flag may be repeated."
    elif default is MISSING:  # typer must not insist on it, since it may be in the file that --config names
        default, text = None, f"{text} It is required."
    # overwrite alone has no opposite, such as --no-overwrite.
    names = ["--overwrite"] if name == "overwrite" else []
    shown = about.when_none or default is not None
    option = typer.Option(*names, help=text, rich_help_panel=about.group, show_default=shown, metavar=metavar)
    return _keyword(name, Annotated[kind | None, option], default)


def _set_flag(arguments: list[Argument]) -> inspect.Parameter:
    listed = "\n\n".join(
        f"{each.name} ({each.about.when_none or each.default}): {each.about.help}" for each in arguments
    )
    text = f"One more setting. The flag may be repeated. These are the settings, with their defaults:\n\n{listed}"
    option = typer.Option("--set", help=text, metavar="NAME=VALUE", rich_help_panel="More settings")
    return _keyword("more", Annotated[list[str] | None, option], None)
