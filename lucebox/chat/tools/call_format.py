"""The interface that every tool-call format implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import LarkBuilder
from lucebox.chat.markers import starts_with

Tools = Mapping[str, Tool]
NAME_PATTERN = r"[\w.:/-]+"


class ToolCallFormat(ABC):
    """A call consists of an opener, a body and a closer."""

    opener: str
    closer: str
    body_starts: tuple[str, ...]  # Any other text after the opener is prose about calls.
    other_markers: tuple[str, ...] = ()
    separator = "\n"  # This stands between two calls.
    parallel = True  # A reply may make several calls.
    needs_closer = False  # Only the closer shows that a call is complete.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.other_markers

    @property
    def trigger(self) -> str:
        """The trigger is the text with which a constrained call starts."""
        return self.opener

    def starts_body(self, text: str) -> bool | None:
        """Returns whether text after the opener begins a call, or None if it is too early."""
        return starts_with(text, *self.body_starts)

    def starts_call_without_opener(self, text: str, tools: Tools) -> bool | None:
        """Returns whether the start of a reply is a call's body, or None if it is too early."""
        return False

    @abstractmethod
    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        """Returns the calls at the start of `body`, or raises ValueError if one is incomplete."""

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """Returns the call with its markers, as the model would write it."""

    @abstractmethod
    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        """Returns the expression for a call to `tool`, from after the trigger to the call's end."""
