"""The raw frontier: the ids that a conversation really went through, kept by what it showed.

Text that is rendered and tokenised again lacks the reasoning and may split otherwise, so the
cache would hold none of it.
"""

import hashlib
import json
import threading
from array import array
from collections import OrderedDict
from typing import NamedTuple, Self

from lucebox.chat.conversation import Message

MAX_ENTRIES = 50_000
MAX_BYTES = 64 << 20


class Trail(NamedTuple):
    """Names a conversation so far. Clients may leave reasoning out, so that is kept apart."""

    digest: bytes
    thoughts: tuple[int | None, ...] = ()

    @classmethod
    def opened_by(cls, *context: object) -> Self:
        return cls(hashlib.sha256(json.dumps(context).encode()).digest())

    def then(self, message: Message) -> "Trail":
        # Clients trim a reply, and reorder the keys of its calls.
        is_reply = message.role == "assistant"
        calls = [(call.name, call.arguments) for call in message.calls]
        head = json.dumps([message.role, calls], sort_keys=True) if calls else message.role + "\n"
        text = head + (message.content.strip() if is_reply else message.content)
        digest = hashlib.sha256(self.digest + text.encode(errors="surrogatepass")).digest()
        thought = hash(reasoning) if (reasoning := message.reasoning.strip()) else None
        return Trail(digest, (*self.thoughts, thought) if is_reply else self.thoughts)


class _Entry(NamedTuple):
    tokens: "array[int]"  # up to the token that ends the turn, which the template supplies
    thoughts: tuple[int | None, ...]


class Frontier:
    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, trail: Trail) -> "array[int] | None":
        with self._lock:
            if not (entry := self._entries.get(trail.digest)):
                return None
            self._entries.move_to_end(trail.digest)
        pairs = zip(trail.thoughts, entry.thoughts, strict=True)
        return entry.tokens if all(sent in (None, kept) for sent, kept in pairs) else None

    def put(self, trail: Trail, tokens: "array[int]") -> None:
        with self._lock:
            self._drop(trail.digest)
            self._entries[trail.digest] = _Entry(tokens, trail.thoughts)
            self.bytes += tokens.itemsize * len(tokens)
            while len(self._entries) > MAX_ENTRIES or self.bytes > MAX_BYTES:
                self._drop(next(iter(self._entries)))

    def _drop(self, digest: bytes) -> None:
        if entry := self._entries.pop(digest, None):
            self.bytes -= entry.tokens.itemsize * len(entry.tokens)
