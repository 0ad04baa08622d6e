"""Flag beats environment beats config.toml beats default."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lucebox.console import warn
from lucebox.errors import LuceboxError, first_problem
from lucebox.settings.config_file import ConfigFile, Entry
from lucebox.settings.environment import Process, variable_for
from lucebox.settings.schema import SECTIONS, Settings, Source

# In config.toml, these were fitted to its model.
FOR_ONE_MODEL = (
    "quant",
    "max_ctx",
    "cache_type_k",
    "cache_type_v",
    "draft",
    "draft_swa",
    "rope_attention_factor",
)
CHOSEN = (*FOR_ONE_MODEL, "model", "device", "threads")


def config_path() -> Path:
    try:
        return Process().home / "config.toml"
    except ValidationError as error:
        raise LuceboxError(first_problem(error)[1]) from None


def load_settings(*, afresh: bool = False, **flags: Any) -> Settings:
    """A flag of None was not given. `afresh` leaves out what `configure` chooses, or all of a
    config.toml that cannot be read."""
    variables = {name: found for name in SECTIONS if (found := variable_for(name))}
    from_environment = {name: Entry(value, key) for name, (key, value) in variables.items()}
    from_flags = {
        name: Entry(value, f"--{name.replace('_', '-')}")
        for name, value in flags.items()
        if value is not None
    }
    file = None if afresh else ConfigFile(config_path())
    stored = _from_config(file) if file else _kept_afresh()
    asked = (from_environment | from_flags).get("model")
    if asked and "model" in stored and asked.value != stored["model"].value:
        stored = {name: entry for name, entry in stored.items() if name not in FOR_ONE_MODEL}
    layers: dict[Source, dict[str, Entry]] = {
        "config": stored,
        "environment": from_environment,
        "flag": from_flags,
    }
    settings = validated({name: e for layer in layers.values() for name, e in layer.items()})
    settings._sources = {name: source for source, layer in layers.items() for name in layer}
    settings._fitted = {name: getattr(settings, name) for name in file.fitted()} if file else {}
    return settings


def validated(entries: Mapping[str, Entry]) -> Settings:
    try:
        return Settings(**{name: entry.value for name, entry in entries.items()})
    except ValidationError as error:
        field, complaint = first_problem(error)
        raise LuceboxError(f"{entries[field.partition('.')[0]].place}: {complaint}") from None


def is_path(name: str) -> bool:
    return "Path" in str(Settings.model_fields[name].annotation)


def _kept_afresh() -> dict[str, Entry]:
    try:
        stored = _from_config(ConfigFile(config_path()))
        kept = {name: entry for name, entry in stored.items() if name not in CHOSEN}
        validated(kept)
    except LuceboxError as error:
        warn(f"nothing is carried over: {error}")
        return {}
    return kept


def _from_config(file: ConfigFile) -> dict[str, Entry]:
    """An empty string is no value. A relative path starts from the file, wherever lucebox runs."""
    entries = {name: e for name, e in file.entries().items() if e.value != ""}
    for name, (value, place) in entries.items():
        if is_path(name) and isinstance(value, str) and not value.startswith("~"):
            entries[name] = Entry(file.path.parent / value, place)
    return entries
