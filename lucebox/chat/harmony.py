"""In gpt-oss's harmony format a reply is several messages, and each header says what one is.

    <|channel|>analysis<|message|>A thought.<|end|>
    <|start|>assistant<|channel|>commentary<|message|>A preamble to a call.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{}<|call|>
    <|start|>assistant<|channel|>final<|message|>An answer.<|return|>

The prompt holds the first `<|start|>assistant`. A recipient may also stand before the channel.
"""

import re
from enum import Enum, auto

from lucebox.chat.framing import Ban, Framing, TextStream
from lucebox.chat.grammar.lark import LarkBuilder, literal
from lucebox.chat.markers import MarkerFinder, starts_with

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
ENDS = (END, "<|call|>", "<|return|>")  # The last two come as text only with `ignore_eos`.
ROLE = f"{START}assistant"

THOUGHT_HEADER = f"{CHANNEL}analysis{MESSAGE}"
PREAMBLE_HEADER = f"{ROLE}{CHANNEL}commentary{MESSAGE}"
ANSWER_HEADER = f"{ROLE}{CHANNEL}final{MESSAGE}"
BEFORE_NAME = f"{ROLE}{CHANNEL}commentary to=functions."
AFTER_NAME = f" {CONSTRAIN}json{MESSAGE}"

MAX_HEADER_CHARACTERS = 400  # This leaves room for the longest name of a tool.
HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE, "to=", f"assistant{CHANNEL}", "assistant to=")
HEADER_END = re.compile("|".join(map(re.escape, (MESSAGE, *ENDS))))
# A header that lacks its <|message|> is taken to be only these parts, the last of them a cut one.
HEADER_PARTS = re.compile(
    r"(\s*(<\|start\|>[\w.]*|<\|channel\|>(analysis|commentary|final|\w*)|<\|constrain\|>\w*"
    r"|assistant(?=<\|| to=)|to=[\w.:/-]*|(json|code)(?=\s*({|<\||\Z))|to?\Z))*\s*"
)
CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)")
RECIPIENT = re.compile(r"(?:\bto=\s*(?:functions[./])*|(?<!<\|start\|>)functions\.)([\w.:/-]+)")
NOT_TOOLS = ("assistant", "user", "all")
# The model sometimes leaves out the marker or the space between a name and the header's next word.
RUN_ON = re.compile(r"\.?(analysis|commentary)?(json|code)?\Z")


class Harmony(Framing):
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    message_ends = ENDS
    answer_header = ANSWER_HEADER
    headers = (PREAMBLE_HEADER + END, ANSWER_HEADER)
    in_broken_calls = ((BEFORE_NAME, "to=functions."), (AFTER_NAME, " "))
    bans_on_calls = (Ban(ROLE, " to"), Ban(CHANNEL, "commentary"), Ban(f"{CHANNEL}analysis", " to"))
    bans_on_thinking = (Ban(CHANNEL, "analysis"),)

    def unframed(
        self, text: TextStream, *, is_thinking: bool, reads_calls: bool, constrained: bool
    ) -> TextStream:
        return _MessageReader(text, is_thinking, reads_calls, constrained)

    def answer_grammar(self, answer: str) -> str:
        return f"{literal(ANSWER_HEADER)} ({answer})"

    def free_grammar(self, answer: str, calls: str, lark: LarkBuilder) -> str:
        preamble = f"{literal(PREAMBLE_HEADER)} {lark.text_through(END)}"
        return f"({preamble})? ({self.answer_grammar(answer)} | {calls})"


class _Kind(Enum):
    THOUGHT = auto()
    PREAMBLE = auto()
    ANSWER = auto()
    CALL = auto()


class _MessageReader:
    """Gives a thought and each call their usual headers, and takes all other headers out."""

    def __init__(
        self, source: TextStream, is_thinking: bool, reads_calls: bool, constrained: bool
    ) -> None:
        self._source = source
        self._reads_calls = reads_calls
        self._constrained = constrained
        self._header = ""
        self._kind: _Kind | None = None  # There is none until a message's header is read.
        self._body_ends = MarkerFinder(())
        self._is_first = True
        self._has_replied = False
        if is_thinking:
            self._begin(_Kind.THOUGHT)

    def feed(self, token: bytes) -> str:
        return self._read(self._source.feed(token), is_last=False)

    def flush(self) -> str:
        return self._read(self._source.flush(), is_last=True) + self._body_ends.flush()

    def _read(self, text: str, *, is_last: bool) -> str:
        unframed = ""
        while text or (is_last and self._header):
            if self._kind:
                read, text = self._read_body(text)
            else:
                read, text = self._read_header(text, is_last)
            unframed += read
        return unframed

    def _read_body(self, text: str) -> tuple[str, str]:
        """Returns what the parsers get of the text, and the rest of it that is still to read."""
        body, marker, rest = self._body_ends.feed(text)
        if marker in (None, CONSTRAIN, MESSAGE):
            return body, rest
        if self._kind is _Kind.THOUGHT:
            body += END
        self._kind = None
        return body, rest if marker in ENDS else f"{marker}{rest}"

    def _read_header(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns what stands for the header once that is whole, and the text after it."""
        text = self._header + text
        self._header = ""
        is_header = starts_with(text.lstrip(), *HEADER_STARTS)
        if is_header is False or (is_header is None and is_last):
            return self._begin(_Kind.ANSWER), text
        end = HEADER_END.search(text, 0, len(text) - len(text.lstrip()) + MAX_HEADER_CHARACTERS)
        if end and end[0] == MESSAGE:
            return self._begin_after(text[: end.start()]), text[end.end() :]
        if not end and not is_last and len(text.lstrip()) < MAX_HEADER_CHARACTERS:
            self._header = text
            return "", ""
        parts = HEADER_PARTS.match(text, 0, len(text) - len(text.lstrip()) + MAX_HEADER_CHARACTERS)
        length = parts.end() if parts else 0
        return self._begin_after(text[:length]), text[length:]

    def _begin_after(self, header: str) -> str:
        tools = [name for name in RECIPIENT.findall(header) if name not in NOT_TOOLS]
        if tools and self._reads_calls:
            return self._begin(_Kind.CALL) + f"{BEFORE_NAME}{tools[0]}{AFTER_NAME}"
        *_, channel = ["final", *CHANNEL_NAME.findall(header)]
        if channel == "analysis" and self._is_first:
            return self._begin(_Kind.THOUGHT) + THOUGHT_HEADER
        return self._begin(_Kind.ANSWER if channel == "final" else _Kind.PREAMBLE)

    def _begin(self, kind: _Kind) -> str:
        """Returns what parts the message from the one before it."""
        ends: tuple[str, ...] = (*ENDS, START, CHANNEL, CONSTRAIN, MESSAGE)
        if self._constrained:  # To a grammar, any other marker in a message is text.
            ends = (END,) if kind in (_Kind.THOUGHT, _Kind.PREAMBLE) else ()
        gap = "\n\n" if self._has_replied else ""
        self._kind = kind
        self._body_ends = MarkerFinder(ends)
        self._is_first = False
        self._has_replied = kind is not _Kind.THOUGHT
        return gap
