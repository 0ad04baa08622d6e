"""Follows one generation token by token: steers it, parses it, and decides when it is over."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lucebox.chat.conversation import Message
from lucebox.chat.events import CallEvent, Event, Finish, FinishReason, Reasoning, Text, TokenScore
from lucebox.chat.grammars import GrammarMatcher, both_masks
from lucebox.chat.parser import OutputForm, OutputParser
from lucebox.chat.thinking import Closer, Closing, Phase, ends_in_loop
from lucebox.chat.tools.scanner import deduplicate
from lucebox.chat.tools.values import to_json
from lucebox.checkpoint import Tokenizer
from lucebox.engine import SampledToken, Sampling
from lucebox.runtime.request import RequestStats, TokenConstraint

BLANK_REPLY_GRACE = 16  # tokens after thinking in which the model may not stop with nothing said

Sink = Callable[[list[Event] | Exception], None]


@dataclass(frozen=True)
class GenerationRequest:
    """Everything that was decided about a generation before it starts."""

    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int
    fills_context: bool  # the limit is the context's, not the client's
    form: OutputForm
    stop_tokens: frozenset[int]
    hidden_tokens: frozenset[int]  # never shown as text
    no_stop_mask: bytes
    ban: bytes | None = None  # a mask for the whole generation
    constraint: GrammarMatcher | None = None
    thinking: bool = False
    closing: Closing | None = None
    single_call: bool = False
    collapse_bursts: bool = False
    echo: bool = False
    remember: Callable[[Message, list[int]], None] | None = None  # a reply and its raw ids
    # If set, this makes the order that is carried out, given a way to hear of a cancellation.
    compressed: "Callable[[Callable[[], bool]], GenerationRequest] | None" = None
    review: Callable[[Finish, list[int]], None] | None = None


class OutputProcessor:
    """The scheduler's listener. It hands events to `sink` as they become certain."""

    def __init__(self, order: GenerationRequest, tokenizer: Tokenizer, sink: Sink) -> None:
        self._order = order
        self._tokenizer = tokenizer
        self._sink = sink
        self._parser = OutputParser(order.form)
        self._closer = Closer(order.closing)
        self._constraint = order.constraint and order.constraint.copy()
        self._tokens: list[int] = []
        self._said: list[Event] = []
        self._thinking_tokens = 0
        self._since_close: list[int] = []
        self._prompt_scores: list[TokenScore] = []
        self._reason: FinishReason | None = None
        self._degenerate = False

    def steer(self) -> TokenConstraint:
        reasoning_parser = self._parser.reasoning_parser
        if steering := self._closer.steer(self._generated, reasoning_parser.is_thinking):
            return steering._replace(mask=self._order.ban)
        masks = [self._order.ban]
        if self._constraint:
            # A reply that is owed in a certain form cannot be skipped by stopping mid-thought.
            masks.append(
                self._constraint.mask() if self._is_constrained else self._order.no_stop_mask
            )
        just_closed = reasoning_parser.opened and not reasoning_parser.is_thinking
        if just_closed and self._parser.reply_is_blank and not self._parser.calls:
            masks.append(self._order.no_stop_mask * (len(self._since_close) < BLANK_REPLY_GRACE))
        mask = None
        for other in filter(None, masks):
            mask = both_masks(mask, other) if mask else other
        return TokenConstraint(mask=mask)

    def foresee(self) -> list[int]:
        if self._constraint and self._is_constrained:
            return self._constraint.fixed_tokens()
        return self._closer.queued

    def take_prompt_score(self, pick: SampledToken) -> None:
        self._prompt_scores.append(self._score(pick))

    def take(self, pick: SampledToken) -> bool:
        events = [self._echo()] if self._order.echo and not self._generated else []
        if self._order.max_tokens:
            events += self._read(pick)
        if not self._reason and self._generated >= self._order.max_tokens:
            self._reason = "context" if self._order.fills_context else "length"
        if events:
            self._said += events
            self._sink(events)
        return self._reason is None

    def finish(self, work: RequestStats) -> None:
        order, parser, reason = self._order, self._parser, self._reason or "stop"
        events = parser.flush(cut_short=reason in ("length", "context"))
        calls = deduplicate(parser.calls, collapse_bursts=order.collapse_bursts)
        calls = calls[:1] if order.single_call else calls
        if calls and not parser.call_was_cut:
            reason = "calls"
        elif parser.stop_string:
            reason = "stop_string"
        events += [CallEvent(call.name, to_json(call.arguments)) for call in calls]
        finish = Finish(
            reason=reason,
            tokens=self._generated,
            stats=work,
            stop_string=parser.stop_string if reason == "stop_string" else None,
            thinking_tokens=self._thinking_tokens,
            close_kind=self._closer.kind
            if order.thinking or parser.reasoning_parser.opened
            else None,
            degenerate=self._degenerate,
        )
        # Only where the ids say no more than what the client was shown, reasoning apart.
        is_whole = not (
            parser.stop_string or parser.call_was_cut or parser.reasoning_parser.is_thinking
        )
        if order.remember and self._tokens and is_whole and len(calls) == len(parser.calls):
            said = self._said + events
            text, reasoning = (
                "".join(e.text for e in said if isinstance(e, kind)) for kind in (Text, Reasoning)
            )
            raw = self._tokens[:-1] if self._tokens[-1] in order.stop_tokens else self._tokens
            order.remember(Message("assistant", text, reasoning, tuple(calls)), raw)
        if order.review:
            order.review(finish, self._tokens)
        self._sink([*events, finish])

    def fail(self, error: Exception) -> None:
        self._sink(error)

    @property
    def _generated(self) -> int:
        return len(self._tokens)

    @property
    def _is_constrained(self) -> bool:
        return self._parser.reasoning_parser.phase is Phase.REPLY and not self._closer.is_forcing

    def _read(self, pick: SampledToken) -> list[Event]:
        order, parser, reasoning_parser = self._order, self._parser, self._parser.reasoning_parser
        was_replying = reasoning_parser.phase is Phase.REPLY
        # What a grammar did not see, such as the tail of a forced close, must not join its output.
        is_shown = not (self._constraint and was_replying and not self._is_constrained)
        if self._constraint and self._is_constrained:
            self._constraint.take(pick.token)
        self._closer.take(pick)
        self._tokens.append(pick.token)

        is_stop = pick.token in order.stop_tokens
        is_shown = is_shown and not is_stop and pick.token not in order.hidden_tokens
        events = parser.feed(self._tokenizer.token_bytes(pick.token)) if is_shown else []
        if reasoning_parser.opened and not was_replying:
            self._thinking_tokens = self._generated
        elif order.sampling.logprobs is not None and not is_stop:
            text = "".join(event.text for event in events if isinstance(event, Text))
            events = [Text(text, (self._score(pick),))]
        if reasoning_parser.opened and was_replying:
            self._since_close.append(pick.token)

        if is_stop or parser.stop_string or (order.single_call and parser.reply_has_call):
            self._reason = "stop"
        elif self._closer.kind != "natural" and ends_in_loop(self._since_close):
            self._reason, self._degenerate = "length", True
        return events

    def _echo(self) -> Event:
        pieces = [self._tokenizer.token_bytes(token) for token in self._order.prompt]
        text = codecs.decode(b"".join(pieces), errors="replace")
        if self._order.sampling.logprobs is None:
            return Text(text)
        return Text(text, (TokenScore(pieces[0], None), *self._prompt_scores))

    def _score(self, pick: SampledToken) -> TokenScore:
        data = self._tokenizer.token_bytes
        others = tuple(TokenScore(data(token), logprob) for token, logprob in pick.top)
        return TokenScore(data(pick.token), pick.logprob, others)
