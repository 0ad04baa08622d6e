"""What to look for in one request's output."""

from collections.abc import Collection
from dataclasses import dataclass, field

from lucebox.chat.detokenizer import Detokenizer
from lucebox.chat.framing import TextStream
from lucebox.chat.thinking import Phase, ThinkingMarkers, framing_of
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.partial_call import Tools
from lucebox.chat.tools.scanner import CallScanner


@dataclass(frozen=True)
class OutputForm:
    stop: tuple[str, ...] = ()
    markers: ThinkingMarkers | None = None
    phase: Phase = Phase.REPLY
    follows_thinking: bool = False  # the prompt ends in a closed block
    call_format: ToolCallFormat | None = None  # with None, calls are left as text
    tools: Tools = field(default_factory=dict)
    constrained: bool = False  # a grammar decides the reply, so nothing may be added or taken
    strips_space: bool = False  # a space before the first word is the tokenizer's or the template's

    def detokenizer(self, added_tokens: Collection[str]) -> TextStream:
        framing = framing_of(self.markers)
        markers = [self.markers.opener, self.markers.closer] if self.markers else []
        if not self.constrained:  # a grammar may spell the markers of calls and headers
            markers += framing.markers
            markers += self.call_format.markers if self.call_format else ()
        marker_tokens = [marker for marker in markers if marker in added_tokens]
        return framing.unframed(
            Detokenizer(marker_tokens, strips_space=self.strips_space and not self.constrained),
            is_thinking=self.phase is Phase.THINKING,
            reads_calls=self.call_format is not None,
            constrained=self.constrained,
        )

    def scanner(self) -> CallScanner | None:
        if not self.call_format:
            return None
        return CallScanner(self.call_format, self.tools, self.markers)
