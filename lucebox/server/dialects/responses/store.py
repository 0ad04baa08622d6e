"""Keeps the latest responses and their items, in memory only."""

import threading
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import orjson
from cachetools import FIFOCache

from lucebox.errors import RequestError
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.responses.history import read_item
from lucebox.server.dialects.responses.items import Item, ItemReference
from lucebox.timeshare import claim_memory, cooperate

MAX_RESPONSES = 1024
MAX_BYTES = 64 << 20
ITEM_OVERHEAD_BYTES = 200  # Python's objects for one item take about this much.


class StoredItem(NamedTuple):
    id: str
    json: bytes

    @property
    def size(self) -> int:
        return len(self.id) + len(self.json) + ITEM_OVERHEAD_BYTES

    def read(self) -> Item:
        claim_memory(self.size)
        return read_item(orjson.loads(self.json))


class StoredResponse(NamedTuple):
    json: bytes
    input_items: tuple[StoredItem, ...]  # These include the items of earlier responses.
    history: tuple[StoredItem, ...]  # A response that goes on from this one starts with these.

    def size(self) -> int:
        return len(self.json) + sum(item.size for item in {*self.input_items, *self.history})


def stored_json(value: object) -> bytes:
    """Copies orjson's result, which may keep a buffer of ten times its length."""
    return bytes(memoryview(orjson.dumps(value)))


def stored_items(items: Iterable[Item]) -> tuple[StoredItem, ...]:
    """Gives each item an id of its own, which a list needs in order to be paged."""
    by_id: dict[str, StoredItem] = {}
    for item in items:
        cooperate()
        item_id = item.id if item.id and item.id not in by_id else new_id("item_")
        by_id[item_id] = StoredItem(item_id, stored_json(item.as_json() | {"id": item_id}))
    return tuple(by_id.values())


class ResponseStore:
    """Request threads read the store, and the event loop writes it."""

    def __init__(self) -> None:
        # An LRU cache would count a search for items as a use of every response.
        self._responses: FIFOCache[str, StoredResponse] = FIFOCache(MAX_BYTES, StoredResponse.size)
        self._lock = threading.Lock()

    def put(self, response_id: str, response: StoredResponse) -> None:
        if response.size() > self._responses.maxsize:
            return
        with self._lock:
            self._responses[response_id] = response
            while len(self._responses) > MAX_RESPONSES:
                self._responses.popitem()

    def get(self, response_id: str) -> StoredResponse:
        with self._lock:
            response = self._responses.get(response_id)
        if response is None:
            raise _not_found(response_id)
        return response

    def delete(self, response_id: str) -> None:
        with self._lock:
            response = self._responses.pop(response_id, None)
        if response is None:
            raise _not_found(response_id)

    def history(self, previous_id: str | None, items: Sequence[Item]) -> list[Item]:
        """Returns the previous response's items, and then `items` with references resolved."""
        history = [item.read() for item in self._continue(previous_id)] if previous_id else []
        references = [item.id for item in items if isinstance(item, ItemReference)]
        found = self._find_items(references)
        # Without this a small body could repeat one large item until memory runs out.
        if sum(len(found[item_id].json) for item_id in references) > MAX_BYTES:
            message = f"the referenced items are larger than {MAX_BYTES >> 20} MiB"
            raise RequestError(message, "input", status=413)
        for item in items:
            history.append(found[item.id].read() if isinstance(item, ItemReference) else item)
        return history

    def _continue(self, response_id: str) -> tuple[StoredItem, ...]:
        with self._lock:
            response = self._responses.get(response_id)
            if response is not None:
                self._responses[response_id] = response  # This makes it the last to be evicted.
                return response.history
        raise RequestError(
            f"Previous response with id '{response_id}' not found: send the whole history",
            "previous_response_id",
            code="previous_response_not_found",
        )

    def _find_items(self, item_ids: list[str]) -> dict[str, StoredItem]:
        """Searches from the latest response back, since clients may use an id of theirs again."""
        with self._lock:
            responses = list(self._responses.values())
        missing = set(item_ids)
        found = {}
        for response in reversed(responses):
            if not missing:
                break
            cooperate()
            for item in chain(response.history, response.input_items):
                if item.id in missing:
                    missing.remove(item.id)
                    found[item.id] = item
        for item_id in item_ids:
            if item_id in missing:
                message = f"Item with id '{item_id}' not found: send the item itself"
                raise RequestError(message, "input", code="item_not_found")
        return found


def _not_found(response_id: str) -> RequestError:
    return RequestError(f"Response with id '{response_id}' not found", status=404)
