"""Deletes what lucebox keeps for a model, and nothing outside the models folder and cache_dir."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint import ollama
from lucebox.checkpoint.file_names import PARTIAL_SUFFIX
from lucebox.checkpoint.locate_tower import Origin
from lucebox.checkpoint.location import HUB_PREFIX, hub_cache
from lucebox.checkpoint.stored import Place
from lucebox.errors import LuceboxError
from lucebox.files import locked, short_hash
from lucebox.inventory.description_cache import description_files
from lucebox.inventory.folder_files import download_folder
from lucebox.inventory.holding_names import unlinked
from lucebox.inventory.holdings import Holding, Role
from lucebox.loader.last_split import SPLITS_FOLDER
from lucebox.loader.tower_notes import note_path
from lucebox.loader.use_counts import USE_COUNTS_FOLDER
from lucebox.settings import Settings

MAX_NAMED_FILES = 3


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
    """What a model that stays also needs is kept."""
    needed = _needed_by_others(chosen, held, settings)
    removals = []
    for holding in chosen:
        path = holding.stored.path
        files = [] if holding.stored.place is Place.ELSEWHERE else list(holding.files)
        if path.is_symlink() and path.is_dir() and not any(path in f.parents for f in needed):
            files.append(path)
        files = [file for file in files if file not in needed and _is_ours(file, settings)]
        converted = [file for file in holding.converted if file not in needed]
        needed.update(files, converted)  # so that each is deleted once
        removals.append(Removal(holding, files, converted))
    return removals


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
            size = file.lstat().st_size
            file.unlink()
        except FileNotFoundError:
            continue
        except OSError as error:
            raise LuceboxError(f"cannot remove {file}: {error.strerror}") from None
        freed += size
    for note in notes:
        with suppress(OSError):
            note.unlink()
    for file in removal.files:
        with suppress(OSError):  # The first folder that is not empty ends it.
            for folder in file.relative_to(settings.models).parents[:-1]:
                (settings.models / folder).rmdir()
    return freed


def remainder_of(holding: Holding) -> str:
    """Says how to remove the files that are not lucebox's. Call it before `remove`."""
    stored = holding.stored
    if stored.place is Place.OLLAMA:
        return f"It is Ollama's: `ollama rm {shlex.quote(stored.address)}` removes it"
    if stored.place is Place.HUB_CACHE:
        folder = next(each for each in stored.path.parents if each.parent == hub_cache())
        return f"It lies in Hugging Face's cache: delete {folder} to remove it"
    return f"Its files lie outside the models folder: delete {realpath(stored.path)} to remove them"


def strays_of(removal: Removal, held: list[Holding], settings: Settings) -> str | None:
    """Names the files that keep a removed model's folder from going too."""
    path = removal.holding.stored.path
    if removal.holding.stored.place is not Place.MODELS or not removal.files:
        return None
    folder = download_folder(path, settings.models) or path
    others = (file for each in held for file in each.files)
    if not folder.is_dir() or any(folder in file.parents and file.exists() for file in others):
        return None
    names = sorted(each.name for each in folder.iterdir())
    shown = ", ".join(names[:MAX_NAMED_FILES]) + (", ..." if names[MAX_NAMED_FILES:] else "")
    return f"{folder} stays, with files that lucebox does not use: {shown}"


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
    for path in {str(stored.path), realpath(stored.path)}:
        split = short_hash((path, str(settings.kv_cache_dir)))
        notes.append(cache_dir / SPLITS_FOLDER / f"split-{split}.json")
        notes.append(cache_dir / USE_COUNTS_FOLDER / f"counts-{short_hash(path)}.json")
    if stored.repository:
        folder = settings.models / stored.repository
        origin = Origin(stored.repository, str(stored.path.relative_to(folder)), folder)
        notes.append(note_path(origin, cache_dir))
    return notes
