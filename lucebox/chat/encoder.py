"""Turns a rendered prompt into ids so that text stays text.

A client's strings are shielded before they reach the template: a secret follows every character
that could begin a control token. So the control tokens that remain are the template's own.
"""

import re
import secrets
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from lucebox.checkpoint import Tokenizer

CACHE_CHARACTERS = 4_000_000
ENTRY_OVERHEAD = 100


def secret_digits() -> str:
    """Digits pass through JSON, repr and case filters unchanged."""
    return str(10**29 + secrets.randbelow(9 * 10**29))


class Encoder:
    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        """Control tokens are the special ones, and other added tokens that `markup` mentions."""
        self._tokenizer = tokenizer
        self._controls = {
            text: token
            for text, token in tokenizer.added_tokens.items()
            if token in tokenizer.special_tokens or (text.strip() and text in markup)
        }
        self._secret = secret_digits()
        self._initials = sorted({text[0] for text in self._controls} - set("0123456789"))
        self._control = re.compile(f"(?:{self._pattern(self._controls)})(?!{self._secret})")
        # An agent resends its whole history each turn, so all but the last pieces are known.
        self._cache: OrderedDict[str, array[int]] = OrderedDict()
        self._cached = 0
        self._lock = threading.Lock()

    def escape_special_tokens(self, value: Any) -> Any:
        if isinstance(value, str):
            for initial in self._initials:
                value = value.replace(initial, initial + self._secret)
            return value
        if isinstance(value, dict):
            return {
                self.escape_special_tokens(key): self.escape_special_tokens(member)
                for key, member in value.items()
            }
        return (
            [self.escape_special_tokens(item) for item in value]
            if isinstance(value, list)
            else value
        )

    def unshield(self, text: str) -> str:
        return text.replace(self._secret, "")

    def encode(self, prompt: str) -> "array[int]":
        starts = [match.start() for match in self._control.finditer(prompt)]
        tokens = array("i")
        for start, end in zip([0, *starts], [*starts, len(prompt)], strict=True):
            if start < end:
                tokens += self._cached_piece(prompt[start:end])
        return tokens

    def _cached_piece(self, piece: str) -> "array[int]":
        with self._lock:
            if (known := self._cache.get(piece)) is not None:
                self._cache.move_to_end(piece)
                return known
        tokens = array("i", self._encode_piece(piece))
        with self._lock:
            self._cached += (piece not in self._cache) * (len(piece) + ENTRY_OVERHEAD)
            self._cache[piece] = tokens
            while self._cached > CACHE_CHARACTERS:
                self._cached -= len(self._cache.popitem(last=False)[0]) + ENTRY_OVERHEAD
        return tokens

    def _encode_piece(self, piece: str) -> list[int]:
        """A piece is one control token, which can affect the spaces after it, and then text."""
        head = match[0] if (match := self._control.match(piece)) else ""
        text = self.unshield(piece[len(head) :])
        if not self._control.search(text):
            return self._tokenizer.encode(head + text)
        return self._tokenizer.encode(head) + self._tokenizer.encode_plain(text)

    def _pattern(self, controls: Iterable[str]) -> str:
        eaters = self._tokenizer.space_eaters
        longest_first = sorted(controls, key=len, reverse=True)
        return (
            "|".join(r"\s*" * (text in eaters) + re.escape(text) for text in longest_first)
            or "(?!)"
        )
