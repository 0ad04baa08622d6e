"""One model's place in the fleet, whether or not it is loaded."""

import asyncio
import copy
import logging
import math
import threading
import time
from typing import Literal

from lucebox.checkpoint.names import loosely
from lucebox.errors import RequestError
from lucebox.inventory.inventory import Entry
from lucebox.progress import Progress, Tracker
from lucebox.runtime.stats import NO_STATS, SchedulerStats
from lucebox.server.served import ServedModel

KEEP_ALIVE_SECONDS = 300
LOADING = Progress("preparing", "Loading the model")  # This shows between the announced tasks.
WAITING = Progress("waiting", "Waiting for another model to finish its requests")

Status = Literal["loaded", "loading", "unloaded"]
Waiter = asyncio.Future[ServedModel]

log = logging.getLogger(__name__)


class ModelHolder:
    """Counts the requests that use the model. Off the event loop, only read or `try_enter`."""

    def __init__(self, entry: Entry, context: int, *, is_default: bool = False) -> None:
        self.entry = entry
        self.context = context  # Beside others it asks for no more. Agents know the default's.
        self.is_default = is_default
        self.model: ServedModel | None = None
        self.users = 0
        self.waiters: list[Waiter] = []
        self.tracker: Tracker | None = None  # from the first waiter until the load ends
        self.in_the_way: set[ModelHolder] = set()  # That load has found these busy.
        self.awaited_by: set[ModelHolder] = set()  # These need its room, so it takes no request.
        self.has_given_way = False  # Only the default does so, and then comes back by itself.
        self.asked_keep_alive: float | None = None  # by the last request that named one
        self.last_used = time.monotonic()
        self.expiry: asyncio.TimerHandle | None = None
        self._past_stats = NO_STATS  # of its earlier loads
        self._lock = threading.Lock()  # guards `model` and `users` against `try_enter`

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def status(self) -> Status:
        if self.model:
            return "loaded"
        return "loading" if self.tracker else "unloaded"

    @property
    def is_wanted(self) -> bool:
        return bool(self.waiters) or self.has_given_way

    @property
    def is_blocked(self) -> bool:
        return any(other.users for other in list(self.in_the_way))

    @property
    def progress(self) -> Progress:
        if self.is_blocked:
            return WAITING
        return (self.tracker and self.tracker.current) or LOADING

    @property
    def stats(self) -> SchedulerStats:
        """The counters go on from load to load, and a request that waits for a load is waiting."""
        stats = self._past_stats._replace(waiting=len(self.waiters))
        return stats.plus(model.stats) if (model := self.model) else stats

    @property
    def crash(self) -> BaseException | None:
        """Returns the error that has ended the model's engine, such as a GPU's fault."""
        model = self.model
        return model.stopped.exception() if model and not model.is_alive else None

    @property
    def keep_alive(self) -> float:
        """Returns the seconds that the model may be idle, which are infinite if it stays."""
        if self.crash:
            return math.inf if self.is_default else 0
        seconds = self.asked_keep_alive
        if seconds is None:
            seconds = self.entry.settings.keep_alive
        if seconds is None:
            return math.inf if self.is_default else KEEP_ALIVE_SECONDS
        return math.inf if seconds < 0 else seconds

    @property
    def seconds_left(self) -> float:
        """Returns how long the model stays if no further request comes."""
        idle_seconds = 0 if self.users else time.monotonic() - self.last_used
        return max(0, self.keep_alive - idle_seconds)

    @property
    def is_open(self) -> bool:
        # The default model's crash ends the daemon, so nothing waits for it to be loaded again.
        is_spent = self.crash and not self.is_default
        return bool(self.model) and not self.awaited_by and not is_spent

    def is_serving_as(self, name: str) -> bool:
        """The name that its replies carry may differ by now from the one that is listed."""
        model = self.model
        return model is not None and loosely(name) in (loosely(self.name), loosely(model.name))

    def try_enter(self) -> ServedModel | None:
        """Returns the model, which stays loaded until `leave`, or None if the caller must wait."""
        with self._lock:
            if not self.is_open:
                return None
            self.users += 1
            return self.model

    def leave(self) -> None:
        with self._lock:
            self.users -= 1
        self.last_used = time.monotonic()

    def receive(self, model: ServedModel) -> None:
        """The waiters are served even if another load wants the room, or none might ever be."""
        self.model = model
        self.has_given_way = False
        self.last_used = time.monotonic()
        self.admit_waiters()

    def admit_waiters(self) -> None:
        """They count as users from now on, so the model cannot give way before it serves them."""
        assert self.model
        with self._lock:
            self.users += len(self.waiters)
        while self.waiters:
            self.waiters.pop(0).set_result(self.model)

    def refuse_waiters(self, error: RequestError) -> None:
        """Each gets a copy, since an error keeps the frames of every request that raises it."""
        while self.waiters:
            self.waiters.pop(0).set_exception(copy.copy(error))

    def fail(self, error: RequestError) -> None:
        """Gives up the load. Only a further request brings another try."""
        if not self.waiters:  # Otherwise the access log shows it.
            log.warning("%s", error)
        self.has_given_way = False
        self.refuse_waiters(error)

    def vacate_if_idle(self) -> bool:
        """Returns whether it has let go of the model, which may then be closed."""
        with self._lock:
            model = self.model
            if self.users or not model:
                return False
            self.model = None
        self.asked_keep_alive = None
        self._past_stats = self._past_stats.plus(model.stats).counters()
        return True
