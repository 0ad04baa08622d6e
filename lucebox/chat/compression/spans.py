"""Finds the spans of a conversation that may be shortened, and the query to rank their text by.

Only the content of messages is ever changed. The template is rendered afterwards, so its markers,
the tool schemas and the tool calls stay whole. Every picture stays too, in its place.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lucebox.chat.attachments import MARK, SPACED_MARK, on_own_lines, without_marks
from lucebox.chat.compression.chunks import GAP, SENTENCE_END
from lucebox.chat.conversation import Conversation, Message

SHORT_MESSAGE_TOKENS = 1000  # The last message and the last user message stay whole below this.
MIN_SPAN_CHARACTERS = 128

# Compressing an old message costs a miss in the prefix cache, so it is done to several at once.
MIN_BATCH_TOKENS = 512
BATCH_THRESHOLDS = 2  # A batch also has this many times the threshold for one message.

# These bound the search for the question in a long user message.
MAX_PREFIX_CHARACTERS = 1000
MAX_SUFFIX_CHARACTERS = 4000
QUESTION_SEARCH_CHARACTERS = 1000
QUESTION_CHARACTERS = 300  # This much is kept where no line break sets the question apart.

QUESTION_MARK = re.compile(r"[?\uff1f](?!\S)")
PARAGRAPH_END = re.compile(r"\S\s*?\n\s*\n")
FIRST_LINE_QUESTION = re.compile(rf"\s*[^\n]*?{QUESTION_MARK.pattern}")
LEADING_PICTURES = re.compile(f"(?:{SPACED_MARK.pattern})+")

CountTokens = Callable[[str], int]
Contents = dict[int, str]  # New contents are keyed by their message's index.


class Span(NamedTuple):
    """A message's content is prefix + text + suffix, and only the text may be shortened."""

    message_index: int
    prefix: str
    text: str
    suffix: str

    def content_with(self, text: str) -> str:
        return self.prefix + text + self.suffix

    @property
    def is_worth_shortening(self) -> bool:
        return len(SPACED_MARK.sub("", self.text)) >= MIN_SPAN_CHARACTERS

    @property
    def shortest_content(self) -> str:
        return self.content_with(GAP + on_own_lines(MARK.findall(self.text)))


class SpanGroup(NamedTuple):
    """The chunks of these spans are ranked together, and share one budget."""

    spans: list[Span]
    query: str


def whole_prompt_group(messages: Sequence[Message], count_tokens: CountTokens) -> SpanGroup:
    """Returns all that may be shortened, to be ranked by the last user message."""
    last = len(messages) - 1
    last_user = _last_user_index(messages)
    spans = []
    for index, message in enumerate(messages):
        is_start_of_reply = index == last and message.role == "assistant"
        if message.role == "system" or is_start_of_reply:
            continue
        if index in (last, last_user) and count_tokens(message.content) < SHORT_MESSAGE_TOKENS:
            continue
        span = _span_of(index, message.content, keeps_question=index == last_user)
        if span.is_worth_shortening:
            spans.append(span)
    return SpanGroup(spans, _query_of(messages, count_tokens))


def old_message_groups(
    messages: Sequence[Message], count_tokens: CountTokens, hot_messages: int, threshold: int
) -> list[SpanGroup]:
    """Returns a group for each message of `threshold` tokens before the last `hot_messages`.

    No later message changes a group, and groups are added only in full batches. So most turns
    leave the cached prefix as it was.
    """
    groups: list[SpanGroup] = []
    batch: list[SpanGroup] = []
    batch_tokens = 0
    for index, message in enumerate(messages[:-hot_messages]):
        if message.role == "system":
            continue
        tokens = count_tokens(message.content)
        if tokens < threshold:
            continue
        span = _span_of(index, message.content, keeps_question=message.role == "user")
        if not span.is_worth_shortening:
            continue
        batch.append(SpanGroup([span], _query_of(messages[: index + 1], count_tokens)))
        batch_tokens += tokens
        if batch_tokens >= max(MIN_BATCH_TOKENS, BATCH_THRESHOLDS * threshold):
            groups += batch
            batch = []
            batch_tokens = 0
    return groups


def with_contents(conversation: Conversation, contents: Contents) -> Conversation:
    messages = list(conversation.messages)
    for index, content in contents.items():
        messages[index] = replace(messages[index], content=content)
    return replace(conversation, messages=tuple(messages))


def without_spans(conversation: Conversation, groups: Iterable[SpanGroup]) -> Conversation:
    """Returns the shortest that compression can make a conversation: each span is one gap."""
    contents = {}
    for group in groups:
        for span in group.spans:
            contents[span.message_index] = span.shortest_content
    return with_contents(conversation, contents)


def _last_user_index(messages: Sequence[Message]) -> int:
    """Returns the index of the last user message that has text, or else of the last message."""
    for index in reversed(range(len(messages))):
        if messages[index].role == "user" and without_marks(messages[index].content).strip():
            return index
    return len(messages) - 1


def _query_of(messages: Sequence[Message], count_tokens: CountTokens) -> str:
    """Returns the last user message, or the question in it if it is long. It is never empty."""
    index = _last_user_index(messages)
    query = without_marks(messages[index].content)
    if count_tokens(query) >= SHORT_MESSAGE_TOKENS:
        span = _span_of(index, query, keeps_question=True)
        # A question usually follows its document, but may come first.
        comes_first = QUESTION_MARK.search(span.prefix) and not QUESTION_MARK.search(span.suffix)
        query = span.prefix if comes_first else span.suffix
    return query.strip() or "?"


def _span_of(message_index: int, content: str, keeps_question: bool) -> Span:
    start = 0
    end = len(content)
    if keeps_question:
        text = MARK.sub(lambda mark: " " * len(mark[0]), content)
        end = _outside_marks(content, _suffix_start(text.rstrip()))
        start = _outside_marks(content, _prefix_end(text[: min(end, MAX_PREFIX_CHARACTERS)]))
    if pictures := LEADING_PICTURES.match(content, start, end):
        start = pictures.end()
    return Span(message_index, content[:start], content[start:end], content[end:])


def _outside_marks(content: str, position: int) -> int:
    """Returns the position, or the start of the picture that it would cut."""
    marks = SPACED_MARK.finditer(content)
    return next((mark.start() for mark in marks if mark.start() < position < mark.end()), position)


def _prefix_end(text: str) -> int:
    """Returns the end of the first paragraph, or else of a question in the first line, or 0."""
    match = PARAGRAPH_END.search(text) or FIRST_LINE_QUESTION.match(text)
    return match.end() if match else 0


def _suffix_start(text: str) -> int:
    """Returns the start of the paragraph, line or sentences that hold the last question.

    The question need not end the text, since choices or instructions may follow it.
    """
    marks = QUESTION_MARK.finditer(text, max(0, len(text) - QUESTION_SEARCH_CHARACTERS))
    question_end = max((mark.start() for mark in marks), default=len(text))
    for separator in ("\n\n", "\n"):
        line_break = text.rfind(separator, max(0, len(text) - MAX_SUFFIX_CHARACTERS), question_end)
        if line_break >= 0:
            return line_break

    earliest = max(0, question_end - QUESTION_SEARCH_CHARACTERS)
    latest = max(0, question_end - QUESTION_CHARACTERS)
    sentence_ends = list(SENTENCE_END.finditer(text, earliest, latest))
    if sentence_ends:
        return sentence_ends[-1].start()
    return max(earliest, text.rfind(" ", 0, latest))
