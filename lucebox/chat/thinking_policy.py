"""The server's side of thinking: whether a request thinks, and how its block opens and closes."""

from dataclasses import replace

from lucebox.chat.conversation import Conversation, Thinking
from lucebox.chat.envelope import Budget, Envelope
from lucebox.chat.thinking import ThinkingMarkers
from lucebox.chat.thinking_closer import ClosePlan
from lucebox.checkpoint import Tokenizer
from lucebox.models import ChatDefaults
from lucebox.settings import Effort, Settings


def default_effort(settings: Settings, defaults: ChatDefaults) -> Effort | None:
    """Returns the effort for a request that says nothing of thinking, or None if that is off."""
    if settings.reasoning_default != "off":
        return settings.reasoning_default
    return defaults.default_effort if settings.source("reasoning_default") == "default" else None


class ThinkingPolicy:
    def __init__(
        self,
        markers: ThinkingMarkers | None,
        tokenizer: Tokenizer,
        envelope: Envelope,
        defaults: ChatDefaults,
        settings: Settings,
    ) -> None:
        self._markers = markers
        self._envelope = envelope
        self._defaults = defaults
        self._default_effort = default_effort(settings, defaults)
        self.needs_opening = markers is not None and markers.needs_opening
        self._marker_tokens: tuple[int, ...] = ()
        self._hint_tokens: tuple[int, ...] = ()
        if markers:
            hint = envelope.card.thinking_terminator_hint or ""
            if markers.closer not in hint:  # or the block would never close
                hint += markers.closer
            self._marker_tokens = tuple(tokenizer.encode_fragment(markers.closer))
            self._hint_tokens = tuple(tokenizer.encode_fragment(hint))

    def resolve(self, conversation: Conversation) -> Thinking:
        """Returns what the request asked for, completed by the server's defaults."""
        requested = conversation.thinking
        if not self._markers or conversation.continues_reply:
            return replace(requested, enabled=False)
        if requested.enabled is not None:
            return requested
        if self._default_effort:
            return replace(requested, enabled=True, effort=requested.effort or self._default_effort)
        is_needed = self._defaults.thinks_before_tool_calls and bool(conversation.tools)
        return replace(requested, enabled=is_needed)

    def preamble(self, budget: Budget) -> str:
        """Returns the card's text for the start of the block, which tells the model its budget."""
        card = self._envelope.card
        if not card.thinking_preamble or card.thinking_preamble_format == "none":
            return ""
        text = card.thinking_preamble.replace("{think_max}", str(budget.thinking))
        text = text.replace("{reply_max}", str(budget.reserve))
        return f"<!-- {text} -->\n" if card.thinking_preamble_format == "comment" else f"{text}\n"

    def close_plan(self, budget: Budget, may_think: bool) -> ClosePlan | None:
        """A block that the model opens although it may not think is closed at once."""
        card = self._envelope.card
        reply_budget = self._envelope.reply_budget
        if not self._markers or (may_think and not reply_budget):
            return None
        limit = budget.thinking if may_think else 0
        has_room_for_hint = limit > 0 and len(self._hint_tokens) <= budget.reserve / 2
        soft_window = max(0, card.soft_limit_reply_budget - reply_budget)
        return ClosePlan(
            hard_at=limit,
            hard_tokens=self._hint_tokens if has_room_for_hint else self._marker_tokens,
            soft_at=limit - soft_window,
            soft_rank=card.soft_limit_close_rank,
            marker_tokens=self._marker_tokens,
        )
