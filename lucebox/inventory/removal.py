"""Deletes what lucebox keeps for a model, and nothing outside the models folder and cache_dir."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint import ollama
from lucebox.checkpoint.file_names import PARTIAL_SUFFIX
from lucebox.checkpoint.locate import Location, locate, offline
from lucebox.checkpoint.locate_tower import Origin
from lucebox.checkpoint.location import HUB_PREFIX
from lucebox.checkpoint.projector_names import is_projector
from lucebox.checkpoint.stored import Place
from lucebox.console import muted_warnings
from lucebox.errors import LuceboxError
from lucebox.files import locked
from lucebox.inventory.description_cache import description_files
from lucebox.inventory.folder_files import download_folder
from lucebox.inventory.holding_names import unlinked
from lucebox.inventory.holdings import Holding, Role
from lucebox.loader.find import find_draft, find_scorer
from lucebox.loader.last_split import last_split_path
from lucebox.loader.tower_notes import note_path
from lucebox.loader.use_counts import use_counts_path
from lucebox.settings import Settings
from lucebox.settings.per_model import model_tables


class Removal(NamedTuple):
    holding: Holding
    files: list[Path]  # the model's own that go
    converted: list[Path]

    @property
    def removes_model(self) -> bool:
        """Otherwise the model is another program's, or lies behind a link."""
        return self.holding.role is Role.CONVERTED or (
            self.holding.stored.place is Place.MODELS and bool(self.files)
        )


def plan_removals(
    chosen: Sequence[Holding], held: list[Holding], settings: Settings
) -> list[Removal]:
    """What a model that stays also needs is kept, and so is a tower that config.toml names."""
    needed = _needed_by_others(chosen, held, settings)
    named = named_checkpoints(settings).keys() - {unlinked(each.stored.path) for each in chosen}
    needed.update(file for each in chosen for file in each.files if unlinked(file) in named)
    removals = []
    for holding in chosen:
        path = holding.stored.path
        files = [] if holding.stored.place is Place.ELSEWHERE else list(holding.files)
        if path.is_symlink() and path.is_dir() and not any(path in f.parents for f in needed):
            files.append(path)
        files = [file for file in files if file not in needed and _is_ours(file, settings)]
        converted = [file for file in holding.converted if file not in needed]
        needed.update(files, converted)  # so that each is deleted once
        for folder in {file.parent for file in files + converted}:
            if not os.access(folder, os.W_OK):
                raise LuceboxError(f"{holding.name} cannot be removed: {folder} is read-only")
        removals.append(Removal(holding, files, converted))
    return removals


def named_checkpoints(settings: Settings) -> dict[Path, str]:
    """Returns the towers, drafters and scorers that the settings or a table name, with the key."""
    tabled = [settings.model_copy(update=table.values) for table in model_tables(settings).values()]
    finders = {"mmproj": _find_tower_file, "draft": find_draft, "prefill_drafter": find_scorer}
    named = {}
    for each, (key, find) in product([settings, *tabled], finders.items()):
        with suppress(LuceboxError), offline(), muted_warnings():
            if location := find(each):
                named[unlinked(location.path)] = key
    return named


def _find_tower_file(settings: Settings) -> Location | None:
    tower = settings.named_tower or ""
    return locate(tower, settings.models) if is_projector(tower) else None


def _needed_by_others(
    chosen: Sequence[Holding], held: list[Holding], settings: Settings
) -> set[Path]:
    """A link to a model that goes needs nothing any more."""
    paths = [each.stored.path for each in chosen]
    going = {unlinked(path) for path in paths if _is_ours(path, settings)}
    needed: set[Path] = set()
    for other in held:
        stays = other not in chosen and Path(realpath(other.stored.path)) not in going
        if stays and other.role is not Role.CONVERTED:
            needed.update(other.files, other.converted)
    return needed


@contextmanager
def holding_off_writers(removals: Sequence[Removal], settings: Settings) -> Iterator[None]:
    """Refuses what a download or a load is writing, and makes those that start now wait."""
    reasons = {}
    for holding, files, converted in removals:
        for folder in filter(None, (download_folder(file, settings.models) for file in files)):
            reasons[folder] = f"{holding.name} cannot be removed while a download runs in {folder}"
        for file in converted:
            if file.suffix == PARTIAL_SUFFIX:
                reasons[file.parent] = f"{holding.name} cannot be removed while it is quantised"
    with ExitStack() as stack:
        for folder, reason in reasons.items():
            try:
                if folder.is_dir():
                    stack.enter_context(locked(folder, wait=False))
            except BlockingIOError:
                raise LuceboxError(f"{reason}: stop that, or wait for it") from None
            except OSError as error:
                raise LuceboxError(f"cannot open {folder}: {error.strerror}") from None
        yield


def remove(removal: Removal, settings: Settings) -> int:
    """Returns the bytes that were freed."""
    notes = _notes_of(removal.holding, settings) if removal.removes_model else []
    freed = 0
    for file in removal.files + removal.converted:
        try:
            stat = file.lstat()
            file.unlink()
        except FileNotFoundError:
            continue
        except OSError as error:
            raise LuceboxError(f"cannot remove {file}: {error.strerror}") from None
        if stat.st_nlink == 1:  # Otherwise a hard link keeps the bytes.
            freed += stat.st_size
    for note in notes:
        with suppress(OSError):
            note.unlink()
    for file in removal.files:
        with suppress(OSError):  # The first folder that is not empty ends it.
            for folder in file.relative_to(settings.models).parents[:-1]:
                (settings.models / folder).rmdir()
    return freed


def _is_ours(file: Path, settings: Settings) -> bool:
    """No link may lead to it, and other programs' stores may lie within the models folder."""
    models = settings.models
    if models not in file.parents:
        return False
    relative = file.relative_to(models)
    place = unlinked(file)
    is_in_store = any(part.startswith(HUB_PREFIX) for part in place.parts) or any(
        place.is_relative_to(realpath(store / "blobs")) for store in ollama.stores()
    )
    return place == Path(realpath(models), relative) and not is_in_store


def _notes_of(holding: Holding, settings: Settings) -> list[Path]:
    stored = holding.stored
    cache_dir = settings.cache_dir
    notes = description_files(stored.path, cache_dir)
    for path in {stored.path, Path(realpath(stored.path))}:
        notes += [last_split_path(path, settings), use_counts_path(path, cache_dir)]
    if stored.repository:
        folder = settings.models / stored.repository
        origin = Origin(stored.repository, str(stored.path.relative_to(folder)), folder)
        notes.append(note_path(origin, cache_dir))
    return notes
