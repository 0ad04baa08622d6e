"""Divides a stream of text into prose and tool calls, in any call format."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lucebox.chat.conversation import ToolCall
from lucebox.chat.quotation import Quotation, Quoted
from lucebox.chat.thinking import ThinkingMarkers
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.cursor import Cursor, Ending, IncompleteError, MalformedError
from lucebox.chat.tools.markup import MarkupReader, Place
from lucebox.chat.tools.partial_call import OfferedTools, PartialCall, Tools

# Each attempt reads a call from its start. To keep the work linear, the next waits until the call
# has grown by a share of its length. Only the first few markers in it bring an attempt forward.
MAX_EARLY_ATTEMPTS = 8
RETRY_GROWTH = 1 / 8
STREAMING_RETRY_GROWTH = 1 / 128
MAX_BROKEN_EXAMPLES = 8  # Each may have cost a search to the end of the text.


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

    def __init__(
        self, call_format: ToolCallFormat, tools: Tools, thinking: ThinkingMarkers | None = None
    ) -> None:
        self._format = call_format
        self._tools = OfferedTools(tools)
        # A call is not meant between these pairs of markers: a later thought, and an argument
        # whose own call has lost its start.
        self._enclosures = {thinking.opener: thinking.closer} if thinking else {}
        if call_format.argument_tags:
            first_tag, last_tag = call_format.argument_tags
            self._enclosures[first_tag] = last_tag
        starts = call_format.body_starts(tools)
        self._markers = (*call_format.delimiters, *starts, *self._enclosures)
        is_streamed = any(tool.streamed for tool in tools.values())
        self._retry_growth = STREAMING_RETRY_GROWTH if is_streamed else RETRY_GROWTH

        self._quotation = Quotation()
        self._place = Place.REPLY_START
        self._follows_letter = False
        self._held = ""
        self._next_attempt = 0  # The held text is read again once it is this long.
        self._early_attempts = 0
        self._broken_examples = 0

    def feed(self, text: str) -> list[Piece]:
        markers = self._format.delimiters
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
        if quoted := self._quotation.state:
            yield from self._scan_example(cursor, marker, quoted)
        elif marker in self._enclosures:
            is_mention = marker in self._format.argument_tags and self._place is Place.MID_LINE
            yield from self._take_prose(len(marker))
            if not is_mention:
                self._quotation.enclose(self._enclosures[marker], Quoted.MAYBE)
        elif self._follows_letter and marker[0].isalnum():
            yield from self._take_prose(1)  # This is only the end of another word.
        else:
            yield from self._scan_call(cursor, marker)

    def _scan_example(self, cursor: Cursor, marker: str, quoted: Quoted) -> Iterator[Piece]:
        """Quoted calls count only if they end the reply, and the quotation may be an oversight."""
        may_count = quoted is Quoted.MAYBE and marker in self._format.openers
        reader = MarkupReader(cursor, self._format, self._tools, self._place)
        calls = []
        if self._broken_examples < MAX_BROKEN_EXAMPLES:
            try:
                calls = reader.read_example(spans_paragraphs=may_count)
            except MalformedError:
                if reader.call.has_arguments:
                    self._broken_examples += 1
        if not calls:
            yield from self._take_prose(len(marker))
            return
        if may_count and all(call.name in self._tools for call in calls) and cursor.at_end():
            yield self._take_markup(cursor.position, calls)
        else:
            yield from self._take_example(cursor.position)

    def _scan_call(self, cursor: Cursor, marker: str = "") -> Iterator[Piece]:
        """At the start of a reply and after a call, a call needs no marker to be tried."""
        strays = (*self._format.closers, *self._format.body_closers, ";")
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
            yield self._take_markup(cursor.position, calls)
            self._place = Place.IN_CALL if is_open else Place.AFTER_CALL
        else:
            yield from self._take_example(cursor.position)

    def _give_up(self, reader: MarkupReader, cursor: Cursor, marker: str) -> Iterator[Piece]:
        """Lets go of the start of text that is no call. The rest of it is scanned as prose."""
        openers = self._format.openers
        if reader.body_start is None:
            is_meant_as_closer = reader.has_opener and self._place is Place.AFTER_CALL
            if is_meant_as_closer:
                start = Cursor(self._held, Ending.STOPPED)
                opener = start.seek(*openers)
                yield self._take_markup(start.position + len(opener))
            else:
                yield from self._take_prose(len(marker))
            return
        starts_again = not reader.call.has_arguments and cursor.lookahead().sees(*openers)
        if reader.has_opener and starts_again:
            yield from self._take_example(cursor.position)
        elif reader.has_opener or reader.is_in_call:
            # The rest of a broken call may hold a value that shows another call.
            yield from self._take_prose(reader.body_start)
            closer = self._format.closer
            state = Quoted.YES if reader.is_in_call and closer else Quoted.MAYBE
            self._quotation.enclose(closer or self._format.opener, state)
        else:
            yield from self._take_prose(len(marker))

    def _take_example(self, length: int) -> Iterator[str]:
        """The quotes and fences inside an example do not bear on the prose around it."""
        self._quotation.feed("_")
        self._place = Place.MID_LINE
        self._follows_letter = False
        yield self._take(length)

    def _take_prose(self, length: int) -> Iterator[str]:
        prose = self._take(length)
        self._quotation.feed(prose)
        self._place = Place.LINE_START if self._quotation.at_line_start else Place.MID_LINE
        if prose:
            self._follows_letter = prose[-1].isalnum() or prose[-1] == "_"
            yield prose

    def _take_markup(self, length: int, calls: Iterable[ToolCall] = ()) -> Markup:
        self._quotation = Quotation()
        self._follows_letter = False
        return Markup(self._take(length), tuple(calls))

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        if taken:
            self._early_attempts = 0
        return taken


def calls_in(pieces: Iterable[Piece]) -> list[ToolCall]:
    return [call for piece in pieces if isinstance(piece, Markup) for call in piece.calls]
