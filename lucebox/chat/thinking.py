"""The thinking block: its markers, and dividing a model's text into reasoning and reply."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from lucebox.chat.markers import MarkerFinder, starts_with

TAIL_CHARACTERS = 200  # only this much of a long prompt is copied to see how it ends


@dataclass(frozen=True)
class ThinkingMarkers:
    opener: str
    closer: str
    label: str = ""  # may follow the opener

    @property
    def opening(self) -> str:
        """The text that opens a block, as a model would write it."""
        return self.opener + (self.label or "\n")

    def phase_after(self, prompt: str) -> "Phase":
        """Returns the phase that a prompt ends in. Some templates open the block themselves."""
        end = prompt[-TAIL_CHARACTERS:].rstrip()
        if end.endswith((self.opener, self.opening.rstrip())):
            return Phase.THINKING
        return Phase.UNDECIDED


THINK_TAGS = ThinkingMarkers("<think>", "</think>")
CHANNELS = ThinkingMarkers("<|channel>", "<channel|>", "thought\n")


def markers_for(template: str, card_marker: str | None) -> ThinkingMarkers | None:
    """Returns the markers that a template or its card uses, or None if the model does not think."""
    for known in (CHANNELS, THINK_TAGS):
        if known.closer == card_marker or (not card_marker and known.closer in template):
            return known
    if card_marker:
        is_closing_tag = card_marker.startswith(("</", "[/"))
        opener = card_marker.replace("/", "", 1) if is_closing_tag else THINK_TAGS.opener
        return ThinkingMarkers(opener, card_marker)
    return None


class Phase(Enum):
    UNDECIDED = auto()  # nothing but blanks so far: the model may yet open a block
    LABEL = auto()  # after the opener, where the markers' label may follow
    THINKING = auto()
    REPLY = auto()


class SplitText(NamedTuple):
    reasoning: str = ""
    reply: str = ""


class ReasoningParser:
    """Divides generated text into reasoning and reply. Only the very start can open a block."""

    def __init__(self, markers: ThinkingMarkers, phase: Phase) -> None:
        self.phase = phase
        self.opened = phase is Phase.THINKING
        self._markers = markers
        self._closer = MarkerFinder([markers.closer])
        self._held = ""  # text that may yet turn out to be the opener or its label

    @property
    def is_thinking(self) -> bool:
        return self.opened and self.phase is not Phase.REPLY

    def feed(self, text: str) -> SplitText:
        text = self._held + text
        self._held = ""
        if self.phase is Phase.UNDECIDED:
            match starts_with(text.lstrip(), self._markers.opener):
                case True:
                    text = text.lstrip().removeprefix(self._markers.opener)
                    self.phase = Phase.LABEL
                    self.opened = True
                case False:
                    self.phase = Phase.REPLY
        if self.phase is Phase.LABEL and starts_with(text, self._markers.label) is not None:
            text = text.removeprefix(self._markers.label)
            self.phase = Phase.THINKING

        if self.phase is Phase.REPLY:
            return SplitText(reply=text)
        if self.phase is not Phase.THINKING:
            self._held = text
            return SplitText()
        reasoning, closer, reply = self._closer.feed(text)
        if closer:
            self.phase = Phase.REPLY
        return SplitText(reasoning, reply)

    def flush(self) -> SplitText:
        """Returns the text that was held back in case it began a marker."""
        reply = self._held if self.phase is Phase.UNDECIDED else ""
        return SplitText(self._closer.flush(), reply)
