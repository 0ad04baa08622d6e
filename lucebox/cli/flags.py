"""Makes a command's flags from the settings, so that each setting is declared once."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from lucebox.settings import Settings

Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def setting_flags(*names: str) -> Callable[[Command], Command]:
    """The command's `**flags` get these settings as typed: text, or None where none was given."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*map(_parameter, names), *own]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    default = field.get_default(call_default_factory=True)
    text = f"{field.description}" + (f"  [default: {default}]" if default else "")
    if name == "model":
        annotation: Any = Annotated[str | None, typer.Argument(help=text)]
    elif field.annotation is bool:
        annotation = Annotated[bool | None, typer.Option(help=text)]
    else:
        choices = _choices(field.annotation)
        option = typer.Option(
            f"--{name.replace('_', '-')}",
            help=text,
            metavar="|".join(choices) or _metavar(field.annotation),
            autocompletion=(lambda: choices) if choices else None,
        )
        annotation = Annotated[str | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _choices(annotation: Any) -> list[str]:
    return list(get_args(annotation)) if get_origin(annotation) is Literal else []


def _metavar(annotation: Any) -> str:
    kinds = (
        name
        for kind, name in (("ByteSize", "SIZE"), ("int", "N"), ("Path", "PATH"))
        if kind in str(annotation)
    )
    return next(kinds, "TEXT")
