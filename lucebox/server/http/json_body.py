"""Parses a body as JSON, once a scan of its bytes has shown that the result is of a safe size.

Parsing holds the GIL, and may take 30 times the body's size in memory. The scan does neither.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from lucebox.chat.conversation import MAX_CHARACTERS, too_long_error
from lucebox.errors import RequestError
from lucebox.timeshare import claim_memory, cooperate

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_CONTAINERS_AND_KEYS = 300_000  # These cost several times as much as other values.
CONTAINER_BYTES = 64
CHUNK_BYTES = 1 << 17

WHITE_SPACE = b" \t\r\n"
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
UNICODE_ESCAPE_LENGTH = len(rb"\u0000")
# Some libraries escape the + and = of base64. Without this part, one digit stands for each.
ASCII_ESCAPE_START = re.compile(rb"\\u00[0-7]")
CUT_ESCAPE = re.compile(rb"(?:\\(?:u0{0,2})?)?\Z")
NESTING = np.zeros(256, np.int8)  # This is how each byte changes the depth.
NESTING[list(b"[{")] = 1
NESTING[list(b"]}")] = -1

SURROGATE = rb"\\ud[89a-f][0-9a-f]{2}"
SURROGATE_PAIR = rb"\\ud[89ab]..\\ud[c-f].."
# Whatever is sound is matched too, in short stretches, so that no one search takes long.
SOUND_STRETCH = rb"(?:[^\\]{1,256}|%b|(?!%b)\\.){1,256}" % (SURROGATE_PAIR, SURROGATE)
STRETCHES = re.compile(rb"%b|(?P<lone>%b)" % (SOUND_STRETCH, SURROGATE), re.IGNORECASE)


def parse_json(data: bytearray) -> Any:
    """May change `data`, which is too large to copy."""
    if (encoding := json.detect_encoding(data)) != "utf-8":
        texts = codecs.iterdecode(_chunks(data), encoding, "replace")
        data[:] = b"".join(text.encode() for text in texts)
    scan = _Scan()
    for chunk in _chunks(data):
        scan.feed(chunk)
    if scan.is_cut_off:
        raise RequestError("the body is not valid JSON: a string, array or object is left open")
    claim_memory(scan.containers_and_keys * CONTAINER_BYTES)
    if scan.has_surrogates:
        _replace_lone_surrogates(data)
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None


def too_deep_error() -> RequestError:
    return RequestError(f"the body is nested more than {MAX_DEPTH} deep")


def _chunks(data: bytearray) -> Iterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        cooperate()
        yield bytes(data[start : start + CHUNK_BYTES])


def _replace_lone_surrogates(data: bytearray) -> None:
    """JavaScript clients cut strings in the middle of a surrogate pair, which orjson refuses."""
    for match in STRETCHES.finditer(data):
        cooperate()
        if match["lone"]:
            data[match.start() : match.end()] = rb"\ufffd"


def _is_ascii(string: bytes) -> bool:
    return string.isascii() and rb"\u" not in string


class _Scan:
    """Counts what a JSON text holds, chunk by chunk, and raises at the first limit it passes."""

    def __init__(self) -> None:
        self.has_surrogates = False
        self.containers_and_keys = 0
        self._values = 0
        self._depth = 0
        self._last_byte = b""  # of those outside strings
        self._unread = b""  # An escape that the last chunk cut waits here.
        self._is_in_string = False
        self._string_characters = 0
        self._string_is_ascii = True
        self._text_characters = 0  # of the strings that are not ASCII, and so not base64

    @property
    def is_cut_off(self) -> bool:
        return self._is_in_string or self._depth > 0

    def feed(self, chunk: bytes) -> None:
        parts = self._without_ascii_escapes(chunk).split(b'"')
        if self._is_in_string:
            self._extend_string(parts.pop(0))
            if not parts:
                return
            self._end_string()
        # The parts now take turns at being outside and inside a string.
        self._is_in_string = len(parts) % 2 == 0
        self._extend_string(b"".join([part for part in parts[1:-1:2] if not _is_ascii(part)]))
        self._end_string()
        if self._is_in_string:
            self._extend_string(parts[-1])
            parts.append(b"")
        self._count_structure(b'"'.join(parts[::2]).translate(None, WHITE_SPACE))

    def _without_ascii_escapes(self, chunk: bytes) -> bytes:
        chunk = (self._unread + chunk).replace(b"\\\\", b"_")
        cut = next(CUT_ESCAPE.finditer(chunk, len(chunk) - UNICODE_ESCAPE_LENGTH)).start()
        self._unread = chunk[cut:]
        chunk = ASCII_ESCAPE_START.sub(b"", chunk[:cut].replace(b'\\"', b"_"))
        self.has_surrogates |= rb"\ud" in chunk or rb"\uD" in chunk
        return chunk

    def _extend_string(self, part: bytes) -> None:
        """Python gives every character of a string four bytes if one of them needs that many."""
        if _is_ascii(part):
            self._string_characters += len(part)
            return
        self._string_is_ascii = False
        escaped = part.count(rb"\u") * (UNICODE_ESCAPE_LENGTH - 1)
        self._string_characters += len(part.translate(None, CONTINUATION_BYTES)) - escaped

    def _end_string(self) -> None:
        if not self._string_is_ascii:
            self._text_characters += self._string_characters
        self._string_characters = 0
        self._string_is_ascii = True
        if self._text_characters > 2 * MAX_CHARACTERS:  # An escape such as \n was counted as two.
            raise too_long_error()

    def _count_structure(self, structure: bytes) -> None:
        if not structure:
            return
        # A value follows each comma and each opener, unless the very next byte is the closer.
        joined = self._last_byte + structure
        self._last_byte = structure[-1:]
        empty = joined.count(b"[]") + joined.count(b"{}")
        self._values += sum(map(joined[:-1].count, b",[{")) - empty
        self.containers_and_keys += sum(map(structure.count, b"[{:"))
        depths = self._depth + NESTING[np.frombuffer(structure, np.uint8)].cumsum()
        self._depth = int(depths[-1])

        if depths.max() > MAX_DEPTH:
            raise too_deep_error()
        if self._values > MAX_VALUES:
            raise RequestError(f"the body has more than {MAX_VALUES} values", status=413)
        if self.containers_and_keys > MAX_CONTAINERS_AND_KEYS:
            message = f"the body has more than {MAX_CONTAINERS_AND_KEYS} objects, arrays and keys"
            raise RequestError(message, status=413)
