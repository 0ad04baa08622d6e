"""Ends a thinking block by forcing its closing tokens on the running sequence."""

from collections import deque
from dataclasses import dataclass

from lucebox.chat.events import CloseKind
from lucebox.engine import SampledToken
from lucebox.runtime.request import UNCONSTRAINED, TokenConstraint


@dataclass(frozen=True)
class ClosePlan:
    """When and how to end the thinking of one request. Positions count generated tokens."""

    hard_at: int  # from here, `hard_tokens` are forced
    hard_tokens: tuple[int, ...]
    soft_at: int  # from here, `marker_tokens` are forced once the first is within `soft_rank`
    soft_rank: int
    marker_tokens: tuple[int, ...]


class ThinkingCloser:
    """Steps in at most once. With no plan, it never does."""

    def __init__(self, plan: ClosePlan | None) -> None:
        self.kind: CloseKind = "natural"
        self.queued: deque[int] = deque()  # the tokens that it has yet to force
        self._plan = plan

    def constraint(self, generated: int, is_thinking: bool) -> TokenConstraint:
        plan = self._plan
        if plan and is_thinking and self.kind == "natural":
            if generated >= plan.hard_at:
                self._begin("hard", plan.hard_tokens)
            elif generated >= plan.soft_at:
                return TokenConstraint(plan.marker_tokens[0], plan.soft_rank)
        return TokenConstraint(self.queued[0]) if self.queued else UNCONSTRAINED

    def close_now(self) -> bool:
        """Begins a soft close ahead of the plan, and returns False if it may not."""
        if not self._plan or self.kind != "natural":
            return False
        self._begin("soft", self._plan.marker_tokens)
        return True

    def accept(self, sampled: SampledToken) -> None:
        if self.queued:
            self.queued.popleft()
        elif self._plan and sampled.was_forced:
            self._begin("soft", self._plan.marker_tokens[1:])

    def _begin(self, kind: CloseKind, tokens: tuple[int, ...]) -> None:
        self.kind = kind
        self.queued = deque(tokens)
