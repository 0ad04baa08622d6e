"""Loads models as requests name them, and unloads idle ones after a while or to make room."""

import asyncio
import logging
import math
from collections.abc import Coroutine, Hashable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial, reduce

from lucebox.inventory.inventory import Entry, Inventory
from lucebox.loader.plan import AGENT_CONTEXT
from lucebox.loader.sharing import Conversion
from lucebox.progress import Cancelled, Tracker
from lucebox.runtime.stats import SchedulerStats
from lucebox.runtime.tasks import stopping_error
from lucebox.server.fleet.holder import ModelHolder, Waiter
from lucebox.server.fleet.loading import LoadHistory, internal_error
from lucebox.server.fleet.room import Room
from lucebox.server.served import ServedModel
from lucebox.settings import Settings

MAX_NAME_CHARACTERS = 4096  # No model has a longer name, so the search for one is spared.
UNWIND_SECONDS = 1  # An interrupted load gets this long to delete what it began.

log = logging.getLogger(__name__)


class Fleet:
    """Only `find`, `holder_for`, `holders` and `loaded` may be used off the event loop."""

    def __init__(self, settings: Settings, first: ServedModel) -> None:
        """`first` is the default model, as `settings` have loaded it."""
        self.inventory = Inventory(settings, first.name, first.model.checkpoint.path)
        self.default = ModelHolder(self.inventory.default, first.model.context, is_default=True)
        self.default_crashed = asyncio.Event()
        self._holders: dict[Hashable, ModelHolder] = {self.default.entry.key: self.default}
        self._room = Room(settings.max_models, self._note_arrival, self._note_departure)
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._room.adopt(self.default, first)

    @property
    def holders(self) -> list[ModelHolder]:
        """These are the default, and each model that has been named or listed since the start."""
        return list(self._holders.values())

    @property
    def loaded(self) -> list[ModelHolder]:
        return [holder for holder in self.holders if holder.model]

    @property
    def stats(self) -> SchedulerStats:
        return reduce(SchedulerStats.plus, (holder.stats for holder in self.holders))

    def find(self, name: str) -> ModelHolder | None:
        """Returns None for an unknown name. It may read the disk."""
        if not 0 < len(name) <= MAX_NAME_CHARACTERS:
            return None
        if entry := self.inventory.find(name):
            return self.holder_for(entry)
        # A model's files may have been removed or changed since it was loaded.
        return next((holder for holder in self.loaded if holder.is_serving_as(name)), None)

    def holder_for(self, entry: Entry) -> ModelHolder:
        holder = self._holders.get(entry.key)
        holder = holder or self._holders.setdefault(entry.key, ModelHolder(entry, AGENT_CONTEXT))
        holder.entry = entry
        return holder

    def enqueue(self, holder: ModelHolder) -> Waiter:
        """Returns the future of the model. The caller must `dequeue` it, or else `release`."""
        if self._room.is_closing:
            raise stopping_error()
        waiter = Waiter()
        holder.waiters.append(waiter)
        self._advance(holder)
        return waiter

    def dequeue(self, holder: ModelHolder, waiter: Waiter) -> None:
        holder.waiters.remove(waiter)
        if not holder.waiters:
            self._stop_waiting(holder)
        self._advance(holder)

    def release(self, holder: ModelHolder) -> None:
        holder.leave()
        self._advance(holder)

    async def unload(self, holder: ModelHolder) -> None:
        """Returns once an idle model is closed. A busy one goes when its requests have ended."""
        holder.has_given_way = False
        if holder.status != "unloaded":
            holder.asked_keep_alive = 0
        await asyncio.shield(self._spawn(self._expire(holder)))
        await self._room.wait_for_departure(holder)

    def start_closing(self) -> None:
        """Closes every model once, and cancels the loads. Their requests get a 503."""
        self._room.start_closing()
        for holder in self.holders:
            holder.refuse_waiters(stopping_error())
            if holder.tracker:
                holder.tracker.cancel()
        self._notify()

    async def close(self) -> None:
        """Waits until every model is closed, and raises if that failed."""
        self.start_closing()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=UNWIND_SECONDS)
        await self._room.wait_closed()

    def _advance(self, holder: ModelHolder) -> None:
        """Does whatever the holder's state now calls for. It follows every change of that."""
        if self._room.is_closing:
            return
        if holder.waiters and holder.is_open:
            holder.admit_waiters()
        elif holder.waiters and holder.status == "unloaded":
            self._start_load(holder)
        if holder.expiry:
            holder.expiry.cancel()
            holder.expiry = None
        if holder.model and not holder.users and math.isfinite(holder.seconds_left):
            holder.expiry = asyncio.get_running_loop().call_later(
                holder.seconds_left, lambda: self._spawn(self._expire(holder))
            )
        self._notify()

    def _start_load(self, holder: ModelHolder) -> None:
        holder.tracker = Tracker()
        self._spawn(self._load(holder, holder.tracker))

    async def _load(self, holder: ModelHolder, tracker: Tracker) -> None:
        try:
            with suppress(Cancelled), tracker.tracking():
                await self._load_with_retries(holder)
        except Exception:
            holder.fail(internal_error(holder.entry))
        holder.tracker = None
        self._stop_waiting(holder)
        self._advance(holder)
        if not holder.model:
            holder.asked_keep_alive = None
            if not holder.is_default:
                self._bring_default_back()

    async def _load_with_retries(self, holder: ModelHolder) -> None:
        history = LoadHistory()
        while obstacle := await self._room.load(holder, history):
            if isinstance(obstacle, Conversion):
                self._stop_waiting(holder)
                history.converted.add(obstacle.source)
                await self._room.convert(holder, obstacle)
            else:
                await self._wait_for_room(holder, obstacle)

    async def _wait_for_room(self, holder: ModelHolder, busy: list[ModelHolder]) -> None:
        """Their new requests wait too, or a steady stream of them would starve this load."""
        for other in busy:
            other.awaited_by.add(holder)
        holder.in_the_way.update(busy)
        while holder.waiters and holder.is_blocked:
            await self._changed.wait()

    def _stop_waiting(self, holder: ModelHolder) -> None:
        while holder.in_the_way:
            other = holder.in_the_way.pop()
            other.awaited_by.remove(holder)
            self._advance(other)

    async def _expire(self, holder: ModelHolder) -> None:
        if holder.seconds_left > 0:
            self._advance(holder)
        else:
            await self._room.unload_if_idle(holder, _why_expired(holder))

    def _bring_default_back(self) -> None:
        """If there is still no room for it, the next model that goes brings another try."""
        is_missed = self.default.has_given_way and self.default.status == "unloaded"
        if is_missed and not self._room.is_closing:
            self._start_load(self.default)

    def _note_arrival(self, holder: ModelHolder, model: ServedModel) -> None:
        self._advance(holder)
        loop = asyncio.get_running_loop()
        model.stopped.add_done_callback(partial(self._note_end, loop, holder))

    def _note_departure(self, holder: ModelHolder) -> None:
        self._advance(holder)
        if not holder.is_default:
            self._bring_default_back()

    def _note_end(
        self, loop: asyncio.AbstractEventLoop, holder: ModelHolder, stopped: Future[None]
    ) -> None:
        """Runs on the engine's thread as it ends."""
        if error := stopped.exception():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._note_crash, holder, error)

    def _note_crash(self, holder: ModelHolder, error: BaseException) -> None:
        if holder.is_default and holder.crash:
            self.default_crashed.set()
        else:
            log.error("the engine of %s has stopped: %s", holder.name, error)
        self._advance(holder)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()


def _why_expired(holder: ModelHolder) -> str:
    if holder.crash:
        return "its engine has stopped"
    return "a client asked for that" if holder.asked_keep_alive == 0 else "its keep-alive has ended"
