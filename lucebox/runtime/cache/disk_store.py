"""A folder of checksummed files within a byte budget, each named by the tokens that led to it.

A damaged file or a failing disk is only ever a cache miss.
"""

import hashlib
import logging
import os
import re
import threading
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from lucebox.errors import LuceboxError
from lucebox.runtime.cache.disk_budget import BLOCK_BYTES, history_share, journal_share
from lucebox.runtime.cache.disk_journal import Change, DiskJournal

HISTORY_FOLDER = "frontier"  # The token history lies in this folder of the disk cache.
MAGIC = b"lucebox kv 1\n"
CHECKSUM_BYTES = 4
HEADER_BYTES = len(MAGIC) + CHECKSUM_BYTES
FILE_NAME = re.compile(r"[0-9a-f]{32}-\d+-[0-9a-f]{32}\.(page|slot|ids)")

log = logging.getLogger(__name__)


def link(key: str, tokens: bytes) -> str:
    """Returns the key of the prefix that consists of the prefix `key` and then `tokens`."""
    return hashlib.sha256(key.encode() + tokens).hexdigest()[:32]


def file_name(key: str, tokens: bytes, kind: str) -> str:
    """Returns the name of the file for `tokens` where they follow the prefix `key`."""
    return f"{key}-{len(tokens)}-{link(key, tokens)}.{kind.lower()}"


class DiskStore:
    """Several threads may use a store, and several daemons its folder.

    Changes to the folder happen one at a time, under a lock that all daemons share. Lookups and
    reads do not wait for that lock, and a change that cannot get it soon is left out. `size` and
    `count` do no I/O, and so show another daemon's changes only after the next call of a method.
    """

    def __init__(
        self, folder: Path, budget: int, identity: str, *, has_history: bool = True
    ) -> None:
        """`identity` must cover everything that a file's data depends on, except its tokens.

        The budget also covers the journal and, with `has_history`, the token history's folder.
        """
        self.root_key = link(identity, b"")
        self.budget = budget
        self._room = budget - journal_share(budget)  # for this store's own files
        if has_history:
            self._room -= history_share(budget)
        self._folder = folder
        self._journal = DiskJournal(folder, journal_share(budget) or BLOCK_BYTES)
        self._change_lock = threading.Lock()
        self._has_warned = False
        try:
            _make_private_folder(folder)
            with self._journal.locked(wait=True) as may_change:
                self._journal.read_new()  # The scan covers all that has happened so far.
                self._index = _scan(folder)
                if may_change:
                    self._make_room(0)
        except OSError as error:
            raise LuceboxError(f"cannot use {folder} as a KV cache: {error.strerror}") from None

    @classmethod
    def for_history(cls, cache_folder: Path, cache_budget: int, identity: str) -> Self:
        """Returns the store of the token history, which has a share of the cache's budget."""
        folder = cache_folder / HISTORY_FOLDER
        return cls(folder, history_share(cache_budget), identity, has_history=False)

    @property
    def size(self) -> int:
        return self._index.size

    @property
    def count(self) -> int:
        return self._index.count

    def longest(self, key: str, tokens: bytes, kind: str) -> bytes:
        """Returns the longest start of `tokens` that has a file after the prefix `key`."""
        self._catch_up_without_waiting()
        for length in self._index.lengths_after(key):
            start = tokens[:length]
            if self._index.size_of(file_name(key, start, kind)) is not None:
                return start
        return b""

    def read(self, name: str) -> bytes | None:
        """Returns a file's data, or None if the file is missing or damaged."""
        self._catch_up_without_waiting()
        size = self._index.size_of(name)
        if size is None:
            return None
        data = _read_checked(self._folder / name, size)
        if data is None:
            with self._changing() as may_change:
                if may_change:
                    self._remove(name)
        return data

    def touch(self, name: str) -> bool:
        """Marks a file as the most recently used, and returns whether it exists."""
        with self._changing() as may_change:
            size = self._index.size_of(name)
            if size is None or not may_change:
                return size is not None
            try:
                os.utime(self._folder / name)
            except OSError:
                self._remove(name)
                return False
            self._record(Change(name, size))
            return True

    def write(self, name: str, data: bytes | bytearray) -> None:
        """Writes a file in place. No rename is needed, since a torn file fails its checksum."""
        size = HEADER_BYTES + len(data)
        if size > self._room:
            return
        header = _header(name, data)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with self._changing() as may_change:
            if not may_change:
                return
            self._remove(name)
            self._make_room(size)
            # This comes first, so that the others count the file if this daemon is killed midway.
            self._journal.append(Change(name, size))
            try:
                with os.fdopen(os.open(self._folder / name, flags, 0o600), "wb") as file:
                    file.writelines((header, data))
            except OSError as error:
                self._remove(name)
                self._journal.append(Change(name, None))
                self._warn_once(error)
            else:
                self._index.apply(Change(name, size))

    @contextmanager
    def _changing(self) -> Iterator[bool]:
        """Excludes other threads and daemons from changes, and yields whether that succeeded."""
        with self._change_lock, self._journal.locked(wait=True) as may_change:
            self._catch_up()
            yield may_change

    def _catch_up_without_waiting(self) -> None:
        if not self._change_lock.acquire(blocking=False):
            return  # The thread that holds the lock catches up.
        try:
            with self._journal.locked(wait=False):
                self._catch_up()
        finally:
            self._change_lock.release()

    def _catch_up(self) -> None:
        changes = self._journal.read_new()
        if changes is None:
            with suppress(OSError):
                self._index = _scan(self._folder)
            return
        for change in changes:
            if FILE_NAME.fullmatch(change.name):
                self._index.apply(change)

    def _record(self, change: Change) -> None:
        self._index.apply(change)
        self._journal.append(change)

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).unlink()
        if self._index.size_of(name) is not None:
            self._record(Change(name, None))

    def _make_room(self, size: int) -> None:
        while self.size + size > self._room:
            self._remove(self._index.least_recently_used())

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            log.warning("cannot write to the KV cache in %s: %s", self._folder, error.strerror)
        self._has_warned = True


class _Index:
    """The index lists a folder's files in memory. Its lock is never held during I/O."""

    def __init__(self) -> None:
        self.size = 0
        self.count = 0
        self._sizes: OrderedDict[str, int] = OrderedDict()  # The least recently used is first.
        # For each prefix's key, this counts the files that follow it by their tokens' length.
        self._lengths: dict[str, Counter[int]] = {}
        self._lock = threading.Lock()

    def size_of(self, name: str) -> int | None:
        with self._lock:
            return self._sizes.get(name)

    def lengths_after(self, key: str) -> list[int]:
        """Returns the lengths that files have after the prefix `key`, longest first."""
        with self._lock:
            return sorted(self._lengths.get(key, ()), reverse=True)

    def least_recently_used(self) -> str:
        with self._lock:
            return next(iter(self._sizes))

    def apply(self, change: Change) -> None:
        key, length, _ = change.name.split("-")
        with self._lock:
            lengths = self._lengths.pop(key, Counter())
            old_size = self._sizes.pop(change.name, None)
            if old_size is not None:
                lengths -= Counter([int(length)])  # This also drops a count that reaches zero.
            if change.size is not None:
                lengths[int(length)] += 1
                self._sizes[change.name] = change.size
            if lengths:
                self._lengths[key] = lengths
            self.size += (change.size or 0) - (old_size or 0)
            self.count = len(self._sizes)


def _make_private_folder(folder: Path) -> None:
    """Creates a folder and its parents. `parents=True` would give those the default mode."""
    if not folder.parent.exists():
        _make_private_folder(folder.parent)
    folder.mkdir(0o700, exist_ok=True)


def _scan(folder: Path) -> _Index:
    stats: dict[str, os.stat_result] = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if FILE_NAME.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    stats[entry.name] = entry.stat()
    index = _Index()
    for name in sorted(stats, key=lambda name: stats[name].st_mtime_ns):
        index.apply(Change(name, stats[name].st_size))
    return index


def _read_checked(path: Path, size: int) -> bytes | None:
    """Returns a file's data if the file belongs to this user and its checksum is right."""
    with suppress(OSError), path.open("rb") as file:
        header = file.read(HEADER_BYTES)
        data = file.read(size)
        is_ours = os.fstat(file.fileno()).st_uid == os.getuid()
        if is_ours and header == _header(path.name, data):
            return data
    return None


def _header(name: str, data: bytes | bytearray) -> bytes:
    checksum = zlib.crc32(data, zlib.crc32(name.encode()))
    return MAGIC + checksum.to_bytes(CHECKSUM_BYTES, "little")
