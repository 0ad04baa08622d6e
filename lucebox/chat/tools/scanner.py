"""Divides a stream of text into prose and tool calls, in any call format."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lucebox.chat.conversation import ToolCall
from lucebox.chat.detokenizer import spelled, unescape
from lucebox.chat.quotation import Quotation
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.cursor import BLANKS, Cursor, Ending, IncompleteError, MalformedError
from lucebox.chat.tools.markup import MarkupReader, Place
from lucebox.chat.tools.partial_call import PartialCall, Tools

# Each attempt reads a call from its start. To keep the work linear, the next waits until the call
# has grown by a share of its length. Only the first few markers in it bring an attempt forward.
MAX_EARLY_ATTEMPTS = 8
RETRY_GROWTH = 1 / 8
STREAMING_RETRY_GROWTH = 1 / 128


@dataclass(frozen=True)
class Markup:
    """This text was calls, or a stray marker beside one."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    is_cut: bool = False  # A length limit ended the text inside a call.


Piece = str | Markup | PartialCall


class CallScanner:
    """Prose passes through as it comes. What may be a call is held until that is decided.

    The prose and the markup that it returns add up to the text that it was fed. Between them, it
    reports the progress of a call that is sure to be meant.
    """

    def __init__(self, call_format: ToolCallFormat, tools: Tools) -> None:
        self.calls: list[ToolCall] = []
        self._format = call_format
        self._tools = tools
        self._openers = (call_format.opener, spelled(call_format.opener))
        self._closers = (call_format.closer, spelled(call_format.closer))
        starts = call_format.body_starts(tools)
        self._markers = (*self._openers, *self._closers, *starts, *call_format.argument_tags)
        is_streamed = any(tool.streamed for tool in tools.values())
        self._retry_growth = STREAMING_RETRY_GROWTH if is_streamed else RETRY_GROWTH

        self._quotation = Quotation()
        self._place = Place.REPLY_START
        self._follows_letter = False
        self._held = ""
        self._next_attempt = 0  # The held text is read again once it is this long.
        self._early_attempts = 0
        # These close the calls that are broken or only shown. A call inside one is part of a value.
        self._awaited_closers: list[str] = []

    def feed(self, text: str) -> list[Piece]:
        markers = (self._format.opener, self._format.closer)
        has_marker = any(marker in self._held[1 - len(marker) :] + text for marker in markers)
        self._held += text
        if len(self._held) < self._next_attempt:
            if not has_marker or self._early_attempts == MAX_EARLY_ATTEMPTS:
                return []
            self._early_attempts += 1
        return list(self._scan(Ending.OPEN))

    def flush(self, *, cut_short: bool) -> list[Piece]:
        """Ends the stream. A broken call comes back as prose, unless a length limit broke it."""
        pieces = list(self._scan(Ending.CUT if cut_short else Ending.STOPPED))
        return [*pieces, *self._take_prose(len(self._held))]

    def _scan(self, ending: Ending) -> Iterator[Piece]:
        self._next_attempt = 0
        try:
            while self._held:
                cursor = Cursor(self._held, ending)
                if self._place in (Place.LINE_START, Place.MID_LINE):
                    yield from self._scan_prose(cursor)
                else:
                    yield from self._scan_call(cursor)
        except IncompleteError:
            self._next_attempt = int(len(self._held) * (1 + self._retry_growth))

    def _scan_prose(self, cursor: Cursor) -> Iterator[Piece]:
        try:
            marker = cursor.seek(*self._markers)
        except IncompleteError:
            yield from self._take_prose(cursor.position)
            raise
        yield from self._take_prose(cursor.position)
        if marker:
            yield from self._scan_marker(marker, Cursor(self._held, cursor.ending))

    def _scan_marker(self, marker: str, cursor: Cursor) -> Iterator[Piece]:
        """Decides about a marker in prose, which is at the start of the held text."""
        is_spelled = marker != unescape(marker)
        if self._awaited_closers or self._quotation.is_open or is_spelled:
            yield from self._pass_shown_marker(marker, cursor.lookahead())
        elif marker in self._format.argument_tags:
            first_tag, last_tag = self._format.argument_tags
            if marker == first_tag and self._quotation.at_line_start:
                self._awaited_closers.append(last_tag)  # Its call has lost its start.
            yield from self._take_prose(len(marker))
        elif self._follows_letter and marker[0].isalnum():
            yield from self._take_prose(1)  # This is only the end of another word.
        else:
            yield from self._scan_call(cursor, marker)

    def _scan_call(self, cursor: Cursor, marker: str = "") -> Iterator[Piece]:
        """At the start of a reply and after a call, a call needs no marker to be tried."""
        strays = (self._format.closer, *self._format.body_closers, ";")
        if self._place is Place.AFTER_CALL and cursor.accept(*strays):
            yield self._take_markup(cursor.position)
            return
        reader = MarkupReader(cursor, self._format, self._tools, self._place)
        try:
            calls, is_open = reader.read()
        except IncompleteError:
            if cursor.ending is Ending.CUT and (reader.has_opener or reader.is_in_call):
                yield Markup(self._take(len(self._held)), is_cut=reader.body_start is not None)
            elif reader.is_in_call:
                yield reader.call
            raise
        except MalformedError:
            yield from self._give_up(reader, cursor, marker)
            return
        if calls:
            self.calls += calls
            yield self._take_markup(cursor.position, calls)
            self._place = Place.IN_CALL if is_open else Place.AFTER_CALL
        else:
            yield from self._take_prose(cursor.position)

    def _give_up(self, reader: MarkupReader, cursor: Cursor, marker: str) -> Iterator[Piece]:
        """Lets go of the start of text that is no call. The rest of it is scanned as prose."""
        opener = self._format.opener
        closer = self._format.closer
        ahead = cursor.lookahead()
        has_body = reader.body_start is not None
        if reader.is_in_call and not reader.call.has_arguments and ahead.sees(opener):
            yield from self._take_prose(cursor.position)  # The model starts the call again.
        elif reader.is_in_call:
            self._awaited_closers.append(closer)
            yield from self._take_prose(reader.body_start or 0)
        elif reader.has_opener and has_body and ahead.seek(opener, closer) == closer:
            yield from self._take_prose(ahead.position + len(closer))
        elif reader.has_opener and not has_body and self._place is Place.AFTER_CALL:
            yield self._take_markup(self._held.index(opener) + len(opener))  # It meant a closer.
        else:
            yield from self._take_prose(len(marker))

    def _pass_shown_marker(self, marker: str, cursor: Cursor) -> Iterator[str]:
        awaited = self._awaited_closers
        if awaited and (marker in self._closers or unescape(marker) == awaited[-1]):
            awaited.pop()
        if marker in self._openers:
            cursor.skip(*self._openers, "[")
            cursor.take(BLANKS)
            if self._format.starts_body(cursor, self._tools):
                yield from self._take_prose(cursor.position)
                # A quotation may end with the opener's line, but the example does not.
                if awaited or not self._quotation.is_open:
                    awaited.append(self._format.closer)
                return
        yield from self._take_prose(len(marker))

    def _take_prose(self, length: int) -> Iterator[str]:
        prose = self._take(length)
        self._quotation.feed(prose)
        self._place = Place.LINE_START if self._quotation.at_line_start else Place.MID_LINE
        if prose:
            self._follows_letter = prose[-1].isalnum() or prose[-1] == "_"
            yield prose

    def _take_markup(self, length: int, calls: Iterable[ToolCall] = ()) -> Markup:
        self._quotation.feed("\n")
        self._follows_letter = False
        return Markup(self._take(length), tuple(calls))

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        if taken:
            self._early_attempts = 0
        return taken
