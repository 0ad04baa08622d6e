"""Generated tokens in, events out: reasoning first, then calls, stray markers and stop strings."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from lucebox.chat.conversation import ToolCall
from lucebox.chat.detokenizer import Detokenizer, unescape
from lucebox.chat.events import Event, Reasoning, Text
from lucebox.chat.markers import MarkerFinder, Trimmer
from lucebox.chat.thinking import (
    THINK_TAGS,
    Phase,
    ReasoningParser,
    SplitText,
    StrayMarkerFilter,
    ThinkingMarkers,
)
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.outbox import CallOutbox
from lucebox.chat.tools.partial_call import PartialCall, Tools
from lucebox.chat.tools.scanner import CallScanner, Markup, Piece


@dataclass(frozen=True)
class OutputForm:
    """What to look for in one request's output."""

    stop: tuple[str, ...] = ()
    markers: ThinkingMarkers | None = None
    phase: Phase = Phase.REPLY
    follows_thinking: bool = False  # the prompt ends in a closed block
    call_format: ToolCallFormat | None = None  # with None, calls are left as text
    tools: Tools = field(default_factory=dict)
    constrained: bool = False  # a grammar decides the reply, so nothing may be added or taken

    def detokenizer(self, added_tokens: Collection[str]) -> Detokenizer:
        markers = [self.markers.opener, self.markers.closer] if self.markers else []
        if self.call_format and not self.constrained:  # a grammar may spell a call's markers
            markers += self.call_format.markers
        return Detokenizer([marker for marker in markers if marker in added_tokens])

    def scanner(self) -> CallScanner | None:
        return CallScanner(self.call_format, self.tools) if self.call_format else None


def reasoning_has_call(form: OutputForm, reasoning: str) -> bool:
    """Returns whether `OutputParser` finds a complete call in the text of a thinking block."""
    thought = _Thought(form)
    thought.feed(reasoning)
    thought.close(cut_short=False)
    return bool(thought.calls)


class _Thought:
    """Calls in a thinking block are drafts, and part of its text, unless no reply follows."""

    def __init__(self, form: OutputForm) -> None:
        self.calls: list[ToolCall] = []  # Only the last run of calls can be the decision.
        self.ends_in_calls = False
        self._scanner = None if form.constrained else form.scanner()
        self._edges = Trimmer("\n", start=True, end=True)
        self._tail = ""  # This is left out if the calls count: their text, and blanks before it.

    def feed(self, text: str) -> str:
        return self._read(self._scanner.feed(text)) if self._scanner else self._emit(text)

    def close(self, *, cut_short: bool) -> str:
        text = self._read(self._scanner.flush(cut_short=cut_short)) if self._scanner else ""
        if self.ends_in_calls:
            return text
        if cut_short:
            self.calls = []  # The model had gone on thinking, so it had not decided.
        return text + self._release()

    def reject_calls(self) -> str:
        self.calls = []
        return self._release()

    def _read(self, pieces: Iterable[Piece]) -> str:
        text = ""
        for piece in pieces:
            if isinstance(piece, Markup):
                self._tail += piece.text
                if piece.calls:
                    self.calls = [*(self.calls if self.ends_in_calls else ()), *piece.calls]
                    self.ends_in_calls = True
            elif isinstance(piece, str):
                if visible := piece.rstrip():
                    text += self._release() + self._emit(visible)
                self._tail += piece[len(visible) :]
        return text

    def _release(self) -> str:
        tail = self._tail
        self._tail = ""
        self.ends_in_calls = False
        return self._emit(tail)

    def _emit(self, text: str) -> str:
        return self._edges.feed(unescape(text))


class _Prose:
    """Cleans the text of a reply that is no part of a call, and ends it at a stop string."""

    def __init__(self, form: OutputForm) -> None:
        self.stop_string: str | None = None
        self.follows_thinking = form.follows_thinking
        self._is_after_call = False
        self._blanks = Trimmer(start=False, end=form.call_format is not None)
        markers = None if form.constrained else form.markers
        self._stray_markers = StrayMarkerFilter(markers) if markers else None
        is_verbatim = form.constrained and not form.call_format
        self._start = Trimmer("\n", start=not is_verbatim, end=False)
        self._stop_strings = MarkerFinder(form.stop)

    def feed(self, text: str) -> str:
        if self._is_after_call:
            text = text.lstrip()
            self._is_after_call = not text
        return self._clean(self._blanks.feed(text), is_last=False)

    def release(self) -> str:
        """Returns what was held back in case it began a marker or a stop string."""
        return self._clean("", is_last=True)

    def note_call(self) -> None:
        """The blanks after a call are dropped, and so are those before it if no text follows."""
        self._is_after_call = True

    def flush(self) -> str:
        return self._clean("" if self._is_after_call else self._blanks.flush(), is_last=True)

    def _clean(self, text: str, *, is_last: bool) -> str:
        if self.stop_string:
            return ""
        if self._stray_markers:
            text = self._stray_markers.feed(text)
            if is_last:
                text += self._stray_markers.flush()
        if self.follows_thinking:
            text = self._start.feed(text)
        text, self.stop_string, _ = self._stop_strings.feed(unescape(text))
        return text + self._stop_strings.flush() if is_last else text


class OutputParser:
    def __init__(
        self,
        form: OutputForm,
        added_tokens: Collection[str] = (),
        *,
        single_call: bool = False,
        collapse_bursts: bool = False,
    ) -> None:
        self.reasoning_parser = ReasoningParser(form.markers or THINK_TAGS, form.phase)
        self.outbox = CallOutbox(form.tools, collapse_bursts=collapse_bursts)
        self._form = form
        self._single_call = single_call
        self._detokenizer = form.detokenizer(added_tokens)
        self._thought = _Thought(form)
        self._scanner = form.scanner()
        self._prose = _Prose(form)
        self._call_was_cut = False

    @property
    def stop_string(self) -> str | None:
        return self._prose.stop_string

    @property
    def has_ended(self) -> bool:
        return bool(self.stop_string or (self._single_call and self.outbox.calls))

    @property
    def call_is_unfinished(self) -> bool:
        return self._call_was_cut or self.outbox.abandoned_call

    @property
    def is_between_events(self) -> bool:
        """Text may be sent now: no call is being streamed, and no reasoning is held back."""
        return not self.outbox.has_open_call and not self._thought.ends_in_calls

    def feed(self, token: bytes) -> list[Event]:
        if self.has_ended:
            return []
        was_replying = self.reasoning_parser.phase is Phase.REPLY
        text = self.reasoning_parser.feed(self._detokenizer.feed(token))
        return list(self._read(text, was_replying))

    def flush(self, *, cut_short: bool) -> list[Event]:
        """Returns the text that was held back, and then the calls."""
        events = [] if self.has_ended else list(self._read_end(cut_short))
        return events + self.outbox.flush()

    def _read(self, text: SplitText, was_replying: bool) -> Iterator[Event]:
        reasoning, reply = text
        if self.reasoning_parser.opened and not was_replying:
            self._prose.follows_thinking = True
            reasoning = self._thought.feed(reasoning)
            if not self.reasoning_parser.is_thinking:
                reasoning += self._thought.close(cut_short=False)
            yield from _nonempty(Reasoning(reasoning))
            if self._form.constrained:
                return  # the rest of the token that closed the block, which no grammar saw
        yield from self._read_reply(self._scanner.feed(reply) if self._scanner else [reply])

    def _read_end(self, cut_short: bool) -> Iterator[Event]:
        parser = self.reasoning_parser
        was_replying = parser.phase is Phase.REPLY
        yield from self._read(parser.feed(self._detokenizer.flush()), was_replying)
        yield from self._read(parser.flush(), parser.phase is Phase.REPLY)
        if parser.is_thinking:
            yield from _nonempty(Reasoning(self._thought.close(cut_short=cut_short)))
        if self._scanner:
            yield from self._read_reply(self._scanner.flush(cut_short=cut_short))
        if self._thought.calls:
            self._prose.note_call()
        if not self.has_ended:
            yield from self._text(self._prose.flush())
        yield from self._add_calls(self._thought.calls)

    def _read_reply(self, pieces: Iterable[Piece]) -> Iterator[Event]:
        for piece in pieces:
            if self.has_ended:
                self.outbox.dropped_call |= isinstance(piece, Markup) and bool(piece.calls)
            elif isinstance(piece, str):
                yield from self.outbox.abandon()
                yield from self._text(self._prose.feed(piece))
            elif isinstance(piece, PartialCall):
                if deltas := list(self.outbox.progress(piece)):
                    yield from self._begin_call()
                    yield from deltas
            else:
                yield from self._begin_call()
                self._prose.note_call()
                yield from self._add_calls(piece.calls)
                yield from self.outbox.abandon()
                self._call_was_cut |= piece.is_cut

    def _begin_call(self) -> Iterator[Event]:
        yield from _nonempty(Reasoning(self._thought.reject_calls()))
        yield from self._text(self._prose.release())

    def _add_calls(self, calls: Iterable[ToolCall]) -> Iterator[Event]:
        for call in calls:
            if self.has_ended:
                self.outbox.dropped_call = True
            else:
                yield from self.outbox.add([call])

    def _text(self, text: str) -> Iterator[Event]:
        if text.strip() or self.stop_string:
            yield from _nonempty(Reasoning(self._thought.reject_calls()))
        yield from _nonempty(Text(text))


def _nonempty(event: Reasoning | Text) -> list[Event]:
    return [event] if event.text else []
