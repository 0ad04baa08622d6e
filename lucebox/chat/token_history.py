"""The raw frontier: the ids that a conversation really went through, kept by what it showed.

Text that is rendered and tokenised again lacks the reasoning and may split otherwise, so the
cache would hold none of it.
"""

import hashlib
import json
import re
import threading
from array import array
from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple, Self

from lucebox.chat.conversation import Message
from lucebox.chat.encoder import secret_digits
from lucebox.checkpoint import Tokenizer
from lucebox.runtime.cache.disk_store import DiskStore, file_name

MAX_ENTRIES = 50_000
MAX_BYTES = 64 << 20
HEADER_CHARACTERS = 400  # at the most, between the end of a turn and the next one's content


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class ConversationHash(NamedTuple):
    """Names a conversation so far. Clients may leave reasoning out, so that is kept apart."""

    digest: str
    thoughts: tuple[str, ...] = ()
    call_ids: tuple[str, ...] = ()  # of the last reply

    @classmethod
    def opened_by(cls, *context: object) -> Self:
        return cls(_digest(json.dumps(context)))

    def then(self, message: Message) -> "ConversationHash":
        if message.role != "assistant":
            answers = (
                self.call_ids.index(message.call_id) if message.call_id in self.call_ids else -1
            )
            return self._replace(
                digest=_digest(f"{self.digest}{message.role}{answers} {message.content}")
            )
        # Clients trim a reply, reorder the keys of its calls, and may give them other ids.
        calls = json.dumps([(call.name, call.arguments) for call in message.calls], sort_keys=True)
        reasoning = message.reasoning.strip()
        return ConversationHash(
            _digest(self.digest + calls + message.content.strip()),
            (*self.thoughts, reasoning and _digest(reasoning)),
            tuple(call.id for call in message.calls),
        )


class TurnBoundary:
    """Finds, in a rendered prompt, where the last reply ends and the new messages begin."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        stops = (tokenizer.token_bytes(t) for t in tokenizer.stop_tokens if 0 <= t < tokenizer.size)
        self._turn_ends = [stop.decode(errors="replace") for stop in stops if stop]
        self._flag = secret_digits()

    def flagged(self, new: Message) -> Message:
        """With a flag that shows where it lands, put where no trimming can tell."""
        content = re.sub(r"\S|\Z", lambda match: match[0] + self._flag, new.content, count=1)
        return replace(new, content=content)

    def unflagged(self, text: str) -> str:
        return text.replace(self._flag, "")

    def from_end_of_turn(self, text: str) -> str | None:
        """From the last token that ends a turn before the first flag."""
        flag = max(0, text.find(self._flag))
        start = max(0, flag - HEADER_CHARACTERS)
        found = max((text.rfind(end, start, flag) for end in self._turn_ends), default=-1)
        return self.unflagged(text[found:]) if found >= 0 else None


class TokenHistory:
    """An entry is a line of thoughts, then the ids up to the token that ends the turn."""

    def __init__(self, disk: DiskStore | None) -> None:
        self._disk = disk
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()
        self.size = 0

    @property
    def count(self) -> int:
        return len(self._entries)

    def get(self, trail: ConversationHash) -> "array[int] | None":
        with self._lock:
            entry = self._entries.get(trail.digest) or self._read(trail.digest)
            if not entry:
                return None
            self._keep(trail.digest, entry)
        thoughts, _, tokens = entry.partition(b"\n")
        pairs = zip(trail.thoughts, thoughts.decode().split(","), strict=True)
        return array("i", tokens) if all(sent in ("", kept) for sent, kept in pairs) else None

    def put(self, trail: ConversationHash, tokens: "array[int]") -> None:
        entry = ",".join(trail.thoughts).encode() + b"\n" + tokens.tobytes()
        with self._lock:
            self._keep(trail.digest, entry)
            if self._disk:
                self._disk.write(_name(self._disk, trail.digest), entry)

    def _read(self, digest: str) -> bytes | None:
        return self._disk.read(_name(self._disk, digest)) if self._disk else None

    def _keep(self, digest: str, entry: bytes) -> None:
        self.size += len(entry) - len(self._entries.pop(digest, b""))
        self._entries[digest] = entry
        while len(self._entries) > MAX_ENTRIES or self.size > MAX_BYTES:
            self.size -= len(self._entries.popitem(last=False)[1])


def _name(disk: DiskStore, digest: str) -> str:
    return file_name(disk.root_key, digest.encode(), "ids")
