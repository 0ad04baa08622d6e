"""The fleet's models as the routes list them. These functions read the disk, so use a thread."""

import math
import time
from contextlib import suppress
from typing import NamedTuple

from lucebox.errors import LuceboxError
from lucebox.inventory.describing import describe_loaded
from lucebox.inventory.description import Ability, Description
from lucebox.inventory.inventory import Entry
from lucebox.loader.hardware import CPU
from lucebox.progress import Progress
from lucebox.server.fleet.fleet import Fleet
from lucebox.server.fleet.holder import ModelHolder, Status
from lucebox.server.fleet.loading import load_error
from lucebox.server.served import ServedModel


class Residence(NamedTuple):
    """How a model is loaded."""

    device: str
    memory_bytes: int
    gpu_bytes: int  # of those
    requests: int
    expires_at: float | None  # a Unix time, if no further request comes; None if it stays


class Listing(NamedTuple):
    name: str
    description: Description
    is_default: bool
    status: Status
    progress: Progress | None  # while it is loading
    residence: Residence | None  # while it is loaded
    model: ServedModel | None  # It is not leased, so it may be closed at any moment.

    @property
    def kind(self) -> Ability:
        return self.description.kind


def listings(fleet: Fleet) -> list[Listing]:
    """Lists the default first. A model whose headers show that it cannot load is left out."""
    entries = {entry.key: entry for entry in fleet.inventory.entries()}
    for holder in fleet.loaded:  # Its files may have been removed since.
        entries.setdefault(holder.entry.key, holder.entry)
    listed = []
    for entry in entries.values():
        with suppress(LuceboxError):
            listed.append(_listing(fleet, entry))
    return listed


def listing_of(fleet: Fleet, name: str) -> Listing:
    """An unknown name means the default."""
    entry = (fleet.find(name) or fleet.default).entry
    try:
        return _listing(fleet, entry)
    except LuceboxError as error:
        raise load_error(entry, error) from None


def _listing(fleet: Fleet, entry: Entry) -> Listing:
    holder = fleet.holder_for(entry)
    if model := holder.model:
        residence = _residence(holder, model)
        description = describe_loaded(model)
        return Listing(entry.name, description, holder.is_default, "loaded", None, residence, model)
    description = fleet.inventory.describe(entry)
    progress = holder.progress if holder.tracker else None
    status: Status = "loading" if progress else "unloaded"
    return Listing(entry.name, description, holder.is_default, status, progress, None, None)


def _residence(holder: ModelHolder, model: ServedModel) -> Residence:
    held = model.memory_use.held
    seconds_left = holder.seconds_left
    return Residence(
        device=model.model.plan.device,
        memory_bytes=held.total(),
        gpu_bytes=held.total() - held[CPU],
        requests=holder.users,
        expires_at=time.time() + seconds_left if math.isfinite(seconds_left) else None,
    )
