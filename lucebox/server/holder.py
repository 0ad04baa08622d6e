"""Where the routes find the model, which is still loading when the first requests come."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from lucebox.chat.engine import ChatEngine
from lucebox.errors import RequestError
from lucebox.progress import Progress, Tracker

HOLD_SECONDS = 2  # so that a request sent right after a warm start is answered, not refused
LOADING = Progress("preparing", "Loading the model")  # between the tasks that announce themselves


class StillLoadingError(RequestError):
    def __init__(self, progress: Progress) -> None:
        message = f"the model is not ready yet. {progress}"
        super().__init__(message, code="model_loading", status=503)


class ModelHolder:
    """Holds one model, or the progress of its load, or the reason that the load failed."""

    def __init__(self, chat_engine: ChatEngine | None = None) -> None:
        self.chat_engine = chat_engine
        self.tracker = Tracker()
        self._error: Exception | None = None
        self._load_ended = asyncio.Event()

    @property
    def is_loading(self) -> bool:
        return not self.chat_engine and not self._error

    @property
    def progress(self) -> Progress:
        return self.tracker.current or LOADING

    async def load(self, make: Callable[[], ChatEngine]) -> None:
        """Calls `make` off the event loop. A failure is kept for `raise_if_failed`."""
        try:
            with self.tracker.tracking():
                self.chat_engine = await asyncio.to_thread(make)
        except Exception as error:
            self._error = error
        self._load_ended.set()

    async def get(self) -> ChatEngine:
        """Returns the model, or refuses the request if a short wait does not bring it."""
        if self.is_loading:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._load_ended.wait(), HOLD_SECONDS)
        if self.chat_engine:
            return self.chat_engine
        if self._error:
            raise RequestError("the model failed to load: see the server's log", status=503)
        raise StillLoadingError(self.progress)

    async def close(self) -> None:
        """Closes the model in a thread, so that the loop can send the 503s that this causes."""
        if self.chat_engine:
            await asyncio.to_thread(self.chat_engine.close)

    def raise_if_failed(self) -> None:
        """Raises what ended the load, or what ended the engine. Call it after `close`."""
        if self._error:
            raise self._error
        if self.chat_engine:
            self.chat_engine.stopped.result()
