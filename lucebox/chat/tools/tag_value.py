"""Finds the end of a value that is unquoted text between tags.

Nothing in such a value is escaped, so a tag may be a mention, and a closer may be missing. A value
ends at the first closer that no tag inside it has opened and that more of the call follows. Only a
value without such a closer is repaired: it ends where the next part of the call begins.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lucebox.chat.quotation import Quotation, Quoted
from lucebox.chat.tools.cursor import Cursor, IncompleteError, MalformedError, ends_with_piece
from lucebox.chat.tools.partial_call import PartialCall
from lucebox.chat.tools.tag_syntax import Next, TagSyntax

# After a call, this much text is searched for a sign that its closers were part of a value.
LOOKAHEAD_CHARACTERS = 2048
# A repair is given up after this many more tags, so that a model that loops costs linear time.
MAX_TAGS_AFTER_REPAIR = 1000
REST_OF_LINE = re.compile(r".*")
LAST_TAG = re.compile(r"<(/?)([\w-]+)>\Z")


class _End(NamedTuple):
    position: int
    has_closer: bool
    is_ambiguous: bool = False


class ValueReader:
    """Reads the value of `key`, from right after the key's tags."""

    def __init__(self, cursor: Cursor, syntax: TagSyntax, call: PartialCall, key: str) -> None:
        call.set_open_string(key, "")
        # In a padded value, a real tag starts or ends a line.
        self.is_padded = syntax.pads_values and bool(cursor.accept_here("\n"))
        self._cursor = cursor
        self._syntax = syntax
        self._call = call
        self._key = key
        self._start = cursor.position
        self._repair: _End | None = None  # The value ends here if it has no closer of its own.

    def read(self) -> str:
        cursor = self._cursor
        scan = cursor.fork()
        try:
            end = self._find_end(scan)
        except IncompleteError:
            certain = self._repair.position if self._repair else scan.position
            start = cursor.between(self._start, certain).removesuffix("\n")
            self._call.set_open_string(self._key, start)
            raise
        if end.is_ambiguous:
            raise MalformedError("a value could end in two places")

        value = cursor.between(self._start, end.position)
        cursor.position = end.position
        if end.has_closer:
            cursor.accept_here(self._syntax.value_closer)
            return value.removesuffix("\n") if self._syntax.pads_values else value
        if self._syntax.has_lines:
            value = value.removesuffix("\n")
        if self._may_end_in_closer(value):
            raise MalformedError("a value's end is unclear")
        return value

    def _may_end_in_closer(self, value: str) -> bool:
        """A blank line, a piece of the closer or a wrong tag may stand where the closer should."""
        closer = self._syntax.value_closer
        if tag := LAST_TAG.search(value):
            is_closing, name = tag.groups()
            return f"<{name}" not in value if is_closing else name in closer
        return value.endswith("\n") or ends_with_piece(value, closer)

    def _walk(self, scan: Cursor) -> Iterator[tuple[str, int]]:
        """Moves to each tag in turn. Yields it, and how many arguments are open before it."""
        syntax = self._syntax
        openers = (syntax.key_opener, *syntax.lookalikes)
        tags = (*openers, syntax.value_closer, *syntax.call_openers, *syntax.call_closers)
        depth = 0
        while tag := scan.seek(*tags):
            if tag not in syntax.lookalikes:
                yield tag, depth
            if tag in openers and self._opens_argument(tag, scan):
                depth += 1
            elif tag == syntax.value_closer:
                depth = max(0, depth - 1)
            scan.position += len(tag)

    def _opens_argument(self, tag: str, scan: Cursor) -> bool:
        """In a padded value, `a <parameter=x> tag` is a mention that no closer answers."""
        if tag == self._syntax.key_opener and not self._syntax.read_key(scan.fork()):
            return False
        if not self.is_padded or _starts_line(scan):
            return True
        line = scan.fork().take(REST_OF_LINE)
        return line.endswith(">") or self._syntax.value_closer in line

    def _find_end(self, scan: Cursor) -> _End:
        tags_after_repair = 0
        for tag, depth in self._walk(scan):
            if tag == self._syntax.value_closer and depth == 0 and self._is_own_closer(scan):
                return _End(scan.position, has_closer=True, is_ambiguous=self._may_be_stray(scan))
            if self._repair:
                tags_after_repair += 1
                if tags_after_repair > MAX_TAGS_AFTER_REPAIR:
                    raise MalformedError("a value is not closed")
                continue
            self._repair = self._repair_at(tag, depth, scan)
            if self._repair and not self._repair.is_ambiguous and self._is_sure_end(tag, scan):
                break
        if not self._repair:
            raise MalformedError("a value is not closed")
        return self._repair

    def _is_own_closer(self, scan: Cursor) -> bool:
        after = self._after_closer(scan)
        following = self._syntax.next_at(after)
        if following is Next.TEXT or not self._stands_alone(scan, after):
            return False
        return following is not Next.CALL_END or not self._call_ends_again(after)

    def _may_be_stray(self, scan: Cursor) -> bool:
        """Where a repair would do as well, a second or a last closer may be one too many."""
        repair = self._repair
        if not repair or repair.has_closer or repair.is_ambiguous:
            return False
        return self._follows_closer(scan) or self._after_closer(scan).at_end()

    def _call_ends_again(self, after: Cursor) -> bool:
        """Returns whether a proper end of the value comes later, which makes this one a mention."""
        syntax = self._syntax
        ahead = after.lookahead(LOOKAHEAD_CHARACTERS)
        ahead.skip(syntax.value_closer, *syntax.call_closers)
        if ahead.sees(syntax.key_opener, *syntax.call_openers):
            return False
        has_other_call = False
        for tag, depth in self._walk(ahead):
            has_other_call |= tag in syntax.call_openers
            if tag == syntax.value_closer and depth == 0 and self._is_proper_end(ahead):
                if has_other_call:
                    raise MalformedError("a closer could belong to either of two calls")
                return True
        return False

    def _is_proper_end(self, scan: Cursor) -> bool:
        """Prose after a call may talk about closers, but not in the call's own layout."""
        if self._follows_closer(scan) or (self.is_padded and not _starts_line(scan)):
            return False
        quotation = Quotation()
        quotation.feed(scan.text[self._start : scan.position])
        if quotation.state is not Quoted.NO:
            return False
        after = self._after_closer(scan)
        has_key = self._is_new_key(self._syntax.read_key(after.fork()))
        return has_key or all(map(after.accept, self._syntax.call_closers))

    def _repair_at(self, tag: str, depth: int, scan: Cursor) -> _End | None:
        """Returns the end that the tag here would give to a value with no closer of its own."""
        syntax = self._syntax
        if tag == syntax.value_closer:
            after = self._after_closer(scan)
            may_precede_junk = not syntax.pads_values and depth == 0 and after.peek("\n")
            if may_precede_junk or syntax.next_at(after) is not Next.TEXT:
                return _End(scan.position, has_closer=True)
            return None

        after = scan.fork()
        if tag == syntax.key_opener:
            key = syntax.read_key(after)
            is_cut = not key and _starts_line(scan)
            if not is_cut and not self._is_new_key(key):
                return None
        else:
            after.accept_here(tag)
        if not self._stands_alone(scan, after):
            return None
        # An opener may begin an example in the value, and an earlier closer may have been real.
        has_closer = syntax.value_closer in scan.text[self._start : scan.position]
        is_ambiguous = tag in syntax.call_openers or has_closer
        return _End(scan.position, has_closer=False, is_ambiguous=is_ambiguous)

    def _is_sure_end(self, tag: str, scan: Cursor) -> bool:
        """Returns whether the tag is a closer that leads straight to a new key or another call."""
        syntax = self._syntax
        after = scan.fork()
        if tag == syntax.value_closer:
            after.accept_here(tag)
            if self._is_new_key(syntax.read_key(after.fork())):
                return True
        return bool(after.skip(*syntax.call_closers) and after.sees(*syntax.call_openers))

    def _is_new_key(self, key: str) -> bool:
        """Any other key is a mention, since as an argument it would be a second mistake."""
        call = self._call
        declared = call.declared_keys()
        takes_any_key = not declared or call.schema.schema.get("additionalProperties")
        is_allowed = key in declared or bool(takes_any_key)
        return is_allowed and key not in ("", self._key, *call.arguments)

    def _after_closer(self, scan: Cursor) -> Cursor:
        after = scan.fork()
        after.accept_here(self._syntax.value_closer)
        # In a padded value, a closer in mid-line before one on the next line is a mention.
        if not self.is_padded or _starts_line(scan):
            self._syntax.skip_value_closers(after)
        return after

    def _follows_closer(self, scan: Cursor) -> bool:
        return scan.text[self._start : scan.position].rstrip().endswith(self._syntax.value_closer)

    def _stands_alone(self, tag: Cursor, after: Cursor) -> bool:
        return not self.is_padded or _starts_line(tag) or bool(after.peek("\n"))


def _starts_line(tag: Cursor) -> bool:
    return tag.text.endswith("\n", 0, tag.position)
