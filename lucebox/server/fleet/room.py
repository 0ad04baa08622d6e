"""The memory that the loaded models share: one comes in at a time, and idle ones make way."""

import asyncio
import logging
import math
from collections.abc import Callable

from lucebox.background import in_background
from lucebox.errors import RequestError
from lucebox.loader.sharing import Conversion, Sharing
from lucebox.server.fleet.holder import ModelHolder
from lucebox.server.fleet.loading import (
    LoadHistory,
    Remnant,
    convert,
    load_beside,
    log_arrival,
    settle_heap,
    share_spare_memory,
)
from lucebox.server.served import ServedModel

# A load cannot go on until these models have gone, or until its weights are converted.
Obstacle = list[ModelHolder] | Conversion

log = logging.getLogger(__name__)


class Room:
    """It lives on the event loop, and calls back when a model has come or has gone."""

    def __init__(
        self,
        max_models: int | None,
        on_arrival: Callable[[ModelHolder, ServedModel], None],
        on_departure: Callable[[ModelHolder], None],
    ) -> None:
        self.is_closing = False
        self._max_models = max_models
        self._on_arrival = on_arrival
        self._on_departure = on_departure
        self._residents: dict[ModelHolder, ServedModel] = {}
        self._departures: dict[ModelHolder, asyncio.Task[None]] = {}
        self._last_closings: list[asyncio.Future[None]] = []
        self._loading = asyncio.Lock()  # No other load may take the memory that a plan counts on.
        self._converting = asyncio.Lock()  # A conversion takes all cores.
        self._settling = asyncio.Lock()

    def adopt(self, holder: ModelHolder, model: ServedModel) -> None:
        if self.is_closing:
            self._last_closings.append(_close(model))
            return
        self._residents[holder] = model
        holder.receive(model)
        self._on_arrival(holder, model)

    async def load(self, holder: ModelHolder, history: LoadHistory) -> Obstacle:
        """Admits or refuses the holder's waiters, or else returns what they must wait for.

        Only a request makes others give way. The default comes back by itself only if it fits.
        """
        async with self._loading:
            while True:
                await self._wait_for_departures()  # Their memory is neither free nor held.
                if self.is_closing or not holder.is_wanted:
                    return []
                obstacle = await self._try_load(holder, history)
                if not obstacle or isinstance(obstacle, Conversion):
                    return obstacle
                if any(other not in self._residents for other in obstacle):
                    continue  # One has gone meanwhile.
                if not holder.waiters:
                    return []
                if busy := [other for other in obstacle if other.users]:
                    return busy
                for other in obstacle:
                    self._give_way(other, holder)

    async def convert(self, holder: ModelHolder, conversion: Conversion) -> None:
        """It may take minutes, so other models come and go meanwhile."""
        async with self._converting:
            if refusal := await asyncio.to_thread(convert, holder.entry, conversion):
                holder.fail(refusal)

    async def unload_if_idle(self, holder: ModelHolder, reason: str) -> None:
        if self._start_unload(holder, reason):
            await self.wait_for_departure(holder)

    async def wait_for_departure(self, holder: ModelHolder) -> None:
        if departure := self._departures.get(holder):
            await asyncio.wait([departure])

    def start_closing(self) -> None:
        """Closes the models, busy or not. Their holders keep them, for the requests to fail."""
        self.is_closing = True
        while self._residents:
            _, model = self._residents.popitem()
            self._last_closings.append(_close(model))

    async def wait_closed(self) -> None:
        await self._wait_for_departures()
        await asyncio.gather(*self._last_closings)

    async def _try_load(self, holder: ModelHolder, history: LoadHistory) -> Obstacle:
        neighbours = sorted(self._residents, key=_eviction_order)
        if not holder.waiters and len(neighbours) == self._max_models:
            return neighbours
        sharing = None
        if neighbours or not holder.is_default:
            uses = [self._residents[neighbour].memory_use for neighbour in neighbours]
            sharing = Sharing(holder.context, uses, self._max_models, history.converted)
        outcome = await asyncio.to_thread(load_beside, holder.entry, sharing)
        if isinstance(outcome, list):
            return [neighbours[index] for index in outcome]
        if isinstance(outcome, Conversion):
            return outcome
        if isinstance(outcome, RequestError):
            holder.fail(outcome)
        else:
            log_arrival(outcome, history)
            self.adopt(holder, outcome)
        del outcome  # The model may be unloaded before this returns.
        await self._settle()
        return []

    def _give_way(self, holder: ModelHolder, newcomer: ModelHolder) -> None:
        would_stay = holder.is_default and math.isinf(holder.keep_alive)
        if self._start_unload(holder, f"{newcomer.name} needs the room"):
            holder.has_given_way = would_stay

    def _start_unload(self, holder: ModelHolder, reason: str) -> bool:
        """Returns False if the model is busy or is gone."""
        if holder not in self._residents or not holder.vacate_if_idle():
            return False
        model = self._residents.pop(holder)
        unloading = self._finish_unload(
            holder, _close(model), Remnant(model.model.tokenizer), reason
        )
        self._departures[holder] = asyncio.create_task(unloading)
        return True

    async def _finish_unload(
        self, holder: ModelHolder, closing: asyncio.Future[None], remnant: Remnant, reason: str
    ) -> None:
        try:
            await closing
            await self._settle(remnant)
            log.info("unloaded %s: %s", holder.name, reason)
        except Exception:
            log.exception("unloading %s failed", holder.name)
        del self._departures[holder]
        self._on_departure(holder)

    async def _wait_for_departures(self) -> None:
        while self._departures:
            await asyncio.wait(self._departures.values())

    async def _settle(self, remnant: Remnant | None = None) -> None:
        """Gives freed memory back to the system, and divides what is spare anew."""
        async with self._settling:
            if not self.is_closing:
                await asyncio.to_thread(settle_heap, remnant)
                await asyncio.to_thread(share_spare_memory, list(self._residents.values()))


def _close(model: ServedModel) -> asyncio.Future[None]:
    """The thread is its own, because the loop's pool may be busy with huge prompts."""
    return asyncio.wrap_future(in_background(model.close, "closing"))


def _eviction_order(holder: ModelHolder) -> tuple[bool, bool, bool, float]:
    """Orders models by which should give way first: idle ones, and of those the default last."""
    return holder.users > 0, holder.is_default, math.isinf(holder.keep_alive), holder.last_used
