"""Keeps the conversations that `previous_response_id` can go on from, in memory only."""

import threading

from cachetools import LRUCache

from lucebox.chat.conversation import Message
from lucebox.errors import RequestError

MAX_RESPONSES = 1024
MAX_CHARACTERS = 64 << 20

History = tuple[Message, ...]


class ResponseStore:
    """Request threads read the store, and the event loop writes it."""

    def __init__(self) -> None:
        self._histories: LRUCache[str, History] = LRUCache(MAX_CHARACTERS, _characters)
        self._items: LRUCache[str, History] = LRUCache(MAX_CHARACTERS, _characters)
        self._lock = threading.Lock()

    def item(self, item_id: str) -> Message:
        with self._lock:
            history = self._items.get(item_id)
        if history is None:
            raise RequestError(f"Item with id '{item_id}' not found: send the item itself", "input")
        return history[0]

    def put_item(self, item_id: str, message: Message) -> None:
        with self._lock:
            self._items[item_id] = (message,)

    def get(self, response_id: str) -> History:
        with self._lock:
            history = self._histories.get(response_id)
        if history is None:
            raise RequestError(
                f"Previous response with id '{response_id}' not found: send the whole history",
                "previous_response_id",
                code="previous_response_not_found",
            )
        return history

    def put(self, response_id: str, history: History) -> None:
        with self._lock:
            self._histories[response_id] = history
            while len(self._histories) > MAX_RESPONSES:
                self._histories.popitem()


def _characters(history: History) -> int:
    return sum(message.characters for message in history)
