"""The routes find the fleet here, since the default model is loading when requests first come."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from lucebox.errors import RequestError
from lucebox.progress import Cancelled, Progress, Tracker
from lucebox.server.fleet.fleet import Fleet
from lucebox.server.fleet.holder import LOADING
from lucebox.server.http.errors import StillLoadingError
from lucebox.server.served import ServedModel
from lucebox.settings import Settings

HOLD_SECONDS = 2  # A request that is sent right after a warm start is answered, and not refused.

FirstLoad = Callable[[], tuple[Settings, ServedModel]]


class Startup:
    """Holds the fleet, or the progress of its first load, or the reason that this failed."""

    def __init__(self, fleet: Fleet | None = None) -> None:
        self.fleet = fleet
        self.tracker = Tracker()
        self.is_draining = False  # The daemon is about to stop, though it may still serve.
        self.closing_began = asyncio.Event()
        self._load_error: Exception | None = None
        self._load_ended = asyncio.Event()

    @property
    def is_loading(self) -> bool:
        return not self.fleet and not self._load_error

    @property
    def failure(self) -> BaseException | None:
        """Returns what has ended the first load, or the default model's engine."""
        return self.fleet.default.crash if self.fleet else self._load_error

    @property
    def progress(self) -> Progress:
        return self.tracker.current or LOADING

    async def load(self, load_first: FirstLoad) -> None:
        """Calls `load_first` in a thread. A failure is kept in `failure`."""
        try:
            with self.tracker.tracking():
                self.fleet = Fleet(*await asyncio.to_thread(load_first))
        except Cancelled:
            pass
        except Exception as error:
            if not self.closing_began.is_set():  # Ctrl-C also ends a compiler that the load runs.
                self._load_error = error
        self._load_ended.set()

    async def get(self) -> Fleet:
        """Returns the fleet, or refuses the request if a short wait does not bring it."""
        if self.is_loading:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._load_ended.wait(), HOLD_SECONDS)
        if self.fleet:
            return self.fleet
        if self._load_error:
            raise RequestError("the model failed to load: see the server's log", status=503)
        raise StillLoadingError(self.progress)

    def start_closing(self) -> None:
        """Cancels the first load, or else closes the models, which fails their requests."""
        self.closing_began.set()
        self.tracker.cancel()
        if self.fleet:
            self.fleet.start_closing()

    async def close(self) -> None:
        """Waits until the models are closed, and raises if that failed, whoever started it."""
        self.start_closing()
        if self.fleet:
            await self.fleet.close()
