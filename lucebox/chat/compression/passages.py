"""Which text of a conversation may be cut, and the question that decides what stays of it.

Only the content of messages is ever touched. The template is rendered afterwards, so its markers,
the tool schemas and the calls come through whole.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lucebox.chat.compression.chunks import SENTENCE_END
from lucebox.chat.conversation import Message

SHORT_MESSAGE_TOKENS = 1000  # the last message and the last question stay whole below this
AGED_TOKENS = 512  # fewer are never worth a miss in the prefix cache
AGED_BATCH = 2  # times the threshold for one message

# In characters.
SHORTEST_PASSAGE = 128
LONGEST_OPENING = 1000
LONGEST_CLOSING = 4000
CLOSING_SENTENCES = 300  # where no line break sets the question apart

Count = Callable[[str], int]
QUESTION_MARK = re.compile(r"[?\uff1f](?!\S)")


class Passage(NamedTuple):
    """A message's content. Only `text` may be cut."""

    message: int
    opening: str
    text: str
    closing: str

    @property
    def question(self) -> str:
        """It usually follows its document, but may come first."""
        is_first = QUESTION_MARK.search(self.opening) and not QUESTION_MARK.search(self.closing)
        return self.opening if is_first else self.closing


class Cut(NamedTuple):
    """Passages whose chunks compete with each other."""

    passages: list[Passage]
    question: str


def whole_cut(messages: Sequence[Message], count: Count) -> Cut:
    last, asker = len(messages) - 1, _asker(messages)
    passages = []
    for index, message in enumerate(messages):
        is_reply = index == last and message.role == "assistant"  # the model goes on with it
        is_short = index in (last, asker) and count(message.content) < SHORT_MESSAGE_TOKENS
        if not (message.role == "system" or is_reply or is_short):
            passages.append(_passage(index, message.content, index == asker))
    long = [passage for passage in passages if len(passage.text) >= SHORTEST_PASSAGE]
    return Cut(long, _question(messages, count))


def aged_cuts(messages: Sequence[Message], count: Count, hot: int, threshold: int) -> list[Cut]:
    """Each long message before the last `hot` ones, alone. Nothing that follows a message changes
    its cut, and messages age in batches, so most turns leave the cached prefix as it was."""
    aged, batch, tokens = list[Cut](), list[Cut](), 0
    for index, message in enumerate(messages[:-hot]):
        if message.role == "system" or (size := count(message.content)) < threshold:
            continue
        passage = _passage(index, message.content, message.role == "user")
        if len(passage.text) >= SHORTEST_PASSAGE:
            batch.append(Cut([passage], _question(messages[: index + 1], count)))
            tokens += size
        if tokens >= max(AGED_TOKENS, AGED_BATCH * threshold):
            aged, batch, tokens = aged + batch, [], 0
    return aged


def _asker(messages: Sequence[Message]) -> int:
    asked = (i for i, m in enumerate(messages) if m.role == "user" and m.content.strip())
    return max(asked, default=len(messages) - 1)


def _question(messages: Sequence[Message], count: Count) -> str:
    content = messages[_asker(messages)].content
    is_short = count(content) < SHORT_MESSAGE_TOKENS
    return (content if is_short else _passage(0, content, True).question).strip() or "?"


def _passage(index: int, content: str, may_ask: bool) -> Passage:
    if not may_ask:
        return Passage(index, "", content, "")
    end = _closing_start(content.rstrip())
    start = _opening_end(content[: min(end, LONGEST_OPENING)])
    return Passage(index, content[:start], content[start:end], content[end:])


def _opening_end(text: str) -> int:
    """The first paragraph if it is short, or else a first line that asks something."""
    if paragraph := re.search(r"\S\s*?\n\s*\n", text):
        return paragraph.end()
    asking = re.match(rf"\s*[^\n]*?{QUESTION_MARK.pattern}", text)
    return asking.end() if asking else 0


def _closing_start(text: str) -> int:
    """The last paragraph, line or sentences. Choices or instructions may follow the question."""
    near = max(0, len(text) - LONGEST_OPENING)
    end = max((mark.start() for mark in QUESTION_MARK.finditer(text, near)), default=len(text))
    for separator in ("\n\n", "\n"):
        if (found := text.rfind(separator, max(0, len(text) - LONGEST_CLOSING), end)) >= 0:
            return found
    start = max(0, end - CLOSING_SENTENCES)
    ends = [m.start() for m in SENTENCE_END.finditer(text, max(0, end - LONGEST_OPENING), start)]
    return ends[-1] if ends else max(0, text.rfind(" ", 0, start), end - LONGEST_OPENING)
