"""Reads the arguments of a call whose values are unquoted text between tags."""

from itertools import pairwise, product
from typing import NamedTuple

from lucebox.chat.tools.cursor import Cursor, MalformedError
from lucebox.chat.tools.partial_call import PartialCall
from lucebox.chat.tools.tag_syntax import Next, TagSyntax
from lucebox.chat.tools.tag_value import ValueReader
from lucebox.chat.tools.values import reads_as


class _Mention(NamedTuple):
    """A closer in the value of `key` may have been real, if the key of `text_after` was lost."""

    key: str
    text_after: str


class TagReader:
    def __init__(self, cursor: Cursor, syntax: TagSyntax, call: PartialCall) -> None:
        self._cursor = cursor
        self._syntax = syntax
        self._call = call
        self._mentions: list[_Mention] = []

    def read_arguments(self) -> None:
        """Reads up to the closers of the call."""
        self._call.unquoted = True
        while key := self._accept_key():
            reader = ValueReader(self._cursor, self._syntax, self._call, key)
            value = reader.read()
            self._call.add(key, value)
            self._note_mention(key, value, reader.is_padded)
        self._check_for_lost_keys()
        self._check_ending()

    def _accept_key(self) -> str:
        """One stray tag may come before a key, and a key may come twice."""
        syntax = self._syntax
        ahead = self._cursor.fork()
        syntax.skip_value_closers(ahead)
        stray = ahead.accept(*syntax.call_closers, syntax.call_openers[0])
        if stray and not ahead.lookahead().sees(syntax.key_opener):
            return ""
        key = syntax.read_key(ahead)
        while key:
            self._cursor.position = ahead.position
            if not ahead.sees(syntax.key_opener) or syntax.read_key(ahead) != key:
                break
        return key

    def _check_ending(self) -> None:
        cursor = self._cursor
        syntax = self._syntax
        syntax.skip_value_closers(cursor)
        if cursor.sees(*syntax.call_closers):
            return
        # With no padding, the end of the last closer's line is enough to tell junk from the value.
        has_junk = (
            not syntax.pads_values and cursor.peek("\n") and not cursor.sees(syntax.key_opener)
        )
        if not self._call.arguments or (syntax.next_at(cursor) is Next.TEXT and not has_junk):
            raise MalformedError("the call is not closed")
        self._call.lacks_ending = True

    def _note_mention(self, key: str, value: str, is_padded: bool) -> None:
        closer = self._syntax.value_closer
        before, found, after = value.partition(f"\n{closer}" if is_padded else closer)
        is_opened = any(opener in before for opener in self._syntax.lookalikes)
        opener = self._syntax.value_opener
        if opener and opener not in before and opener in after.partition("\n")[0]:
            raise MalformedError("a value may be two, with a damaged key between them")
        if found and not is_opened and after.startswith(("\n", "<")):
            self._mentions.append(_Mention(key, after.removeprefix("\n")))

    def _check_for_lost_keys(self) -> None:
        """A value that mentions a closer looks just like two values, if the second lost its key."""
        if not self._mentions:
            return
        declared = self._call.declared_keys()
        successors = dict(pairwise(declared))
        missing = self._call.missing_keys()
        absent = [key for key in declared if key not in self._call.arguments]
        for mention, key in product(self._mentions, absent):
            is_expected = successors.get(mention.key) == key or key in missing
            if self._could_be_value_of(key, mention, is_expected):
                raise MalformedError(f"{key} may have lost its tag")

    def _could_be_value_of(self, key: str, mention: _Mention, is_expected: bool) -> bool:
        opener = self._syntax.key_opener
        line, _, _ = mention.text_after.partition("\n")
        tag = f"{opener}{key}>"
        has_piece = any(piece in line for piece in (opener, f"{key}>", f"{key}<"))
        if has_piece or tag.startswith(line) or tag.endswith(line):
            return True  # This is what is left of its tag.
        node = self._call.schema.property_named(key)
        if not reads_as(mention.text_after, node):
            return False
        # Any text is a string, so for a string it takes more: its turn, or that it is required.
        return is_expected or not node.allows_any_string()
