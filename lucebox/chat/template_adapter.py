"""Fits a conversation to what a chat template can express, so that nothing is dropped or refused.

A template's capabilities are found by rendering trial conversations, never from the model's name.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from lucebox.chat.conversation import Message, Tool, ToolCall
from lucebox.chat.template import ChatTemplate
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.values import to_json
from lucebox.errors import RequestError

NULLABLE_KEYWORDS = ("default", "const")  # In these keywords of a schema, null is a value.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in the name.

TextPlacement = Literal["before", "after", "lost"]


@dataclass(frozen=True)
class TemplateCaps:
    """These are the parts of a conversation that a template renders."""

    system: bool
    late_system: bool  # A system message may follow other messages.
    repeated_roles: bool  # Two user messages may be adjacent.
    tools: bool
    calls: bool
    parallel_calls: bool
    results: bool
    text_with_calls: TextPlacement  # This is where a reply's text goes, relative to its calls.


def probe_caps(template: ChatTemplate) -> TemplateCaps:
    tools = [tool_dict(Tool("f", "PROBE_TOOL", {"type": "object", "properties": {}}))]

    def render(*messages: Message) -> str:
        try:
            return template.render([_message_dict(message) for message in messages], tools, {})
        except RequestError:
            return ""

    user = Message("user", "u")
    reply = Message("assistant", "a")
    calls = (ToolCall("f", {"x": "PROBE_1"}, "c1"), ToolCall("f", {"x": "PROBE_2"}, "c2"))
    results = [Message("tool", "PROBE_RESULT", call_id=call.id) for call in calls]
    one_call = render(user, Message("assistant", "PROBE_TEXT", calls=calls[:1]), results[0])
    two_calls = render(user, Message("assistant", calls=calls), *results)

    text_with_calls: TextPlacement = "after"
    if "PROBE_TEXT" not in one_call:
        text_with_calls = "lost"
    elif one_call.find("PROBE_TEXT") < one_call.find("PROBE_1"):
        text_with_calls = "before"
    return TemplateCaps(
        system="PROBE_SYSTEM" in render(Message("system", "PROBE_SYSTEM"), user),
        late_system="PROBE_LATE" in render(user, reply, Message("system", "PROBE_LATE"), user),
        repeated_roles=bool(render(user, user)),
        tools="PROBE_TOOL" in render(user),
        calls="PROBE_1" in one_call,
        parallel_calls="PROBE_2" in two_calls,
        results="PROBE_RESULT" in one_call,
        text_with_calls=text_with_calls,
    )


def tool_dict(tool: Tool) -> dict[str, Any]:
    """Returns a tool as templates expect it, without the nulls that they would print as None."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": _without_nulls(function)}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, member in value.items():
        if key in NULLABLE_KEYWORDS:
            kept[key] = member
        elif member is not None:
            kept[key] = _without_nulls(member)
    return kept


def _message_dict(message: Message) -> dict[str, Any]:
    """Returns a message without its empty keys, since templates test whether a key is present."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        fields |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    if message.calls:
        fields["tool_calls"] = [_call_dict(call) for call in message.calls]
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
    return fields


def _call_dict(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


class TemplateAdapter:
    """An adapter renders any conversation through one template."""

    def __init__(self, template: ChatTemplate, call_format: ToolCallFormat) -> None:
        self._template = template
        self._call_format = call_format
        self.caps = probe_caps(template)

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        if tools and not self.caps.tools:
            messages = self._with_tool_list(messages, tools)
        messages = _results_after_calls(messages)
        messages = list(self._fit_calls(messages))
        messages = self._fit_roles(messages)
        if self.caps.calls and self.caps.text_with_calls == "after":
            return self._render_text_before_calls(messages, tools, variables)
        return self._template.render(list(map(_message_dict, messages)), tools, variables)

    def _render_text_before_calls(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        """Renders replies with calls without their text, and inserts it where the model wrote it.

        The template would put the text after the calls' results, and then end the turn that the
        model should go on with.
        """
        message_dicts = []
        text_before_call: list[str] = []
        for message in messages:
            if message.calls:
                text_before_call.append(message.content)
                text_before_call += [""] * (len(message.calls) - 1)
                message = replace(message, content="")
            message_dicts.append(_message_dict(message))
        prompt = self._template.render(message_dicts, tools, variables)

        opener = self._call_format.opener
        head, *calls = prompt.rsplit(opener, len(text_before_call))
        parts = [text + opener + call for text, call in zip(text_before_call, calls, strict=False)]
        return head + "".join(parts)

    def _with_tool_list(
        self, messages: list[Message], tools: list[dict[str, Any]]
    ) -> list[Message]:
        """Adds a system message that lists the tools, after any opening system messages."""
        listing = "\n".join(to_json(tool["function"]) for tool in tools)
        example = self._call_format.write(ToolCall("tool_name", {"parameter": "value"}))
        text = f"You can use these tools:\n{listing}\n\nTo call one, write:\n{example}"
        index = 0
        while index < len(messages) and messages[index].role == "system":
            index += 1
        return [*messages[:index], Message("system", text), *messages[index:]]

    def _fit_calls(self, messages: list[Message]) -> Iterator[Message]:
        remaining = deque(messages)
        while remaining:
            message = remaining.popleft()
            if not message.calls:
                yield message
                continue
            if not self.caps.calls:
                yield self._calls_as_text(message)
                continue
            if message.content and self.caps.text_with_calls == "lost":
                yield replace(message, calls=())
                message = Message("assistant", calls=message.calls)
            if self.caps.parallel_calls:
                yield message
                continue
            # Each call gets a turn of its own, which its result follows.
            for call in message.calls:
                yield replace(message, calls=(call,))
                message = Message("assistant")
                if remaining and remaining[0].role == "tool":
                    yield remaining.popleft()

    def _calls_as_text(self, reply: Message) -> Message:
        calls = self._call_format.separator.join(map(self._call_format.write, reply.calls))
        return replace(reply, content=_join_nonempty("\n", [reply.content, calls]), calls=())

    def _fit_roles(self, messages: list[Message]) -> list[Message]:
        fitted: list[Message] = []
        for message in _merge_runs(messages, lambda index, role: index == 0 and role == "system"):
            supports_system = self.caps.late_system if fitted else self.caps.system
            if message.role == "system" and not supports_system:
                # The message stays in its place, since moving it up would change the prefix.
                message = Message("user", message.content)
            elif message.role == "tool" and not self.caps.results:
                message = _result_as_text(message)
            fitted.append(message)
        if self.caps.repeated_roles:
            return fitted
        return _merge_runs(fitted, lambda _, role: role == "user")


class _Turn(NamedTuple):
    message: Message
    results: list[Message]


def _results_after_calls(messages: Iterable[Message]) -> list[Message]:
    """Moves results to right after their calls, in the calls' order, as templates pair them."""
    turns: list[_Turn] = []
    last_reply: _Turn | None = None
    for message in messages:
        if message.role != "tool":
            turns.append(_Turn(message, []))
        elif last_reply and last_reply.message.calls:
            last_reply.results.append(message)
        else:
            turns.append(_Turn(_result_as_text(message), []))
        if message.role == "assistant":
            last_reply = turns[-1]

    ordered = []
    for turn in turns:
        ordered.append(turn.message)
        ordered += _in_call_order(turn.results, turn.message.calls)
    return ordered


def _in_call_order(results: list[Message], calls: tuple[ToolCall, ...]) -> list[Message]:
    index_of_call: dict[str, int] = {}
    for index, call in enumerate(calls):
        index_of_call.setdefault(call.id, index)
    return sorted(results, key=lambda result: index_of_call.get(result.call_id, len(calls)))


def _result_as_text(result: Message) -> Message:
    return Message("user", f"Tool result:\n{result.content}")


def _merge_runs(messages: list[Message], should_merge: Callable[[int, str], bool]) -> list[Message]:
    """Joins adjacent messages of one role, where `should_merge` accepts their index and role."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][0].role == message.role and should_merge(len(runs) - 1, message.role):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def _merged(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    return Message(run[0].role, _join_nonempty("\n\n", [message.content for message in run]))


def _join_nonempty(separator: str, texts: list[str]) -> str:
    return separator.join(text for text in texts if text)
