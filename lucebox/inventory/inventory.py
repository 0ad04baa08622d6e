"""The models that a request may name: the daemon's default, and those on the disk."""

import time
from pathlib import Path

from lucebox.checkpoint.names import loosely
from lucebox.inventory.description import Description
from lucebox.inventory.description_cache import DescriptionCache
from lucebox.inventory.roster import Entry, Roster
from lucebox.settings import Settings

__all__ = ["Entry", "Inventory"]

# A folder with more files than this is shared with other programs, and costs too much to check for
# each request. So a pause follows each check, and grows with the time that the check took.
MANY_FILES = 2000
PAUSE_FACTOR = 10
MIN_PAUSE_SECONDS = 1


class Inventory:
    """Any thread may call it. It reads the disk, and never the hub."""

    def __init__(self, settings: Settings, name: str, path: Path) -> None:
        """The arguments are those of the default model, which is loaded. This reads nothing."""
        self.default = Entry(name, ("default", path), settings)
        self._default_path = path
        self._roster: Roster | None = None
        self._next_check = 0.0  # a monotonic time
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
        """Threads that race here each read the disk for themselves."""
        roster = self._roster
        start = time.monotonic()
        if roster and roster.watch.n_walked > MANY_FILES:
            if start < self._next_check:
                return roster
            self._next_check = start + MIN_PAUSE_SECONDS  # Other threads need not check too.
        if not roster or roster.watch.has_changed():
            roster = self._roster = Roster(self.default, self._default_path)
            self._descriptions.keep_only(entry.key for entry in roster.entries)
        seconds = time.monotonic() - start
        self._next_check = start + max(MIN_PAUSE_SECONDS, PAUSE_FACTOR * seconds)
        return roster
