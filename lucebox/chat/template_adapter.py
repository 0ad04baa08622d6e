"""Fits a conversation to what a template can express, so that nothing is dropped or refused.

What a template can express is found by trying it, never by knowing its name.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from lucebox.chat.conversation import Message, Tool, ToolCall
from lucebox.chat.template import Template
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.values import to_json
from lucebox.errors import RequestError

NULLABLE_KEYWORDS = ("default", "const")


@dataclass(frozen=True)
class TemplateCaps:
    system: bool
    late_system: bool
    repeated_roles: bool
    tools: bool
    calls: bool
    parallel_calls: bool
    results: bool
    text_with_calls: Literal["before", "after", "lost"]  # relative to the calls


def probe(template: Template) -> TemplateCaps:
    def render(*messages: Message) -> str:
        try:
            tool = Tool("f", "PROBE_TOOL", {"type": "object", "properties": {}})
            return template.render([as_dict(m) for m in messages], [tool_dict(tool)], {})
        except RequestError:
            return ""

    user, reply = Message("user", "u"), Message("assistant", "a")
    first, second = ToolCall("f", {"x": "PROBE_1"}, "c1"), ToolCall("f", {"x": "PROBE_2"}, "c2")
    results = [Message("tool", "PROBE_RESULT", call_id=call.id) for call in (first, second)]
    one = render(user, Message("assistant", "PROBE_TEXT", calls=(first,)), results[0])
    text, call = one.find("PROBE_TEXT"), one.find("PROBE_1")
    return TemplateCaps(
        system="PROBE_SYSTEM" in render(Message("system", "PROBE_SYSTEM"), user),
        late_system="PROBE_LATE" in render(user, reply, Message("system", "PROBE_LATE"), user),
        repeated_roles=bool(render(user, user)),
        tools="PROBE_TOOL" in render(user),
        calls=call >= 0,
        parallel_calls="PROBE_2"
        in render(user, Message("assistant", calls=(first, second)), *results),
        results="PROBE_RESULT" in one,
        text_with_calls="lost" if text < 0 else "before" if text < call else "after",
    )


def as_dict(message: Message) -> dict[str, Any]:
    """Only keys that have a value: templates test for presence, and print None."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
    if message.calls:
        fields["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.calls
        ]
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
    return fields


def tool_dict(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": _without_nulls(function)}


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return [_without_nulls(item) for item in value] if isinstance(value, list) else value
    return {
        key: member if key in NULLABLE_KEYWORDS else _without_nulls(member)
        for key, member in value.items()
        if member is not None or key in NULLABLE_KEYWORDS
    }


class TemplateAdapter:
    """Renders conversations through one template."""

    def __init__(self, template: Template, call_format: ToolCallFormat) -> None:
        self._template = template
        self._syntax = call_format
        self.can = probe(template)

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        if tools and not self.can.tools:
            opening = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
            messages = [*messages[:opening], self._tool_guide(tools), *messages[opening:]]
        messages = _results_after_calls(messages)
        messages = list(self._fit_calls(messages))
        messages = self._fit_roles(messages)
        if not self.can.calls or self.can.text_with_calls != "after":
            return self._template.render([as_dict(m) for m in messages], tools, variables)

        # Such a template puts a turn's text after its results, and then ends the turn that the
        # model should go on with. The text goes back where the model wrote it.
        silent = [replace(m, content="") if m.calls else m for m in messages]
        prompt = self._template.render([as_dict(m) for m in silent], tools, variables)
        texts = [m.content * (i == 0) for m in messages for i in range(len(m.calls))]
        head, *calls = prompt.rsplit(self._syntax.opener, len(texts))
        return head + "".join(
            text + self._syntax.opener + call for text, call in zip(texts, calls, strict=False)
        )

    def _tool_guide(self, tools: list[dict[str, Any]]) -> Message:
        listing = "\n".join(to_json(tool["function"]) for tool in tools)
        example = self._syntax.write(ToolCall("tool_name", {"parameter": "value"}))
        return Message(
            "system", f"You can use these tools:\n{listing}\n\nTo call one, write:\n{example}"
        )

    def _fit_calls(self, messages: list[Message]) -> Iterator[Message]:
        index = 0
        while index < len(messages):
            message, index = messages[index], index + 1
            if not message.calls:
                yield message
            elif not self.can.calls:
                calls = self._syntax.separator.join(map(self._syntax.write, message.calls))
                yield replace(message, content=_join("\n", message.content, calls), calls=())
            else:
                if message.content and self.can.text_with_calls == "lost":
                    yield replace(message, calls=())
                    message = Message("assistant", calls=message.calls)
                if self.can.parallel_calls:
                    yield message
                    continue
                for call in message.calls:
                    yield replace(message, calls=(call,))
                    message = Message("assistant")
                    if index < len(messages) and messages[index].role == "tool":
                        yield messages[index]
                        index += 1

    def _fit_roles(self, messages: list[Message]) -> list[Message]:
        fitted: list[Message] = []
        for message in _merge(messages, lambda index, m: index == 0 and m.role == "system"):
            # A late system message stays in its place: moving it up would change the prefix.
            if message.role == "system" and not (
                self.can.late_system if fitted else self.can.system
            ):
                message = Message("user", message.content)
            elif message.role == "tool" and not self.can.results:
                message = _result_as_text(message)
            fitted.append(message)
        return fitted if self.can.repeated_roles else _merge(fitted, lambda _, m: m.role == "user")


def _results_after_calls(messages: Iterable[Message]) -> list[Message]:
    """Puts results right after their calls and in their order, as templates pair them."""
    turns: list[tuple[Message, list[Message]]] = []
    results: list[Message] | None = None  # of the last reply, if that made calls
    for message in messages:
        if message.role == "tool" and results is not None:
            results.append(message)
            continue
        turns.append((_result_as_text(message) if message.role == "tool" else message, []))
        if message.role == "assistant":
            results = turns[-1][1] if message.calls else None
    return [message for lead, own in turns for message in (lead, *_in_order(own, lead.calls))]


def _in_order(results: list[Message], calls: tuple[ToolCall, ...]) -> list[Message]:
    places = {call.id: place for place, call in reversed(list(enumerate(calls)))}
    return sorted(results, key=lambda result: places.get(result.call_id, len(calls)))


def _result_as_text(result: Message) -> Message:
    return Message("user", f"Tool result:\n{result.content}")


def _merge(messages: list[Message], absorbs: Callable[[int, Message], bool]) -> list[Message]:
    """Joins each message that `absorbs` to the messages of its role that follow it."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][0].role == message.role and absorbs(len(runs) - 1, runs[-1][0]):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        Message(run[0].role, _join("\n\n", *(m.content for m in run))) if run[1:] else run[0]
        for run in runs
    ]


def _join(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
