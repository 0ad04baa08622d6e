"""Drops a conversation's oldest turns until its prompt leaves room for a reply."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from lucebox.chat.conversation import Conversation, Message
from lucebox.chat.engine import ChatEngine
from lucebox.chat.prompt_budget import REPLY_SHARE

# Turns are dropped a quarter of the room at a time, counted from the conversation's start. The
# next requests are then cut at the same place, and find their prompt in the prefix cache.
STRIDES_IN_ROOM = 4
MARKUP_TOKENS = 8  # A template puts about this many around a message.
MAX_MEASURED_CHARACTERS = 1 << 20  # A longer message is a stride by itself.


def truncate(chat_engine: ChatEngine, conversation: Conversation) -> Conversation:
    """Returns the shortest form if none fits, which the engine refuses if it fills the context."""
    # The token history keeps out of the same share, so old reasoning never causes a cut.
    context = chat_engine.model.context
    reply_room = min(conversation.decoding.max_tokens or context, context // REPLY_SHARE)
    limit = context - reply_room

    def fits(candidate: Conversation) -> bool:
        return len(chat_engine.prompt_tokens(candidate, context)) <= limit

    if fits(conversation):
        return conversation

    messages = conversation.messages
    system_only = replace(conversation, messages=(*_opening(messages), Message("user")))
    stride = (limit - len(chat_engine.prompt_tokens(system_only, context))) // STRIDES_IN_ROOM
    cuts = _spaced_cuts(chat_engine, conversation, stride)
    if not cuts:
        return conversation

    def cut_at(cut: int) -> Conversation:
        return replace(conversation, messages=_kept_messages(messages, cut))

    first_that_fits = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(cut_at(cut)))
    return cut_at(cuts[first_that_fits])


def _opening(messages: Sequence[Message]) -> Iterable[Message]:
    return takewhile(lambda message: message.role == "system", messages)


def _spaced_cuts(chat_engine: ChatEngine, conversation: Conversation, stride: int) -> list[int]:
    """Returns cuts that are `stride` tokens apart, and those that keep only the very last."""
    builder = chat_engine.prompt_builder
    messages = conversation.messages
    possible = _possible_cuts(messages)
    turn_starts = [cut for cut in possible if messages[cut].role == "user"]
    cuts = {max(starts) for starts in (possible, turn_starts) if starts}
    tokens = 0
    for index, message in enumerate(messages):
        if index in possible and tokens >= stride:
            cuts.add(index)
            tokens = 0
        if message.role != "system":
            text = message.content + "".join(str(call.arguments) for call in message.calls)
            escaped = builder.encoder.escape_special_tokens(text[:MAX_MEASURED_CHARACTERS])
            tokens += MARKUP_TOKENS + len(builder.encode(escaped, conversation.attachments, stride))
    return sorted(cuts)


def _possible_cuts(messages: Sequence[Message]) -> set[int]:
    """Returns the indices at which a turn starts, or a later round of calls within a turn."""
    cuts: list[int] = []
    index_of_call: dict[str, int] = {}
    last_reply = 0
    for index, message in enumerate(messages):
        if message.role == "user":
            cuts.append(index)
        elif message.role == "assistant":
            if index and messages[index - 1].role == "tool":
                cuts.append(index)
            index_of_call.update((call.id, index) for call in message.calls)
            last_reply = index
        elif message.role == "tool":
            # No cut may part a result from its call.
            while cuts and cuts[-1] > index_of_call.get(message.call_id, last_reply):
                cuts.pop()
    return set(cuts)


def _kept_messages(messages: Sequence[Message], cut: int) -> tuple[Message, ...]:
    """System messages stay. So does the user's request, if the cut is within its turn."""
    requests = [index for index in range(cut + 1) if messages[index].role == "user"]
    request = max(requests, default=cut)
    return tuple(
        message
        for index, message in enumerate(messages)
        if index >= cut or index == request or message.role == "system"
    )
