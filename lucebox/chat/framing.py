"""What a model writes around the parts of its reply, beside the markers of thoughts and calls."""

from typing import NamedTuple, Protocol

from lucebox.chat.grammar.lark import LarkBuilder


class TextStream(Protocol):
    """Turns tokens into the text that the parsers read."""

    def feed(self, token: bytes) -> str: ...

    def flush(self) -> str: ...


class Ban(NamedTuple):
    """The model may not begin `word` right after `after`."""

    after: str
    word: str


class Framing:
    """Most models write a reply as one message, whose header is the prompt's end.

    Where a reply is several messages, a subclass rewrites it as one: a thinking block, then text
    and calls. The parsers then need to know nothing of headers.
    """

    markers: tuple[str, ...] = ()  # Headers are made of these tokens.
    message_ends: tuple[str, ...] = ()  # A reply in a prompt ends in one of these.
    answer_header = ""
    headers: tuple[str, ...] = ()  # A reply may have each of these once, beside its calls' own.
    # A broken call comes back as text. Each part of its header is paired with what is shown for it.
    in_broken_calls: tuple[tuple[str, str], ...] = ()
    bans_on_calls: tuple[Ban, ...] = ()
    bans_on_thinking: tuple[Ban, ...] = ()

    def unframed(
        self, text: TextStream, *, is_thinking: bool, reads_calls: bool, constrained: bool
    ) -> TextStream:
        """`is_thinking` says that the prompt has opened a thinking block."""
        return text

    def answer_grammar(self, answer: str) -> str:
        """Returns the expression for an answer with what frames it, from the end of thinking."""
        return answer

    def free_grammar(self, answer: str, calls: str, lark: LarkBuilder) -> str:
        """Returns the expression for a reply that may have any text. `answer` may end in calls."""
        return answer


ONE_MESSAGE = Framing()
