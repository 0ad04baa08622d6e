"""Keeps the descriptions of stored models, in memory and in cache_dir, until their files change."""

import gc
import threading
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cache
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

import lucebox
from lucebox import machine
from lucebox.checkpoint.locate import offline
from lucebox.checkpoint.location import Location, files_of
from lucebox.checkpoint.watch import Watch
from lucebox.console import muted_warnings
from lucebox.engine.findings import load_finding, save_finding
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.files import short_hash
from lucebox.inventory.describing import DESCRIBED_SETTINGS, describe_stored
from lucebox.inventory.description import Description
from lucebox.loader.find import find_model, find_origin, find_towers
from lucebox.settings import Settings
from lucebox.timeshare import stand_aside

FORMAT = 1
DESCRIPTIONS_FOLDER = "descriptions"  # within cache_dir
INPUT_SUFFIXES = (".json", ".jinja", ".model", ".safetensors")  # of a folder's files

_DESCRIPTION = TypeAdapter(Description)


class _Known(NamedTuple):
    watch: Watch
    fingerprint: str
    outcome: Description | str  # or why the model cannot be loaded


class DescriptionCache:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}
        self._reading = threading.Lock()  # Polls must not pile up on a slow header.

    def get(self, key: Hashable, settings: Settings) -> Description:
        """A key must always come with the same settings."""
        known = self._known.get(key)
        if not known or known.watch.has_changed():
            with offline(), muted_warnings():
                known = self._refreshed(key, settings)
        if isinstance(known.outcome, str):
            raise CheckpointError(known.outcome)
        return known.outcome

    def keep_only(self, keys: Iterable[Hashable]) -> None:
        for key in set(self._known) - set(keys):
            self._known.pop(key, None)

    def _refreshed(self, key: Hashable, settings: Settings) -> _Known:
        location = find_model(settings)
        watch = Watch()
        files = list(_inputs(location, settings, watch))
        watch.add(*files)
        stamps = [(str(file), watch.stamps[str(file)]) for file in files]
        fingerprint = short_hash((_code_version(), stamps))
        stand_aside()
        known = self._known.get(key)
        is_retry = known and isinstance(known.outcome, str) and known.fingerprint != fingerprint
        if known and is_retry and watch.keeps_changing(files):
            return known  # A copy that is under way would only fail again.
        with self._reading:
            known = self._known.get(key)
            if known and known.fingerprint == fingerprint:
                outcome = known.outcome
            else:
                outcome = _load_or_describe(location, settings, fingerprint)
            known = self._known[key] = _Known(watch, fingerprint, outcome)
        return known


def description_files(model: Path, cache_dir: Path) -> list[Path]:
    return list((cache_dir / DESCRIPTIONS_FOLDER).glob(f"{short_hash(realpath(model))}-*.json"))


def _load_or_describe(
    location: Location, settings: Settings, fingerprint: str
) -> Description | str:
    values = [
        (getattr(settings, name), settings.source(name), settings.is_fitted(name))
        for name in DESCRIBED_SETTINGS
    ]
    name = f"{short_hash(realpath(location.path))}-{short_hash((location.name, values))}.json"
    path = settings.cache_dir / DESCRIPTIONS_FOLDER / name
    stored = load_finding(path, FORMAT)
    if stored.get("fingerprint") == fingerprint:
        with suppress(ValidationError):
            return _DESCRIPTION.validate_python(stored.get("description"))
    outcome = _outcome_of(location, settings)
    if isinstance(outcome, Description):
        save_finding(path, FORMAT, {"fingerprint": fingerprint, "description": outcome._asdict()})
    gc.collect(1)  # A graph has cycles, which hold its checkpoint's vocabulary.
    machine.trim_heap()
    return outcome


def _outcome_of(location: Location, settings: Settings) -> Description | str:
    try:
        return describe_stored(location, settings)
    except LuceboxError as error:
        if isinstance(error.__context__, OSError):
            raise  # Such a failure may pass, with no change to the files.
        return str(error)
    except Exception as error:  # One damaged model must not cost the list of all.
        return f"{location.path} cannot be read: {error!r}"


def _inputs(location: Location, settings: Settings, watch: Watch) -> Iterable[Path]:
    """Yields the files that a description is made from, and watches their folders."""
    if origin := find_origin(settings, location):
        watch.add(origin.folder)
    paths = [location.path]
    if not settings.is_vision_off:
        with suppress(CheckpointError):
            paths += [tower.path for tower in find_towers(settings, location)]
    paths += filter(None, [settings.chat_template_file, settings.model_cards_dir])
    for path in dict.fromkeys(paths):
        if path.is_dir():
            for folder, names in watch.walk(path, depth=1):
                yield from (folder / name for name in names if name.endswith(INPUT_SUFFIXES))
        else:
            watch.add(path.parent, path.parent.parent)  # A tower may come to lie in either.
            yield from files_of(path)


@cache
def _code_version() -> str:
    """A checkout's code changes under one version number."""
    stats = [file.stat() for file in sorted(Path(lucebox.__file__).parent.rglob("*.py"))]
    return short_hash((lucebox.__version__, [(stat.st_size, stat.st_mtime) for stat in stats]))
