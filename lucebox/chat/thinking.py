"""The thinking block: where it starts and ends, and closing it when its budget is spent."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from lucebox.chat.events import CloseKind
from lucebox.chat.markers import Finder, starts_with
from lucebox.engine import SampledToken
from lucebox.runtime.request import TokenConstraint

LOOP_LENGTHS = range(12, 81)  # tokens
LOOP_REPEATS = 3  # legitimate code often repeats itself twice


@dataclass(frozen=True)
class ThinkingMarkers:
    opener: str
    closer: str
    label: str = ""  # may follow the opener

    @property
    def opening(self) -> str:
        """As a model would write it."""
        return self.opener + (self.label or "\n")

    def phase_after(self, prompt: str) -> "Phase":
        """Some templates open the block themselves."""
        end = prompt[-200:].rstrip()
        if end.endswith((self.opener, self.opening.rstrip())):
            return Phase.THINKING
        return Phase.UNDECIDED


THINK_TAGS = ThinkingMarkers("<think>", "</think>")
CHANNELS = ThinkingMarkers("<|channel>", "<channel|>", "thought\n")


def markers_for(template: str, card_marker: str | None) -> ThinkingMarkers | None:
    """None if the model does not think."""
    for known in (CHANNELS, THINK_TAGS):
        if known.closer == card_marker or (not card_marker and known.closer in template):
            return known
    if card_marker:
        is_tag = card_marker.startswith(("</", "[/"))
        return ThinkingMarkers(
            card_marker.replace("/", "", 1) if is_tag else THINK_TAGS.opener, card_marker
        )
    return None


class Phase(Enum):
    UNDECIDED = auto()  # nothing but blanks so far: the model may yet open a block
    LABEL = auto()
    THINKING = auto()
    REPLY = auto()


class ReasoningParser:
    """Divides generated text into reasoning and reply. Only the very start can open a block."""

    def __init__(self, markers: ThinkingMarkers, phase: Phase) -> None:
        self._markers = markers
        self._closer = Finder([markers.closer])
        self._held = ""
        self.phase = phase
        self.opened = phase is Phase.THINKING

    @property
    def is_thinking(self) -> bool:
        return self.opened and self.phase is not Phase.REPLY

    def feed(self, text: str) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        if self.phase is Phase.UNDECIDED:
            match starts_with(text.lstrip(), self._markers.opener):
                case True:
                    text = text.lstrip().removeprefix(self._markers.opener)
                    self.phase, self.opened = Phase.LABEL, True
                case False:
                    self.phase = Phase.REPLY
        if self.phase is Phase.LABEL and starts_with(text, self._markers.label) is not None:
            text, self.phase = text.removeprefix(self._markers.label), Phase.THINKING

        if self.phase is Phase.REPLY:
            return "", text
        if self.phase is not Phase.THINKING:
            self._held = text
            return "", ""
        reasoning, closer, reply = self._closer.feed(text)
        if closer:
            self.phase = Phase.REPLY
        return reasoning, reply

    def flush(self) -> tuple[str, str]:
        return self._closer.flush(), self._held if self.phase is Phase.UNDECIDED else ""


@dataclass(frozen=True)
class Closing:
    """When and how to end the thinking of one request."""

    hard_at: int  # tokens generated
    hard_tokens: tuple[int, ...]
    soft_at: int
    soft_tokens: tuple[int, ...]
    soft_rank: int


class Closer:
    """Steps in at most once, by forcing tokens on the live sequence."""

    def __init__(self, closing: Closing | None) -> None:
        self._closing = closing
        self._queue: deque[int] = deque()
        self.kind: CloseKind = "natural"

    @property
    def is_forcing(self) -> bool:
        return bool(self._queue)

    @property
    def queued(self) -> list[int]:
        return list(self._queue)

    def steer(self, generated: int, is_thinking: bool) -> TokenConstraint | None:
        if self._closing and is_thinking and self.kind == "natural":
            if generated >= self._closing.hard_at:
                self.kind, self._queue = "hard", deque(self._closing.hard_tokens)
            elif generated >= self._closing.soft_at:
                return TokenConstraint(self._closing.soft_tokens[0], self._closing.soft_rank)
        return TokenConstraint(self._queue[0]) if self._queue else None

    def take(self, pick: SampledToken) -> None:
        if self._queue:
            self._queue.popleft()
        elif self._closing and pick.was_forced:
            self.kind, self._queue = "soft", deque(self._closing.soft_tokens[1:])


def ends_in_loop(tokens: list[int]) -> bool:
    """A model that was cut off mid-thought sometimes repeats itself until the limit."""
    return any(
        tokens[-1] == tokens[-1 - length]
        and tokens[-LOOP_REPEATS * length :] == tokens[-length:] * LOOP_REPEATS
        for length in LOOP_LENGTHS
        if len(tokens) >= LOOP_REPEATS * length
    )
