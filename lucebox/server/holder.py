"""The routes find the model in a holder, since it is still loading when the first requests come."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from lucebox.errors import RequestError
from lucebox.progress import Cancelled, Progress, Tracker
from lucebox.server.http.errors import StillLoadingError
from lucebox.server.served import ServedModel

HOLD_SECONDS = 2  # A request that is sent right after a warm start is answered, and not refused.
LOADING = Progress("preparing", "Loading the model")  # This shows between the announced tasks.


class ModelHolder:
    """Holds one model, or the progress of its load, or the reason that the load failed."""

    def __init__(self, model: ServedModel | None = None) -> None:
        self.model = model
        self.tracker = Tracker()
        self.is_draining = False  # The daemon is about to stop, though it may still serve.
        self.closing_began = asyncio.Event()
        self._load_error: Exception | None = None
        self._load_ended = asyncio.Event()
        self._closing: Future[None] | None = None

    @property
    def is_loading(self) -> bool:
        return not self.model and not self._load_error

    @property
    def has_failed(self) -> bool:
        """Whether an error has ended the load or the engine."""
        if self.model and not self.model.is_alive:
            return self.model.stopped.exception() is not None
        return self._load_error is not None

    @property
    def progress(self) -> Progress:
        return self.tracker.current or LOADING

    async def load(self, load_model: Callable[[], ServedModel]) -> None:
        """Calls `load_model` in a thread. A failure is kept for `raise_if_failed`."""
        try:
            with self.tracker.tracking():
                self.model = await asyncio.to_thread(load_model)
        except Cancelled:
            pass
        except Exception as error:
            if not self.closing_began.is_set():  # Ctrl-C also ends a compiler that the load runs.
                self._load_error = error
        self._load_ended.set()

    async def get(self) -> ServedModel:
        """Returns the model, or refuses the request if a short wait does not bring it."""
        if self.is_loading:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._load_ended.wait(), HOLD_SECONDS)
        if self.model:
            return self.model
        if self._load_error:
            raise RequestError("the model failed to load: see the server's log", status=503)
        raise StillLoadingError(self.progress)

    def start_closing(self) -> None:
        """Closes the model once, in a thread, so that the loop can send the 503s that this causes.

        The thread is its own, because the loop's pool may be busy with huge prompts. A load
        in progress is cancelled.
        """
        self.closing_began.set()
        self.tracker.cancel()
        if self.model and not self._closing:
            thread = ThreadPoolExecutor(1, "closing")
            self._closing = thread.submit(self.model.close)
            thread.shutdown(wait=False)

    async def close(self) -> None:
        """Waits until the model is closed, and raises if that failed, whoever started it."""
        self.start_closing()
        if self._closing:
            await asyncio.wrap_future(self._closing)

    def raise_if_failed(self) -> None:
        """Raises what ended the load, or what ended the engine. Call it after `close`."""
        if self._load_error:
            raise self._load_error
        if self.model:
            self.model.stopped.result()
