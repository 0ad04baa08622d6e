"""Keeps the latest responses and their items, in memory only."""

import threading
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import orjson
from cachetools import FIFOCache

from lucebox.chat.attachments import MARK, NO_ATTACHMENTS, Attachment, Attachments
from lucebox.errors import RequestError
from lucebox.pictures import Picture
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.images import ImageReader, data_url
from lucebox.server.dialects.responses.history import read_item
from lucebox.server.dialects.responses.items import Item, ItemReference
from lucebox.timeshare import claim_memory, cooperate

MAX_RESPONSES = 1024
MAX_BYTES = 64 << 20
MAX_IMAGE_BYTES = 256 << 20  # A file counts once, however many responses have it.
ITEM_OVERHEAD_BYTES = 200  # Python's objects for one item take about this much.


class StoredItem(NamedTuple):
    id: str
    json: bytes  # It has a mark in place of each image.
    attachments: tuple[Attachment, ...] = ()

    @property
    def size(self) -> int:
        return len(self.id) + len(self.json) + ITEM_OVERHEAD_BYTES

    def read(self, images: ImageReader) -> Item:
        claim_memory(self.size)
        item = read_item(orjson.loads(self.json))
        images.read_stored(item, self.attachments, self.id)
        return item

    def for_client(self, *, with_images: bool) -> Any:
        """Returns the item with a data URL or else a null for each image."""
        json = self.json
        for attachment in self.attachments:
            url = data_url(attachment.picture) if with_images else None
            json = json.replace(orjson.dumps(attachment.mark), orjson.dumps(url))
        return orjson.loads(json)


class StoredResponse(NamedTuple):
    json: bytes
    input_items: tuple[StoredItem, ...]  # These include the items of earlier responses.
    history: tuple[StoredItem, ...]  # A response that goes on from this one starts with these.
    pictures: frozenset[Picture] = frozenset()  # of all those items

    def size(self) -> int:
        return len(self.json) + sum(item.size for item in {*self.input_items, *self.history})


def stored_json(value: object) -> bytes:
    """Copies orjson's result, which may keep a buffer of ten times its length."""
    return bytes(memoryview(orjson.dumps(value)))


def stored_items(
    items: Iterable[Item], attachments: Attachments = NO_ATTACHMENTS
) -> tuple[StoredItem, ...]:
    """Gives each item an id of its own, which a list needs in order to be paged."""
    by_id: dict[str, StoredItem] = {}
    for item in items:
        cooperate()
        item_id = item.id if item.id and item.id not in by_id else new_id("item_")
        json = stored_json(item.as_json() | {"id": item_id})
        marks = set(MARK.findall(json.decode())) if attachments else ()
        by_id[item_id] = StoredItem(item_id, json, tuple(attachments[mark] for mark in marks))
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
            if response.pictures:
                self._make_room_for_images()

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

    def history(
        self, previous_id: str | None, items: Sequence[Item], images: ImageReader
    ) -> list[Item]:
        """Returns the previous response's items, and then `items` with references resolved."""
        previous = self._continue(previous_id) if previous_id else ()
        history = [item.read(images) for item in previous]
        references = [item.id for item in items if isinstance(item, ItemReference)]
        found = self._find_items(references)
        # Without this a small body could repeat one large item until memory runs out.
        if sum(len(found[item_id].json) for item_id in references) > MAX_BYTES:
            message = f"the referenced items are larger than {MAX_BYTES >> 20} MiB"
            raise RequestError(message, "input", status=413)
        for item in items:
            history.append(found[item.id].read(images) if isinstance(item, ItemReference) else item)
        return history

    def _make_room_for_images(self) -> None:
        """Drops the responses whose images do not fit beside those of the newer ones."""
        kept: set[Picture] = set()
        room = MAX_IMAGE_BYTES
        for response_id, response in reversed(list(self._responses.items())):
            added = response.pictures - kept
            if (size := _bytes_of(added)) > room:
                del self._responses[response_id]
            else:
                kept |= added
                room -= size

    def _continue(self, response_id: str) -> tuple[StoredItem, ...]:
        with self._lock:
            response = self._responses.get(response_id)
            if response is not None:
                # This makes it the last to be evicted, and the last in order.
                self._responses[response_id] = self._responses.pop(response_id)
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


def _bytes_of(pictures: Iterable[Picture]) -> int:
    return sum(len(picture.data) for picture in pictures)


def _not_found(response_id: str) -> RequestError:
    return RequestError(f"Response with id '{response_id}' not found", status=404)
