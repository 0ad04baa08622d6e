"""Runs a vision tower. A thread of its own prepares pictures, and the engine's thread computes."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from cachetools import LRUCache

from lucebox.errors import EngineError
from lucebox.models.vision import Grid, Tower, Vectors
from lucebox.pictures import Picture
from lucebox.runtime.tasks import EngineTasks
from lucebox.runtime.tower_program import TowerProgram

MAX_HELD_PICTURES = 2  # whose embeddings requests are waiting for, or are reading
# A template that drops earlier thinking has a whole turn prefilled again, with its screenshots.
CACHED_PICTURES = 16  # of the largest size, within the two bounds
LEAST_CACHE_BYTES = 64 << 20
MOST_CACHE_BYTES = 512 << 20

# This is called on the encoder's thread, and gives the tasks whatever must touch the device.
LoadProgram = Callable[[EngineTasks], TowerProgram]


def embedding_bytes(tower: Tower) -> int:
    """Returns the most of the host's memory that embeddings take."""
    return _cache_bytes(tower) + MAX_HELD_PICTURES * _picture_bytes(tower)


@dataclass(eq=False)
class Encoding:
    """One picture's embeddings, which may be still to come."""

    embeddings: Future[Vectors] = field(default_factory=Future)
    is_cancelled: bool = False


class ImageEncoder:
    """Loads the tower for its first picture, and keeps the newest embeddings."""

    def __init__(self, tower: Tower, load: LoadProgram, tasks: EngineTasks) -> None:
        self.encoded_count = 0  # pictures
        self._tower = tower
        self._load = load
        self._tasks = tasks
        self._program: TowerProgram | None = None
        self._thread = ThreadPoolExecutor(1, "images")
        self._cache: LRUCache[bytes, Vectors] = LRUCache(
            _cache_bytes(tower), getsizeof=lambda embeddings: embeddings.nbytes
        )
        self._cache_lock = threading.Lock()

    def start(self, picture: Picture) -> Encoding:
        """Returns at once. Pictures are encoded in turn."""
        encoding = Encoding()
        cached = self._cached(picture)
        if cached is None:
            encoding.embeddings = self._thread.submit(self._encode, picture, encoding)
        else:
            encoding.embeddings.set_result(cached)
        return encoding

    def close(self) -> None:
        """The engine's thread must have ended, which fails the picture in progress."""
        self._thread.shutdown(cancel_futures=True)

    def _cached(self, picture: Picture) -> Vectors | None:
        with self._cache_lock:
            return self._cache.get(picture.digest)

    def _encode(self, picture: Picture, encoding: Encoding) -> Vectors:
        if encoding.is_cancelled:
            raise CancelledError
        if (cached := self._cached(picture)) is not None:
            return cached  # An earlier try was cancelled too late.
        # If this fails, as for lack of memory, the next picture tries again.
        self._program = self._program or self._load(self._tasks)
        run = partial(self._run_pass, self._program, encoding)
        embeddings = self._tower.encode(picture.decode(), run)
        if not np.isfinite(embeddings).all():
            raise EngineError("the vision tower's output is not finite: its weights may be damaged")
        with self._cache_lock:
            self._cache[picture.digest] = embeddings
        self.encoded_count += 1
        return embeddings

    def _run_pass(
        self,
        program: TowerProgram,
        encoding: Encoding,
        pass_index: int,
        grid: Grid,
        inputs: Vectors,
    ) -> Vectors:
        slices = program.slices(pass_index, grid, inputs)
        return self._tasks.run(slices, lambda: encoding.is_cancelled)


def _picture_bytes(tower: Tower) -> int:
    return tower.max_tokens * tower.embedding_width * np.dtype(np.float32).itemsize


def _cache_bytes(tower: Tower) -> int:
    picture = _picture_bytes(tower)
    return max(LEAST_CACHE_BYTES, picture, min(CACHED_PICTURES * picture, MOST_CACHE_BYTES))
