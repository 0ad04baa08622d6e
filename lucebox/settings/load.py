"""Merges the sources: a flag beats the environment, which beats config.toml."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import permutations
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lucebox.console import warn
from lucebox.errors import LuceboxError, first_problem
from lucebox.settings.config_file import ConfigFile, RawValue
from lucebox.settings.environment import read_environment, variable_for
from lucebox.settings.provenance import ModelTable, Source
from lucebox.settings.schema import SECTIONS, Settings, flag_for
from lucebox.settings.scopes import INHERITED_UNLESS_FITTED, MODEL_SPECIFIC, NOT_INHERITED
from lucebox.settings.table_layout import header_for, is_same_name

CHOSEN_BY_CONFIGURE = (*MODEL_SPECIFIC, "model", "device", "threads")
DEVICE_KEYS = ("device", "target_device")


def config_path() -> Path:
    return read_environment().home / "config.toml"


def load_settings(*, for_configure: bool = False, **flags: Any) -> Settings:
    """Returns the effective settings. A flag of None was not given.

    `for_configure` leaves out the keys that `configure` itself chooses, and all of a
    config.toml that cannot be read.
    """
    from_environment = _from_environment()
    from_flags = {
        name: RawValue(value, flag_for(name)) for name, value in flags.items() if value is not None
    }
    overrides = from_environment | from_flags
    file = _file_for_configure() if for_configure else ConfigFile(config_path())
    in_file = _kept_by_configure(file) if for_configure else _anchored(file.values(), file)
    from_config = _applicable(in_file, overrides)

    settings = validated(from_config | overrides)
    layers: dict[Source, dict[str, RawValue]] = {
        "config": from_config,
        "environment": from_environment,
        "flag": from_flags,
    }
    configured = _valid_ones(in_file, (*NOT_INHERITED, *INHERITED_UNLESS_FITTED, *DEVICE_KEYS))
    return settings.with_provenance(
        sources={name: source for source, layer in layers.items() for name in layer},
        fitted={name: value for name, value in configured.items() if file.is_fitted(name)},
        configured=configured,
        tables=_tables_for_configure(file) if for_configure else _tables(file),
    )


def validated(values: Mapping[str, RawValue]) -> Settings:
    """Returns the values as settings, or raises an error that says where a bad one was given."""
    try:
        return Settings(**{name: raw.value for name, raw in values.items()})
    except ValidationError as error:
        problem = first_problem(error)
        name = problem.field.partition(".")[0]
        raise LuceboxError(f"{values[name].origin}: {problem.message}") from None


def is_path(name: str) -> bool:
    return "Path" in str(Settings.model_fields[name].annotation)


def _from_environment() -> dict[str, RawValue]:
    values = {}
    for name in SECTIONS:
        if variable := variable_for(name):
            values[name] = RawValue(variable.value, variable.name)
    return values


def _anchored(written: dict[str, RawValue], file: ConfigFile) -> dict[str, RawValue]:
    """An empty string is no value. A relative path starts from the file, wherever lucebox runs."""
    values = {}
    for name, (value, origin) in written.items():
        if value == "":
            continue
        is_relative = is_path(name) and isinstance(value, str) and not value.startswith("~")
        values[name] = RawValue(file.path.parent / value if is_relative else value, origin)
    return values


def _applicable(
    in_file: dict[str, RawValue], overrides: dict[str, RawValue]
) -> dict[str, RawValue]:
    """Leaves out what the file chose for another model, or for other devices."""
    requested_model = overrides.get("model")
    configured_model = in_file.get("model")
    if requested_model and configured_model and requested_model.value != configured_model.value:
        return _without(in_file, MODEL_SPECIFIC)
    if "split" in in_file and _names_other_devices(overrides, in_file):
        return _without(in_file, ("split",))
    return in_file


def _parsed(values: dict[str, RawValue]) -> dict[str, Any]:
    settings = validated(values)
    return {name: getattr(settings, name) for name in values}


def _valid_ones(values: dict[str, RawValue], names: tuple[str, ...]) -> dict[str, Any]:
    """A bad value that a flag overrides, or that does not apply, is no reason not to start."""
    parsed: dict[str, Any] = {}
    for name in values.keys() & names:
        with suppress(LuceboxError):
            parsed |= _parsed({name: values[name]})
    return parsed


def _tables(file: ConfigFile) -> dict[str, ModelTable]:
    written = {name: _anchored(values, file) for name, values in file.tables().items()}
    tables = {name: ModelTable(_parsed(values)) for name, values in written.items()}
    defined = {name: table.model for name, table in tables.items() if table.model}
    for name, other in permutations(defined, 2):
        if is_same_name(defined[name], other) and not is_same_name(defined[other], other):
            raise LuceboxError(
                f"{written[name]['model'].origin}: one table cannot build on another, such as "
                f"{header_for(other)}: name its model, {defined[other]}"
            )
    return tables


def _names_other_devices(overrides: dict[str, RawValue], from_config: dict[str, RawValue]) -> bool:
    def devices(values: dict[str, RawValue]) -> tuple[str, ...]:
        return validated({name: values[name] for name in DEVICE_KEYS if name in values}).devices

    return devices(from_config) not in ((), devices(from_config | overrides))


def _file_for_configure() -> ConfigFile:
    try:
        return ConfigFile(config_path())
    except LuceboxError as error:
        warn(f"nothing is carried over: {error}")
        return ConfigFile(config_path(), text="")


def _tables_for_configure(file: ConfigFile) -> dict[str, ModelTable]:
    try:
        return _tables(file)
    except LuceboxError as error:
        warn(f"the models' tables are not applied: {error}")
        return {}


def _kept_by_configure(file: ConfigFile) -> dict[str, RawValue]:
    try:
        kept = _without(_anchored(file.values(), file), CHOSEN_BY_CONFIGURE)
        validated(kept)
    except LuceboxError as error:
        warn(f"nothing is carried over from the sections: {error}")
        return {}
    return kept


def _without(values: dict[str, RawValue], names: tuple[str, ...]) -> dict[str, RawValue]:
    return {name: raw for name, raw in values.items() if name not in names}
