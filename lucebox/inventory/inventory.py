"""The models that a request may name: the daemon's default, and those on the disk."""

from pathlib import Path

from lucebox.checkpoint.names import loosely
from lucebox.inventory.description import Description
from lucebox.inventory.description_cache import DescriptionCache
from lucebox.inventory.roster import Entry, Roster
from lucebox.settings import Settings

__all__ = ["Entry", "Inventory"]


class Inventory:
    """Any thread may call it. It reads the disk, and never the hub."""

    def __init__(self, settings: Settings, name: str, path: Path) -> None:
        """The arguments are those of the default model, which is loaded. This reads nothing."""
        self.default = Entry(name, ("default", path), settings)
        self._default_path = path
        self._roster: Roster | None = None
        self._descriptions = DescriptionCache()

    def find(self, name: str) -> Entry | None:
        """Returns None for an unknown name, and raises a `RequestError` for an ambiguous one.

        A client's name is never taken for a path.
        """
        if name == self.default.name:
            return self.default
        if not self.default.settings.on_demand:
            own_names = (self.default.name, self.default.settings.model or "")
            return self.default if loosely(name) in map(loosely, own_names) else None
        return self._current_roster().find(name) if name else None

    def entries(self) -> list[Entry]:
        """The default comes first."""
        if not self.default.settings.on_demand:
            return [self.default]
        return self._current_roster().entries

    def describe(self, entry: Entry) -> Description:
        """Raises the `LuceboxError` that a load would, if the headers show it."""
        return self._descriptions.get(entry.key, entry.settings)

    def _current_roster(self) -> Roster:
        """Threads that race here each get a roster that is current for them."""
        roster = self._roster
        if not roster or roster.watch.has_changed():
            roster = self._roster = Roster(self.default, self._default_path)
            self._descriptions.keep_only(entry.key for entry in roster.entries)
        return roster
