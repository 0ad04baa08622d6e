"""Writes config.toml: the whole file for a machine, or one setting."""

import shlex
import shutil
from itertools import count
from pathlib import Path
from typing import NamedTuple

from lucebox.console import muted_warnings, warn
from lucebox.engine.gpus import GIB
from lucebox.errors import LuceboxError
from lucebox.host.facts import probe
from lucebox.host.planner import choose, requested_choices
from lucebox.host.reasons import Choices
from lucebox.inventory.tables import Tables, with_own_table
from lucebox.settings import Settings, config_path, load_settings, read_environment
from lucebox.settings.config_editor import ConfigEditor, autotune_record
from lucebox.settings.config_file import ConfigFile, RawValue
from lucebox.settings.environment import variable_for
from lucebox.settings.load import validated
from lucebox.settings.per_model import model_tables
from lucebox.settings.scopes import require_per_model
from lucebox.settings.table_layout import header_for

CHECKPOINT_SETTINGS = ("model", "draft", "mmproj")
# A later start may override these if the machine has changed, unless the user set them.
ADJUSTABLE_SETTINGS = ("device", "max_ctx")


class WrittenConfig(NamedTuple):
    choices: Choices
    backup: Path | None  # the copy of the file that was replaced


def write_config(requested: Settings, overwrite: bool) -> WrittenConfig:
    path = config_path()
    if path.exists() and not overwrite:
        raise LuceboxError(f"{path} exists: add --overwrite to replace it and keep a backup")
    facts = probe(requested.models)
    tabled = with_own_table(requested)
    choices = choose(facts, tabled)
    for_sections = _outside_table(choices, tabled, requested)
    values = {name: choice.value for name, choice in for_sections.items()}
    for name in CHECKPOINT_SETTINGS:
        if values.get(name):
            values[name] = _absolute_if_local(values[name])
    if read_environment().in_image:
        values["runtime"] = "docker"
    host = {
        "cpu": facts.cpu,
        "cores": facts.cores,
        "ram_gb": round(facts.memory / GIB),
        "gpus": [gpu.name for gpu in facts.gpus],
        "driver": facts.driver,
        "wsl": facts.wsl,
    }
    backup = _back_up(path) if path.exists() else None
    editor = ConfigEditor.afresh(path)
    for name in Settings.model_fields:
        if name in values:
            editor.set(name, values[name], for_sections[name].reason)
    editor.set_record("host", host)
    editor.set_record("autotune", autotune_record("heuristic"))
    for name, choice in for_sections.items():
        if requested.is_fitted(name) or (name in ADJUSTABLE_SETTINGS and not choice.is_requested):
            editor.mark_fitted(name, values[name])
    editor.save()
    return WrittenConfig(_with_table_as_reason(choices, tabled), backup)


def _outside_table(choices: Choices, tabled: Settings, requested: Settings) -> Choices:
    """What the model's table holds stays there, and the sections keep what the user gave them."""
    asked = requested_choices(requested)
    for name in asked:
        if name != "model" and requested.source(name) != "config":
            _warn_if_table_beats(tabled, name)
    in_table = {"model_name", *filter(tabled.provenance.table_holding, choices)}
    return asked | {name: choice for name, choice in choices.items() if name not in in_table}


def _with_table_as_reason(choices: Choices, tabled: Settings) -> Choices:
    explained = dict(choices)
    for name, choice in choices.items():
        table = tabled.provenance.table_holding("model" if name == "model_name" else name)
        if table and tabled.source(name) == "config":
            explained[name] = choice._replace(reason=f"from {header_for(table)}")
    return explained


def set_setting(name: str, text: str, model: str | None = None) -> None:
    """Empty text removes the setting. The others go unchecked, so each can be mended in turn.

    With a model, the setting goes into its table.
    """
    if model is not None and text:
        require_per_model(name)
    value = validated({name: RawValue(text, name)}).plain(name) if text else None
    if value and name in CHECKPOINT_SETTINGS:
        value = _absolute_if_local(value)
    editor = ConfigEditor(ConfigFile(config_path()))
    if model is not None:
        editor.set_for_model(_table_name(model, is_definition=name == "model"), name, value)
        editor.save()
        return
    editor.set(name, value)
    editor.save()
    if name == "model":
        warn(
            "the context, types, drafter and mmproj were fitted to the old model: "
            "see `lucebox configure`"
        )
    elif (settings := _loadable_settings()) and model_tables(settings):
        with muted_warnings():
            tabled = with_own_table(settings)
        _warn_if_table_beats(tabled, name)
    if variable := variable_for(name):
        warn(f"{variable.name} is set, and beats config.toml")


def _table_name(model: str, is_definition: bool) -> str:
    """A model may have a table already, under another of its names."""
    if not model.strip():
        raise LuceboxError("--model needs a model's name")
    settings = _loadable_settings()
    if is_definition or not settings:
        return model.strip()
    tables = Tables(settings)
    if table := tables.table_for(model):
        return table
    if not tables.is_known(model):
        warn(f"no downloaded model is named {model}{tables.names.suggestion(model)}")
    return _absolute_if_local(model.strip())


def _loadable_settings() -> Settings | None:
    try:
        return load_settings()
    except LuceboxError:
        return None


def _warn_if_table_beats(tabled: Settings, name: str) -> None:
    if table := tabled.provenance.table_holding(name):
        warn(
            f"{header_for(table)} has its own {name}, which beats this one: "
            f"see `lucebox config set --model {shlex.quote(table)}`"
        )


def _absolute_if_local(model: str) -> str:
    """The service starts in another folder, where a relative path would not be found."""
    if model.lower() in ("auto", "none"):
        return model
    without_quant = model.rpartition(":")[0] or model
    if Path(model).exists() or Path(without_quant).exists():
        return str(Path(model).absolute())
    return model


def _back_up(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    try:
        backup = next(candidate for candidate in candidates if not candidate.exists())
        shutil.copy2(path, backup)
    except OSError as error:
        raise LuceboxError(f"cannot back up {path}: {error.strerror}") from None
    return backup
