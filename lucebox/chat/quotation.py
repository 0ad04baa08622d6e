"""Follows a reply's Markdown far enough to tell whether what comes next is only being shown."""

import re
from enum import IntEnum

MAX_PARAGRAPH_CHARACTERS = 2000  # Only this much of one is kept, so a huge one costs linear time.

# Models also start a fence at the end of a sentence, and end one at the end of the code.
FENCE_OPENING = re.compile(r"[\s>]*(`{3,}|~{3,})[^`~]*|[^`]*(`{3,})[\w+-]*\s*")
FENCE_CLOSING = re.compile(r"[\s>]*(`{3,}|~{3,})(\s.*)?|.*[^`\s](`{3,})\s*")
LINE_QUOTE = re.compile(r"\s*([-*] )?>")
INDENT = ("    ", "\t")
CLOSED_QUOTE = re.compile(
    r"""(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)|(?<!\w)"[^"]*"|“[^”]*”|«[^»]*»|「[^」]*」"""
    r"|<(code|pre)>.*?</\2>",
    re.S,
)
# A single quote counts only right before the text, since it is also an apostrophe.
OPEN_QUOTE = re.compile(r"""`+|(?<!\w)"|[“«「]|<(code|pre)>|(?<!\S)['\u2018]\Z""")


class Quoted(IntEnum):
    NO = 0
    MAYBE = 1  # A quotation began earlier, but the model may have forgotten to end it.
    YES = 2


class Quotation:
    """Code blocks, code spans, block quotes and quotation marks all quote."""

    def __init__(self) -> None:
        self._line = ""
        self._paragraph = ""  # These are the lines before `_line`, outside code blocks.
        self._fences: list[str] = []  # A block of Markdown may hold a block of its own.
        self._block_is_empty = True
        self._enclosure = Quoted.NO
        self._enclosure_end = ""

    @property
    def at_line_start(self) -> bool:
        return not self._line.strip()

    @property
    def state(self) -> Quoted:
        line = self._line
        if self._enclosure:
            return self._enclosure
        if self._fences:
            if len(self._fences) == 1 and self._closes_fence(line):
                return Quoted.NO
            return Quoted.MAYBE if self.at_line_start and not self._block_is_empty else Quoted.YES
        if prefix := LINE_QUOTE.match(line):
            return Quoted.MAYBE if line[prefix.end() :].strip() else Quoted.YES
        paragraph = self._paragraph + line
        if paragraph.startswith(INDENT):
            return Quoted.MAYBE if paragraph.strip() else Quoted.YES
        prose = CLOSED_QUOTE.sub("_", paragraph.replace('"""', '"'))
        if opening := OPEN_QUOTE.search(prose):
            return Quoted.YES if opening.end() == len(prose) else Quoted.MAYBE
        return Quoted.NO

    def enclose(self, closer: str, state: Quoted) -> None:
        """Starts a quotation that is not Markdown, and that lasts until `closer`."""
        self._enclosure = state
        self._enclosure_end = closer
        self._line = ""

    def feed(self, text: str) -> None:
        text = self._line + text
        if self._enclosure:
            _, closer, after = text.partition(self._enclosure_end)
            if not closer:
                self._line = text.rpartition("\n")[2][-MAX_PARAGRAPH_CHARACTERS:]
                return
            self._enclosure = Quoted.NO
            text = after
        *lines, rest = text.split("\n")
        for line in lines:
            self._end_line(line[-MAX_PARAGRAPH_CHARACTERS:])
        self._line = rest[-MAX_PARAGRAPH_CHARACTERS:]

    def _end_line(self, line: str) -> None:
        if self._fences and self._closes_fence(line):
            self._fences.pop()
        elif opening := FENCE_OPENING.fullmatch(line):
            self._open_fence(opening[1] or opening[2], line)
        elif self._fences:
            self._block_is_empty &= not line.strip()
        elif line.strip():
            self._paragraph = f"{self._paragraph}{line}\n"[-MAX_PARAGRAPH_CHARACTERS:]
        else:
            self._paragraph = ""

    def _open_fence(self, fence: str, line: str) -> None:
        if not self._fences or line.lstrip().startswith(fence):
            self._fences.append(fence)
        self._block_is_empty = True
        self._paragraph = ""

    def _closes_fence(self, line: str) -> bool:
        closing = FENCE_CLOSING.fullmatch(line)
        return closing is not None and (closing[1] or closing[3]).startswith(self._fences[-1])
