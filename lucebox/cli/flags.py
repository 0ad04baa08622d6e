"""Makes a command's flags from the settings, so that each setting is declared once."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from lucebox.settings import Settings
from lucebox.settings.schema import flag_for

Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Url = Annotated[str | None, typer.Option(help="By default, that of the configured server.")]
ApiKey = Annotated[
    str | None, typer.Option(help="By default the configured key, for our own server.")
]

# The first type name that occurs in a setting's annotation decides its placeholder in the help.
METAVARS = {"ByteSize": "SIZE", "tuple[typing.Annotated[int": "N,M", "int": "N", "Path": "PATH"}


def setting_flags(*names: str) -> Callable[[Command], Command]:
    """Adds a flag for each setting. `**flags` gets its unparsed text, or None if it is absent."""

    def decorate(command: Command) -> Command:
        *own_parameters, _flags = inspect.signature(command).parameters.values()
        parameters = [*map(_parameter, names), *own_parameters]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    default = field.get_default(call_default_factory=True)
    help_text = field.description or ""
    if default:
        help_text += f"  [default: {default}]"
    if name == "model":
        annotation: Any = Annotated[str | None, typer.Argument(help=help_text)]
    elif field.annotation is bool:
        annotation = Annotated[bool | None, typer.Option(help=help_text)]
    else:
        choices = _choices(field.annotation)
        option = typer.Option(
            flag_for(name),
            help=help_text,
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
    for type_name, metavar in METAVARS.items():
        if type_name in str(annotation):
            return metavar
    return "TEXT"
