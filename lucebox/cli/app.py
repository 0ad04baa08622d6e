"""The tree of commands. Each subcommand imports what it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from lucebox import __version__
from lucebox.cli import clients, measuring, models, serving, setup
from lucebox.console import console
from lucebox.errors import LuceboxError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},  # The default cuts the commands' summaries short.
)
for group in (serving, clients, setup, models, measuring):
    app.add_typer(group.commands)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"lucebox {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A local LLM server for coding agents and chat clients."""


def run() -> None:
    try:
        app(prog_name="lucebox")
    except LuceboxError as error:
        console.print(f"lucebox: {' '.join(str(error).splitlines())}", style="red")
        raise SystemExit(1) from None
