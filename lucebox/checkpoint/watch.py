"""Tells whether the files that a result was made from have changed, by one `stat` for each."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SECOND_NS = 1_000_000_000
# A file's time has steps, so a second change within one step would not show.
FINE_STEP_NS = 20_000_000
COARSE_STEP_NS = 2 * SECOND_NS
MAX_DEPTH = 6  # This reaches draft/owner/name/quant, and bounds a link to a whole disk.


class Stamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int


class Watch:
    """Add each path before it is read. A folder changes when it gains or loses an entry."""

    def __init__(self) -> None:
        self.stamps: dict[str, Stamp | None] = {}
        self._is_too_fresh = False

    def add(self, *paths: Path) -> None:
        for path in map(str, paths):
            stamp = self.stamps.setdefault(path, _stamp_of(path))
            if stamp and _is_fresh(stamp):
                self._is_too_fresh = True

    def has_changed(self) -> bool:
        if self._is_too_fresh:
            return True
        return any(_stamp_of(path) != stamp for path, stamp in self.stamps.items())

    def walk(self, folder: Path, depth: int = MAX_DEPTH) -> Iterator[tuple[Path, list[str]]]:
        """Yields each folder with its files' names. It follows links, and skips hidden folders."""
        self.add(folder)
        try:
            names = sorted(os.listdir(folder))  # noqa: PTH208
        except OSError:
            return
        subfolders = [name for name in names if os.path.isdir(folder / name)]  # noqa: PTH112
        yield folder, [name for name in names if name not in subfolders]
        for name in subfolders:
            if depth and not name.startswith(".") and not _leads_back(folder / name):
                yield from self.walk(folder / name, depth - 1)


def _stamp_of(path: str) -> Stamp | None:
    try:
        stat = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _is_fresh(stamp: Stamp) -> bool:
    step = FINE_STEP_NS if stamp.modified_ns % SECOND_NS else COARSE_STEP_NS
    return abs(time.time_ns() - stamp.modified_ns) < step


def _leads_back(folder: Path) -> bool:
    with suppress(OSError):
        if folder.is_symlink():
            target = folder.resolve()
            return any(above.resolve().is_relative_to(target) for above in folder.parents)
    return False
