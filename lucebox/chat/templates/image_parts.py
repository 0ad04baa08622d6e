"""Fits pictures to a template: it gets them as parts of the content, in turns that show them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from lucebox.chat.attachments import MARK, SPACED_MARK, is_mark
from lucebox.chat.conversation import Message
from lucebox.chat.templates.template import TemplateRefusalError, text_part
from lucebox.timeshare import cooperate

IMAGE_PART = {"type": "image"}


def move_images(messages: Iterable[Message], shown_roles: Collection[str]) -> Iterator[Message]:
    """Moves the pictures of other roles to a new user turn, which parts no call from its result."""
    moved: list[str] = []

    def leave_note(mark: str) -> str:
        moved.append(f"Image {len(moved) + 1}:\n{mark}")
        return f"[image {len(moved)} is in the next user message]"

    for message in messages:
        cooperate()
        if moved and message.role != "tool":
            yield Message("user", "\n".join(moved))
            moved.clear()
        # Some templates get the text beside calls apart from its message.
        if message.role not in ("user", *shown_roles) or message.calls:
            content = MARK.sub(lambda mark: leave_note(mark[0]), message.content)
            message = replace(message, content=content)
        yield message
    if moved:
        yield Message("user", "\n".join(moved))


def with_image_parts(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a message for a template, with a list of parts as its content if it has pictures."""
    content = fields["content"]
    if not isinstance(content, str) or not MARK.search(content):
        return fields
    pieces = filter(None, SPACED_MARK.split(content))
    parts = [IMAGE_PART if is_mark(piece) else text_part(piece) for piece in pieces]
    return fields | {"content": parts}


def restore_marks(prompt: str, marker: str, messages: Iterable[Message]) -> str:
    """Puts each picture's mark in place of the marker that the template has written for it."""
    marks = [mark for message in messages for mark in MARK.findall(message.content)]
    if not marks:
        return prompt
    first, *texts = prompt.split(marker)
    if len(texts) != len(marks):
        raise TemplateRefusalError(f"it shows {len(texts)} of {len(marks)} images")
    return first + "".join(chain.from_iterable(zip(marks, texts, strict=True)))
