"""Downloads a model's own vision tower, once the model is on the disk.

So a new download and one that an earlier release made without its tower take the same way. A model
serves text without a tower, so no failure here is an error: the load warns of what is lacking.
"""

import os
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from lucebox.checkpoint.locate import is_offline
from lucebox.checkpoint.locate_tower import Origin, lacking_files, towers_of
from lucebox.checkpoint.location import Location, listed_names
from lucebox.checkpoint.retry import NoAnswerError, in_a_hurry
from lucebox.checkpoint.shards import PROCESSOR_FILES
from lucebox.errors import CheckpointError
from lucebox.loader.find import find_model, find_origin, may_have_tower
from lucebox.loader.judge import judge_tower
from lucebox.loader.tower_notes import TowerNote
from lucebox.settings import Settings

RETRY_SECONDS = 24 * 3600
# Without a network a try fails sooner than this, and costs so little that each start makes one.
CHEAP_TRY_SECONDS = 1


def fetch_own_tower(settings: Settings, *, is_urgent: bool) -> Path | None:
    """Returns the path of what it has fetched. With `is_urgent`, a start is waiting."""
    if settings.is_vision_off or settings.named_tower or is_offline.get():
        return None
    model = find_model(settings)
    origin = find_origin(settings, model)
    if not origin:
        return None
    note = TowerNote(origin, settings.cache_dir)
    is_too_soon = is_urgent and time.time() < note.retry_at <= time.time() + RETRY_SECONDS
    if is_too_soon or not _may_lack_files(model, origin):
        return None

    began = time.monotonic()
    try:
        with in_a_hurry() if is_urgent else nullcontext():
            tower = _tower_on_hub(model, origin, settings)
            note.file = tower.path.name if tower else ""
            path = tower.fetch_tower() if tower else None
    except CheckpointError as error:
        is_cheap = isinstance(error, NoAnswerError) and time.monotonic() - began < CHEAP_TRY_SECONDS
        note.save(str(error), retry_at=0 if is_cheap else time.time() + RETRY_SECONDS)
        return None
    is_done = path and not _may_lack_files(model, origin)
    note.save("", retry_at=0 if is_done else time.time() + RETRY_SECONDS)
    return path


def _may_lack_files(model: Location, origin: Origin) -> bool:
    """Earlier releases kept no listing, so only the hub can tell what their downloads lack."""
    with suppress(OSError, CheckpointError):  # The load reports a damaged model.
        listed = listed_names(origin.folder)
        if model.path.is_dir():
            wanted = [name for name in PROCESSOR_FILES if name in listed or not listed]
            is_unsure = bool(wanted) and not any((model.path / name).exists() for name in wanted)
        else:
            is_unsure = not listed and not towers_of(model, origin)
        return bool(is_unsure or lacking_files(model, origin)) and may_have_tower(model.path)
    return False


def _tower_on_hub(model: Location, origin: Origin, settings: Settings) -> Location | None:
    if origin.folder.exists() and not os.access(origin.folder, os.W_OK):
        raise CheckpointError(f"{origin.folder} is read-only")
    remote = origin.on_hub(model, settings.models)
    return judge_tower(towers_of(remote), model, settings) if remote else None
