"""Flag beats environment beats config.toml beats default."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lucebox.errors import LuceboxError, first_problem
from lucebox.settings.config_file import ConfigFile, Entry
from lucebox.settings.environment import Process, variable_for
from lucebox.settings.schema import SECTIONS, Settings, Source


def config_path() -> Path:
    return Process().home / "config.toml"


def load_settings(*, use_config: bool = True, **flags: Any) -> Settings:
    """A flag of None was not given."""
    variables = {name: found for name in SECTIONS if (found := variable_for(name))}
    layers: dict[Source, dict[str, Entry]] = {
        "config": _from_config(config_path()) if use_config else {},
        "environment": {name: Entry(value, key) for name, (key, value) in variables.items()},
        "flag": {
            name: Entry(value, f"--{name.replace('_', '-')}")
            for name, value in flags.items()
            if value is not None
        },
    }
    settings = validated({name: e for layer in layers.values() for name, e in layer.items()})
    settings._sources = {name: source for source, layer in layers.items() for name in layer}
    return settings


def validated(entries: Mapping[str, Entry]) -> Settings:
    try:
        return Settings(**{name: entry.value for name, entry in entries.items()})
    except ValidationError as error:
        field, complaint = first_problem(error)
        raise LuceboxError(f"{entries[field.partition('.')[0]].place}: {complaint}") from None


def is_path(name: str) -> bool:
    return "Path" in str(Settings.model_fields[name].annotation)


def _from_config(path: Path) -> dict[str, Entry]:
    """An empty string is no value. A relative path starts from the file, wherever lucebox runs."""
    entries = {name: e for name, e in ConfigFile(path).entries().items() if e.value != ""}
    for name, (value, place) in entries.items():
        if is_path(name) and isinstance(value, str) and not value.startswith("~"):
            entries[name] = Entry(path.parent / value, place)
    return entries
