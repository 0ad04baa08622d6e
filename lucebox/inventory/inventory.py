"""The models that a request may name: the daemon's default, and those on the disk."""

from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint.locate import installed
from lucebox.inventory.describing import describe_stored
from lucebox.inventory.description import Description
from lucebox.settings import Settings


class Entry(NamedTuple):
    name: str  # the id that clients see
    key: Hashable  # This stays the same if a further download makes the name more exact.
    settings: Settings  # These load it, under that name.


class Inventory:
    """Any thread may call it. It reads the disk, and never the hub."""

    def __init__(self, settings: Settings, name: str, path: Path) -> None:
        """The arguments are those of the default model, which is loaded. This reads nothing."""
        self.default = Entry(name, path, settings)

    def find(self, name: str) -> Entry | None:
        """Returns None for an unknown name. A client's name is never taken for a path."""
        if name == self.default.name:
            return self.default
        return next((entry for entry in self.entries() if entry.name == name), None)

    def entries(self) -> list[Entry]:
        """The default comes first."""
        settings = self.default.settings
        paths = [settings.models / name for name in installed(settings.models)]
        return [self.default] + [
            Entry(
                path.name,
                path,
                settings.model_copy(update={"model": str(path), "model_name": path.name}),
            )
            for path in paths
            if path != self.default.key and settings.on_demand
        ]

    def describe(self, entry: Entry) -> Description:
        """Raises the `LuceboxError` that a load would, if the headers show it."""
        return describe_stored(entry.settings)
