"""The conversations that `previous_response_id` can go on from. In memory only, and bounded."""

import threading
from collections import OrderedDict

from lucebox.chat.conversation import Message
from lucebox.errors import RequestError

MAX_RESPONSES = 1024
MAX_CHARACTERS = 64 << 20


class Store:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[tuple[Message, ...], int]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def get(self, response_id: str) -> tuple[Message, ...]:
        with self._lock:
            if response_id not in self._entries:
                raise RequestError(
                    f"Previous response with id '{response_id}' not found: send the whole history",
                    "previous_response_id",
                    code="previous_response_not_found",
                )
            self._entries.move_to_end(response_id)
            return self._entries[response_id][0]

    def put(self, response_id: str, messages: tuple[Message, ...]) -> None:
        size = sum(message.characters for message in messages)
        with self._lock:
            self._entries[response_id] = messages, size
            self._characters += size
            while len(self._entries) > MAX_RESPONSES or self._characters > MAX_CHARACTERS:
                self._characters -= self._entries.popitem(last=False)[1][1]
