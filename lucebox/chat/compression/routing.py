"""Decides whether a prompt is compressed, which part of it, and to what keep ratio."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from lucebox.settings import Settings

AGENTIC_KEEP_RATIO = 0.25  # --prefill-router keeps this share of an agent's prompt.


class Scope(Enum):
    NOTHING = auto()
    OLD_MESSAGES = auto()
    WHOLE_PROMPT = auto()


class Route(NamedTuple):
    """One way to treat a prompt."""

    scope: Scope
    keep_ratio: float = 1.0  # An old message ignores this, and takes the ratio for its length.
    cascade: bool = True


UNCOMPRESSED = Route(Scope.NOTHING)


class PromptFacts(NamedTuple):
    """Routing knows only this of a request."""

    tokens: int
    is_agentic: bool = False
    is_continuation: bool = False
    requested_ratio: float | None = None
    session_ratio: float | None = None
    follows_failed_turn: bool = False
    # This waits for the engine's thread, so it is called only where the answer matters.
    count_cached_tokens: Callable[[], int] = lambda: 0


def configured_ratio(tokens: int, settings: Settings) -> float:
    """Returns the keep ratio that the settings give to a text of this length."""
    curve = settings.prefill_curve_points
    if not curve:
        return settings.prefill_keep_ratio
    return float(np.interp(tokens, list(curve), list(curve.values())))


def candidate_routes(facts: PromptFacts, settings: Settings) -> list[Route]:
    """Returns the preferred route, and then fallbacks for a prompt that would not fit by it."""
    if settings.prefill_compression == "off":
        return [UNCOMPRESSED]
    is_routed_agent = settings.prefill_router and facts.is_agentic
    cascade = settings.prefill_cascade and not is_routed_agent
    if facts.requested_ratio:
        return [_whole_prompt(facts.requested_ratio, cascade)]

    fallback_ratio = configured_ratio(facts.tokens, settings)
    if is_routed_agent:
        ratio = max(facts.session_ratio or 0, AGENTIC_KEEP_RATIO)
    else:
        ratio = facts.session_ratio or fallback_ratio
    routes = [_whole_prompt(ratio, cascade), _whole_prompt(fallback_ratio, cascade)]

    if settings.prefill_history and facts.is_continuation and not facts.follows_failed_turn:
        return [Route(Scope.OLD_MESSAGES, cascade=cascade), *routes]
    if _is_better_uncompressed(facts, ratio, settings):
        return [UNCOMPRESSED, *routes]
    return routes


def _whole_prompt(keep_ratio: float, cascade: bool) -> Route:
    return Route(Scope.WHOLE_PROMPT, keep_ratio, cascade) if keep_ratio < 1 else UNCOMPRESSED


def _is_better_uncompressed(facts: PromptFacts, keep_ratio: float, settings: Settings) -> bool:
    if settings.prefill_compression == "auto" and facts.tokens < settings.prefill_threshold:
        return True
    if facts.follows_failed_turn or settings.prefill_history:
        return True
    if settings.prefill_router and facts.is_agentic:
        # The prefix cache may leave less of a continuation to compute than compression would.
        dropped_tokens = (1 - keep_ratio) * facts.tokens
        return facts.is_continuation and facts.count_cached_tokens() >= dropped_tokens
    if facts.is_continuation:
        return True
    return settings.prefill_router and not facts.session_ratio
