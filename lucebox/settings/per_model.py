"""The settings of each of a daemon's models: what its table holds, over what it inherits."""

from collections.abc import Iterable, Mapping
from typing import Any

from lucebox.settings.provenance import ModelTable as ModelTable
from lucebox.settings.provenance import Source
from lucebox.settings.schema import Settings
from lucebox.settings.scopes import INHERITED_UNLESS_FITTED, MODEL_SPECIFIC, NOT_INHERITED
from lucebox.settings.table_layout import is_same_name


def model_tables(settings: Settings) -> Mapping[str, ModelTable]:
    """Returns the [models.NAME] tables of config.toml, by NAME as it is written."""
    return settings.provenance.tables


def configured_model(settings: Settings) -> str | None:
    """Returns the file's `model`, even if a flag or a variable has made another the default."""
    model: str | None = settings.provenance.configured.get("model")
    return model


def as_configured(settings: Settings) -> Settings:
    """Applies the file's MODEL_SPECIFIC keys again, if the default is its model by another name."""
    return _with_configured_keys(settings, MODEL_SPECIFIC)


def without_configured_name(settings: Settings) -> Settings:
    """Leaves the file's `model_name` to the file's model, if requests can still reach that."""
    is_left = settings.on_demand and settings.source("model_name") == "config"
    return _reset(settings, ["model_name"]) if is_left else settings


def with_table(settings: Settings, table: str) -> Settings:
    """Returns the default model's settings: a flag or a variable beats its table.

    A table with a `model` key puts that in place of NAME, which becomes the model's name.
    """
    if settings.provenance.table == table:
        return settings
    values = _values_in(settings, table)
    given = [name for name in Settings.model_fields if _is_given(settings, name)]
    own = {name: value for name, value in values.items() if name == "model" or name not in given}
    tabled = _overlaid(settings, own, kept=given)
    if "split" in own and _overlaid(settings, values).devices != tabled.devices:
        tabled = _reset(tabled, ["split"])  # It was meant for other devices than the flag's.
    return tabled.with_provenance(table=table, before_table=settings)


def settings_for(settings: Settings, model: str, table: str | None) -> Settings:
    """Returns the settings of a model that is not the default, given those of the default.

    The `configured_model`, spelled as in the file, also gets the keys that were chosen for it.
    """
    shared: Settings = settings.provenance.before_table or settings
    fitted = filter(shared.is_fitted, INHERITED_UNLESS_FITTED)
    own = _reset(shared, [*NOT_INHERITED, *fitted])
    if _is_configured(settings, model, table):
        names = set(settings.provenance.configured)
        if shared.source("model_name") == "config":
            names.discard("model_name")  # The default has taken it.
        own = _with_configured_keys(own, names)
    own = own.model_copy(update={"model": model})
    if table is not None:
        own = _overlaid(own, _values_in(settings, table))
    return own.with_provenance(table=table, is_on_demand=True)


def _is_configured(settings: Settings, model: str, table: str | None) -> bool:
    """A table that defines a model is one of its own, even on the configured model's file."""
    if table is not None and model_tables(settings)[table].model:
        return is_same_name(table, configured_model(settings) or "")
    return model == configured_model(settings)


def _values_in(settings: Settings, table: str) -> dict[str, Any]:
    values = dict(model_tables(settings)[table].values)
    if "model" in values:
        values["model_name"] = table
    return values


def _is_given(settings: Settings, name: str) -> bool:
    return settings.source(name) in ("flag", "environment")


def _with_configured_keys(settings: Settings, names: Iterable[str]) -> Settings:
    configured = settings.provenance.configured
    unset = [name for name in names if settings.source(name) == "default"]
    values = {name: configured[name] for name in unset if name in configured}
    if _is_given(settings, "device") or _is_given(settings, "target_device"):
        devices = configured.get("target_device") or configured.get("device")
        if devices not in (None, "auto", settings.placement):
            values.pop("split", None)
    return _updated(settings, values, "config")


def _overlaid(settings: Settings, values: dict[str, Any], kept: Iterable[str] = ()) -> Settings:
    """Lays a table's values over the settings. Its devices replace all that placed the model."""
    overlaid = _updated(settings, values, "config")
    replaceable = Settings.model_fields.keys() - {*values, *kept}
    if "device" in values:
        overlaid = _reset(overlaid, replaceable & {"target_device"})
    if settings.devices not in ((), overlaid.devices):
        overlaid = _reset(overlaid, replaceable & {"split"})
    fitted = {
        name: value for name, value in settings.provenance.fitted.items() if name not in values
    }
    return overlaid.with_provenance(fitted=fitted)


def _reset(settings: Settings, names: Iterable[str]) -> Settings:
    defaults = {name: Settings.model_fields[name].default for name in names}
    return _updated(settings, defaults, "default")


def _updated(settings: Settings, values: dict[str, Any], source: Source) -> Settings:
    sources = {**settings.provenance.sources, **dict.fromkeys(values, source)}
    return settings.model_copy(update=values).with_provenance(sources=sources)
