"""A request's hold on the model that it names, which keeps that model loaded."""

import asyncio
import threading
from typing import Self

from lucebox.errors import LuceboxError
from lucebox.inventory.description import Ability
from lucebox.server.fleet.fleet import Fleet
from lucebox.server.fleet.holder import ModelHolder
from lucebox.server.fleet.listing import listings
from lucebox.server.fleet.loading import load_error
from lucebox.server.served import ServedModel, kind_of, wrong_kind_error


class Lease:
    """Use it in a `with` block on the event loop."""

    def __init__(self, fleet: Fleet, holder: ModelHolder | None = None) -> None:
        self.fleet = fleet
        self.holder = holder
        self.is_name_known = True  # Otherwise the default stands in.
        self._model: ServedModel | None = None
        self._keep_alive: float | None = None
        self._has_ended = False
        self._lock = threading.Lock()  # A cancelled request ends while its thread may still run.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._has_ended = True
        if self.holder and self._model:
            self._model = None
            self.fleet.release(self.holder)

    @property
    def model(self) -> ServedModel:
        assert self._model
        return self._model

    def try_take(self, name: str, kind: Ability | None, keep_alive: float | None = None) -> bool:
        """Returns False if the request must `wait` first. It may read the disk.

        An unknown name means the default. A model of another kind is refused without a load.
        A `keep_alive` lasts until another request names one, or the model is unloaded.
        """
        if not self.holder:
            named = self.fleet.find(name)
            self.is_name_known = named is not None
            holder = named or self.fleet.default
            if kind:
                self._require_kind(holder, kind)
            self.holder = holder
            self._keep_alive = keep_alive
            with self._lock:
                if not self._has_ended and (model := holder.try_enter()):
                    self._hold(holder, model)
        elif kind:  # Its files may have been replaced while the request waited.
            self._require_kind(self.holder, kind)
        return self._model is not None

    async def wait(self) -> None:
        """Waits until the model is loaded, and raises if that fails."""
        assert self.holder
        waiter = self.fleet.enqueue(self.holder)
        try:
            await asyncio.wait([waiter])  # Unlike an `await`, this never cancels the waiter.
        finally:
            if not waiter.done():
                self.fleet.dequeue(self.holder, waiter)
            elif not waiter.exception():
                self._hold(self.holder, waiter.result())
        waiter.result()

    def _hold(self, holder: ModelHolder, model: ServedModel) -> None:
        self._model = model
        if self._keep_alive is not None:
            holder.asked_keep_alive = self._keep_alive

    def _require_kind(self, holder: ModelHolder, needed: Ability) -> None:
        if model := holder.model:
            kind = kind_of(model)
        else:
            try:
                kind = self.fleet.inventory.describe(holder.entry).kind
            except LuceboxError as error:
                raise load_error(holder.entry, error) from None
        if kind != needed:
            suitable = [each.name for each in listings(self.fleet) if each.kind == needed]
            raise wrong_kind_error(holder.name, kind, needed, suitable)
