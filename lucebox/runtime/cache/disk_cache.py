"""Saves the prefix cache to disk, and loads from there what a prompt needs.

The engine's thread only copies between pages and host memory, a little at a time. The I/O threads
do all that touches a file. So a load or a save is a generator, which the engine's thread resumes
between steps, and which yields the I/O that it is waiting for.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future, wait
from functools import partial
from typing import Any, NamedTuple, TypeVar

from lucebox.engine import CacheUnit, Sequence, pages_for
from lucebox.runtime.cache.disk_index import CacheFile, cache_file, find_prefix
from lucebox.runtime.cache.disk_store import DiskStore, link
from lucebox.runtime.cache.manager import KVCacheManager, PrefixMatch
from lucebox.runtime.cache.radix_tree import TOKEN_ID_BYTES, RadixNode, StateCheckpoint
from lucebox.runtime.stats import DiskCacheStats

MAX_QUEUED_SAVES = 256  # on an engine that is never idle, the oldest are given up
LOADED_PRIORITY = 0  # the request that a page was loaded for gives it its real priority

# Copying into pages runs at about 1 GB/s, and holds up the next step. Between long steps, a load
# takes larger pieces, so that it gets about a fifth of the time.
LEAST_LOAD_BYTES = 32 << 20
MOST_LOAD_BYTES = 256 << 20
LOAD_BYTES_PER_SECOND = 200 << 20  # of the step that the last piece waited out

T = TypeVar("T")
Steps = Generator[Future[Any], None, None]

log = logging.getLogger(__name__)


class Transfer:
    """A load or a save in progress. A fault ends it early, which costs only a miss."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._awaited: Future[Any] | None = None

    @property
    def is_ready(self) -> bool:
        return self._awaited is None or self._awaited.done()

    def advance(self, timeout: float = 0) -> bool:
        """Goes on as far as its next I/O if the last is done, and returns whether it has ended."""
        if timeout and self._awaited:
            wait([self._awaited], timeout)
        if not self.is_ready:
            return False
        try:
            self._awaited = next(self._steps, None)
        except Exception:
            log.exception("the disk cache failed")
            self._awaited = None
        return self._awaited is None


class DiskLoad(Transfer):
    """Holds the nodes that it has reached in the tree until it is closed."""

    def __init__(self, steps: Steps, kv_cache: KVCacheManager, pinned: list[RadixNode]) -> None:
        super().__init__(steps)
        self._kv_cache = kv_cache
        self._pinned = pinned

    def missing_pages(self, sequence: Sequence) -> int:
        """Returns the pages that the sequence will need beyond those that are held for it."""
        return pages_for(len(sequence.tokens)) - len(self._pinned)

    def close(self) -> None:
        self._steps.close()
        while self._pinned:
            self._kv_cache.tree.unpin(self._pinned.pop())


class _Saveable(NamedTuple):
    file: CacheFile
    source: RadixNode | StateCheckpoint


class _Piece(NamedTuple):
    contents: list[bytes | None]  # None stands for a file that is gone or damaged
    read_at: float  # by time.monotonic


class DiskCache:
    def __init__(
        self,
        kv_cache: KVCacheManager,
        store: DiskStore,
        reader: Executor,
        writer: Executor,
        wakeup: threading.Event,
    ) -> None:
        """`wakeup` is set whenever a transfer can go on.

        Reads have a thread of their own, because a write may wait for another daemon's lock.
        """
        self._kv_cache = kv_cache
        self._store = store
        self._reader = reader
        self._writer = writer
        self._wakeup = wakeup
        self._saves: deque[Transfer] = deque(maxlen=MAX_QUEUED_SAVES)
        self._hits = 0

    @property
    def has_saves(self) -> bool:
        return bool(self._saves)

    def stats(self) -> DiskCacheStats:
        return DiskCacheStats(self._store.budget, self._store.size, self._store.count, self._hits)

    def load(self, tokens: bytes, in_memory: PrefixMatch) -> DiskLoad:
        """Starts to load into the tree whatever takes these tokens further than it does."""
        pinned = in_memory.full_nodes
        for node in pinned:
            self._kv_cache.tree.pin(node)
        load = DiskLoad(self._load(tokens, in_memory.cached_len, pinned), self._kv_cache, pinned)
        load.advance()
        return load

    def save(self, last: RadixNode, overwrite: bool = False) -> None:
        """Queues the sequence that ends in this node. `overwrite` replaces files that are there."""
        self._saves.append(Transfer(self._save(last, overwrite)))

    def advance_saves(self) -> bool:
        """Copies out one page or checkpoint, and returns False if no save was ready to go on."""
        if not self._saves or not self._saves[0].is_ready:
            return False
        if self._saves[0].advance():
            self._saves.popleft()
            self._kv_cache.trim()  # not before, or the disk would get only what memory keeps
        return True

    def _submit(self, thread: Executor, work: Callable[[], T]) -> Future[T]:
        future = thread.submit(work)
        future.add_done_callback(lambda _: self._wakeup.set())
        return future

    def _load(self, tokens: bytes, cached_len: int, pinned: list[RadixNode]) -> Steps:
        needs_checkpoint = self._kv_cache.slots is not None
        finding = self._submit(
            self._reader, partial(find_prefix, self._store, tokens, len(pinned), needs_checkpoint)
        )
        yield finding
        stored = finding.result()
        if stored.length <= cached_len:
            return

        files = deque(stored.files)
        piece_bytes = LEAST_LOAD_BYTES
        is_hit = False
        while self._skip_cached(files, pinned):
            reading = self._submit(
                self._reader, partial(self._read_piece, list(files), piece_bytes)
            )
            yield reading
            piece = reading.result()
            earned_bytes = int((time.monotonic() - piece.read_at) * LOAD_BYTES_PER_SECOND)
            piece_bytes = min(MOST_LOAD_BYTES, max(LEAST_LOAD_BYTES, earned_bytes))
            for data in piece.contents:
                if data is None or not self._place(files.popleft(), data, stored.length, pinned):
                    return
                if not is_hit:
                    is_hit = True
                    self._hits += 1

    def _skip_cached(self, files: deque[CacheFile], pinned: list[RadixNode]) -> bool:
        """Passes over the pages that the tree has already, and returns whether files are left."""
        tree = self._kv_cache.tree
        while files and files[0].unit is CacheUnit.PAGE:
            parent = pinned[-1] if pinned else tree.root
            node = parent.child_holding(files[0].tokens)
            if not node:
                break
            files.popleft()
            tree.pin(node)
            pinned.append(node)
        return bool(files)

    def _read_piece(self, files: list[CacheFile], piece_bytes: int) -> _Piece:
        """Runs on the reader's thread."""
        contents: list[bytes | None] = []
        size = 0
        for file in files:
            data = self._store.read(file.name)
            contents.append(data)
            size += len(data or b"")
            if data is None or size >= piece_bytes:
                break
        return _Piece(contents, time.monotonic())

    def _place(self, file: CacheFile, data: bytes, length: int, pinned: list[RadixNode]) -> bool:
        """Puts a file's bytes in the tree after `pinned`, and returns False if there is no room."""
        kv_cache = self._kv_cache
        parent = pinned[-1] if pinned else kv_cache.tree.root
        if file.unit is CacheUnit.SLOT:
            if length not in parent.checkpoints:
                if not kv_cache.available_slots:
                    return False
                slot = kv_cache.allocate_filled(CacheUnit.SLOT, data)
                kv_cache.add_checkpoint(parent, length, slot, LOADED_PRIORITY)
            return True

        node = parent.child_holding(file.tokens)
        if not node:
            if not kv_cache.available_pages:
                return False
            page = kv_cache.allocate_filled(CacheUnit.PAGE, data)
            node = kv_cache.add_node(parent, file.tokens, page, LOADED_PRIORITY)
        kv_cache.tree.pin(node)
        pinned.append(node)
        return True

    def _save(self, last: RadixNode, overwrite: bool) -> Steps:
        saveables = self._saveables(last)
        names = [saveable.file.name for saveable in saveables]
        touching = self._submit(self._writer, partial(self._touch, names))
        yield touching
        missing = set(names) if overwrite else touching.result()
        for file, source in saveables:
            if file.name in missing and (data := self._copy_out(source)) is not None:
                missing.remove(file.name)
                writing = self._submit(self._writer, partial(self._store.write, file.name, data))
                yield writing
                writing.result()
        # The new files must not count as more recent than the pages that lead to them.
        yield self._submit(self._writer, partial(self._touch, names))

    def _saveables(self, last: RadixNode) -> list[_Saveable]:
        """Lists the last page first, so that the disk evicts a sequence from its end."""
        saveables = []
        key = self._store.root_key
        for node in last.path():
            saveables.append(_Saveable(cache_file(key, node.tokens, CacheUnit.PAGE), node))
            for checkpoint in node.checkpoints.values():
                # A later prompt may part from this page right after the checkpoint.
                tokens = node.tokens[: (checkpoint.position - node.start) * TOKEN_ID_BYTES]
                saveables.append(_Saveable(cache_file(key, tokens, CacheUnit.PAGE), node))
                saveables.append(_Saveable(cache_file(key, tokens, CacheUnit.SLOT), checkpoint))
            key = link(key, node.tokens)
        return saveables[::-1]

    def _copy_out(self, source: RadixNode | StateCheckpoint) -> bytearray | None:
        """Returns None if it has been evicted since the save was queued."""
        tree = self._kv_cache.tree
        if isinstance(source, StateCheckpoint):
            is_cached = source in tree.checkpoints
            return self._kv_cache.read(CacheUnit.SLOT, source.slot) if is_cached else None
        # A longer page may have taken its place.
        node = source.parent.child_holding(source.tokens) if source.parent else None
        return self._kv_cache.read(CacheUnit.PAGE, node.page) if node else None

    def _touch(self, names: list[str]) -> set[str]:
        """Runs on the writer's thread. Marks the files as used, and returns the missing."""
        return {name for name in names if not self._store.touch(name)}
