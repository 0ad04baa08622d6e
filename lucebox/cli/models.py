"""Commands that download, list and remove models."""

import json
from typing import Annotated, Any

import typer

from lucebox.cli.flags import ApiKey, AsJson, Url, setting_flags
from lucebox.cli.output import print_rows
from lucebox.console import warn
from lucebox.errors import LuceboxError
from lucebox.host.scripts import exec_host_command
from lucebox.settings import load_settings
from lucebox.settings.schema import flag_for

commands = typer.Typer()


@commands.command()
@setting_flags("draft", "mmproj", "models", "cache_dir")
def pull(
    *,
    model: Annotated[
        str | None, typer.Argument(help="owner/name, owner/name:QUANT, or its address on the hub.")
    ] = None,
    **flags: Any,
) -> None:
    """Download MODEL from Hugging Face, or without one pull the Docker image."""
    if model is None:
        if given := [name for name in flags if flags[name]]:
            raise LuceboxError(f"{flag_for(given[0])} needs a MODEL to pull")
        exec_host_command(["pull"])

    from lucebox.host.downloads import pull_model

    print(pull_model(load_settings(model=model, **flags)))


@commands.command()
@setting_flags("models", "cache_dir")
def ls(*, as_json: AsJson = False, **flags: Any) -> None:
    """List the models on this machine, and the space that they take."""
    from lucebox.cli.model_table import print_table
    from lucebox.inventory.rows import rows

    listed = list(rows(load_settings(**flags)))
    if as_json:
        print(json.dumps({"models": [row._asdict() for row in listed]}))
    elif listed:
        print_table(listed)
    else:
        warn("there is no model on this machine: get one with `lucebox pull owner/name`")


@commands.command()
@setting_flags("models", "cache_dir")
def rm(
    *,
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As `ls` shows them.")],
    url: Url = None,
    api_key: ApiKey = None,
    **flags: Any,
) -> None:
    """Remove models, with their converted weights and unfinished downloads."""
    from lucebox.cli.removing import remove_models

    if not remove_models(names, load_settings(**flags), url, api_key):
        raise typer.Exit(1)


@commands.command("download-models")
@setting_flags("model", "draft", "mmproj", "models")
def download_models(**flags: Any) -> None:
    """Download a model, its vision tower and its drafter; by default the configured ones."""
    from lucebox.host.downloads import download
    from lucebox.inventory.tables import with_own_table

    for path in download(with_own_table(load_settings(**flags), may_ask_hub=True)):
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
