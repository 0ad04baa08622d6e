"""Writes a generation's events as a response's output items."""

import json
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.events import CallEvent, Event, Finish, Reasoning, Text
from lucebox.engine import Sampling
from lucebox.server.dialects.errors import openai_error
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.responses import response as api
from lucebox.server.dialects.responses.request import CUSTOM_INPUT, ResponsesRequest
from lucebox.server.dialects.usage import finish_details, timings
from lucebox.server.http.writer import ResponseWriter

Frames = Iterator[api.ResponseStreamEvent]


class ResponsesWriter(ResponseWriter):
    """Text and reasoning each go into an item with one part, which stays open while they last."""

    names_events = True

    def __init__(
        self,
        model: str,
        default_sampling: Sampling,
        body: ResponsesRequest,
        on_reply: Callable[[str, Message], None],
    ) -> None:
        """`on_reply` gets the response's id and the whole reply, before the last event is sent."""
        self.prompt_tokens = 0  # The caller sets this once the prompt is built.
        self._on_reply = on_reply
        self._client_tools = body.client_tools()
        self._shows_reasoning = body.shows_reasoning
        self._sequence_numbers = count()
        self._response = _new_response(model, default_sampling, body)
        self._items = self._response["output"]
        self._open_item: api.MessageItem | api.ReasoningItem | None = None
        self._reasoning = ""
        self._content = ""
        self._calls: list[ToolCall] = []

    def start(self) -> Frames:
        yield self._status_event("response.created")
        yield self._status_event("response.in_progress")

    def write(self, choice: int, event: Event) -> Frames:
        match event:
            case Reasoning(text):
                return self._write_reasoning(text)
            case Text(text):
                return self._write_text(text)
            case CallEvent():
                return self._write_call(event)
            case Finish():
                return self._write_finish(event)

    def fail(self, error: Exception) -> Frames:
        detail = openai_error(error)["error"]
        self._response["status"] = "failed"
        self._response["error"] = {
            "code": detail["code"] or "server_error",
            "message": detail["message"],
        }
        yield self._status_event("response.failed")

    def final_response(self) -> api.ResponseObject:
        return self._response

    def keep_alive(self) -> bytes:
        """Sends a real event, because a comment does not reset Codex's idle timer."""
        event = self._status_event("response.in_progress")
        event["response"] = {**self._response, "output": []}
        return self.encode([event])

    def _write_reasoning(self, text: str) -> Frames:
        self._reasoning += text
        if not self._shows_reasoning:
            return
        item = self._open_item
        if item is None or item["type"] != "reasoning":
            item = api.ReasoningItem(
                id=new_id("rs_"), type="reasoning", summary=[], content=[], status="in_progress"
            )
            part = api.ReasoningText(type="reasoning_text", text="")
            yield from self._open(item, part)
            item["content"].append(part)
        item["content"][0]["text"] += text
        yield {"type": "response.reasoning_text.delta", **self._part_position(), "delta": text}

    def _write_text(self, text: str) -> Frames:
        self._content += text
        item = self._open_item
        if item is None or item["type"] != "message":
            item = api.MessageItem(
                id=new_id("msg_"),
                type="message",
                role="assistant",
                content=[],
                status="in_progress",
            )
            part = api.OutputText(type="output_text", text="", annotations=[], logprobs=[])
            yield from self._open(item, part)
            item["content"].append(part)
        item["content"][0]["text"] += text
        yield {
            "type": "response.output_text.delta",
            **self._part_position(),
            "delta": text,
            "logprobs": [],
        }

    def _open(
        self, item: api.MessageItem | api.ReasoningItem, part: api.OutputText | api.ReasoningText
    ) -> Frames:
        yield from self._close("completed")
        self._open_item = item
        yield self._add_item(item)
        yield self._part_event("response.content_part.added", part)

    def _close(self, status: api.ItemStatus) -> Frames:
        item = self._open_item
        if item is None:
            return
        self._open_item = None
        text = item["content"][0]["text"]
        if item["type"] == "message":
            yield {
                "type": "response.output_text.done",
                **self._part_position(),
                "text": text,
                "logprobs": [],
            }
        else:
            yield {"type": "response.reasoning_text.done", **self._part_position(), "text": text}
            item["summary"] = [{"type": "summary_text", "text": text}]
        yield self._part_event("response.content_part.done", item["content"][0])
        yield self._finish_item(status)

    def _write_call(self, call: CallEvent) -> Frames:
        yield from self._close("completed")
        arguments = json.loads(call.arguments)
        target: api.CallTarget = {"call_id": new_id("call_"), "name": call.name}
        self._calls.append(ToolCall(call.name, arguments, target["call_id"]))

        tool = self._client_tools.get(call.name)
        if tool and tool.namespace:
            target["name"] = tool.definition.name
            target["namespace"] = tool.namespace
        if tool and tool.definition.type == "custom":
            yield from self._write_custom_tool_call(target, _custom_input(arguments))
        else:
            yield from self._write_function_call(target, call.arguments)
        yield self._finish_item("completed")

    def _write_function_call(self, target: api.CallTarget, arguments: str) -> Frames:
        item: api.FunctionCallItem = {
            "id": new_id("fc_"),
            "type": "function_call",
            **target,
            "arguments": "",
            "status": "in_progress",
        }
        yield self._add_item(item)
        item["arguments"] = arguments
        yield {
            "type": "response.function_call_arguments.delta",
            **self._item_position(),
            "delta": arguments,
        }
        yield {
            "type": "response.function_call_arguments.done",
            **self._item_position(),
            "name": target["name"],
            "arguments": arguments,
        }

    def _write_custom_tool_call(self, target: api.CallTarget, text: str) -> Frames:
        item: api.CustomToolCallItem = {
            "id": new_id("ctc_"),
            "type": "custom_tool_call",
            **target,
            "input": "",
            "status": "in_progress",
        }
        yield self._add_item(item)
        item["input"] = text
        yield {
            "type": "response.custom_tool_call_input.delta",
            **self._item_position(),
            "delta": text,
        }
        yield {
            "type": "response.custom_tool_call_input.done",
            **self._item_position(),
            "name": target["name"],
            "input": text,
        }

    def _write_finish(self, finish: Finish) -> Frames:
        is_cut_off = finish.reason in ("length", "context")
        status: api.ItemStatus = "incomplete" if is_cut_off else "completed"
        yield from self._close(status)
        self._response = {
            **self._response,
            **finish_details(finish),
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": self._usage(finish),
        }
        reply = Message("assistant", self._content, self._reasoning, tuple(self._calls))
        self._on_reply(self._response["id"], reply)
        yield self._status_event("response.incomplete" if is_cut_off else "response.completed")

    def _usage(self, finish: Finish) -> api.ResponseUsage:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": finish.stats.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": finish.tokens,
            "output_tokens_details": {"reasoning_tokens": finish.thinking_tokens},
            "total_tokens": self.prompt_tokens + finish.tokens,
            "timings": timings([finish]),
        }

    def _add_item(self, item: api.OutputItem) -> api.ItemEvent:
        self._items.append(item)
        return self._item_event("response.output_item.added")

    def _finish_item(self, status: api.ItemStatus) -> api.ItemEvent:
        self._items[-1]["status"] = status
        return self._item_event("response.output_item.done")

    def _status_event(self, event_type: api.StatusEventType) -> api.StatusEvent:
        return {
            "type": event_type,
            "sequence_number": next(self._sequence_numbers),
            "response": self._response,
        }

    def _item_event(self, event_type: api.ItemEventType) -> api.ItemEvent:
        return {
            "type": event_type,
            "sequence_number": next(self._sequence_numbers),
            "output_index": len(self._items) - 1,
            "item": self._items[-1],
        }

    def _part_event(
        self, event_type: api.PartEventType, part: api.OutputText | api.ReasoningText
    ) -> api.PartEvent:
        return {"type": event_type, **self._part_position(), "part": part}

    def _item_position(self) -> api.ItemPosition:
        """Takes the next sequence number, for an event of the last item."""
        return {
            "sequence_number": next(self._sequence_numbers),
            "item_id": self._items[-1]["id"],
            "output_index": len(self._items) - 1,
        }

    def _part_position(self) -> api.PartPosition:
        return {**self._item_position(), "content_index": 0}


def _new_response(model: str, defaults: Sampling, body: ResponsesRequest) -> api.ResponseObject:
    as_sent = body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "temperature": defaults.temperature if body.temperature is None else body.temperature,
        "top_p": defaults.top_p if body.top_p is None else body.top_p,
        "tools": as_sent.get("tools", []),
        "tool_choice": as_sent.get("tool_choice", "auto"),
    }


def _custom_input(arguments: dict[str, Any]) -> str:
    """Returns a custom tool's only argument, to which models sometimes give another name."""
    first_value = next(iter(arguments.values()), "")
    value = arguments.get(CUSTOM_INPUT, first_value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
