"""The journal through which daemons that share a cache folder learn of each other's changes.

A daemon locks the journal, applies the lines that are new to it, changes the folder, and appends
a line for each change. The folder remains the truth: the journal only saves scanning it. Where the
journal cannot be used, as on a read-only disk, each daemon goes on by itself.
"""

import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

FILE_NAME = "lucebox-journal"
MAX_BYTES = 1 << 20  # A longer journal starts over, and the other daemons then scan the folder.
LOCK_SECONDS = 2  # A daemon that holds the lock for longer may be suspended, and never let go.
LOCK_RETRY_SECONDS = 0.002
GENERATION_BYTES = 16  # The journal begins with a random number, which is new at each start-over.

# Each line brings its own newline in front, so that a torn line cannot spoil the next one.
LINE = re.compile(rb"\n([\w.-]+) (\d+|removed);")


class Change(NamedTuple):
    name: str
    size: int | None  # None means that the file was removed. Otherwise it was written or used.


class DiskJournal:
    """One thread at a time may use a journal, and only inside `locked`."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._path = folder / FILE_NAME
        self._max_bytes = min(max_bytes, MAX_BYTES)
        self._has_timed_out = False
        self._descriptor: int | None = None
        self._generation = b""
        self._offset = 0  # The changes before this byte have been seen.

    @contextmanager
    def locked(self, *, wait: bool) -> Iterator[bool]:
        """Keeps other daemons out, and yields False if one of them has the lock.

        Without the lock, or without a journal, the other methods do nothing.
        """
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        may_change = True
        with ExitStack() as stack:
            with suppress(OSError):
                descriptor = os.open(self._path, flags, 0o600)
                stack.callback(os.close, descriptor)
                may_change = self._lock(descriptor, wait)
                if may_change:
                    self._descriptor = descriptor
            try:
                yield may_change
            finally:
                self._descriptor = None

    def _lock(self, descriptor: int, wait: bool) -> bool:
        """After a timeout, no call waits until one has found the lock free: many may be queued."""
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._has_timed_out = False
                return True
            if not wait or self._has_timed_out:
                return False
            time.sleep(LOCK_RETRY_SECONDS)
            self._has_timed_out = time.monotonic() > deadline

    def read_new(self) -> list[Change] | None:
        """Returns the other daemons' changes since the last call, or None if some were lost."""
        if self._descriptor is None:
            return []
        try:
            generation = os.pread(self._descriptor, GENERATION_BYTES, 0)
            length = os.fstat(self._descriptor).st_size
            if generation != self._generation or length < self._offset:
                self._generation = generation
                self._offset = length
                return None
            lines = os.pread(self._descriptor, length - self._offset, self._offset)
        except OSError:
            return []
        self._offset = length
        return [
            Change(name.decode(), None if size == b"removed" else int(size))
            for name, size in LINE.findall(lines)
        ]

    def append(self, change: Change) -> None:
        """Records a change. The caller has called `read_new` since it took the lock."""
        if self._descriptor is None:
            return
        size = "removed" if change.size is None else change.size
        line = f"\n{change.name} {size};".encode()
        with suppress(OSError):
            if not self._generation or self._offset + len(line) > self._max_bytes:
                self._start_over(self._descriptor)
            self._offset += os.write(self._descriptor, line)

    def _start_over(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 0)
        self._generation = b""
        self._offset = 0
        generation = secrets.token_hex(GENERATION_BYTES // 2).encode()
        self._offset = os.write(descriptor, generation)
        self._generation = generation
