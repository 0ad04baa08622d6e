"""Plans a conversation's compression when it arrives, and carries that out later."""

import logging
from array import array
from collections.abc import Callable, Container, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from lucebox.chat.compression.anchors import Reach
from lucebox.chat.compression.chunks import GAP, Chunk, chunks_of, joined
from lucebox.chat.compression.passages import Cut, aged_cuts, whole_cut
from lucebox.chat.compression.routing import PromptFacts, Route, Size, admit, ratio_for, routes
from lucebox.chat.compression.selection import select
from lucebox.chat.compression.sessions import Sessions
from lucebox.chat.conversation import Conversation
from lucebox.chat.encoder import Encoder
from lucebox.chat.events import Finish
from lucebox.chat.loops import ends_in_loop
from lucebox.errors import ContextOverflowError, RequestError
from lucebox.runtime.engine_thread import EngineThread
from lucebox.runtime.scorer import QUERY_TOKENS, IsCancelled, Scorer
from lucebox.settings import Settings

Measure = Callable[[Conversation], int]  # the tokens of its prompt

log = logging.getLogger(__name__)


class CompressionPlan(NamedTuple):
    outline: Conversation  # with nothing left of what may be cut
    run: Callable[[IsCancelled], Conversation]


class Compressor:
    def __init__(
        self,
        scorer: Scorer,
        engine: EngineThread,
        context: int,
        encoder: Encoder,
        measure: Measure,
        settings: Settings,
    ) -> None:
        self._scorer = scorer
        self._engine = engine
        self._encoder = encoder
        self._measure = measure
        self._settings = settings
        self._context = context
        self._sessions = Sessions()

    def plan(self, conversation: Conversation, prompt: "array[int]") -> CompressionPlan | None:
        """None leaves it as it is. Any refusal comes now, while a status can still be sent."""
        settings, messages, tokens = self._settings, conversation.messages, len(prompt)
        reply = min(conversation.decoding.max_tokens or self._context, self._context // 8)

        @cache
        def whole() -> tuple[Cut, int]:
            cut = whole_cut(messages, self._count)
            return cut, min(tokens, self._measure(_outline(conversation, [cut])))

        def option(route: Route) -> tuple[Size, CompressionPlan | None]:
            if route.scope == "whole" and whole()[0].passages:
                cut, fixed = whole()
                size = Size(fixed, tokens - fixed, route.ratio)
                run = partial(self._whole, conversation, cut, route, size, reply)
                return size, CompressionPlan(_outline(conversation, [cut]), run)
            hot, threshold = settings.prefill_hot_messages, settings.prefill_history_threshold
            if route.scope == "aged" and (cuts := aged_cuts(messages, self._count, hot, threshold)):
                outline = _outline(conversation, cuts)
                # Each message is cut without regard to the context, so count on the worst.
                most = sum(self._aged_size(cut).limit(self._context) for cut in cuts)
                run = partial(self._aged, conversation, cuts, route)
                return Size(self._measure(outline), most), CompressionPlan(outline, run)
            return Size(tokens), None

        wanted = routes(self._request(conversation, prompt), settings)
        if wanted[0].scope == "nothing" and tokens < self._context:
            return None
        options = list(map(option, wanted))
        if (chosen := admit([size for size, _ in options], self._context, reply)) is None:
            raise ContextOverflowError(tokens, self._context)
        return options[chosen][1]

    def learn(self, conversation: Conversation, finish: Finish) -> None:
        """From the reply to a compressed prompt."""
        if name := conversation.decoding.session_id:
            tokens = list(finish.token_ids)
            is_empty = finish.reason == "stop" and len(tokens) < self._settings.prefill_guard_tokens
            is_looping = any(map(ends_in_loop, (tokens, tokens[:-1])))  # perhaps up to a stop token
            has_failed = _is_agentic(conversation) and (is_empty or is_looping)
            work = finish.stats
            self._sessions.end_turn(name, work.drafted_tokens, work.accepted_tokens, has_failed)

    def _request(self, conversation: Conversation, prompt: "array[int]") -> PromptFacts:
        decoding = conversation.decoding
        session = self._sessions.begin_turn(decoding.session_id) if decoding.session_id else None
        *earlier, last = conversation.messages
        return PromptFacts(
            tokens=len(prompt),
            is_agentic=_is_agentic(conversation),
            is_continuation=last.role == "tool"
            or any(message.role in ("assistant", "tool") for message in earlier),
            asked_ratio=decoding.keep_ratio,
            session_ratio=session.ratio if session else None,
            is_reprieved=bool(session and session.is_reprieved),
            cached_tokens=partial(self._engine.cached_tokens, prompt),
        )

    def _whole(
        self,
        conversation: Conversation,
        cut: Cut,
        route: Route,
        size: Size,
        reply: int,
        is_cancelled: IsCancelled,
    ) -> Conversation:
        def measure(contents: dict[int, str]) -> int:
            return self._measure(_with_contents(conversation, contents))

        limit = size.limit(self._context - reply)
        return _with_contents(
            conversation, self._shorten(cut, route, size, limit, measure, is_cancelled)
        )

    def _aged(
        self, conversation: Conversation, cuts: list[Cut], route: Route, is_cancelled: IsCancelled
    ) -> Conversation:
        contents: dict[int, str] = {}
        for cut in cuts:
            size = self._aged_size(cut)
            try:
                contents |= self._shorten(
                    cut,
                    route,
                    size,
                    size.limit(self._context),
                    lambda own: sum(map(self._count, own.values())),
                    is_cancelled,
                )
            except (CancelledError, RequestError):
                raise
            except Exception:
                log.exception("an aged message could not be compressed, so it stays whole")
        return _with_contents(conversation, contents)

    def _aged_size(self, cut: Cut) -> Size:
        _, opening, text, closing = cut.passages[0]
        fixed, body = self._count(opening + GAP + closing), self._count(text)
        return Size(fixed, body, ratio_for(fixed + body, self._settings))

    def _shorten(
        self,
        cut: Cut,
        route: Route,
        size: Size,
        limit: int,
        measure: Callable[[dict[int, str]], int],
        is_cancelled: IsCancelled,
    ) -> dict[int, str]:
        """New contents, by message, that measure no more than `limit`."""
        encode, settings = self._scorer.tokenizer.encode_plain, self._settings
        if is_cancelled():
            raise CancelledError
        chunks = [chunks_of(passage.text, encode) for passage in cut.passages]
        ids = [chunk.tokens for own in chunks for chunk in own]
        query = encode(cut.question)[-QUERY_TOKENS:]
        scores = self._scorer.score(ids, query, self._engine.tasks, is_cancelled)
        usual, radius = Reach.usual(len(ids)), settings.prefill_anchor_radius
        reach = Reach(
            usual.radius if radius is None else radius,
            settings.prefill_anchor_hits or usual.max_hits,
            route.cascade,
        )
        kept = select(ids, scores, query, size.ratio, reach)

        # Only now is it known what the gaps and the model's own tokenizer make of them.
        exchange = size.body / sum(map(len, ids))
        while (
            excess := measure(contents := _contents(cut, chunks, set(kept))) - limit
        ) > 0 and kept:
            while excess > 0 and kept:
                excess -= max(1, round(exchange * len(ids[kept.pop()])))
        return contents

    def _count(self, text: str) -> int:
        return len(self._encoder.encode(self._encoder.escape_special_tokens(text)))


def _is_agentic(conversation: Conversation) -> bool:
    return bool(conversation.tools) or any(
        m.calls or m.role == "tool" for m in conversation.messages
    )


def _contents(cut: Cut, chunks: Sequence[list[Chunk]], kept: Container[int]) -> dict[int, str]:
    contents, first = {}, 0
    for passage, own in zip(cut.passages, chunks, strict=True):
        contents[passage.message] = passage.opening + joined(own, kept, first) + passage.closing
        first += len(own)
    return contents


def _outline(conversation: Conversation, cuts: list[Cut]) -> Conversation:
    gaps = {p.message: p.opening + GAP + p.closing for cut in cuts for p in cut.passages}
    return _with_contents(conversation, gaps)


def _with_contents(conversation: Conversation, contents: dict[int, str]) -> Conversation:
    messages = (
        replace(message, content=contents.get(index, message.content))
        for index, message in enumerate(conversation.messages)
    )
    return replace(conversation, messages=tuple(messages))
