"""One generation as the scheduler sees it, and the two objects through which it is followed."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lucebox.engine import NONE, ImageSpan, SampledToken, Sampling, Sequence
from lucebox.engine.drafts import DraftTree
from lucebox.errors import EngineError
from lucebox.runtime.images import PromptImage, ReadyImage


class TokenConstraint(NamedTuple):
    """What the next token must obey."""

    forced: int = NONE
    forced_rank: int = 0  # if above 0, force only a token that is among this many best
    mask: bytes | None = None  # a bit for each token that is allowed


UNCONSTRAINED = TokenConstraint()


class RequestStats(NamedTuple):
    """What a request has taken so far."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # the part of the prompt that came from the prefix cache
    generated_tokens: int = 0
    drafted_tokens: int = 0  # only drafts that were verified count
    accepted_tokens: int = 0
    prefill_seconds: float = 0.0  # from the first step to the first token
    decode_seconds: float = 0.0  # from the first token to the last


class RequestOutput(NamedTuple):
    """What a request has produced since its last output."""

    prompt_scores: list[SampledToken]  # the prompt's own tokens, if their logprobs were asked for
    tokens: list[SampledToken]
    stats: RequestStats
    is_last: bool


class TokenController:
    """Decides between one token and the next, while the device waits. So it must be quick.

    This one constrains nothing, and stops after `max_tokens`.
    """

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.generated = 0
        # This is set after a token that may make the sink stop the request. The sink then gets it
        # at once, because a state slot that had run on past the end could not be cached.
        self.sink_may_stop = False

    def constraint(self) -> TokenConstraint:
        return UNCONSTRAINED

    def forced_tokens(self) -> list[int]:
        """Returns the tokens that it is likely to force next, which make good drafts."""
        return []

    def overrule(self, sampled: SampledToken) -> TokenConstraint | None:
        """Returns a constraint to sample again under, if this token must not be taken."""
        return None

    def accept(self, sampled: SampledToken) -> bool:
        """Takes the next token, and returns whether the request goes on."""
        self.generated += 1
        return self.generated < self.max_tokens


class OutputSink(Protocol):
    """Takes a request's tokens, as a rule while the device runs the next step."""

    def write(self, output: RequestOutput) -> bool:
        """Returns whether it wants more. A stop string is found here, for instance."""

    def fail(self, error: Exception) -> None: ...


class RequestHandle(Protocol):
    """All that other threads may do with a request once it is submitted."""

    @property
    def stats(self) -> RequestStats: ...

    def cancel(self) -> None: ...


class NonFiniteLogitsError(EngineError):
    def __init__(self) -> None:
        super().__init__("the model's logits are not finite: its weights may be damaged")


@dataclass(eq=False)
class RequestGroup:
    """The choices of one API request, which share what a single client is due."""

    host_seconds: float = 0.0  # that their controllers and sinks have taken in this step
    host_debt: float = 0.0  # the seconds that they took beyond their share, and sit out


class Request:
    """Belongs to the engine's thread once it is submitted.

    0              computed_len      len(sequence.tokens)
    | in the KV cache  |   uncomputed   |  drafts, within a step
    """

    def __init__(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        controller: TokenController,
        sink: OutputSink,
        *,
        images: Iterable[PromptImage] = (),
        group: RequestGroup | None = None,
        score_prompt: bool = False,
        attends_whole_prompt: bool = False,
        turn_tokens: frozenset[int] = frozenset(),
        branch_points: tuple[int, ...] = (),
    ) -> None:
        """With `attends_whole_prompt`, --fa-window hides none of the prompt. `turn_tokens` open and
        close the turns of a conversation, which is where a later prompt will part from this one.
        A prompt that is no conversation may name such positions in `branch_points`."""
        self.sequence = Sequence(prompt, sampling)
        self.controller = controller
        self.sink = sink
        self.group = group or RequestGroup()
        self.rank = 0  # the number of unfinished requests before it in its group
        self.attends_whole_prompt = attends_whole_prompt
        self.turn_tokens = turn_tokens
        self.branch_points = branch_points
        self.stats = RequestStats(self.sequence.prompt_length)  # replaced whole, for other threads

        self.computed_len = 0
        self.draft_computed_len = 0  # a small draft model has a pass of its own, and may lag
        # The first position whose sampled token has not been taken. Those before it are computed
        # again after a preemption, but sample nothing.
        self.next_output = 0 if score_prompt else self.sequence.prompt_length - 1

        self.images = list(images)
        self.sequence.images = tuple(span for image in self.images for span in image.spans)
        self.ready_image: ReadyImage | None = None  # the next of them, once it is encoded
        self.waits_at: int | None = None  # the first position that lacks its embedding

        self.cacheable_len: int | None = None  # set once --fa-window has made its KV cache lossy
        self.checkpoint_positions: set[int] = set()  # a step ends there, to keep the state slot
        self.retry_position: int | None = None  # whose logits were not finite at the first try
        self.had_spoilt_prefix = False  # the second try, without the cache, has passed
        self.times_overtaken = 0  # by younger requests, while it waited for pages

        self.draft_tree: DraftTree | None = None
        self.draft_sequence: Sequence | None = None  # its pages and slot, with a drafter's sampler
        self.has_drafts = False  # the tree's chosen drafts are for the next step to verify
        self.drafted_tokens = 0
        self.accepted_tokens = 0

        self.error: Exception | None = None
        self._is_finished = False
        self._is_cancelled = False
        self._is_sink_open = True
        self._prompt_scores: list[SampledToken] = []
        self._new_tokens: list[SampledToken] = []
        self._first_step_time: float | None = None
        self._first_token_time: float | None = None

    @property
    def uncomputed_len(self) -> int:
        return len(self.sequence.tokens) - self.computed_len

    @property
    def ready_len(self) -> int:
        """The uncomputed tokens that wait for no embedding."""
        return self.uncomputed_len if self.waits_at is None else self.waits_at - self.computed_len

    @property
    def is_decoding(self) -> bool:
        return self.uncomputed_len == 1 and self.computed_len >= self.sequence.prompt_length

    @property
    def is_over(self) -> bool:
        return self._is_finished or self._is_cancelled or self.error is not None

    @property
    def bypasses_cache(self) -> bool:
        return self.retry_position is not None

    @property
    def reusable_tokens(self) -> bytes:
        """The tokens whose KV cache may come from another request: those that need no logits."""
        if self.bypasses_cache:
            return b""
        return self.sequence.tokens[: self.next_output].tobytes()

    def bidirectional_span_at(self, position: int) -> ImageSpan | None:
        """Returns the span that holds a position, if one step must compute all of it."""
        spans = self.ready_image.image.spans if self.ready_image else ()
        return next((s for s in spans if s.is_bidirectional and s.start <= position < s.end), None)

    def cancel(self) -> None:
        """Ends it at the next step, with no word to its sink. Any thread may call this."""
        self._is_cancelled = True

    def fail(self, error: Exception) -> None:
        self.error = self.error or error

    def retry_without_cache(self) -> None:
        self.error = None
        self.retry_position = self.next_output
        self.stats = self.stats._replace(cached_tokens=0)

    def resume_at(self, position: int) -> None:
        """Notes that the prefix cache has supplied the KV cache before `position`."""
        self.computed_len = position
        self.draft_computed_len = position
        if self._first_step_time is None:
            self.stats = self.stats._replace(cached_tokens=position)

    def start_step(self) -> None:
        self._first_step_time = self._first_step_time or time.perf_counter()

    def append_score(self, sampled: SampledToken) -> None:
        """Takes the prompt's own token at `next_output`, with its log-probabilities."""
        if sampled.token == NONE:
            raise NonFiniteLogitsError
        self.next_output += 1
        self._prompt_scores.append(sampled)

    def append(self, sampled: SampledToken) -> None:
        """Takes the token that was generated at `next_output`."""
        if sampled.token == NONE:
            raise NonFiniteLogitsError
        self.next_output += 1
        self.sequence.tokens.append(sampled.token)
        self._is_finished = not self.controller.accept(sampled)
        self._new_tokens.append(sampled)
        if self.controller.sink_may_stop:
            self.deliver_tokens()

    def drop_drafts(self) -> None:
        self.has_drafts = False
        self.sequence.window = 0

    def stop_drafting(self) -> None:
        """Frees its tree, whose index takes ten times the memory of its tokens."""
        self.drop_drafts()
        self.draft_tree = None

    def deliver_tokens(self) -> None:
        """Hands the sink the tokens that it has not had yet."""
        if not self._new_tokens or not self._is_sink_open:
            return
        self._update_stats()
        output = RequestOutput(self._prompt_scores, self._new_tokens, self.stats, self._is_finished)
        self._prompt_scores = []
        self._new_tokens = []
        if not self.sink.write(output) or output.is_last:
            self._is_finished = True
            self._is_sink_open = False

    def deliver_error(self) -> None:
        """Tells the sink of a failure, unless it has had its last output."""
        if self.error and self._is_sink_open:
            self._is_sink_open = False
            self.sink.fail(self.error)

    def _update_stats(self) -> None:
        now = time.perf_counter()
        self._first_token_time = self._first_token_time or now
        self.stats = RequestStats(
            prompt_tokens=self.stats.prompt_tokens,
            cached_tokens=self.stats.cached_tokens,
            generated_tokens=len(self.sequence.tokens) - self.sequence.prompt_length,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            prefill_seconds=self._first_token_time - (self._first_step_time or now),
            decode_seconds=now - self._first_token_time,
        )
