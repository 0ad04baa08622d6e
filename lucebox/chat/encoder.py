"""Tokenises a rendered prompt so that a client's text never becomes a control token.

A client's strings are escaped before they reach the template: a secret number is put after every
character that could begin a control token. The control tokens that remain are the template's own.
"""

import re
import secrets
import sys
import threading
from array import array
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

from cachetools import LRUCache

from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.tokenizer import NO_LIMIT, take_tokens
from lucebox.timeshare import cooperate

CACHE_BYTES = 16 << 20
ENTRY_OVERHEAD_BYTES = 300  # The cache's own objects for one segment take about this much.
SECRET_DIGITS = 30
NEVER_MATCHES = "(?!)"


def secret_digits() -> str:
    """Returns a long random number. Digits pass through JSON, repr and case filters unchanged."""
    smallest = 10 ** (SECRET_DIGITS - 1)
    return str(smallest + secrets.randbelow(9 * smallest))


class _CachedSegment(NamedTuple):
    tokens: "array[int]"
    size: int


class PromptEncoder:
    """An encoder may be used by several threads."""

    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        """Control tokens are the special tokens, and other added tokens that `markup` mentions."""
        self._tokenizer = tokenizer
        controls = [
            text
            for text, token in tokenizer.added_tokens.items()
            if token in tokenizer.special_tokens or (text.strip() and text in markup)
        ]
        self._secret = secret_digits()
        self._first_characters = sorted({text[0] for text in controls} - set("0123456789"))
        any_control = _any_token_pattern(controls, tokenizer.lstrip_tokens)
        self._control = re.compile(f"(?:{any_control})(?!{self._secret})")
        # An agent resends its whole history each turn, so all but the last segments are known.
        self._cache: LRUCache[str, _CachedSegment] = LRUCache(
            CACHE_BYTES, getsizeof=lambda segment: segment.size
        )
        self._lock = threading.Lock()

    def escape_special_tokens(self, value: Any) -> Any:
        """Returns a string, or a JSON value, in which `encode` will find no control token."""
        cooperate()
        escape = self.escape_special_tokens
        if isinstance(value, str):
            for character in self._first_characters:
                value = value.replace(character, character + self._secret)
            return value
        if isinstance(value, dict):
            return {escape(key): escape(member) for key, member in value.items()}
        if isinstance(value, list):
            return [escape(item) for item in value]
        return value

    def count_escapes(self, texts: Iterable[str]) -> int:
        """Returns how often `escape_special_tokens` would insert the secret."""
        return sum(text.count(first) for text in texts for first in self._first_characters)

    def encode(self, prompt: str, limit: int = NO_LIMIT) -> "array[int]":
        """Returns the prompt's tokens, or only their start once that is longer than `limit`."""
        return take_tokens((self._encode_cached(s, limit) for s in self._segments(prompt)), limit)

    def _segments(self, prompt: str) -> Iterator[str]:
        """A segment is a control token and the text after it."""
        starts = (match.start() for match in self._control.finditer(prompt))
        for start, end in pairwise(chain([0], starts, [len(prompt)])):
            cooperate()
            if start < end:
                yield prompt[start:end]

    def _encode_cached(self, segment: str, limit: int) -> "array[int]":
        with self._lock:
            cached = self._cache.get(segment)
        if cached is not None:
            return cached.tokens
        tokens = take_tokens(self._encode_segment(segment), limit)
        size = sys.getsizeof(segment) + sys.getsizeof(tokens) + ENTRY_OVERHEAD_BYTES
        if len(tokens) <= limit and size <= self._cache.maxsize:
            with self._lock:
                self._cache[segment] = _CachedSegment(tokens, size)
        return tokens

    def _encode_segment(self, segment: str) -> Iterator[list[int]]:
        match = self._control.match(segment)
        control = match[0] if match else ""
        text = segment.replace(self._secret, "")
        if not self._control.search(text, len(control)):
            # The two are tokenised together, since a control token can strip the spaces after it.
            yield from self._tokenizer.encode_lazily(text)
        elif control:
            yield self._tokenizer.encode(control)
            yield from self._tokenizer.encode_plain_after_token(text[len(control) :])
        else:
            yield from self._tokenizer.encode_lazily(text, plain=True)


def _any_token_pattern(tokens: Iterable[str], lstrip_tokens: Collection[str]) -> str:
    """Returns a regular expression for the tokens, each with the spaces before it that it takes."""
    alternatives = []
    for text in sorted(tokens, key=len, reverse=True):
        # Without the look behind, each space of a long run would start a search to its end.
        spaces = r"(?:(?<!\s)\s+)?" if text in lstrip_tokens else ""
        alternatives.append(spaces + re.escape(text))
    return "|".join(alternatives) or NEVER_MATCHES
