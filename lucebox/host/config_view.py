"""The settings that `config` shows: those that a daemon would give one of its models."""

from lucebox.inventory.tables import Tables, with_own_table
from lucebox.settings import Settings
from lucebox.settings.per_model import configured_model, settings_for


def settings_of(settings: Settings, model: str | None) -> Settings:
    """Without a model, they are the default's, whose `model` stays as it was given."""
    default = with_own_table(settings)
    if model is None:
        return default.model_copy(update={"model": settings.model})
    tables = Tables(settings)
    if model == settings.model_name or (settings.model and tables.are_same(model, settings.model)):
        return default
    table = tables.table_for(model)
    configured = configured_model(settings)
    if configured and tables.are_same(model, configured):
        model = configured
    return settings_for(default, model, table)
