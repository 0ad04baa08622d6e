"""The tree of commands. Each subcommand imports what it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from lucebox import __version__
from lucebox.cli import clients, measuring, models, running, serving, setup
from lucebox.cli.help import HELP_WIDTH, GroupedCommands
from lucebox.cli.output import print_error
from lucebox.errors import LuceboxError

app = typer.Typer(
    cls=GroupedCommands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": HELP_WIDTH, "help_option_names": ["-h", "--help"]},
    epilog="`lucebox COMMAND -h` explains a command.",
)
for group in (serving, clients, running, setup, models, measuring):
    app.add_typer(group.commands)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"lucebox {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("-v", "--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A local LLM server for coding agents and chat clients."""


def run() -> None:
    try:
        app(prog_name="lucebox")
    except (LuceboxError, OSError) as error:  # An example is output to a full disk.
        print_error(error)
        raise SystemExit(1) from None
