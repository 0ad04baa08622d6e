"""Finds how a sequence went on where its last tokens occurred before, through an index in C."""

from array import array
from typing import NamedTuple

from lucebox.engine.batch import INTS
from lucebox.engine.native import Handle, checked, ffi, lib

LONGEST_MATCH: int = lib.LB_LONGEST_MATCH


class Continuations(NamedTuple):
    """What followed the latest occurrences of a sequence's longest suffix."""

    is_own: bool  # they lie in the sequence itself, and not in the history
    length: int  # of the suffix
    tokens: list[int]  # `depth` tokens for each occurrence, oldest first; NONE past a text's end


class Text:
    """An index of tokens. If it has a `window`, it forgets all but that many of the latest."""

    def __init__(self, window: int = 0) -> None:
        self._handle = Handle("text", lib.lb_text_create(window), lib.lb_text_destroy)
        self._pointer = self._handle.pointer
        self._found = ffi.new("lb_continuations *")

    def append(self, tokens: "array[int]") -> None:
        with ffi.from_buffer(INTS, tokens) as native:
            checked(lib.lb_text_append(self._pointer, native, len(tokens)))

    def look_up(self, tokens: "array[int]", history: "Text", depth: int) -> Continuations:
        """Catches up with `tokens`, which must begin with this text, and searches both texts."""
        found = self._found
        with ffi.from_buffer(INTS, tokens) as native:
            checked(
                lib.lb_lookup(self._pointer, native, len(tokens), history._pointer, depth, found)
            )
        following = ffi.unpack(found.tokens, found.count * depth)
        return Continuations(found.is_own, found.length, following)
