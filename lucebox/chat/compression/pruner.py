"""Shortens a group of spans: it splits them into chunks, scores those, and keeps the best."""

from concurrent.futures import CancelledError

from lucebox.chat.compression.anchors import AnchorSettings
from lucebox.chat.compression.chunks import Chunk, join_chunks, split_into_chunks
from lucebox.chat.compression.planner import GroupPlan
from lucebox.chat.compression.selection import select_chunks
from lucebox.chat.compression.spans import Contents, Span
from lucebox.runtime.scorer import MAX_QUERY_TOKENS, IsCancelled, Scorer
from lucebox.runtime.tasks import EngineTasks
from lucebox.settings import Settings


class Pruner:
    """Any thread but the engine's may call a pruner, and several may at once."""

    def __init__(self, scorer: Scorer, tasks: EngineTasks, settings: Settings) -> None:
        self._scorer = scorer
        self._tasks = tasks
        self._settings = settings

    def prune(self, plan: GroupPlan, is_cancelled: IsCancelled) -> Contents:
        """Returns the new content of each message that the group has a span of."""
        if is_cancelled():
            raise CancelledError
        encode = self._scorer.tokenizer.encode_plain
        spans = plan.group.spans
        chunked = _ChunkedSpans(spans, [split_into_chunks(span.text, encode) for span in spans])
        query = encode(plan.group.query)[-MAX_QUERY_TOKENS:]

        scores = self._scorer.score(chunked.tokens, query, self._tasks, is_cancelled)
        anchors = self._anchor_settings(len(chunked.tokens), plan.cascade)
        kept = select_chunks(chunked.tokens, scores, query, plan.budget.keep_ratio, anchors)
        return _fit_to_limit(chunked, kept, plan)

    def _anchor_settings(self, chunk_count: int, cascade: bool) -> AnchorSettings:
        defaults = AnchorSettings.for_length(chunk_count)
        radius = self._settings.prefill_anchor_radius
        return AnchorSettings(
            radius=defaults.radius if radius is None else radius,
            max_hits=self._settings.prefill_anchor_hits or defaults.max_hits,
            cascade=cascade,
        )


class _ChunkedSpans:
    """Holds the chunks of several spans, which are numbered as one list."""

    def __init__(self, spans: list[Span], chunks_by_span: list[list[Chunk]]) -> None:
        self._spans = spans
        self._chunks_by_span = chunks_by_span
        self.tokens = [chunk.tokens for chunks in chunks_by_span for chunk in chunks]

    def contents(self, kept: set[int]) -> Contents:
        contents = {}
        first_index = 0
        for span, chunks in zip(self._spans, self._chunks_by_span, strict=True):
            contents[span.message_index] = span.content_with(join_chunks(chunks, kept, first_index))
            first_index += len(chunks)
        return contents


def _fit_to_limit(chunked: _ChunkedSpans, kept: list[int], plan: GroupPlan) -> Contents:
    """Drops chunks from the end of `kept` until the result is within the plan's limit.

    Selection counts the scorer's tokens. What the gap marks and the model's tokenizer make of the
    kept text is known only from the text itself.
    """
    scorer_tokens = sum(len(tokens) for tokens in chunked.tokens)
    model_tokens_per_scorer_token = plan.budget.compressible / scorer_tokens
    while True:
        contents = chunked.contents(set(kept))
        excess = plan.count_tokens(contents) - plan.max_tokens
        if excess <= 0 or not kept:
            return contents
        while excess > 0 and kept:
            dropped = chunked.tokens[kept.pop()]
            excess -= max(1, round(model_tokens_per_scorer_token * len(dropped)))
