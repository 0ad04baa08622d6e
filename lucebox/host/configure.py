"""Writes config.toml: all of it for a machine, or one setting."""

import shutil
from itertools import count
from pathlib import Path

from lucebox.engine.gpus import GIB
from lucebox.errors import LuceboxError
from lucebox.host.facts import probe
from lucebox.host.planner import Choice, choose
from lucebox.settings import Process, Settings, config_path
from lucebox.settings.config_file import ConfigFile, Entry, autotune_record, fitted_record
from lucebox.settings.load import validated

CHECKPOINTS = ("model", "draft")
MAY_GIVE_WAY = ("device", "max_ctx")  # at a later start, unless the user asked for them


def configure(wishes: Settings, overwrite: bool) -> tuple[dict[str, Choice], Path | None]:
    """Returns the choices, and the backup of the file that they replaced."""
    path = config_path()
    if path.exists() and not overwrite:
        raise LuceboxError(f"{path} exists: add --overwrite to replace it and keep a backup")
    facts = probe(wishes.models)
    choices = choose(facts, wishes)
    values = {name: choice.value for name, choice in choices.items()}
    values |= {name: _from_anywhere(values[name]) for name in CHECKPOINTS if values[name]}
    if Process().in_image:
        values["runtime"] = "docker"
    fitted = {name: values[name] for name in MAY_GIVE_WAY if choices[name].is_ours}
    host = {
        "cpu": facts.cpu,
        "cores": facts.cores,
        "ram_gb": round(facts.memory / GIB),
        "gpus": [gpu.name for gpu in facts.gpus],
        "driver": facts.driver,
        "wsl": facts.wsl,
        **fitted_record(fitted),
    }
    backup = _back_up(path) if path.exists() else None
    ConfigFile(path, text="").save(
        {name: values[name] for name in Settings.model_fields if name in values},
        {"host": host, "autotune": autotune_record("heuristic")},
        {name: choice.reason for name, choice in choices.items()},
    )
    return choices, backup


def set_setting(name: str, text: str) -> None:
    """Empty text removes it. Other settings are not checked, so faults can be mended one by one."""
    value = validated({name: Entry(text, name)}).plain(name) if text else None
    if value and name in CHECKPOINTS:
        value = _from_anywhere(value)
    ConfigFile(config_path()).save({name: value})


def _from_anywhere(model: str) -> str:
    """The service does not start in this folder."""
    places = (Path(model), Path(model.rpartition(":")[0] or model))
    return str(Path(model).absolute()) if any(place.exists() for place in places) else model


def _back_up(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    try:
        return Path(shutil.copy2(path, next(name for name in names if not name.exists())))
    except OSError as error:
        raise LuceboxError(f"cannot back up {path}: {error.strerror}") from None
