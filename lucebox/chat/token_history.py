"""The token history keeps the token ids that each conversation really went through.

A client sends back only the visible text of a reply. Rendered and tokenised again, that text lacks
the reasoning and may split into other tokens, so the prefix cache would miss from there on.
"""

import hashlib
import json
import re
import threading
from array import array
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple, Self

from cachetools import LRUCache

from lucebox.chat.attachments import MARK, digest_of, without_marks
from lucebox.chat.conversation import Message
from lucebox.chat.encoder import secret_digits
from lucebox.chat.templates.history import first_indices
from lucebox.checkpoint import Tokenizer
from lucebox.runtime.cache.disk_store import DiskStore, file_name
from lucebox.timeshare import cooperate

MAX_ENTRIES = 50_000
MAX_BYTES = 64 << 20
MAX_UNWRITTEN_BYTES = 16 << 20  # While the disk is this far behind, entries stay in memory only.
# Files of the first version may hold tokens that no client was shown, so they are never found.
FILE_VERSION = b"2"
MAX_HEADER_CHARACTERS = 400  # A template puts no more between a turn's end and the next content.
NO_CALL = -1  # This stands for the index of the call when a message answers none.
# A message's first visible character may follow a picture. A second picture stands in for it.
MESSAGE_START = re.compile(rf"\s*(?:{MARK.pattern}\s*)?(?:(?!{MARK.pattern})\S)?")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class ConversationHash(NamedTuple):
    """A hash of the messages so far. Reasoning is hashed apart, since clients may leave it out."""

    digest: str
    reasoning_digests: tuple[str, ...] = ()  # Each reply has one, which is empty without reasoning.
    last_call_ids: tuple[str, ...] = ()
    image_identity: str = ""  # This names all that a picture's tokens depend on, but the picture.

    @classmethod
    def start(cls, *context: object, image_identity: str = "") -> Self:
        """Returns the hash of no messages. `context` is whatever else the template is given."""
        return cls(_digest(json.dumps(context)), image_identity=image_identity)

    def extended(self, messages: Iterable[Message]) -> "ConversationHash":
        digest = self.digest
        reasoning_digests = list(self.reasoning_digests)
        call_ids = self.last_call_ids
        index_of_call = first_indices(call_ids)
        for message in messages:
            cooperate()
            if MARK.search(message.content):
                digest = _digest(json.dumps([digest, self.image_identity, _layout(message)]))
                message = replace(message, content=without_marks(message.content))
            if message.role == "assistant":
                digest = _digest(digest + _reply_text(message))
                reasoning = message.reasoning.strip()
                reasoning_digests.append(_digest(reasoning) if reasoning else "")
                call_ids = tuple(call.id for call in message.calls)
                index_of_call = first_indices(call_ids)
            else:
                # Clients may give calls other ids, so a result is tied to its call by position.
                call_index = index_of_call.get(message.call_id, NO_CALL)
                digest = _digest(f"{digest}{message.role}{call_index} {message.content}")
        return ConversationHash(digest, tuple(reasoning_digests), call_ids, self.image_identity)


def _layout(message: Message) -> list[str]:
    """Returns a message's texts and the digests of its pictures, in turns."""
    pieces = MARK.split(message.content)
    pieces[1::2] = map(digest_of, pieces[1::2])
    return pieces


def _reply_text(reply: Message) -> str:
    """Clients trim a reply and reorder the keys of its calls."""
    calls = json.dumps([(call.name, call.arguments) for call in reply.calls], sort_keys=True)
    return calls + reply.content.strip()


class TurnBoundary:
    """Finds the place in a rendered prompt where the last reply ends and new messages begin."""

    def __init__(self, tokenizer: Tokenizer, message_ends: Iterable[str]) -> None:
        """A template may end a reply with one of `message_ends`, in place of an end token."""
        stop_tokens = [token for token in tokenizer.stop_tokens if 0 <= token < tokenizer.size]
        spellings = map(tokenizer.token_bytes, stop_tokens)
        self._turn_ends = [spelling.decode(errors="replace") for spelling in spellings if spelling]
        self._turn_ends += message_ends
        self._before_reply = secret_digits()
        self._after_reply = secret_digits()

    def marked(self, messages: list[Message], first_new: int) -> list[Message]:
        """Marks the new messages, and the last one before the reply that they follow."""
        marked = messages[:first_new]
        for index in reversed(range(first_new)):
            if marked[index].role != "assistant":
                marked[index] = self._mark(marked[index], self._before_reply)
                break
        return marked + [self._mark(message, self._after_reply) for message in messages[first_new:]]

    def _mark(self, message: Message, sentinel: str) -> Message:
        """Returns the message with a sentinel that shows where the template puts it.

        The sentinel follows the first visible character, so that a template which trims the
        content gives the same text as it would without the sentinel.
        """
        cooperate()
        content = MESSAGE_START.sub(lambda match: match[0] + sentinel, message.content, count=1)
        return replace(message, content=content)

    def unmark(self, text: str) -> str:
        return text.replace(self._before_reply, "").replace(self._after_reply, "")

    def text_after_reply(self, text: str) -> str | None:
        """Returns the text from the last end-of-turn token before the first new message."""
        sentinel_at = max(0, text.find(self._after_reply))
        # GLM's turns end only where the next begins, so a reply may lack such a token.
        earliest = max(0, text.find(self._before_reply), sentinel_at - MAX_HEADER_CHARACTERS)
        positions = [text.rfind(end, earliest, sentinel_at) for end in self._turn_ends]
        boundary = max(positions, default=-1)
        return self.unmark(text[boundary:]) if boundary >= 0 else None


class TokenHistory:
    """A thread-safe LRU map from a conversation's hash to its token ids, with a copy on disk.

    An entry is one line of reasoning digests, and then the ids up to the end-of-turn token.
    """

    def __init__(self, disk: DiskStore | None, disk_io: Executor | None = None) -> None:
        """Writes to `disk` run on `disk_io`, or without one on the thread that calls `put`."""
        self._disk = disk
        self._disk_io = disk_io
        self._entries: LRUCache[str, bytes] = LRUCache(MAX_BYTES, getsizeof=len)
        self._unwritten_bytes = 0
        self._lock = threading.Lock()  # The engine's thread takes this, so it never covers I/O.

    @property
    def count(self) -> int:
        return len(self._entries)

    @property
    def size(self) -> int:
        return int(self._entries.currsize)

    def get(self, conversation: ConversationHash) -> "array[int] | None":
        """Returns the conversation's ids, unless they are unknown or its reasoning was changed."""
        with self._lock:
            entry = self._entries.get(conversation.digest)
        entry = entry or self._load(conversation.digest)
        if not entry:
            return None
        header, _, tokens = entry.partition(b"\n")
        stored_digests = header.decode().split(",")
        for sent, stored in zip(conversation.reasoning_digests, stored_digests, strict=True):
            if sent and sent != stored:
                return None
        return array("i", tokens)

    def put(self, conversation: ConversationHash, tokens: "array[int]") -> None:
        entry = ",".join(conversation.reasoning_digests).encode() + b"\n" + tokens.tobytes()
        with self._lock:
            self._insert(conversation.digest, entry)
            if not self._disk or self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
                return
            self._unwritten_bytes += len(entry)
        if self._disk_io:
            self._disk_io.submit(self._write, self._disk, conversation.digest, entry)
        else:
            self._write(self._disk, conversation.digest, entry)

    def _write(self, disk: DiskStore, digest: str, entry: bytes) -> None:
        with self._lock:
            self._unwritten_bytes -= len(entry)
        disk.write(_file_name(disk, digest), entry)

    def _load(self, digest: str) -> bytes | None:
        if not self._disk:
            return None
        entry = self._disk.read(_file_name(self._disk, digest))
        with self._lock:
            if entry and digest not in self._entries:  # A newer one may have come meanwhile.
                self._insert(digest, entry)
        return entry

    def _insert(self, digest: str, entry: bytes) -> None:
        if len(entry) <= self._entries.maxsize:
            self._entries[digest] = entry
        if len(self._entries) > MAX_ENTRIES:
            self._entries.popitem()


def _file_name(disk: DiskStore, digest: str) -> str:
    return file_name(disk.root_key, FILE_VERSION + digest.encode(), "ids")
