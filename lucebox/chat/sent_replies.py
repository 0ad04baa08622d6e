"""Sorts a reply that a client sends back into its reasoning and its content."""

from dataclasses import replace

from lucebox.chat.attachments import MARK, without_marks
from lucebox.chat.conversation import Message
from lucebox.chat.thinking import Phase, ReasoningParser, ThinkingMarkers
from lucebox.timeshare import cooperate


def with_reasoning_apart(message: Message, markers: ThinkingMarkers | None) -> Message:
    """Returns the message with all of its reasoning, and none of its pictures, in `reasoning`."""
    if message.role != "assistant":
        return message
    cooperate()
    if markers:
        message = _with_inline_reasoning_moved(message, markers)
    # Templates drop old reasoning, and none shows a picture in it.
    if marks := MARK.findall(message.reasoning):
        content = "\n".join([*marks, message.content])
        message = replace(message, content=content, reasoning=without_marks(message.reasoning))
    return message


def _with_inline_reasoning_moved(message: Message, markers: ThinkingMarkers) -> Message:
    """Some clients send reasoning back in the content, where escaping would hide it."""
    parser = ReasoningParser(markers, Phase.UNDECIDED)
    inline_reasoning, content = parser.feed(message.content)
    if not parser.opened or parser.is_thinking:
        return message
    reasoning = message.reasoning or inline_reasoning.strip("\n")
    return replace(message, content=content.lstrip("\n"), reasoning=reasoning)
