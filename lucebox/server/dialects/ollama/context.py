"""/api/generate's `context` is a list of integers in which a client carries its conversation.

Ollama puts token ids there. Ours hold the messages' text, so that the next prompt is built by the
model's template like any other, and the context outlives a restart or a change of model.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import orjson

from lucebox.chat.attachments import without_marks
from lucebox.chat.conversation import Message, check_message_count
from lucebox.errors import RequestError
from lucebox.server.http.json_body import parse_json

SIGNATURE = b"lb1"
INTEGER_BYTES = 3  # Any client's integers hold this many, and the list is about as long as tokens.
INTEGER_TYPE = np.dtype("<u4")


def pack_context(messages: Iterable[Message]) -> list[int]:
    """Images and reasoning are left out."""
    turns = [(message.role, without_marks(message.content)) for message in messages]
    data = SIGNATURE + orjson.dumps(turns)
    data += b" " * (-len(data) % INTEGER_BYTES)
    rows = np.frombuffer(data, np.uint8).reshape(-1, INTEGER_BYTES)
    padded = np.pad(rows, [(0, 0), (0, INTEGER_TYPE.itemsize - INTEGER_BYTES)])
    integers: list[int] = padded.view(INTEGER_TYPE).ravel().tolist()
    return integers


def unpack_context(context: Sequence[int]) -> list[Message] | None:
    """Returns None for a context that `pack_context` did not make."""
    rows = np.array(context, INTEGER_TYPE).view(np.uint8).reshape(-1, INTEGER_TYPE.itemsize)
    data = rows[:, :INTEGER_BYTES].tobytes()
    if not data.startswith(SIGNATURE):
        return None
    try:
        turns = parse_json(bytearray(data.removeprefix(SIGNATURE)))
    except RequestError:
        return None
    if not isinstance(turns, list):
        return None
    check_message_count(len(turns))
    messages = []
    for turn in turns:
        match turn:
            case ["system" | "user" | "assistant" as role, str(text)]:
                messages.append(Message(role, text))
            case _:
                return None
    return messages
