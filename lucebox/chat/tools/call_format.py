"""The interface that every tool-call format implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.grammar.lark import LarkBuilder, literal
from lucebox.chat.tools.cursor import Cursor
from lucebox.chat.tools.partial_call import PartialCall, Tools

NAME = re.compile(r"[\w.:/-]*")


class ToolCallFormat(ABC):
    """A call consists of an opener, a body and a closer."""

    opener: str
    closer = ""  # Without one, a call ends at the next opener or with the reply.
    other_openers: tuple[str, ...] = ()  # Some models write one of these in the opener's place.
    other_markers: tuple[str, ...] = ()
    separator = "\n"  # This stands between two calls.
    parallel = True  # A reply may make several calls.
    body_closers: tuple[str, ...] = ()  # These close parts of a body, and may stray after a call.
    argument_tags: tuple[str, ...] = ()  # An argument starts and ends with these, if it has tags.
    omits_opener = False  # A reply that starts with a body is the usual form of a call.
    body_is_markup = False  # Nobody writes a body as an answer, as one might write JSON.

    @property
    def openers(self) -> tuple[str, ...]:
        return self.opener, *self.other_openers

    @property
    def closers(self) -> tuple[str, ...]:
        return (self.closer,) if self.closer else ()

    @property
    def delimiters(self) -> tuple[str, ...]:
        return *self.openers, *self.closers

    @property
    def markers(self) -> tuple[str, ...]:
        return *self.delimiters, *self.other_markers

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
        """Returns the expression for a call to `tool`, which `calls_grammar` is then given."""

    def write_all(self, calls: Iterable[ToolCall]) -> str:
        """Returns the calls of one reply."""
        return self.separator.join(map(self.write, calls))

    def calls_grammar(self, call: str, *, parallel: bool) -> str:
        """Returns the expression for a reply's calls, from after the first trigger."""
        if not parallel:
            return call
        return f"{call} ({literal(self.separator + self.trigger)} {call})*"


class ListCallFormat(ToolCallFormat):
    """The bodies of a reply's calls stand in one list, between one opener and one closer."""

    separator = ""

    @abstractmethod
    def write_body(self, call: ToolCall) -> str: ...

    def write(self, call: ToolCall) -> str:
        return self.write_all([call])

    def write_all(self, calls: Iterable[ToolCall]) -> str:
        return f"{self.opener}[{', '.join(map(self.write_body, calls))}]{self.closer}"

    def calls_grammar(self, call: str, *, parallel: bool) -> str:
        more = f'(", " {call})*' if parallel else ""
        return f'"[" {call} {more} {literal("]" + self.closer)}'
