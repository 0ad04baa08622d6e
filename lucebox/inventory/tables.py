"""Decides which [models.NAME] table belongs to which model, whatever names either goes by."""

from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from lucebox.checkpoint.aliases import gguf_aliases, gguf_banner
from lucebox.checkpoint.locate import Location, locate, offline, spelled_out
from lucebox.checkpoint.location import is_repository_id
from lucebox.checkpoint.names import Names, loosely
from lucebox.checkpoint.stored import StoredModel, identity_at, stored_at, stored_models
from lucebox.checkpoint.watch import Watch
from lucebox.console import muted_warnings, warn_once
from lucebox.errors import CheckpointError
from lucebox.settings import Settings
from lucebox.settings.per_model import (
    as_configured,
    configured_model,
    model_tables,
    settings_for,
    with_table,
    without_configured_name,
)
from lucebox.settings.table_layout import header_for


def with_own_table(settings: Settings, *, may_ask_hub: bool = False) -> Settings:
    """Gives the model that the settings name all that config.toml holds for it.

    A short name is spelled out, since a further download could make it ambiguous. Only the hub
    can tell all the names of a GGUF model that is yet to be downloaded.
    """
    own = with_own_keys(settings, may_ask_hub=may_ask_hub)
    return own.model_copy(update={"model": own.model and spelled_out(own.model, own.models)})


def with_own_keys(settings: Settings, *, may_ask_hub: bool) -> Settings:
    """Does the same, but leaves the model's name as it was typed."""
    typed = settings.model
    configured = configured_model(settings)
    if not typed or (not model_tables(settings) and configured in (None, typed)):
        return settings
    tables = Tables(settings)
    if configured and typed == settings.model_name and not tables.is_known(typed):
        typed = configured
        settings = settings.model_copy(update={"model": typed})
    if configured and tables.are_same(typed, configured):
        settings = as_configured(settings)
    elif configured and tables.are_same(settings.model_name or "", configured):
        settings = without_configured_name(settings)
    table = tables.table_for(typed, settings.model_name, may_ask_hub=may_ask_hub)
    tables.warn_of_unused(table)
    return settings if table is None else with_table(settings, table)


def location_on_disk(typed: str, settings: Settings) -> Location | None:
    with suppress(CheckpointError), offline(), muted_warnings():
        return locate(typed, settings.models)
    return None


class Tables:
    """A table with a `model` key defines a model, and any other is named after one."""

    def __init__(self, settings: Settings, watch: Watch | None = None) -> None:
        stored = stored_models(settings.models, watch)
        self.names = Names([model for model in stored if not model.is_drafter])
        self.drafters = [model for model in stored if model.is_drafter]
        tables = model_tables(settings)
        self.definitions = {name: table.model for name, table in tables.items() if table.model}
        self._settings = settings
        self._plain = [name for name in tables if name not in self.definitions]

    @cached_property
    def configured_identity(self) -> Hashable | None:
        configured = configured_model(self._settings)
        if not configured or self.definition_named(configured):
            return None
        return self.identity_of(configured)

    def definition_named(self, name: str) -> str | None:
        return next((each for each in self.definitions if loosely(each) == loosely(name)), None)

    def identity_of(self, typed: str) -> Hashable | None:
        """Takes what the user has typed, which may be a path. None is not on the disk."""
        location = location_on_disk(typed, self._settings) if typed else None
        return identity_at(location) if location else None

    def is_known(self, typed: str) -> bool:
        return bool(self.definition_named(typed) or self.identity_of(typed))

    def are_same(self, first: str, second: str) -> bool:
        return self._meaning_of(first) == self._meaning_of(second)

    def table_of(self, model: StoredModel) -> str | None:
        """Of a repository's table and that of one of its quants, the second counts."""
        for name, typed in self.definitions.items():
            if self._fits(name, model) and self.identity_of(typed) == model.identity:
                return name
        fitting = [name for name in self._plain if self._fits(name, model)]
        exact_first = list(map(loosely, [model.address, *model.aliases, model.banner]))

        def vagueness(name: str) -> tuple[int, int]:
            rank = exact_first.index(loosely(name)) if loosely(name) in exact_first else 0
            return len(self.names.matches(name)), rank

        return min(fitting, key=vagueness, default=None)

    def settings_of(self, model: StoredModel) -> Settings:
        """Returns the settings that load a model beside the default."""
        spelling = model.spec
        if model.identity == self.configured_identity:
            spelling = configured_model(self._settings) or spelling
        own = settings_for(self._settings, spelling, self.table_of(model))
        # A name in config.toml could come to fit a further model, which a spec cannot.
        return own.model_copy(update={"model": model.spec})

    def table_for(
        self, typed: str, model_name: str | None = None, *, may_ask_hub: bool = False
    ) -> str | None:
        """Does the same for what the user has typed, which may lie elsewhere or on the hub."""
        if definition := self.definition_named(typed):
            return definition
        if model_name and (table := self._plain_named([model_name])):
            return table
        location = location_on_disk(typed, self._settings)
        if not location:
            spelling = spelled_out(typed, self._settings.models)
            on_hub = None
            if may_ask_hub and self._plain:
                with suppress(CheckpointError):  # The download will say what is wrong.
                    on_hub = locate(spelling, self._settings.models)
            return self._plain_named(_names_after_download(spelling, on_hub))
        identity = identity_at(location)
        if stored := next((m for m in self.names.models if m.identity == identity), None):
            return self.table_of(stored) or self._plain_named([typed])
        elsewhere = stored_at(location.path)
        return self._plain_named([typed, elsewhere.spec, *elsewhere.aliases, elsewhere.banner])

    def warn_of_unused(self, defaults_table: str | None) -> None:
        used = {defaults_table, *map(self.table_of, self.names.models)}
        for name in self._plain:
            if name in used:
                continue
            if matches := self.names.matches(name):
                reason = f"its model has the table {header_for(self.table_of(matches[0]) or name)}"
            else:
                reason = f"no downloaded model has that name{self.names.suggestion(name)}"
            warn_once(f"{header_for(name)} in config.toml is not used: {reason}")

    def _fits(self, name: str, model: StoredModel) -> bool:
        return any(each.identity == model.identity for each in self.names.matches(name))

    def _plain_named(self, names: list[str]) -> str | None:
        by_name = {loosely(name): name for name in self._plain}
        return next(filter(None, map(by_name.get, map(loosely, names))), None)

    def _meaning_of(self, typed: str) -> Hashable:
        return self.definition_named(typed) or self.identity_of(typed) or loosely(typed)


def _names_after_download(typed: str, on_hub: Location | None) -> list[str]:
    """Returns the names that a model will have, the most exact first."""
    if on_hub and on_hub.is_remote and on_hub.path.suffix == ".gguf":
        repository = Path(*on_hub.path.parts[:2])
        banner = gguf_banner(on_hub)
        labels = [str(repository), repository.name]
        return [*gguf_aliases(on_hub, repository, banner, labels), banner]
    source = typed.partition(":")[0]
    if not is_repository_id(source):
        return [typed]
    return [typed, typed.partition("/")[2], source, source.partition("/")[2]]
