"""A model that is being served: its weights and program, its scheduler, and their threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Self

from lucebox.errors import LuceboxError, RequestError
from lucebox.loader.identity import identity_of
from lucebox.loader.memory_use import limit_growth, memory_use
from lucebox.loader.model import Model, load_model
from lucebox.loader.sharing import MemoryUse, Sharing
from lucebox.loader.use_counts import SAVE_SECONDS
from lucebox.runtime.cache.disk_cache import DiskCache
from lucebox.runtime.cache.disk_store import DiskStore
from lucebox.runtime.cache.manager import KVCacheManager
from lucebox.runtime.engine_thread import EngineThread
from lucebox.runtime.image_encoder import ImageEncoder
from lucebox.runtime.image_feed import ImageFeed
from lucebox.runtime.scheduler import Scheduler
from lucebox.runtime.speculation.speculator import Speculator
from lucebox.runtime.tasks import EngineTasks
from lucebox.settings import Settings

COMPRESSION_THREADS = 8  # they mostly wait for the engine's thread


class ModelInstance:
    """Owns the model that it is given. `close` ends its threads and gives all its memory back."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings = settings.model_copy(update={"chunk": model.plan.chunk})
        # These are closed last to first, so each part outlives those that use it.
        with ExitStack() as parts:
            parts.callback(model.close)
            # What the disk cache's files depend on, besides their tokens.
            self.identity = identity_of(model) if settings.kv_cache_dir else ""
            self.disk_writer = parts.enter_context(ThreadPoolExecutor(1, "disk writer"))
            self._disk_reader = parts.enter_context(ThreadPoolExecutor(1, "disk reader"))
            # The server's own threads are not used for this, because every request needs them.
            self.compression_threads = parts.enter_context(
                ThreadPoolExecutor(COMPRESSION_THREADS, "compression")
            )
            wakeup = threading.Event()
            tasks = EngineTasks(wakeup)
            self.image_encoder = None
            image_feed = None
            if vision := model.vision:
                self.image_encoder = ImageEncoder(vision.tower, vision.loader.load, tasks)
                parts.callback(self.image_encoder.close)
                parts.callback(vision.loader.cancel)
                image_feed = ImageFeed(self.image_encoder, vision.row_token, settings.chunk, wakeup)
            self.scheduler = self._make_scheduler(image_feed, wakeup)
            use_counts = model.use_counts(settings)
            if use_counts:
                parts.callback(use_counts.save, self.disk_writer)
            self.engine = EngineThread(self.scheduler, tasks, wakeup, model.require_healthy)
            parts.callback(self.engine.close)
            if use_counts:
                self.engine.tasks.repeat(partial(use_counts.save, self.disk_writer), SAVE_SECONDS)
            self._parts = parts.pop_all()
        self._closing = threading.Lock()

    @classmethod
    def load(cls, settings: Settings, sharing: Sharing | None = None) -> Self:
        return cls(load_model(settings, sharing), settings)

    @property
    def memory_use(self) -> MemoryUse:
        return memory_use(self.model, self.scheduler.kv_cache)

    def limit_growth(self, size: int | None) -> None:
        """Lets the KV cache take only so much more RAM than it was promised, or else all it may."""
        with suppress(RequestError):  # It is closing.
            self.engine.tasks.call(partial(self._limit_growth, size))

    def _limit_growth(self, size: int | None) -> None:
        limit_growth(self.model.plan, self.scheduler.kv_cache, size)
        self.scheduler.publish_stats()

    def close(self) -> None:
        """Fails the requests in flight with a 503. Any thread but its own may call it."""
        with self._closing:
            self._parts.close()

    def _make_scheduler(self, image_feed: ImageFeed | None, wakeup: threading.Event) -> Scheduler:
        model = self.model
        settings = self.settings
        kv_cache = KVCacheManager(model.program, model.plan.prefix_budget)

        disk_cache = None
        if settings.kv_cache_dir:
            if not kv_cache.is_enabled:
                raise LuceboxError("--kv-cache-dir needs a --prefix-cache-budget above 0")
            store = DiskStore(settings.kv_cache_dir, settings.kv_cache_budget, self.identity)
            disk_cache = DiskCache(kv_cache, store, self._disk_reader, self.disk_writer, wakeup)

        speculator = None
        if settings.speculation == "auto":
            is_lazy = settings.draft_residency == "request-scoped"
            speculator = Speculator(
                model.program,
                kv_cache,
                settings,
                model.config.vocab_size,
                model.draft_model,
                model.draft_weights if is_lazy else None,
            )
        return Scheduler(
            model.program, kv_cache, disk_cache, speculator, settings.chunk, image_feed
        )
