"""The interface that every tool-call format implements."""

import re
from abc import ABC, abstractmethod

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.grammar.lark import LarkBuilder
from lucebox.chat.tools.cursor import Cursor
from lucebox.chat.tools.partial_call import PartialCall, Tools

NAME = re.compile(r"[\w.:/-]*")


class ToolCallFormat(ABC):
    """A call consists of an opener, a body and a closer."""

    opener: str
    closer: str
    other_markers: tuple[str, ...] = ()
    separator = "\n"  # This stands between two calls.
    parallel = True  # A reply may make several calls.
    body_closers: tuple[str, ...] = ()  # These close parts of a body, and may stray after a call.
    argument_tags: tuple[str, ...] = ()  # An argument starts and ends with these, if it has tags.
    omits_opener = False  # A reply that starts with a body is the usual form of a call.
    body_is_markup = False  # Nobody writes a body as an answer, as one might write JSON.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.other_markers

    @property
    def trigger(self) -> str:
        """The trigger is the text with which a constrained call starts."""
        return self.opener

    @abstractmethod
    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        """Returns the texts with which a call that has lost its opener may begin."""

    @abstractmethod
    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        """Returns whether a body comes next. Other text after an opener is prose about calls."""

    @abstractmethod
    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        """Reads one call's name and arguments, or raises MalformedError."""

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """Returns the call with its markers, as the model would write it."""

    @abstractmethod
    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        """Returns the expression for a call to `tool`, from after the trigger to the call's end."""
