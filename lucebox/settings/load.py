"""Merges the sources: a flag beats the environment, which beats config.toml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lucebox.console import warn
from lucebox.errors import LuceboxError, first_problem
from lucebox.settings.config_file import ConfigFile, RawValue
from lucebox.settings.environment import read_environment, variable_for
from lucebox.settings.schema import SECTIONS, Settings, Source, flag_for

# config.toml's values for these suit its own model, and do not apply to another.
MODEL_SPECIFIC = (
    "quant",
    "mmproj",
    "split",
    "expert_cache",
    "max_ctx",
    "cache_type_k",
    "cache_type_v",
    "draft",
    "draft_swa",
    "rope_attention_factor",
)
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
    file = None if for_configure else ConfigFile(config_path())
    from_config = _from_config(file) if file else _kept_by_configure()

    requested_model = (from_environment | from_flags).get("model")
    configured_model = from_config.get("model")
    if requested_model and configured_model and requested_model.value != configured_model.value:
        from_config = _without(from_config, MODEL_SPECIFIC)
    if "split" in from_config and _names_other_devices(from_environment | from_flags, from_config):
        from_config = _without(from_config, ("split",))

    settings = validated(from_config | from_environment | from_flags)
    layers: dict[Source, dict[str, RawValue]] = {
        "config": from_config,
        "environment": from_environment,
        "flag": from_flags,
    }
    settings._sources = {name: source for source, layer in layers.items() for name in layer}
    if file:
        settings._fitted = {name: getattr(settings, name) for name in file.fitted()}
    return settings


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


def _from_config(file: ConfigFile) -> dict[str, RawValue]:
    """An empty string is no value. A relative path starts from the file, wherever lucebox runs."""
    values = {}
    for name, (value, origin) in file.values().items():
        if value == "":
            continue
        is_relative = is_path(name) and isinstance(value, str) and not value.startswith("~")
        values[name] = RawValue(file.path.parent / value if is_relative else value, origin)
    return values


def _names_other_devices(overrides: dict[str, RawValue], from_config: dict[str, RawValue]) -> bool:
    def devices(values: dict[str, RawValue]) -> tuple[str, ...]:
        return validated({name: values[name] for name in DEVICE_KEYS if name in values}).devices

    return devices(from_config) not in ((), devices(from_config | overrides))


def _kept_by_configure() -> dict[str, RawValue]:
    try:
        kept = _without(_from_config(ConfigFile(config_path())), CHOSEN_BY_CONFIGURE)
        validated(kept)
    except LuceboxError as error:
        warn(f"nothing is carried over: {error}")
        return {}
    return kept


def _without(values: dict[str, RawValue], names: tuple[str, ...]) -> dict[str, RawValue]:
    return {name: raw for name, raw in values.items() if name not in names}
