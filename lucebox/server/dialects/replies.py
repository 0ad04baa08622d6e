"""Messages and Responses send an assistant's turn in pieces, which become one message."""

from collections.abc import Sequence

from lucebox.chat.conversation import Message
from lucebox.server.dialects.content import join_lines


def merge_reply(pieces: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        content=_joined_text(pieces),
        reasoning=join_lines(piece.reasoning for piece in pieces),
        calls=tuple(call for piece in pieces for call in piece.calls),
    )


def _joined_text(pieces: Sequence[Message]) -> str:
    """Puts each text on a new line, unless it goes on after a call with blanks of its own.

    A reply that was split around a streamed call must read as before, or the token history misses.
    """
    parts: list[str] = []
    follows_call = False
    for piece in pieces:
        if piece.content:
            goes_on = follows_call and piece.content[0].isspace()
            if parts and not goes_on:
                parts.append("\n")
            parts.append(piece.content)
            follows_call = False
        if piece.calls:
            follows_call = True
    return "".join(parts)
