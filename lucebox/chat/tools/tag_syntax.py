"""The tags of a call format whose values are unquoted text."""

from abc import ABC, abstractmethod
from enum import Enum, auto

from lucebox.chat.tools.cursor import Cursor


class Next(Enum):
    """This is what follows a value's closer."""

    KEY = auto()
    CALL_END = auto()
    REPLY_END = auto()
    TEXT = auto()


class TagSyntax(ABC):
    key_opener: str
    value_opener = ""  # Without one, a value starts right after its key.
    value_closer: str
    call_openers: tuple[str, ...]  # The outermost comes first.
    call_closers: tuple[str, ...]
    lookalikes: tuple[str, ...] = ()  # In real XML, `value_closer` closes these.
    pads_values: bool  # A newline on either side of a value is no part of it.
    has_lines = True  # An argument ends its line, so that newline stays if its closer is lost.

    @abstractmethod
    def read_key(self, cursor: Cursor) -> str:
        """Passes a key's tags and returns the key, or else returns the empty string."""

    def skip_value_closers(self, cursor: Cursor) -> None:
        """A blank line ends the run, since it may be an empty value that has lost its key."""
        while cursor.accept_here(self.value_closer, "\n" + self.value_closer):
            pass

    def next_at(self, cursor: Cursor) -> Next:
        if cursor.sees(*self.call_closers, *self.call_openers):
            return Next.CALL_END
        if cursor.at_end():
            return Next.REPLY_END
        return Next.KEY if self.read_key(cursor.fork()) else Next.TEXT
