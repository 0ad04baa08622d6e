"""Where the settings' values came from, and what config.toml holds for other models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Source = Literal["flag", "environment", "config", "default"]


class ModelTable(NamedTuple):
    """A [models.NAME] of config.toml."""

    values: Mapping[str, Any]  # valid ones, by setting

    @property
    def model(self) -> str | None:
        """With this key, the table defines NAME as a model of its own."""
        return self.values.get("model")


@dataclass(frozen=True)
class Provenance:
    sources: Mapping[str, Source] = field(default_factory=dict)
    fitted: Mapping[str, Any] = field(default_factory=dict)  # the values that lucebox chose
    configured: Mapping[str, Any] = field(default_factory=dict)  # the file's, for its own model
    tables: Mapping[str, ModelTable] = field(default_factory=dict)
    table: str | None = None  # the one that has been applied
    before_table: Any = None  # the `Settings` without it, from which other models inherit
    is_on_demand: bool = False  # The settings are not those of the default model.

    def table_holding(self, name: str) -> str | None:
        """Returns the name of the table that has been applied, if it holds this setting."""
        return self.table if self.table and name in self.tables[self.table].values else None
