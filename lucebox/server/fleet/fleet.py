"""Loads models as requests name them, and unloads idle ones after a while or to make room."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial, reduce

from lucebox.background import in_background
from lucebox.errors import RequestError
from lucebox.inventory.inventory import Entry, Inventory
from lucebox.loader.plan import AGENT_CONTEXT
from lucebox.loader.sharing import Sharing
from lucebox.progress import Cancelled, Tracker
from lucebox.runtime.stats import SchedulerStats
from lucebox.runtime.tasks import stopping_error
from lucebox.server.fleet.holder import ModelHolder
from lucebox.server.fleet.loading import load_beside, settle_heap, share_spare_memory
from lucebox.server.served import ServedModel
from lucebox.settings import Settings

UNWIND_SECONDS = 1  # An interrupted load gets this long to delete what it began.

log = logging.getLogger(__name__)


class Fleet:
    """Only `holder_for` and `holders` may be used off the event loop."""

    def __init__(self, settings: Settings, first: ServedModel) -> None:
        """`first` is the default model, as `settings` have loaded it."""
        self.inventory = Inventory(settings, first.name, first.model.checkpoint.path)
        self.default = ModelHolder(self.inventory.default, is_default=True)
        self.default_crashed = asyncio.Event()
        self._holders: dict[Hashable, ModelHolder] = {self.default.entry.key: self.default}
        self._max_models = settings.max_models
        self._default_context = first.model.context  # Agents have been told of it.
        self._has_default_given_way = False
        self._one_at_a_time = asyncio.Lock()  # A plan needs the free memory to stand still.
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closings: list[Future[None]] = []
        self._is_closing = False
        self._adopt(self.default, first)

    @property
    def holders(self) -> list[ModelHolder]:
        """These are the default, and each model that a request has named since the start."""
        return list(self._holders.values())

    @property
    def loaded(self) -> list[ModelHolder]:
        return [holder for holder in self.holders if holder.model]

    @property
    def stats(self) -> SchedulerStats:
        return reduce(SchedulerStats.plus, (holder.stats for holder in self.holders))

    def holder_for(self, entry: Entry) -> ModelHolder:
        holder = self._holders.get(entry.key)
        holder = holder or self._holders.setdefault(entry.key, ModelHolder(entry))
        holder.entry = entry
        return holder

    def enqueue(self, holder: ModelHolder) -> asyncio.Future[ServedModel]:
        """Returns the future of the model. The caller must pass it to `dequeue`, or `release`."""
        if self._is_closing:
            raise stopping_error()
        waiter: asyncio.Future[ServedModel] = asyncio.Future()
        holder.waiters.append(waiter)
        self._advance(holder)
        return waiter

    def dequeue(self, holder: ModelHolder, waiter: asyncio.Future[ServedModel]) -> None:
        holder.waiters.remove(waiter)
        self._advance(holder)

    def release(self, holder: ModelHolder) -> None:
        holder.leave()
        self._advance(holder)

    async def unload(self, holder: ModelHolder) -> None:
        """Unloads the model now, or else as soon as its requests have ended."""
        holder.asked_keep_alive = 0
        if holder.is_default:
            self._has_default_given_way = False
        await asyncio.shield(self._spawn(self._expire(holder)))

    def start_closing(self) -> None:
        """Closes every model once, and cancels the loads. Their requests get a 503."""
        if self._is_closing:
            return
        self._is_closing = True
        for holder in self.holders:
            holder.refuse_waiters(stopping_error())
            if holder.tracker:
                holder.tracker.cancel()
            if holder.model:
                self._start_close(holder.model)
        self._notify()

    async def close(self) -> None:
        """Waits until every model is closed, and raises if that failed."""
        self.start_closing()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=UNWIND_SECONDS)
        await asyncio.gather(*map(asyncio.wrap_future, self._closings))

    def _advance(self, holder: ModelHolder) -> None:
        """Does whatever the holder's state now calls for. It follows every change of that."""
        if self._is_closing:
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
        """Waits for the busy models that are in the way, but only while a request needs it to."""

        def is_worth_a_try() -> bool:
            return not holder.waiters or not any(other.users for other in holder.in_the_way)

        try:
            while holder.waiters or (holder.is_default and self._has_default_given_way):
                async with self._one_at_a_time:
                    with tracker.tracking():
                        busy = await self._load_unless_blocked(holder)
                if not busy or not holder.waiters:
                    return
                self._wait_for_room_of(busy, holder)
                await self._wait_until(is_worth_a_try)
        except Cancelled:
            pass
        finally:
            holder.tracker = None
            self._wait_for_room_of([], holder)
            self._advance(holder)

    async def _load_unless_blocked(self, holder: ModelHolder) -> list[ModelHolder]:
        """Unloads the idle models that are in the way, unless some are busy. Returns those."""
        while not self._is_closing:
            neighbours = sorted(self.loaded, key=_reluctance)
            if len(neighbours) == self._max_models:
                in_the_way = neighbours[:1]
            else:
                in_the_way = await self._try_load(holder, neighbours)
            if not in_the_way or not holder.waiters:
                break
            if busy := [other for other in in_the_way if other.users]:
                return busy
            for other in in_the_way:
                if await self._unload_if_idle(other, f"{holder.name} needs the room"):
                    self._has_default_given_way |= other.is_default
        return []

    async def _try_load(
        self, holder: ModelHolder, neighbours: list[ModelHolder]
    ) -> list[ModelHolder]:
        """Admits or refuses the waiters, or else returns the neighbours that are in the way."""
        sharing = None
        if neighbours or not holder.is_default:
            context = self._default_context if holder.is_default else AGENT_CONTEXT
            sharing = Sharing(context, [each.model.memory_use for each in neighbours if each.model])
        outcome = await asyncio.to_thread(load_beside, holder.entry, sharing)
        if isinstance(outcome, list):
            return [neighbours[index] for index in outcome]
        if holder.is_default:
            self._has_default_given_way = False
        if isinstance(outcome, RequestError):
            holder.refuse_waiters(outcome)
        elif self._is_closing:
            self._start_close(outcome)
        else:
            self._adopt(holder, outcome)
        await self._settle()
        return []

    def _adopt(self, holder: ModelHolder, model: ServedModel) -> None:
        holder.model = model
        holder.last_used = time.monotonic()
        holder.admit_waiters()
        self._advance(holder)
        loop = asyncio.get_running_loop()
        model.stopped.add_done_callback(partial(self._note_end, loop, holder))

    def _note_end(
        self, loop: asyncio.AbstractEventLoop, holder: ModelHolder, stopped: Future[None]
    ) -> None:
        """Runs on the engine's thread as it ends."""
        if error := stopped.exception():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._note_crash, holder, error)

    def _note_crash(self, holder: ModelHolder, error: BaseException) -> None:
        if holder.is_default:
            self.default_crashed.set()
        else:
            log.error("the engine of %s has stopped: %s", holder.name, error)
        self._advance(holder)

    def _wait_for_room_of(self, busy: list[ModelHolder], holder: ModelHolder) -> None:
        """Their new requests wait too, or a steady stream of them would starve this load."""
        earlier = holder.in_the_way
        holder.in_the_way = list(dict.fromkeys(earlier + busy)) if busy else []
        for other in holder.in_the_way:
            other.awaited_by += 1
        for other in earlier:
            other.awaited_by -= 1
            self._advance(other)

    async def _expire(self, holder: ModelHolder) -> None:
        async with self._one_at_a_time:
            if holder.seconds_left > 0:
                self._advance(holder)
                return
            has_left = await self._unload_if_idle(holder, "its keep-alive has ended")
            if has_left and self._has_default_given_way and self.default.status == "unloaded":
                self._start_load(self.default)

    async def _unload_if_idle(self, holder: ModelHolder, reason: str) -> bool:
        model = None if self._is_closing else holder.take_if_idle()
        if not model:
            return False
        closing = self._start_close(model)
        del model  # or the collection below would miss it
        await asyncio.wait([asyncio.wrap_future(closing)])
        self._closings.remove(closing)
        if error := closing.exception():
            log.error("closing %s failed: %s", holder.name, error)
        await self._settle()
        log.info("unloaded %s: %s", holder.name, reason)
        self._advance(holder)
        return True

    async def _settle(self) -> None:
        await asyncio.to_thread(settle_heap)
        await asyncio.to_thread(
            share_spare_memory, [each.model for each in self.loaded if each.model]
        )

    def _start_close(self, model: ServedModel) -> Future[None]:
        """The thread is its own, because the loop's pool may be busy with huge prompts."""
        self._closings.append(in_background(model.close, "closing"))
        return self._closings[-1]

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()


def _reluctance(holder: ModelHolder) -> tuple[bool, bool, bool, float]:
    """Orders models by which should give way first: idle ones, and of those the default last."""
    return holder.users > 0, holder.is_default, math.isinf(holder.keep_alive), holder.last_used
