"""The thinking block: its markers, and dividing a model's text into reasoning and reply."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from lucebox.chat import harmony
from lucebox.chat.framing import ONE_MESSAGE, Framing
from lucebox.chat.markers import MarkerFinder, starts_with

TAIL_CHARACTERS = 200  # only this much of a long prompt is copied to see how it ends


@dataclass(frozen=True)
class ThinkingMarkers:
    opener: str
    closer: str
    label: str = ""  # may follow the opener
    padding: str = "\n"  # follows an opener that has no label
    reply_tags: tuple[str, ...] = ()  # the reply after a block may stand between these two
    framing: Framing = ONE_MESSAGE
    # The template asks for thinking only in its default system message, which a client replaces.
    needs_opening: bool = False
    needs_empty_block: bool = False  # the template has no way to turn thinking off

    @property
    def opening(self) -> str:
        """The text that opens a block, as a model would write it."""
        return self.opener + (self.label or self.padding)

    def without_label(self, text: str) -> str | None:
        """Takes the label off the text after an opener. Returns None if it is too early to tell."""
        if not self.label:
            return text
        word = self.label.rstrip()
        match starts_with(text, self.label, word + self.closer):  # An empty block has no newline.
            case None:
                return None
            case True:
                return text.removeprefix(word).removeprefix(self.label.removeprefix(word))
        return text

    def phase_after(self, prompt: str) -> "Phase":
        """Returns the phase that a prompt ends in. Some templates open the block themselves."""
        end = prompt[-TAIL_CHARACTERS:].rstrip()
        if end.endswith((self.opener, self.opening.rstrip())):
            return Phase.THINKING
        return Phase.UNDECIDED


THINK_TAGS = ThinkingMarkers("<think>", "</think>")
CHANNELS = ThinkingMarkers("<|channel>", "<channel|>", "thought\n")
HARMONY = ThinkingMarkers(
    harmony.THOUGHT_HEADER,
    harmony.END,
    padding="",
    framing=harmony.Harmony(),
    needs_empty_block=True,
)
MISTRAL = ThinkingMarkers("[THINK]", "[/THINK]", padding="", needs_opening=True)
GRANITE_TAGS = ThinkingMarkers(
    "<think>", "</think>", padding="", reply_tags=("<response>", "</response>"), needs_opening=True
)
GRANITE_PHRASES = ThinkingMarkers(
    "Here is my thought process:", "Here is my response:", needs_opening=True
)

# A template that has the key uses these markers. The first that fits counts.
KNOWN_MARKERS = {
    CHANNELS.closer: CHANNELS,
    HARMONY.opener: HARMONY,
    MISTRAL.closer: MISTRAL,
    "<response></response>": GRANITE_TAGS,
    GRANITE_PHRASES.closer: GRANITE_PHRASES,
    THINK_TAGS.closer: THINK_TAGS,
}


def markers_for(template: str, card_marker: str | None) -> ThinkingMarkers | None:
    """Returns the markers that a template or its card uses, or None if the model does not think."""
    for sign, known in KNOWN_MARKERS.items():
        if sign in template and card_marker in (None, "", known.closer):
            return known
    if card_marker == CHANNELS.closer:
        return CHANNELS
    if card_marker:
        is_closing_tag = card_marker.startswith(("</", "[/"))
        opener = card_marker.replace("/", "", 1) if is_closing_tag else THINK_TAGS.opener
        return ThinkingMarkers(opener, card_marker)
    return None


def framing_of(markers: ThinkingMarkers | None) -> Framing:
    return markers.framing if markers else ONE_MESSAGE


class Phase(Enum):
    UNDECIDED = auto()  # nothing but blanks so far: the model may yet open a block
    OPENING = auto()  # after the opener, where its label or the opener again may follow
    THINKING = auto()
    REPLY = auto()


class SplitText(NamedTuple):
    reasoning: str = ""
    reply: str = ""


class ReasoningParser:
    """Divides generated text into reasoning and reply. Only the very start can open a block."""

    def __init__(self, markers: ThinkingMarkers, phase: Phase) -> None:
        self.opened = phase is Phase.THINKING
        self.phase = Phase.OPENING if self.opened else phase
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
                    self.phase = Phase.OPENING
                    self.opened = True
                case False:
                    self.phase = Phase.REPLY
        if self.phase is Phase.OPENING:
            text = self._read_opening(text)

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
        if self.phase is Phase.UNDECIDED:
            return SplitText(reply=self._held)
        return SplitText(reasoning=self._closer.flush())

    def _read_opening(self, text: str) -> str:
        """Returns the text without its openers, and without the label once that is decided."""
        opener = self._markers.opener
        while text.lstrip().startswith(opener):
            text = text.lstrip().removeprefix(opener)
        if starts_with(text.lstrip(), opener) is None:
            return text
        unlabelled = self._markers.without_label(text)
        if unlabelled is None:
            return text
        self.phase = Phase.THINKING
        return unlabelled
