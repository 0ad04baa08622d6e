"""Fits a history to a template's capabilities, so that nothing in it is dropped or refused.

A message stays in its place wherever it can, since moving it would change the prompt's prefix.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.templates.image_parts import move_images
from lucebox.chat.templates.template_caps import CALL_ID_LENGTH, TemplateCaps
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.timeshare import cooperate

# These stand in for turns that a template insists on. They put no words in anyone's mouth.
BLANK_USER = Message("user")
BLANK_REPLY = Message("assistant", " ")  # Some templates refuse a reply that is quite empty.


def fit_history(
    messages: Iterable[Message], caps: TemplateCaps, call_format: ToolCallFormat
) -> list[Message]:
    fitted = _results_after_calls(messages, caps)
    if not caps.calls:
        fitted = [_calls_as_text(message, call_format) for message in fitted]
    fitted = list(_split_replies(fitted, caps))
    fitted = _fit_roles(fitted, caps)
    fitted = list(move_images(fitted, caps.image_roles))
    fitted = _with_user_turn(fitted, caps)
    if not caps.repeated_roles:
        fitted = list(_alternating(fitted, caps))
    if not caps.empty_reply:
        fitted = [BLANK_REPLY if _is_empty_reply(message) else message for message in fitted]
    if not caps.any_call_id:
        fitted = list(map(_with_short_ids, fitted))
    return fitted


class _Turn(NamedTuple):
    message: Message
    results: list[Message]


def _results_after_calls(messages: Iterable[Message], caps: TemplateCaps) -> list[Message]:
    """Moves results to right after their calls, in the calls' order, as templates pair them."""
    turns: list[_Turn] = []
    open_turn: _Turn | None = None  # This is the last reply, if it made calls.
    open_ids: set[str] = set()
    for message in messages:
        cooperate()
        if message.role != "tool":
            turns.append(_Turn(message, []))
        elif open_turn and (caps.unmatched_results or message.call_id in open_ids):
            open_turn.results.append(message)
        else:
            turns.append(_Turn(_result_as_text(message), []))
        if message.role == "assistant":
            open_turn = turns[-1] if message.calls else None
            open_ids = {call.id for call in message.calls}

    ordered = []
    for turn in turns:
        cooperate()
        ordered.append(turn.message)
        ordered += _in_call_order(turn.results, turn.message.calls)
    return ordered


def _in_call_order(results: list[Message], calls: tuple[ToolCall, ...]) -> list[Message]:
    index_of_call = first_indices(call.id for call in calls)
    return sorted(results, key=lambda result: index_of_call.get(result.call_id, len(calls)))


def first_indices(call_ids: Iterable[str]) -> dict[str, int]:
    """Returns the index at which each id first occurs, since clients may repeat one."""
    indices: dict[str, int] = {}
    for index, call_id in enumerate(call_ids):
        indices.setdefault(call_id, index)
    return indices


def _result_as_text(result: Message) -> Message:
    return Message("user", f"Tool result:\n{result.content}")


def _calls_as_text(message: Message, call_format: ToolCallFormat) -> Message:
    if not message.calls:
        return message

    def calls() -> Iterator[ToolCall]:
        for call in message.calls:
            cooperate()
            yield call

    written = call_format.write_all(calls())
    return replace(message, content=_join_nonempty("\n", [message.content, written]), calls=())


def _split_replies(messages: list[Message], caps: TemplateCaps) -> Iterator[Message]:
    """Gives a reply's text, and each of its calls, a turn of its own where that is needed."""
    remaining = deque(messages)
    while remaining:
        cooperate()
        message = remaining.popleft()
        if message.calls and message.content and caps.text_with_calls == "lost":
            yield Message("assistant", message.content)
            message = replace(message, content="")
        if len(message.calls) <= 1 or caps.parallel_calls:
            yield message
            continue
        ids = {call.id for call in message.calls}
        for call in message.calls:
            cooperate()
            yield replace(message, calls=(call,))
            message = Message("assistant")
            # A result that names none of the calls is paired with one by its position.
            result = remaining[0] if remaining and remaining[0].role == "tool" else None
            if result and (result.call_id == call.id or result.call_id not in ids):
                yield remaining.popleft()


def _fit_roles(messages: list[Message], caps: TemplateCaps) -> list[Message]:
    fitted: list[Message] = []
    opening = list(takewhile(lambda message: message.role == "system", messages))
    if opening:
        messages = [_merged(opening), *messages[len(opening) :]]
    for message in messages:
        cooperate()
        supports_system = caps.late_system if fitted else caps.system
        if message.role == "system" and not supports_system:
            message = Message("user", message.content)
        elif message.role == "tool" and not caps.results:
            message = _result_as_text(message)
        fitted.append(message)
    return fitted


def _with_user_turn(messages: list[Message], caps: TemplateCaps) -> list[Message]:
    start = 1 if messages and messages[0].role == "system" else 0
    roles = [message.role for message in messages[start:]]
    lacks_user = not caps.no_user and "user" not in roles
    starts_with_reply = not caps.reply_first and roles[:1] == ["assistant"]
    if lacks_user or starts_with_reply:
        return [*messages[:start], BLANK_USER, *messages[start:]]
    return messages


def _alternating(messages: list[Message], caps: TemplateCaps) -> Iterator[Message]:
    """Makes the user and the assistant take turns. Calls and their results end no turn."""

    def can_join(last: Message, message: Message) -> bool:
        would_lose_text = bool(message.calls) and caps.text_with_calls == "lost"
        return last.role in ("user", "assistant") and not last.calls and not would_lose_text

    expected = "user"
    for message in _merge_runs(messages, can_join):
        if message.role in ("user", "assistant") and not message.calls:
            if message.role != expected:
                yield BLANK_USER if expected == "user" else BLANK_REPLY
            expected = "assistant" if message.role == "user" else "user"
        yield message


def _is_empty_reply(message: Message) -> bool:
    return message.role == "assistant" and not message.content and not message.calls


def _with_short_ids(message: Message) -> Message:
    calls = tuple(replace(call, id=_short_id(call.id)) for call in message.calls)
    return replace(message, calls=calls, call_id=_short_id(message.call_id))


def _short_id(call_id: str) -> str:
    cooperate()
    if len(call_id) == CALL_ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]


def _merge_runs(
    messages: list[Message], can_join: Callable[[Message, Message], bool]
) -> list[Message]:
    """Joins adjacent messages of one role, where `can_join` accepts the two."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][-1].role == message.role and can_join(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def _merged(run: list[Message]) -> Message:
    cooperate()
    return replace(
        run[-1],
        content=_join_nonempty("\n\n", [message.content for message in run]),
        reasoning=_join_nonempty("\n\n", [message.reasoning for message in run]),
    )


def _join_nonempty(separator: str, texts: list[str]) -> str:
    return separator.join(text for text in texts if text)
