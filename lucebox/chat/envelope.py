"""The budget envelope: flags, card, family and fallback resolved once, and applied per request."""

import logging
from dataclasses import dataclass
from typing import get_args

from lucebox.chat.cards import ModelCard, Sidecar
from lucebox.chat.conversation import Thinking
from lucebox.settings import Effort, Settings

EFFORTS: tuple[Effort, ...] = get_args(Effort)
FAMILY_MAX_TOKENS = {
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen36", "laguna"), 32768),
    "gemma4": 16384,
}
FALLBACK_MAX_TOKENS = 16000
FALLBACK_REPLY_BUDGET = 4096
SMALLEST_THINKING_REQUEST = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Budget:
    total: int
    reserve: int  # for the reply
    thinking: int

    @property
    def allows_thinking(self) -> bool:
        return self.thinking > 0 and self.total >= SMALLEST_THINKING_REQUEST


@dataclass(frozen=True)
class Envelope:
    source: str  # the card's path, family:<arch> or hard-fallback
    card: ModelCard  # empty on a fallback
    default_max_tokens: int
    think_max_tokens: int
    reply_budget: int  # 0 never forces a close
    tiers: dict[Effort, int]
    sources: dict[str, str]  # where each of the three numbers came from
    adjusted_tiers: list[Effort]  # raised or capped

    def total(self, asked: int | None, room: int) -> int:
        """A request's limit is a ceiling: it is cut to the room left in the context."""
        if asked is not None and asked > room:
            log.info("max_tokens %d is cut to %d, the room left in the context", asked, room)
        return min(self.default_max_tokens if asked is None else asked, room)

    def budget(self, thinking: Thinking, total: int) -> Budget:
        reserve = min(self.reply_budget, total // 2)
        if thinking.reply_budget is not None:
            reserve = min(reserve, thinking.reply_budget)
        if thinking.budget is not None:
            wish = min(thinking.budget, self.think_max_tokens)
        else:
            wish = self.tiers[thinking.effort] if thinking.effort else self.think_max_tokens
        return Budget(total, reserve, min(wish, total - reserve))


def resolve(
    settings: Settings, sidecar: Sidecar | None, architecture: str, context: int
) -> Envelope:
    card = sidecar.card if sidecar else ModelCard()
    family = FAMILY_MAX_TOKENS.get(architecture)
    fallback = f"family:{architecture}" if family else "hard-fallback"
    sources: dict[str, str] = {}

    def first(setting: str, in_card: int | None, otherwise: int, origin: str) -> int:
        value: int | None = getattr(settings, setting)
        if value is not None:
            sources[setting] = settings.source(setting)
            return value
        sources[setting] = origin if in_card is None else "card"
        return otherwise if in_card is None else in_card

    def room(total: int) -> int:
        return total - min(reply, total // 2)

    total = first("default_max_tokens", card.max_tokens, family or FALLBACK_MAX_TOKENS, fallback)
    reply = first(
        "hard_limit_reply_budget", card.hard_limit_reply_budget, FALLBACK_REPLY_BUDGET, fallback
    )
    think = first("think_max_tokens", None, room(total), "derived")
    top = room(card.complex_problem_max_tokens) if card.complex_problem_max_tokens else think
    derived = ((think + 4) // 8, (think + 1) // 2, think, (think + top) // 2, top)
    cap = room(context) if settings.think_max_tokens is None else min(think, room(context))

    tiers: dict[Effort, int] = {}
    adjusted, floor = [], 0
    for effort, default in zip(EFFORTS, derived, strict=True):
        flag = getattr(settings, f"reasoning_effort_{effort.replace('-', '_')}")
        wanted = card.reasoning_effort_tiers.get(effort, default) if flag is None else flag
        floor = tiers[effort] = min(max(wanted, floor), cap)
        if tiers[effort] != wanted:
            adjusted.append(effort)
    source = sidecar.origin if sidecar else fallback
    return Envelope(source, card, total, think, reply, tiers, sources, adjusted)
