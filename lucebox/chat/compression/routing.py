"""Decides whether and how hard a prompt is compressed, and whether it is admitted."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from lucebox.chat.compression.selection import OVERSHOOT
from lucebox.settings import Settings

AGENTIC_RATIO = 0.25


class Route(NamedTuple):
    scope: Literal["nothing", "aged", "whole"]
    ratio: float = 1.0  # of a whole prompt; an aged message has its own
    cascade: bool = True


VERBATIM = Route("nothing")


class PromptFacts(NamedTuple):
    tokens: int
    is_agentic: bool = False
    is_continuation: bool = False
    asked_ratio: float | None = None
    session_ratio: float | None = None
    is_reprieved: bool = False  # its session's last compressed turn went wrong
    cached_tokens: Callable[[], int] = lambda: 0


def ratio_for(tokens: int, settings: Settings) -> float:
    if not (curve := settings.prefill_curve_points):
        return settings.prefill_keep_ratio
    return float(np.interp(tokens, list(curve), list(curve.values())))


def routes(request: PromptFacts, settings: Settings) -> list[Route]:
    """Best first. The later ones are for a prompt that would not fit otherwise."""
    if settings.prefill_compression == "off":
        return [VERBATIM]
    is_routed = settings.prefill_router and request.is_agentic
    cascade = settings.prefill_cascade and not is_routed

    def keeping(ratio: float) -> Route:
        return Route("whole", ratio, cascade) if ratio < 1 else VERBATIM

    if request.asked_ratio:
        return [keeping(request.asked_ratio)]
    configured = ratio_for(request.tokens, settings)
    ratio = request.session_ratio or configured
    if is_routed:
        ratio = max(request.session_ratio or 0, AGENTIC_RATIO)
    whole = [keeping(ratio), keeping(configured)]
    if settings.prefill_history and request.is_continuation and not request.is_reprieved:
        return [Route("aged", cascade=cascade), *whole]
    return [VERBATIM, *whole] if _is_spared(request, ratio, settings) else whole


def _is_spared(request: PromptFacts, ratio: float, settings: Settings) -> bool:
    is_short = (
        settings.prefill_compression == "auto" and request.tokens < settings.prefill_threshold
    )
    if is_short or request.is_reprieved or settings.prefill_history:
        return True
    if settings.prefill_router and request.is_agentic:
        # What the cache leaves of a continuation may be less than compression would.
        return request.is_continuation and request.cached_tokens() >= (1 - ratio) * request.tokens
    return request.is_continuation or (settings.prefill_router and not request.session_ratio)


class Size(NamedTuple):
    """Of a prompt on some route, in the model's tokens."""

    fixed: int  # never cut
    body: int = 0
    ratio: float = 1.0

    @property
    def expected(self) -> int:
        return self.fixed + round(self.ratio * self.body)

    def limit(self, room: int) -> int:
        """Anchors may overshoot, but not into the room for the reply. The overshoot is counted on
        the whole prompt, unless its fixed part alone makes that impossible."""
        most = int(OVERSHOOT * self.ratio * (self.fixed + self.body))
        if most < self.expected:
            most = self.fixed + int(OVERSHOOT * self.ratio * self.body)
        return max(self.expected, min(most, room))


def admit(sizes: list[Size], context: int, reply: int) -> int | None:
    """The index of the first that fits. As for any prompt, the reply gets what is left; but one
    that is compressed anyway is compressed harder if that leaves the reply its room."""
    fitting = [index for index, size in enumerate(sizes) if size.expected < context]
    roomy = (i for i in fitting if not sizes[i].body or sizes[i].expected + reply <= context)
    return next(roomy, min(fitting, key=lambda index: sizes[index].expected, default=None))
