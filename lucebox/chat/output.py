"""Turns one choice's tokens into events: detokenises and parses them, and finds stop strings."""

from collections.abc import Callable

from lucebox.chat.controller import ReplyController
from lucebox.chat.conversation import Message
from lucebox.chat.events import (
    Delivery,
    Event,
    Finish,
    FinishReason,
    Reasoning,
    Text,
    TokenScore,
)
from lucebox.chat.hidden_text import has_hidden_text
from lucebox.chat.line_limits import LineWatch
from lucebox.chat.parser import OutputParser
from lucebox.chat.request import GenerationRequest
from lucebox.chat.thinking import Phase
from lucebox.checkpoint import Tokenizer
from lucebox.engine import SampledToken
from lucebox.runtime.request import RequestOutput, RequestStats


class OutputProcessor:
    """The request's sink. It sends events as they become certain.

    It runs up to a step behind the controller. Tokens that have gone past the end of the text are
    dropped, and count for nothing.
    """

    def __init__(
        self,
        request: GenerationRequest,
        controller: ReplyController,
        tokenizer: Tokenizer,
        send: Callable[[Delivery], None],
    ) -> None:
        self.finish: Finish | None = None
        self._request = request
        self._controller = controller
        self._tokenizer = tokenizer
        self._send = send
        self._parser = OutputParser(
            request.form,
            tokenizer.added_tokens,
            single_call=request.single_call,
            collapse_bursts=request.collapse_bursts,
        )
        self._lines = LineWatch(request.line_limits)
        self._tokens: list[int] = []
        self._sent: list[Event] = []
        self._unsent_scores: list[TokenScore] = []
        self._thinking_tokens = 0

    def write(self, output: RequestOutput) -> bool:
        request = self._request
        events: list[Event] = []
        if request.echo and not self._tokens:
            events.append(self._echo(output.prompt_scores))
        for sampled in output.tokens[: request.max_tokens]:
            events += self._read(sampled, output.stats.decode_seconds)
            if self._has_ended:
                break

        if self._has_ended or output.is_last:
            events += self._end(events, output.stats)
        else:
            self._sent += events
        if events:
            self._send(events)
        return self.finish is None

    def fail(self, error: Exception) -> None:
        self._send(error)

    @property
    def _has_ended(self) -> bool:
        return self._parser.has_ended or self._lines.has_ended

    def _read(self, sampled: SampledToken, seconds: float) -> list[Event]:
        reasoning_parser = self._parser.reasoning_parser
        was_replying = reasoning_parser.phase is Phase.REPLY
        events = []
        if self._controller.is_text(len(self._tokens), sampled.token):
            data = self._tokenizer.token_bytes(sampled.token)
            events = self._parser.feed(self._lines.feed(data, seconds))
        self._tokens.append(sampled.token)

        if reasoning_parser.opened and not was_replying:
            self._thinking_tokens = len(self._tokens)
            return events
        if self._request.sampling.logprobs is None or sampled.token in self._request.stop_tokens:
            return events
        self._unsent_scores.append(self._score(sampled))
        return self._with_scores(events) if self._parser.can_send_text else events

    def _with_scores(self, events: list[Event]) -> list[Event]:
        """Adds the scores to the last event if that is text, and else sends them with no text."""
        scores = tuple(self._unsent_scores)
        self._unsent_scores.clear()
        if events and isinstance(events[-1], Text):
            return [*events[:-1], Text(events[-1].text, scores)]
        return [*events, Text("", scores)]

    def _end(self, unsent: list[Event], stats: RequestStats) -> list[Event]:
        """Returns the last events: the text that was held back, the calls and the finish."""
        request = self._request
        parser = self._parser
        reason: FinishReason = "stop"
        if self._lines.has_ended:
            reason = "length"
        elif not self._parser.has_ended:
            reason = self._controller.finish_reason or "stop"
        is_degenerate = reason == "length" and self._controller.is_degenerate

        held_back = parser.flush(cut_short=reason in ("length", "context"))
        if self._unsent_scores:
            held_back = self._with_scores(held_back)
        if parser.call_is_unfinished:
            # Every client takes a limit to mean that the last call must not be run.
            reason = "context" if reason == "context" else "length"
        elif parser.outbox.calls:
            reason = "calls"
        elif parser.stop_string:
            reason = "stop_string"
        self._remember([*self._sent, *unsent, *held_back])

        has_thought = request.thinking or parser.reasoning_parser.opened
        self.finish = Finish(
            reason=reason,
            token_ids=tuple(self._tokens),
            stats=stats._replace(generated_tokens=len(self._tokens)),
            stop_string=parser.stop_string if reason == "stop_string" else None,
            thinking_tokens=self._thinking_tokens,
            close_kind=self._controller.close_kind if has_thought else None,
            degenerate=is_degenerate,
        )
        return [*held_back, self.finish]

    def _remember(self, events: list[Event]) -> None:
        """Files the reply's ids in the token history, if they say no more than the client saw."""
        request = self._request
        parser = self._parser
        if not request.remember or not self._tokens or not parser.shows_all:
            return
        text = "".join(event.text for event in events if isinstance(event, Text))
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        tokens = self._tokens[:-1] if self._tokens[-1] in request.stop_tokens else self._tokens
        pieces = [self._tokenizer.token_bytes(token) for token in tokens]
        # An id that only pads the vocabulary has no bytes.
        if not all(pieces) or not (request.hidden_tokens | request.stop_tokens).isdisjoint(tokens):
            return
        reply = Message("assistant", text, reasoning, tuple(parser.outbox.calls))
        has_block = parser.reasoning_parser.opened
        if not has_hidden_text(b"".join(pieces), reply, request.form, has_block=has_block):
            request.remember(reply, tokens)

    def _echo(self, prompt_scores: list[SampledToken]) -> Event:
        pieces = [self._tokenizer.token_bytes(token) for token in self._request.prompt]
        text = b"".join(pieces).decode(errors="replace")
        if self._request.sampling.logprobs is None:
            return Text(text)
        return Text(text, (TokenScore(pieces[0], None), *map(self._score, prompt_scores)))

    def _score(self, sampled: SampledToken) -> TokenScore:
        token_bytes = self._tokenizer.token_bytes
        others = tuple(TokenScore(token_bytes(token), logprob) for token, logprob in sampled.top)
        return TokenScore(token_bytes(sampled.token), sampled.logprob, others)
