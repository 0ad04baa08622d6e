"""Tells whether the files that a result was made from have changed, by one `stat` for each."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SECOND_NS = 1_000_000_000
# A file's time has steps, so a second change within one step would not show.
FINE_STEP_NS = 20_000_000
COARSE_STEP_NS = 2 * SECOND_NS
MAX_DEPTH = 6  # This reaches draft/owner/name/quant, and bounds a link to a whole disk.
START_BYTES = 4096
WRITE_GAP_SECONDS = 0.1  # A copy or a download writes more often than this.

Walk = Iterator[tuple[Path, list[str]]]  # each folder, with its files' names


class Stamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int


class Watch:
    """Add each path before it is read. A folder changes when it gains or loses an entry."""

    def __init__(self) -> None:
        self.stamps: dict[str, Stamp | None] = {}
        self.n_walked = 0  # files and folders
        self._starts: dict[Path, bytes] = {}
        self._is_too_fresh = False

    def add(self, *paths: Path) -> None:
        for path in map(str, paths):
            stamp = self.stamps.setdefault(path, _stamp_of(path))
            if stamp and _is_fresh(stamp):
                self._is_too_fresh = True

    def add_start_of(self, file: Path) -> None:
        """Watches only the first bytes, so a file that grows does not count as changed."""
        self._starts.setdefault(file, _start_of(file))

    def has_changed(self) -> bool:
        return (
            self._is_too_fresh
            or any(_stamp_of(path) != stamp for path, stamp in self.stamps.items())
            or any(_start_of(file) != start for file, start in self._starts.items())
        )

    def keeps_changing(self, files: list[Path]) -> bool:
        """Waits a moment to see whether one of these, which have been added, is being written."""
        time.sleep(WRITE_GAP_SECONDS)
        return any(_stamp_of(path) != self.stamps[path] for path in map(str, files))

    def walk(
        self, folder: Path, skips: Callable[[Path], bool] | None = None, depth: int = MAX_DEPTH
    ) -> Walk:
        """Follows links. It leaves out hidden folders, and those that `skips` is true of."""
        self.add(folder)
        try:
            entries = list(os.scandir(folder))
        except OSError:
            return
        self.n_walked += len(entries)
        subfolders = {entry.name for entry in entries if _is_folder(entry)}
        yield folder, sorted({entry.name for entry in entries} - subfolders)
        for name in sorted(subfolders):
            below = folder / name
            is_skipped = name.startswith(".") or (skips and skips(below))
            if depth and not is_skipped and not _leads_back(below):
                yield from self.walk(below, skips, depth - 1)


def _stamp_of(path: str) -> Stamp | None:
    try:
        stat = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _start_of(file: Path) -> bytes:
    with suppress(OSError):
        if file.is_file():  # Reading a pipe would never end.
            with file.open("rb") as opened:
                return opened.read(START_BYTES)
    return b""


def _is_fresh(stamp: Stamp) -> bool:
    step = FINE_STEP_NS if stamp.modified_ns % SECOND_NS else COARSE_STEP_NS
    return abs(time.time_ns() - stamp.modified_ns) < step


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False


def _leads_back(folder: Path) -> bool:
    with suppress(OSError):
        if folder.is_symlink():
            target = folder.resolve()
            return any(above.resolve().is_relative_to(target) for above in folder.parents)
    return False
