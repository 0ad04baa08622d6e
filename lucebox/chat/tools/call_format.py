"""What every call syntax provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import Lark
from lucebox.chat.markers import starts_with

Tools = Mapping[str, Tool]
NAME = r"[\w.:/-]+"


class ToolCallFormat(ABC):
    opener: str
    closer: str
    template_hints: tuple[str, ...]
    body_starts: tuple[str, ...]  # anything else after the opener is prose about calls
    other_markers: tuple[str, ...] = ()
    separator = "\n"  # between two calls
    parallel = True
    needs_closer = False  # whether only the closer shows that a call is complete

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.other_markers

    def is_body(self, start: str) -> bool | None:
        """Whether text after the opener begins a call. None while it is too early to tell."""
        return starts_with(start, *self.body_starts)

    def is_bare_call(self, start: str, tools: Tools) -> bool | None:
        """The same, for the start of a reply that has no opener."""
        return False

    @abstractmethod
    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        """The calls at the start of `body`. Raises ValueError if they are not complete."""

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """The call, markers included, as the model would write it."""

    @property
    def trigger(self) -> str:
        """The text with which a constrained call starts."""
        return self.opener

    @abstractmethod
    def rule(self, tool: Tool, lark: Lark) -> str:
        """The grammar of a call to `tool`, from after the trigger to its end."""
