"""Commands that prepare a machine: check it, configure it, and fetch models."""

import json
from typing import Annotated, Any

import typer

from lucebox.cli.flags import AsJson, setting_flags
from lucebox.cli.output import print_rows
from lucebox.console import warn
from lucebox.settings import config_path, load_settings
from lucebox.settings.config_file import setting_named
from lucebox.settings.environment import variable_for
from lucebox.settings.schema import SECTIONS

commands = typer.Typer()
config = typer.Typer(no_args_is_help=True, help="Show or change the settings in config.toml.")
commands.add_typer(config, name="config")


def _names(incomplete: str) -> list[str]:
    return [name for name in SECTIONS if name.startswith(incomplete)]


Name = Annotated[str, typer.Argument(help="A setting, such as max_ctx.", autocompletion=_names)]


@commands.command()
@setting_flags("runtime", "device")
def check(*, as_json: AsJson = False, **flags: Any) -> None:
    """Say what this machine has, and how to mend what it lacks."""
    from lucebox.host.check import check as judge
    from lucebox.host.facts import probe

    settings = load_settings(**flags)
    findings = judge(facts := probe(settings.models), settings)
    is_ok = all(finding.status != "fail" for finding in findings)
    if as_json:
        listed = [finding._asdict() for finding in findings]
        print(json.dumps({"ok": is_ok, "findings": listed, "facts": facts.model_dump()}))
    else:
        rows = ((f[:3], ("", "", f"-> {f.fix}"))[: 1 + bool(f.fix)] for f in findings)
        print_rows(row for own in rows for row in own)
    raise typer.Exit(not is_ok)


@commands.command()
@setting_flags(
    *("model", "draft", "runtime", "device", "quant", "cache_type_k", "cache_type_v"),
    *("max_ctx", "threads", "models", "port"),
)
def configure(
    *,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Keeps a backup.")] = False,
    **flags: Any,
) -> None:
    """Choose the settings that fit this machine, and write config.toml."""
    from lucebox.host.configure import configure as write

    choices, backup = write(load_settings(afresh=True, **flags), overwrite)
    print_rows((name, _shown(name, c.value), c.reason) for name, c in choices.items())
    print(f"Wrote {config_path()}" + (f"; the old one is {backup.name}" if backup else ""))


@config.command()
def show(as_json: AsJson = False) -> None:
    """Every setting, with its value and where that comes from."""
    settings = load_settings()
    values = {name: settings.plain(name) for name in SECTIONS}
    if as_json:
        values["api_key"] = values["api_key"] and _shown("api_key", values["api_key"])
        print(
            json.dumps({n: {"value": v, "source": settings.source(n)} for n, v in values.items()})
        )
    else:
        print_rows(
            (f"{SECTIONS[name]}.{name}", settings.source(name), _shown(name, value))
            for name, value in values.items()
        )


@config.command()
def get(key: Name) -> None:
    """One setting's value. It is empty if lucebox is left to work it out."""
    print(_text(load_settings().plain(setting_named(key))))


@config.command("set")
def set_(key: Name, value: Annotated[str, typer.Argument(help="As its flag takes it.")]) -> None:
    """Change one setting. An empty value removes it."""
    from lucebox.host.configure import set_setting

    set_setting(name := setting_named(key), value)
    if name == "model":
        warn("the context, types and drafter were fitted to the old model: see `lucebox configure`")
    if variable := variable_for(name):
        warn(f"{variable[0]} is set, and beats config.toml")


@commands.command("download-models")
@setting_flags("model", "draft", "models")
def download_models(**flags: Any) -> None:
    """Download a model and its drafter; by default the configured ones. It can be resumed."""
    from lucebox.host.catalogue import drafter_for
    from lucebox.loader.sources import fetch, fetch_draft

    settings = load_settings(**flags)
    if flags["model"] and not settings.draft:
        settings = settings.model_copy(update={"draft": drafter_for(flags["model"])})
    for location in filter(None, (fetch(settings), fetch_draft(settings))):
        print(location.path)


@commands.command()
@setting_flags("models")
def models(**flags: Any) -> None:
    """List the models that are downloaded."""
    from lucebox.checkpoint.locate import files_of, installed

    folder = load_settings(**flags).models
    sizes = {n: sum(f.stat().st_size for f in files_of(folder / n)) for n in installed(folder)}
    print_rows((name, f"{size / 1e9:5.1f} GB") for name, size in sizes.items())
    if not sizes:
        warn(f"{folder} holds no model: run `lucebox download-models`")


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _shown(name: str, value: object) -> str:
    return "(hidden)" if name == "api_key" and value else _text(value)
