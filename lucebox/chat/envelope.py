"""The budget envelope holds a model's token limits for output and for thinking.

It is resolved once from the settings, the model card, the family's defaults and the fallbacks, in
that order of precedence, and then gives each request its budget.
"""

import logging
from dataclasses import dataclass
from typing import NamedTuple, get_args

from lucebox.chat.cards import ModelCard, Sidecar
from lucebox.chat.conversation import Thinking
from lucebox.models import ChatDefaults
from lucebox.settings import Effort, Settings

EFFORTS: tuple[Effort, ...] = get_args(Effort)
FALLBACK_MAX_TOKENS = 16000
FALLBACK_REPLY_BUDGET = 4096
MIN_TOKENS_FOR_THINKING = 16  # A request with a lower limit is answered without thinking.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Budget:
    """A budget divides one request's output tokens between thinking and the reply."""

    total: int
    reserve: int  # Thinking must leave this many tokens for the reply.
    thinking: int

    @property
    def allows_thinking(self) -> bool:
        return self.thinking > 0 and self.total >= MIN_TOKENS_FOR_THINKING


@dataclass(frozen=True)
class Envelope:
    source: str  # This is the card's path, "family:<arch>" or "hard-fallback".
    card: ModelCard  # A model without a card has an empty one.
    default_max_tokens: int
    think_max_tokens: int
    reply_budget: int  # With 0, thinking is never closed by force.
    tiers: dict[Effort, int]
    sources: dict[str, str]  # This says, by setting, where each of the three limits came from.
    adjusted_tiers: list[Effort]  # These were raised to the tier below, or capped.

    def total(self, requested: int | None, room: int) -> int:
        """Returns a request's output limit, which is cut to the room left in the context."""
        if requested is None:
            return min(self.default_max_tokens, room)
        if requested > room:
            log.info("max_tokens %d is cut to %d, the room left in the context", requested, room)
        return min(requested, room)

    def budget(self, thinking: Thinking, total: int) -> Budget:
        reserve = _reply_reserve(total, self.reply_budget)
        if thinking.reply_budget is not None:
            reserve = min(reserve, thinking.reply_budget)
        if thinking.budget is not None:
            requested = min(thinking.budget, self.think_max_tokens)
        elif thinking.effort:
            requested = self.tiers[thinking.effort]
        else:
            requested = self.think_max_tokens
        return Budget(total, reserve, min(requested, total - reserve))


class _Limit(NamedTuple):
    tokens: int
    source: str


def resolve(
    settings: Settings,
    sidecar: Sidecar | None,
    architecture: str,
    context: int,
    defaults: ChatDefaults,
) -> Envelope:
    """Returns a model's envelope. `architecture` only names the family in its sources."""
    card = sidecar.card if sidecar else ModelCard()
    fallback_source = f"family:{architecture}" if defaults.max_tokens else "hard-fallback"

    def limit(setting: str, in_card: int | None, fallback: _Limit) -> _Limit:
        configured: int | None = getattr(settings, setting)
        if configured is not None:
            return _Limit(configured, settings.source(setting))
        return fallback if in_card is None else _Limit(in_card, "card")

    max_tokens = limit(
        "default_max_tokens",
        card.max_tokens,
        _Limit(defaults.max_tokens or FALLBACK_MAX_TOKENS, fallback_source),
    )
    reply = limit(
        "hard_limit_reply_budget",
        card.hard_limit_reply_budget,
        _Limit(FALLBACK_REPLY_BUDGET, fallback_source),
    )
    derived = _Limit(_thinking_room(max_tokens.tokens, reply.tokens), "derived")
    thinking = limit("think_max_tokens", None, derived)

    cap = _thinking_room(context, reply.tokens)
    if settings.think_max_tokens is not None:
        cap = min(cap, settings.think_max_tokens)
    requested_tiers = _requested_tiers(settings, card, thinking.tokens, reply.tokens)
    tiers = _rising_and_capped(requested_tiers, cap)
    return Envelope(
        source=sidecar.origin if sidecar else fallback_source,
        card=card,
        default_max_tokens=max_tokens.tokens,
        think_max_tokens=thinking.tokens,
        reply_budget=reply.tokens,
        tiers=tiers,
        sources={
            "default_max_tokens": max_tokens.source,
            "hard_limit_reply_budget": reply.source,
            "think_max_tokens": thinking.source,
        },
        adjusted_tiers=[effort for effort in EFFORTS if tiers[effort] != requested_tiers[effort]],
    )


def _reply_reserve(total: int, reply_budget: int) -> int:
    """The reply's reserve is at most half of the total, so that a short request can still think."""
    return min(reply_budget, total // 2)


def _thinking_room(total: int, reply_budget: int) -> int:
    return total - _reply_reserve(total, reply_budget)


def _requested_tiers(
    settings: Settings, card: ModelCard, think_max_tokens: int, reply_budget: int
) -> dict[Effort, int]:
    """Returns each effort's thinking budget as the settings, the card or the default gives it."""
    highest = think_max_tokens
    if card.complex_problem_max_tokens:
        highest = _thinking_room(card.complex_problem_max_tokens, reply_budget)
    tiers: dict[Effort, int] = {
        "low": _divide_rounding(think_max_tokens, 8),
        "medium": _divide_rounding(think_max_tokens, 2),
        "high": think_max_tokens,
        "x-high": (think_max_tokens + highest) // 2,
        "max": highest,
    }
    tiers |= card.reasoning_effort_tiers
    for effort in EFFORTS:
        configured = getattr(settings, f"reasoning_effort_{effort.replace('-', '_')}")
        if configured is not None:
            tiers[effort] = configured
    return tiers


def _rising_and_capped(requested: dict[Effort, int], cap: int) -> dict[Effort, int]:
    tiers: dict[Effort, int] = {}
    previous = 0
    for effort in EFFORTS:
        tiers[effort] = min(max(requested[effort], previous), cap)
        previous = tiers[effort]
    return tiers


def _divide_rounding(value: int, divisor: int) -> int:
    """Rounds halves up, which `round` does not."""
    return (value + divisor // 2) // divisor
