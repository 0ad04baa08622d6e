"""Everything that is decided about a generation before it starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lucebox.chat.bans import TokenBan
from lucebox.chat.conversation import Message
from lucebox.chat.grammar.matcher import GrammarMatcher
from lucebox.chat.line_limits import NO_LINE_LIMITS, LineLimits
from lucebox.chat.output_form import OutputForm
from lucebox.chat.thinking_closer import ClosePlan
from lucebox.engine import Sampling
from lucebox.runtime.images import PromptImage


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int
    fills_context: bool  # the limit is the context's, not the client's
    form: OutputForm
    stop_tokens: frozenset[int]
    hidden_tokens: frozenset[int]  # these are never shown as text
    turn_tokens: frozenset[int]  # these open and close a conversation's turns
    no_stop_mask: bytes  # allows all but the model's stop tokens
    client_stop_tokens: frozenset[int] = frozenset()  # these stop tokens also end a thought
    mask: bytes | None = None  # holds for the whole generation
    bans: tuple[TokenBan, ...] = ()
    reply_bans: tuple[TokenBan, ...] = ()  # these hold once thinking is over
    grammar: GrammarMatcher | None = None
    thinking: bool = False
    close_plan: ClosePlan | None = None
    single_call: bool = False
    collapse_bursts: bool = False
    echo: bool = False
    images: Sequence[PromptImage] = ()
    line_limits: LineLimits = NO_LINE_LIMITS
    branch_points: tuple[int, ...] = ()  # later prompts will part from this one there
    attends_whole_prompt: bool = False  # --fa-window must hide none of it
    remember: Callable[[Message, list[int]], None] | None = None  # files it in the token history
    warnings: tuple[str, ...] = ()  # each names a part of the request that is not served

    def choices(self, count: int) -> list["GenerationRequest"]:
        """Choice i is what a lone request with the seed plus i would get."""
        seeds = range(self.sampling.seed, self.sampling.seed + count)
        return [replace(self, sampling=replace(self.sampling, seed=seed)) for seed in seeds]
