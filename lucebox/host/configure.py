"""Writes config.toml: the whole file for a machine, or one setting."""

import shutil
from itertools import count
from pathlib import Path
from typing import NamedTuple

from lucebox.console import warn
from lucebox.engine.gpus import GIB
from lucebox.errors import LuceboxError
from lucebox.host.facts import probe
from lucebox.host.planner import choose
from lucebox.host.reasons import Choices
from lucebox.settings import Settings, config_path, read_environment
from lucebox.settings.config_editor import ConfigEditor, autotune_record
from lucebox.settings.config_file import ConfigFile, RawValue
from lucebox.settings.environment import variable_for
from lucebox.settings.load import validated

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
    choices = choose(facts, requested)
    values = {name: choice.value for name, choice in choices.items()}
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
            editor.set(name, values[name], choices[name].reason)
    editor.set_record("host", host)
    editor.set_record("autotune", autotune_record("heuristic"))
    for name in ADJUSTABLE_SETTINGS:
        if name in values and not choices[name].is_requested:
            editor.mark_fitted(name, values[name])
    editor.save()
    return WrittenConfig(choices, backup)


def set_setting(name: str, text: str) -> None:
    """Empty text removes the setting. The others go unchecked, so each can be mended in turn."""
    value = validated({name: RawValue(text, name)}).plain(name) if text else None
    if value and name in CHECKPOINT_SETTINGS:
        value = _absolute_if_local(value)
    editor = ConfigEditor(ConfigFile(config_path()))
    editor.set(name, value)
    editor.save()
    if name == "model":
        warn(
            "the context, types, drafter and mmproj were fitted to the old model: "
            "see `lucebox configure`"
        )
    if variable := variable_for(name):
        warn(f"{variable.name} is set, and beats config.toml")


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
