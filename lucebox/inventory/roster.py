"""The models that requests may name, as they were when the disk was last read."""

from collections.abc import Hashable
from contextlib import suppress
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint import DISK, architecture_of, peek_architecture
from lucebox.checkpoint.names import AmbiguousNameError, loosely
from lucebox.checkpoint.stored import Place, StoredModel
from lucebox.checkpoint.watch import Watch
from lucebox.errors import CheckpointError, RequestError
from lucebox.inventory.tables import Tables
from lucebox.models import ARCHITECTURES
from lucebox.models.pooling import bert
from lucebox.settings import Settings
from lucebox.settings.per_model import settings_for


class Entry(NamedTuple):
    name: str  # the id that clients see
    key: Hashable  # This stays the same if a further download makes the name more exact.
    settings: Settings  # These load it, under that name.


class Roster:
    """It never changes, so any thread may use it."""

    def __init__(self, default: Entry, default_path: Path) -> None:
        settings = default.settings
        self.watch = Watch()
        self._default = default
        self._tables = tables = Tables(settings, self.watch)
        self._defined = {name: self._defined_entry(name) for name in tables.definitions}
        self._by_identity: dict[Hashable, Entry] = {}
        if settings.provenance.table not in self._defined:
            identity = tables.identity_of(settings.model or "") or Path(realpath(default_path))
            self._by_identity[identity] = default
        for model in filter(is_offered, tables.names.models):
            if model.identity not in self._by_identity:
                self._by_identity[model.identity] = self._stored_entry(model)

        others = [*self._defined.values(), *self._by_identity.values()]
        others.sort(key=lambda entry: entry.name.casefold())
        self._by_id = {default.name: default}
        for entry in others:
            self._by_id.setdefault(entry.name, entry)
        self._by_given_name = {loosely(name): entry for name, entry in self._defined.items()}
        self._by_given_name[loosely(default.name)] = default

    @property
    def entries(self) -> list[Entry]:
        return list(self._by_id.values())

    def find(self, name: str) -> Entry | None:
        if entry := self._by_id.get(name) or self._by_given_name.get(loosely(name)):
            return entry
        names = self._tables.names
        if any(self._by_identity.get(m.identity) is self._default for m in names.matches(name)):
            return self._default
        try:
            model = names.choose(name)
        except AmbiguousNameError as error:
            raise RequestError(str(error), "model", code="model_ambiguous") from None
        if model:
            return self._by_identity.get(model.identity)
        return self._default if name == self._default.settings.model else None

    def _defined_entry(self, table: str) -> Entry:
        settings = self._default.settings
        if table == settings.provenance.table:
            return self._default
        own = settings_for(settings, self._tables.definitions[table], table)
        return Entry(table, ("table", table), own)

    def _stored_entry(self, model: StoredModel) -> Entry:
        table = self._tables.table_of(model)
        if table in self._defined:
            return self._defined[table]
        name = self._tables.names.id_of(model, taken=[self._default.name, *self._defined])
        own = self._tables.settings_of(model).model_copy(update={"model_name": name})
        return Entry(name, model.identity, own)


def is_offered(model: StoredModel) -> bool:
    """The hub's cache is full of other programs' models, which nobody meant for lucebox."""
    if model.place is not Place.HUB_CACHE:
        return True
    with suppress(OSError, CheckpointError):
        architecture = architecture_of({"model_type": peek_architecture(model.path, DISK)})
        return architecture in ARCHITECTURES or architecture in bert.ARCHITECTURES
    return False
