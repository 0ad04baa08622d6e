"""Generated tokens in, events out: reasoning first, then calls, stray markers and stop strings."""

from collections.abc import Collection, Iterable, Iterator

from lucebox.chat.conversation import ToolCall
from lucebox.chat.events import Event, Reasoning, Text
from lucebox.chat.output_form import OutputForm
from lucebox.chat.prose import Prose
from lucebox.chat.thinking import THINK_TAGS, Phase, ReasoningParser, SplitText
from lucebox.chat.thought import Thought
from lucebox.chat.tools.outbox import CallOutbox
from lucebox.chat.tools.partial_call import PartialCall
from lucebox.chat.tools.scanner import Piece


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
        self._thought = Thought(form)
        self._scanner = form.scanner()
        self._prose = Prose(form)
        self._call_was_cut = False
        self._went_past_end = False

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
    def shows_all(self) -> bool:
        """The client gets all that the model wrote, and the model had finished saying it."""
        is_cut = self.stop_string or self.call_is_unfinished or self.reasoning_parser.is_thinking
        return not is_cut and not self._went_past_end and not self.outbox.dropped_call

    @property
    def can_send_text(self) -> bool:
        """No call is being streamed, and no reasoning is held back."""
        return not self.outbox.has_open_call and not self._thought.ends_in_calls

    def feed(self, token: bytes) -> list[Event]:
        if self.has_ended:
            return []
        was_replying = self.reasoning_parser.phase is Phase.REPLY
        text = self.reasoning_parser.feed(self._detokenizer.feed(token))
        return list(self._read(text, was_replying))

    def flush(self, *, cut_short: bool) -> list[Event]:
        """Returns the text that was held back, and then the calls."""
        events = [] if self.stop_string else list(self._read_end(cut_short))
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
        if cut_short:  # The reply that did not come might have said otherwise.
            yield from _nonempty(Reasoning(self._thought.reject_calls()))
        if self._thought.calls:
            self._prose.note_call()
        if not self.has_ended:
            yield from self._text(self._prose.flush())
        yield from self._add_calls(self._thought.calls)

    def _read_reply(self, pieces: Iterable[Piece]) -> Iterator[Event]:
        for piece in pieces:
            if self.has_ended:
                self._went_past_end |= not isinstance(piece, str) or not piece.isspace()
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
                self._went_past_end = True
            else:
                yield from self.outbox.add(call)

    def _text(self, text: str) -> Iterator[Event]:
        if text.strip() or self.stop_string:
            yield from _nonempty(Reasoning(self._thought.reject_calls()))
        yield from _nonempty(Text(text))


def _nonempty(event: Reasoning | Text) -> list[Event]:
    return [event] if event.text else []
