"""Reads arguments whose values are unquoted text between tags.

Nothing in such a value is escaped, so a tag may be a mention, and a closer may be missing. A value
ends at the first closer that no tag inside it has opened and that more of the call follows. Only a
value without such a closer is repaired: it ends where the next part of the call begins.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import Enum, auto
from itertools import pairwise, product
from typing import NamedTuple

from lucebox.chat.tools.cursor import Cursor, IncompleteError, MalformedError, ends_with_piece
from lucebox.chat.tools.partial_call import PartialCall
from lucebox.chat.tools.values import reads_as

# After a call, this much text is searched for a sign that its closers were part of a value.
LOOKAHEAD_CHARACTERS = 2048
# A repair is given up after this many more tags, so that a model that loops costs linear time.
MAX_TAGS_AFTER_REPAIR = 1000


class _Next(Enum):
    """This is what follows a closer."""

    KEY = auto()
    CALL_END = auto()
    REPLY_END = auto()
    TEXT = auto()


class _End(NamedTuple):
    position: int
    has_closer: bool
    is_ambiguous: bool = False


class _Mention(NamedTuple):
    """A closer in the value of `key` may have been real, if the key of `text_after` was lost."""

    key: str
    text_after: str


class TagReader(ABC):
    key_opener: str
    value_closer: str
    call_openers: tuple[str, ...]
    call_closers: tuple[str, ...]
    pads_values: bool  # A newline on either side of a value is no part of it.

    def __init__(self, cursor: Cursor, call: PartialCall) -> None:
        self._cursor = cursor
        self._call = call
        self._tags = (self.key_opener, self.value_closer, *self.call_openers, *self.call_closers)
        self._mentions: list[_Mention] = []
        call.unquoted = True

        # These describe the value that is being read.
        self._key = ""
        self._start = 0
        self._is_padded = False  # Its real tags then stand on lines of their own.
        self._repair: _End | None = None

    @abstractmethod
    def _read_key(self, cursor: Cursor) -> str:
        """Passes a key's tags and returns the key, or else returns the empty string."""

    def read_arguments(self) -> None:
        """Reads up to the closers of the call."""
        cursor = self._cursor
        while key := self._accept_next_key():
            self._call.add(key, self._read_value(key))
        self._check_for_lost_keys()

        self._skip_repeated_closers(cursor)
        if cursor.sees(*self.call_closers):
            return
        # In a value with no padding, its closer's end of line is enough to tell junk from it.
        has_junk = not self.pads_values and cursor.peek("\n") and not cursor.sees(self.key_opener)
        if not self._call.arguments or not (has_junk or self._next(cursor) is not _Next.TEXT):
            raise MalformedError("the call is not closed")
        self._call.lacks_ending = True

    def _accept_next_key(self) -> str:
        """One stray tag may come before a key, and a key may come twice."""
        ahead = self._cursor.fork()
        self._skip_repeated_closers(ahead)
        stray = ahead.accept(*self.call_closers, self.call_openers[0])
        if stray and not ahead.lookahead().sees(self.key_opener):
            return ""
        key = self._read_key(ahead)
        while key:
            self._cursor.position = ahead.position
            if not ahead.sees(self.key_opener) or self._read_key(ahead) != key:
                break
        return key

    def _read_value(self, key: str) -> str:
        cursor = self._cursor
        self._key = key
        self._call.set_open_string(key, "")
        self._is_padded = self.pads_values and bool(cursor.accept_here("\n"))
        self._start = cursor.position
        end = self._find_end(cursor.fork())
        if end.is_ambiguous:
            raise MalformedError("a value could end in two places")
        value = cursor.between(self._start, end.position)
        cursor.position = end.position
        if end.has_closer:
            cursor.accept_here(self.value_closer)
            value = value.removesuffix("\n") if self.pads_values else value
        else:
            value = value.removesuffix("\n")
            # A blank line is either the value's own, or where its closer should have been.
            if value.endswith("\n") or ends_with_piece(value, self.value_closer):
                raise MalformedError("a value's end is unclear")
        self._note_mentions(value)
        return value

    def _find_end(self, scan: Cursor) -> _End:
        self._repair = None
        try:
            return self._scan_for_end(scan)
        except IncompleteError:
            certain = min(scan.position, self._repair.position) if self._repair else scan.position
            start = scan.between(self._start, certain).removesuffix("\n")
            self._call.set_open_string(self._key, start)
            raise

    def _scan_for_end(self, scan: Cursor) -> _End:
        tags_after_repair = 0
        for tag, depth in self._tags_with_depth(scan):
            if tag == self.value_closer and depth == 0 and (end := self._closing_end(scan)):
                return end
            if self._repair:
                tags_after_repair += 1
                if tags_after_repair > MAX_TAGS_AFTER_REPAIR:
                    raise MalformedError("a value is not closed")
                continue
            self._repair = self._repaired_end(tag, depth, scan)
            if self._repair and not self._repair.is_ambiguous and self._is_sure_end(tag, scan):
                break
        if not self._repair:
            raise MalformedError("a value is not closed")
        return self._repair

    def _tags_with_depth(self, scan: Cursor) -> Iterator[tuple[str, int]]:
        """Moves to each tag in turn, and counts the arguments that are open before it."""
        depth = 0
        while tag := scan.seek(*self._tags):
            yield tag, depth
            if tag == self.key_opener and self._read_key(scan.fork()):
                depth += 1
            elif tag == self.value_closer:
                depth = max(0, depth - 1)
            scan.position += len(tag)

    def _closing_end(self, scan: Cursor) -> _End | None:
        """Returns the value's end, if the closer here is its own."""
        after = self._after_closer(scan)
        following = self._next(after)
        if following is _Next.TEXT or not self._stands_alone(scan, after):
            return None
        if following is _Next.CALL_END and self._has_spare_closer(after):
            return None
        # A closer that follows another is doubled, or ends a value that holds a whole argument.
        is_repeated = scan.text[self._start : scan.position].rstrip().endswith(self.value_closer)
        could_be_doubled = is_repeated and self._repair is not None and not self._repair.has_closer
        is_ambiguous = could_be_doubled and not (self._repair and self._repair.is_ambiguous)
        return _End(scan.position, has_closer=True, is_ambiguous=is_ambiguous)

    def _repaired_end(self, tag: str, depth: int, scan: Cursor) -> _End | None:
        """Returns the end that the tag here gives to a value that has no closer of its own."""
        after = scan.fork()
        if tag == self.value_closer:
            after = self._after_closer(scan)
            may_precede_junk = not self.pads_values and depth == 0 and after.peek("\n")
            if may_precede_junk or self._next(after) is not _Next.TEXT:
                return _End(scan.position, has_closer=True)
            return None
        if tag == self.key_opener:
            key = self._read_key(after)
            is_cut = not key and self._starts_line(scan)
            if not is_cut and not self._is_new_key(key):
                return None
        else:
            after.accept_here(tag)
        if not self._stands_alone(scan, after):
            return None
        # An opener may begin an example in the value, and a closer in it may have been real.
        has_mention = self.value_closer in scan.text[self._start : scan.position]
        is_ambiguous = tag in self.call_openers or has_mention
        return _End(scan.position, has_closer=False, is_ambiguous=is_ambiguous)

    def _has_spare_closer(self, after: Cursor) -> bool:
        """Returns whether the call seems to end again, so that its first end is a mention."""
        ahead = after.lookahead(LOOKAHEAD_CHARACTERS)
        ahead.skip(self.value_closer, *self.call_closers)
        if ahead.sees(self.key_opener, *self.call_openers):
            return False
        has_other_call = False
        for tag, depth in self._tags_with_depth(ahead):
            has_other_call |= tag in self.call_openers
            is_repeated = ahead.text[: ahead.position].rstrip().endswith(tag)
            if tag != self.value_closer or depth > 0 or is_repeated:
                continue
            rest = self._after_closer(ahead)
            if self._stands_alone(ahead, rest) and self._next(rest) in (_Next.KEY, _Next.CALL_END):
                if has_other_call:
                    raise MalformedError("a closer could belong to either of two calls")
                return True
        return False

    def _is_sure_end(self, tag: str, scan: Cursor) -> bool:
        """Returns whether the closer here leads straight to a new argument or to another call."""
        after = scan.fork()
        after.accept_here(tag)
        if tag == self.key_opener:
            return False
        if tag == self.value_closer and self._is_new_key(self._read_key(after.fork())):
            return True
        has_ended = bool(after.skip(*self.call_closers)) or tag in self.call_closers
        return has_ended and bool(after.sees(*self.call_openers))

    def _is_new_key(self, key: str) -> bool:
        declared = self._call.declared_keys()
        is_new = key not in ("", self._key, *self._call.arguments)
        return is_new and (key in declared or not declared)

    def _after_closer(self, scan: Cursor) -> Cursor:
        after = scan.fork()
        after.accept_here(self.value_closer)
        # In a padded value, a closer in mid-line before one on the next line is a mention.
        if not self._is_padded or self._starts_line(scan):
            self._skip_repeated_closers(after)
        return after

    def _skip_repeated_closers(self, cursor: Cursor) -> None:
        while cursor.accept_here(self.value_closer, "\n" + self.value_closer):
            pass

    def _next(self, cursor: Cursor) -> _Next:
        if cursor.sees(*self.call_closers, *self.call_openers):
            return _Next.CALL_END
        if cursor.at_end():
            return _Next.REPLY_END
        return _Next.KEY if self._read_key(cursor.fork()) else _Next.TEXT

    def _stands_alone(self, tag: Cursor, after: Cursor) -> bool:
        return not self._is_padded or self._starts_line(tag) or bool(after.peek("\n"))

    def _starts_line(self, tag: Cursor) -> bool:
        return tag.text.endswith("\n", 0, tag.position)

    def _note_mentions(self, value: str) -> None:
        closer = f"\n{self.value_closer}" if self._is_padded else self.value_closer
        before, found, after = value.partition(closer)
        # XML of the value's own, such as <parameter name="x">, may have opened it.
        is_opened = self.value_closer.replace("/", "").rstrip(">") in before
        if found and not is_opened and after.startswith(("\n", "<")):
            self._mentions.append(_Mention(self._key, after.removeprefix("\n")))

    def _check_for_lost_keys(self) -> None:
        """A value that mentions a closer looks just like two values, if the second lost its key."""
        absent = [key for key in self._call.declared_keys() if key not in self._call.arguments]
        for mention, key in product(self._mentions, absent):
            if self._could_be_value_of(key, mention):
                raise MalformedError(f"{key} may have lost its tag")

    def _could_be_value_of(self, key: str, mention: _Mention) -> bool:
        call = self._call
        line, _, _ = mention.text_after.partition("\n")
        tag = f"{self.key_opener}{key}>"
        has_piece = any(piece in line for piece in (self.key_opener, f"{key}>", f"{key}<"))
        if has_piece or tag.startswith(line) or tag.endswith(line):
            return True  # This is what is left of its tag.
        node = call.schema.property_named(key)
        if not reads_as(mention.text_after, node):
            return False
        is_successor = (mention.key, key) in pairwise(call.declared_keys())
        return is_successor or key in call.missing_keys() or not node.allows_any_string()
