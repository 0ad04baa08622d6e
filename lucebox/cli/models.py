"""Commands that download, list and remove models."""

from typing import Any

import typer

from lucebox.cli.flags import setting_flags
from lucebox.cli.output import print_rows
from lucebox.console import warn
from lucebox.settings import load_settings

commands = typer.Typer()


@commands.command("download-models")
@setting_flags("model", "draft", "mmproj", "models")
def download_models(**flags: Any) -> None:
    """Download a model, its vision tower and its drafter; by default the configured ones."""
    from lucebox.host.downloads import download

    for path in download(load_settings(**flags)):
        print(path)


@commands.command()
@setting_flags("models")
def models(**flags: Any) -> None:
    """List the models that are downloaded."""
    from lucebox.host.downloads import downloaded_sizes

    folder = load_settings(**flags).models
    sizes = downloaded_sizes(folder)
    print_rows((name, f"{size / 1e9:5.1f} GB") for name, size in sizes.items())
    if not sizes:
        warn(f"{folder} holds no model: run `lucebox download-models`")
