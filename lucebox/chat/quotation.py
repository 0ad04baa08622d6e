"""Follows a reply's Markdown far enough to tell whether what comes next is only being shown."""

import re

MAX_LINE_CHARACTERS = 2000  # Only this much of a line is kept, so a huge one costs linear time.
SHORTEST_FENCE = 3

BLOCK_QUOTE = re.compile(r"\s*> ?")
INDENT = re.compile(r"( {4}|\t)\s*")
TILDE_FENCE = re.compile(r"[\s>]*(~{3,})[^~]*")
CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)")
BACKTICKS = re.compile(r"`+")
# A single quote counts only right before the text, since it is also an apostrophe.
OPEN_QUOTE = re.compile(r"""(?:^|[\s(\[:=])(?:"[^"]*|['\u2018]|\u201c[^\u201d]*|«[^»]*)$""")


class Quotation:
    """Code blocks, code spans, block quotes and quotation marks all quote."""

    def __init__(self) -> None:
        self._fence = ""  # This opened the present code block, if there is one.
        self._line = ""
        self._follows_blank_line = False

    @property
    def at_line_start(self) -> bool:
        return not self._line.strip()

    @property
    def is_open(self) -> bool:
        line = self._line
        if self._fence:
            return not self._closes_fence(line)
        if BLOCK_QUOTE.match(line) or (self._follows_blank_line and INDENT.fullmatch(line)):
            return True
        prose = CODE_SPAN.sub("", line)
        return "`" in prose or bool(OPEN_QUOTE.search(prose))

    def feed(self, text: str) -> None:
        *lines, rest = (self._line + text).split("\n")
        for line in lines:
            self._end_line(line[-MAX_LINE_CHARACTERS:])
        self._line = rest[-MAX_LINE_CHARACTERS:]

    def _end_line(self, line: str) -> None:
        self._follows_blank_line = not line.strip()
        if not self._fence:
            self._fence = _fence_opened_by(line)
        elif self._closes_fence(line):
            self._fence = ""

    def _closes_fence(self, line: str) -> bool:
        return line.rstrip().endswith(self._fence)


def _fence_opened_by(line: str) -> str:
    """Unlike Markdown, this lets a fence start after prose, as models write it."""
    if tildes := TILDE_FENCE.fullmatch(line):
        return tildes[1]
    runs: list[str] = BACKTICKS.findall(CODE_SPAN.sub("", line))
    return runs[-1] if runs and len(runs[-1]) >= SHORTEST_FENCE else ""
