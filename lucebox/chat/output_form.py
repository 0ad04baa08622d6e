"""What to look for in one request's output."""

from collections.abc import Collection
from dataclasses import dataclass, field

from lucebox.chat.detokenizer import Detokenizer
from lucebox.chat.thinking import Phase, ThinkingMarkers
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

    def detokenizer(self, added_tokens: Collection[str]) -> Detokenizer:
        markers = [self.markers.opener, self.markers.closer] if self.markers else []
        if self.call_format and not self.constrained:  # a grammar may spell a call's markers
            markers += self.call_format.markers
        return Detokenizer([marker for marker in markers if marker in added_tokens])

    def scanner(self) -> CallScanner | None:
        if not self.call_format:
            return None
        return CallScanner(self.call_format, self.tools, self.markers)
