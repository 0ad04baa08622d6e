"""Commands that prepare a machine: check it and configure it."""

import json
from typing import Annotated, Any

import typer

from lucebox.cli.flags import AsJson, setting_flags
from lucebox.cli.output import print_rows, redacted, setting_text
from lucebox.errors import LuceboxError
from lucebox.settings import Settings, config_path, load_settings
from lucebox.settings.keys import setting_named
from lucebox.settings.per_model import model_tables
from lucebox.settings.schema import SECTIONS, flag_for
from lucebox.settings.scopes import MODEL_SPECIFIC

commands = typer.Typer()
config = typer.Typer(no_args_is_help=True, help="Show or change the settings in config.toml.")
commands.add_typer(config, name="config")


def _complete_setting_name(incomplete: str) -> list[str]:
    return [name for name in SECTIONS if name.startswith(incomplete)]


SettingName = Annotated[
    str, typer.Argument(help="A setting, such as max_ctx.", autocompletion=_complete_setting_name)
]
OfModel = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help="One model's own setting, under [models.NAME]."),
]


@commands.command()
@setting_flags(
    *("runtime", "device", "draft", "quant", "cache_type_k", "cache_type_v"),
    *("split", "expert_cache", "max_ctx", "mmproj", "image_max_tokens", "models"),
)
def check(
    *,
    model: Annotated[
        str | None,
        typer.Argument(
            help="As serve takes it, or a bare config.json. Without it, the machine is checked."
        ),
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Say what this machine has and lacks; or whether MODEL is supported, and what would fit."""
    from lucebox.host.check import CheckReport, check_host
    from lucebox.host.facts import probe
    from lucebox.host.model_check import ModelReport, check_model
    from lucebox.inventory.tables import with_own_keys, with_own_table

    report: CheckReport | ModelReport
    if model is not None:
        requested = load_settings(for_configure=True, model=model, **flags)
        settings = with_own_keys(requested, may_ask_hub=True)
        report = check_model(probe(settings.models), settings)
    else:
        if given := [name for name in MODEL_SPECIFIC if flags.get(name)]:
            raise LuceboxError(f"{flag_for(given[0])} needs a MODEL to check")
        settings = with_own_table(load_settings(**flags))
        report = check_host(probe(settings.models), settings)
    if as_json:
        print(json.dumps(report.as_json()))
    else:
        print_rows(report.rows())
    if not report.is_ok:
        raise typer.Exit(1)


@commands.command()
@setting_flags(
    *("model", "draft", "runtime", "device", "quant", "cache_type_k", "cache_type_v"),
    *("split", "expert_cache", "max_ctx", "mmproj", "image_max_tokens"),
    *("threads", "models", "port"),
)
def configure(
    *,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Keeps a backup.")] = False,
    **flags: Any,
) -> None:
    """Choose the settings that fit this machine, and write config.toml."""
    from lucebox.host.configure import write_config

    choices, backup = write_config(load_settings(for_configure=True, **flags), overwrite)
    print_rows(
        (name, setting_text(redacted(name, choice.value)), choice.reason)
        for name, choice in choices.items()
    )
    remark = f"; the old one is {backup.name}" if backup else ""
    print(f"Wrote {config_path()}{remark}")


def _settings_of(model: str | None) -> Settings:
    settings = load_settings()
    if model is None and not model_tables(settings):
        return settings  # This saves the slow imports.

    from lucebox.host.config_view import settings_of

    return settings_of(settings, model)


def _table_values(settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for table_name, table in model_tables(settings).items():
        own = settings.model_copy(update=table.values)
        values |= {f"models.{table_name}.{name}": own.plain(name) for name in table.values}
    return values


@config.command()
def show(model: OfModel = None, as_json: AsJson = False) -> None:
    """Every setting, with its value and where that comes from; then the models' own."""
    settings = _settings_of(model)
    values = {name: redacted(name, settings.plain(name)) for name in SECTIONS}
    in_tables = _table_values(settings) if model is None else {}
    if as_json:
        listed = {name: {"value": values[name], "source": settings.source(name)} for name in values}
        listed |= {key: {"value": value, "source": "config"} for key, value in in_tables.items()}
        print(json.dumps(listed))
        return
    rows = [(f"{SECTIONS[name]}.{name}", settings.source(name), values[name]) for name in values]
    rows += [(key, "config", value) for key, value in in_tables.items()]
    print_rows((key, source, setting_text(value)) for key, source, value in rows)


@config.command()
def get(key: SettingName, model: OfModel = None) -> None:
    """One setting's value. It is empty if lucebox is left to work it out."""
    print(setting_text(_settings_of(model).plain(setting_named(key))))


# A value such as keep_alive's -1 is no option.
@config.command("set", context_settings={"ignore_unknown_options": True})
def set_(
    key: SettingName,
    value: Annotated[str, typer.Argument(help="As its flag takes it.")],
    model: OfModel = None,
) -> None:
    """Change one setting. An empty value removes it."""
    from lucebox.host.configure import set_setting

    set_setting(setting_named(key), value, model)
