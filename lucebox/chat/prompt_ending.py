"""Ends a rendered prompt where the model is to go on: in its thinking block, or in its reply."""

from typing import NamedTuple

from lucebox.chat.thinking import TAIL_CHARACTERS, Phase, ThinkingMarkers, framing_of
from lucebox.models import ChatDefaults


class EndedText(NamedTuple):
    text: str
    phase: Phase


class PromptEnding:
    def __init__(
        self, markers: ThinkingMarkers | None, defaults: ChatDefaults, *, spaces_replies: bool
    ) -> None:
        """With `spaces_replies`, the template's prompt stops short of a space before each reply."""
        self._markers = markers
        self._spaces_replies = spaces_replies
        self._empty_block = defaults.empty_thinking_block
        if self._empty_block and self._empty_block.needs_thinking_template and not markers:
            self._empty_block = None

    def added_to(self, text: str, reply_start: str, *, thinking: bool) -> EndedText:
        """Makes the rendered text's end agree with `thinking`, and adds the start of the reply."""
        markers = self._markers
        if self._empty_block and not thinking and _ends_with(text, self._empty_block.header):
            text = text.rstrip() + self._empty_block.text
        phase = Phase.REPLY
        if markers:
            phase = markers.phase_after(text)
            if phase is Phase.THINKING and not thinking:  # This template always opens the block.
                text += f"{markers.closer}\n\n"
                phase = Phase.UNDECIDED
            elif markers.needs_empty_block and not thinking:
                text += markers.opener + markers.closer
        if reply_start:
            text += framing_of(markers).answer_header
            if self._spaces_replies:
                reply_start = " " + reply_start.removeprefix(" ")
            phase = Phase.REPLY
        return EndedText(text + reply_start, phase)

    def follows_thinking(self, text: str) -> bool:
        """Returns whether the text ends in a closed thinking block."""
        return self._markers is not None and _ends_with(text, self._markers.closer)


def _ends_with(text: str, ending: str) -> bool:
    return text[-TAIL_CHARACTERS:].rstrip().endswith(ending)
