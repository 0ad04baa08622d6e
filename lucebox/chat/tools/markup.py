"""Reads the markers around calls' bodies, and decides whether the model meant a call."""

import re
from enum import Enum, auto
from typing import NamedTuple

from lucebox.chat.conversation import ToolCall
from lucebox.chat.detokenizer import spelled
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.cursor import Cursor, Ending, IncompleteError, MalformedError
from lucebox.chat.tools.partial_call import OfferedTools, PartialCall

FENCE = re.compile(r"`+|~+")
LANGUAGE = re.compile(r"[\w+-]*")
SPACES = re.compile(r"[ \t\r]*")
PUNCTUATION = ",;)]}"  # Separators, and brackets that are closed too often.
NEXT_KEY = re.compile(r"""\s*(["']|[\w.-]+[=:]\S)""")
# Without a closer, text that goes on from a call's line to a bracket may be more of the call.
LAST_BRACKET = re.compile(r"[ \t]*\S.*[]}]\s*", re.DOTALL)
MAX_JUNK_CHARACTERS = 256  # More than this between a body and a closer is prose.


class Place(Enum):
    """This is what comes before the text that may be a call."""

    REPLY_START = auto()
    AFTER_CALL = auto()
    IN_CALL = auto()  # The last body had an opener, and no closer has come yet.
    LINE_START = auto()
    MID_LINE = auto()


class _Tail(Enum):
    """This is what comes after a body."""

    CLOSER = auto()
    END = auto()  # The reply ends, or an opener comes.
    BODY = auto()
    PROSE = auto()


class Reading(NamedTuple):
    calls: list[ToolCall]  # This is empty if the text is an example, or no call at all.
    is_open: bool = False  # Another body follows under the same opener.


class MarkupReader:
    """A reader makes one attempt. After an error, its fields show how far it came."""

    def __init__(
        self, cursor: Cursor, call_format: ToolCallFormat, tools: OfferedTools, place: Place
    ) -> None:
        self.call = PartialCall(tools, has_opener=False)
        self.has_opener = place is Place.IN_CALL
        self.body_start: int | None = None
        self._cursor = cursor
        self._format = call_format
        self._tools = tools
        self._place = place
        self._stands_apart = place in (Place.REPLY_START, Place.AFTER_CALL)
        self._is_meant = False

    @property
    def is_in_call(self) -> bool:
        """The text is a call or else a broken one, whatever follows it."""
        return self._is_meant and self.call.is_under_way

    def read(self) -> Reading:
        """Moves the cursor past the text that it has judged, or else raises."""
        cursor = self._cursor
        call_format = self._format
        if self._place is Place.REPLY_START and cursor.sees("`", "~"):
            return self._read_fenced_reply()
        self.has_opener |= not cursor.skip(*call_format.delimiters).isdisjoint(call_format.openers)
        self._move_to_body()
        self._is_meant = self.has_opener or (call_format.omits_opener and self._stands_apart)
        return self._read_meant_call() if self._is_meant else self._read_calls_without_opener()

    def read_example(self, *, spans_paragraphs: bool) -> list[ToolCall]:
        """Reads a run of calls in a quotation, without judging them."""
        cursor = self._cursor
        calls: list[ToolCall] = []
        while True:
            self.has_opener = bool(cursor.skip(*self._format.openers))
            self._move_to_body()
            calls += self._read_bodies()[0]
            ahead = cursor.lookahead()
            ends_paragraph = not spans_paragraphs and ahead.peek("\n\n")
            if ends_paragraph or not ahead.sees(*self._format.openers):
                return calls

    def _read_meant_call(self) -> Reading:
        call = self._read_body()
        body_end = self._cursor.position
        tail = self._read_tail()
        if tail is _Tail.PROSE:
            self._pass_junk(body_end)
        return Reading([call], is_open=self.has_opener and tail is _Tail.BODY)

    def _read_calls_without_opener(self) -> Reading:
        """A body alone is as likely an example, so the text around it has to decide."""
        calls, tail = self._read_bodies()
        cursor = self._cursor
        if tail is _Tail.CLOSER:
            after = cursor.lookahead()
            after.take(SPACES)
            ends_line = after.peek("\n", *self._format.openers) or after.at_end()
            return Reading(calls if ends_line or self._place is not Place.MID_LINE else [])
        is_block = self._place is Place.LINE_START and self._format.body_is_markup
        return Reading(calls if tail is _Tail.END and (self._stands_apart or is_block) else [])

    def _read_fenced_reply(self) -> Reading:
        """Calls in code blocks count only if the reply is nothing else."""
        cursor = self._cursor
        calls: list[ToolCall] = []
        while not calls or not cursor.at_end():
            fence = self._accept_fence()
            if not fence:
                raise MalformedError("the reply goes on in prose")
            while not cursor.accept(fence) and not cursor.at_end():
                cursor.skip(*self._format.openers)
                self._move_to_body()
                calls += self._read_bodies()[0]
            if not calls:
                raise MalformedError("the code block is empty")
        return Reading(calls)

    def _accept_fence(self) -> str:
        cursor = self._cursor
        fence = cursor.take_word(FENCE)
        language = cursor.fork()
        if fence and language.take(LANGUAGE) not in self._tools and language.peek(*"\n\r {<["):
            cursor.position = language.position
        return fence

    def _move_to_body(self) -> None:
        if self.has_opener and self._cursor.sees("```"):
            self._accept_fence()  # Its end is junk before the closer.
        self._cursor.accept("[")
        if not self._format.starts_body(self._cursor, self._tools):
            raise MalformedError("no body follows")
        self.body_start = self._cursor.position

    def _read_bodies(self) -> tuple[list[ToolCall], _Tail]:
        calls = []
        tail = _Tail.BODY
        while tail is _Tail.BODY:
            calls.append(self._read_body())
            tail = self._read_tail()
        return calls, tail

    def _read_body(self) -> ToolCall:
        self.call = PartialCall(self._tools, has_opener=self.has_opener)
        self._format.read_body(self._cursor, self.call)
        return self.call.complete()

    def _read_tail(self) -> _Tail:
        cursor = self._cursor
        try:
            cursor.skip(*PUNCTUATION, *self._format.body_closers)
            if cursor.accept(*self._format.closers):
                return _Tail.CLOSER
            if cursor.sees(*self._format.openers) or cursor.at_end():
                return _Tail.END
            ahead = cursor.fork()
            ahead.accept("[")
            if not self._format.starts_body(ahead, self._tools):
                return _Tail.PROSE
            cursor.position = ahead.position
            return _Tail.BODY
        except IncompleteError:
            if cursor.ending is not Ending.CUT:
                raise
            cursor.position = len(cursor.text)  # A complete call survives the limit.
            return _Tail.END

    def _pass_junk(self, body_end: int) -> None:
        """Text between a body and its closer is dropped. Without a closer, it is prose."""
        cursor = self._cursor
        call_format = self._format
        ahead = cursor.lookahead(MAX_JUNK_CHARACTERS)
        closers = (*call_format.closers, *map(spelled, call_format.closers))
        marker = ahead.seek(*call_format.openers, *closers)
        rest = ahead.between(cursor.position, ahead.position)
        if "," in cursor.text[body_end : cursor.position] and NEXT_KEY.match(rest):
            raise MalformedError("another argument follows the call's end")
        if marker in closers:
            signs = (*")]}", *call_format.other_markers, *call_format.argument_tags)
            if any(sign in rest for sign in signs):
                raise MalformedError("the call ends twice")
            cursor.position = ahead.position + len(marker)
        elif not closers and LAST_BRACKET.fullmatch(rest):
            raise MalformedError("the call ends twice")
        elif call_format.closer.startswith(rest.strip()):
            cursor.position = ahead.position
