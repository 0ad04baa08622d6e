"""Writes a generation's events as a response's output items."""

import time
from collections.abc import Callable, Iterator
from itertools import count

import orjson

from lucebox.chat.events import (
    CallAbandoned,
    CallDelta,
    CallEvent,
    Event,
    Finish,
    Reasoning,
    Text,
    TokenScore,
)
from lucebox.engine import Sampling
from lucebox.errors import RequestError
from lucebox.server.dialects.errors import openai_error
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.logprobs import token_logprob
from lucebox.server.dialects.responses import response as api
from lucebox.server.dialects.responses.calls import function_call_item, special_call_item
from lucebox.server.dialects.responses.request import ResponsesRequest
from lucebox.server.dialects.responses.tools import ClientTools
from lucebox.server.dialects.usage import finish_details, timings
from lucebox.server.http.writer import JsonObject, ResponseWriter

MAX_ECHOED_BYTES = 8 << 20  # A stream repeats these parts of its request in every status event.

Frames = Iterator[api.ResponseStreamEvent]
# This gets the response, and its output with any withheld reasoning, before the last event is sent.
OnFinish = Callable[[api.ResponseObject, list[api.OutputItem]], None]


class ResponsesWriter(ResponseWriter):
    """Text and reasoning each go into an item with one part, which stays open while they last."""

    names_events = True

    def __init__(
        self,
        response: api.ResponseObject,
        on_finish: OnFinish | None,
        tools: ClientTools,
        shows_reasoning: bool,
    ) -> None:
        self.prompt_tokens = 0  # The caller sets this once the prompt is built.
        self._response = response
        self._on_finish = on_finish
        self._tools = tools
        self._shows_reasoning = shows_reasoning
        self._sequence_numbers = count()
        self._items = response["output"]
        self._open_item: api.MessageItem | api.ReasoningItem | None = None
        self._open_call: api.FunctionCallItem | None = None
        self._withheld_reasoning = ""
        self._unsent_scores: list[TokenScore] = []

    def start(self) -> Frames:
        yield self._status_event("response.created")
        yield self._status_event("response.in_progress")

    def write(self, choice: int, event: Event) -> Frames:
        match event:
            case Reasoning(text):
                return self._write_reasoning(text)
            case Text(text, scores):
                return self._write_text(text, scores)
            case CallDelta(name, arguments):
                return self._write_arguments(name, arguments)
            case CallEvent():
                return self._write_call(event)
            case CallAbandoned():
                return self._abandon_call()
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

    def final_response(self) -> JsonObject:
        return self._response

    def keep_alive(self) -> bytes:
        """Sends a real event, because a comment does not reset Codex's idle timer."""
        event = self._status_event("response.in_progress")
        event["response"] = {**self._response, "output": []}
        return self.encode([event])

    def _write_reasoning(self, text: str) -> Frames:
        self._unsent_scores.clear()
        if not self._shows_reasoning:
            self._withheld_reasoning += text
            return
        item = self._open_item
        if item is None or item["type"] != "reasoning":
            item = _reasoning_item()
            part = api.ReasoningText(type="reasoning_text", text="")
            yield from self._open(item, part)
            item["content"].append(part)
        item["content"][0]["text"] += text
        yield {"type": "response.reasoning_text.delta", **self._part_position(), "delta": text}

    def _write_text(self, text: str, scores: tuple[TokenScore, ...]) -> Frames:
        if not text and self._items and "call_id" in self._items[-1]:
            return  # The scores of a streamed call come after its end.
        # A token whose text is held back may turn out to be part of a call, so its score waits too.
        self._unsent_scores += scores
        if not text:
            return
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
        yield self._extend_text(item["content"][0], text)

    def _extend_text(self, part: api.OutputText, text: str) -> api.OutputTextDeltaEvent:
        logprobs = [token_logprob(score) for score in self._unsent_scores]
        self._unsent_scores.clear()
        part["text"] += text
        part["logprobs"] += logprobs
        return {
            "type": "response.output_text.delta",
            **self._part_position(),
            "delta": text,
            "logprobs": logprobs,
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
                "logprobs": item["content"][0]["logprobs"],
            }
        else:
            yield {"type": "response.reasoning_text.done", **self._part_position(), "text": text}
            item["summary"] = [{"type": "summary_text", "text": text}]
        yield self._part_event("response.content_part.done", item["content"][0])
        yield self._finish_item(item, status)

    def _write_call(self, call: CallEvent) -> Frames:
        tool = self._tools.get(call.name)
        item = special_call_item(tool, call.arguments) if tool else None
        if item is None:
            yield from self._finish_function_call(call)
            return
        self._unsent_scores.clear()
        yield from self._close("completed")
        if item["type"] == "custom_tool_call":
            yield from self._write_custom_input(item)
        elif item["type"] == "shell_call":
            yield from self._write_commands(item)
        else:
            yield self._add_item(item)
        yield self._finish_item(item, "completed")

    def _write_arguments(self, name: str, arguments: str) -> Frames:
        """Opens a function call unless one is open, and adds to its arguments."""
        self._unsent_scores.clear()
        if self._open_call is None:
            yield from self._close("completed")
            self._open_call = function_call_item(self._tools.get(name), name)
            yield self._add_item(self._open_call)
        if arguments:
            self._open_call["arguments"] += arguments
            yield {
                "type": "response.function_call_arguments.delta",
                **self._item_position(),
                "delta": arguments,
            }

    def _finish_function_call(self, call: CallEvent) -> Frames:
        sent = self._open_call["arguments"] if self._open_call else ""
        yield from self._write_arguments(call.name, call.arguments.removeprefix(sent))
        item = self._take_open_call()
        yield {
            "type": "response.function_call_arguments.done",
            **self._item_position(),
            "name": item["name"],
            "arguments": item["arguments"],
        }
        yield self._finish_item(item, "completed")

    def _abandon_call(self) -> Frames:
        """Sends no `arguments.done`, on which a client might run the call."""
        self._unsent_scores.clear()
        yield self._finish_item(self._take_open_call(), "incomplete")

    def _take_open_call(self) -> api.FunctionCallItem:
        item = self._open_call
        assert item is not None
        self._open_call = None
        return item

    def _write_commands(self, item: api.ShellCallItem) -> Frames:
        commands = item["action"]["commands"]
        item["action"]["commands"] = []  # A client adds to the item as the events come.
        yield self._add_item(item)
        item["action"]["commands"] = commands
        for index, command in enumerate(commands):
            yield {
                "type": "response.shell_call_command.added",
                **self._command_position(index),
                "command": "",
            }
            yield {
                "type": "response.shell_call_command.delta",
                **self._command_position(index),
                "delta": command,
            }
            yield {
                "type": "response.shell_call_command.done",
                **self._command_position(index),
                "command": command,
            }

    def _write_custom_input(self, item: api.CustomToolCallItem) -> Frames:
        text = item["input"]
        item["input"] = ""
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
            "name": item["name"],
            "input": text,
        }

    def _write_finish(self, finish: Finish) -> Frames:
        is_cut_off = finish.reason in ("length", "context")
        status: api.ItemStatus = "incomplete" if is_cut_off else "completed"
        if self._unsent_scores and self._open_item and self._open_item["type"] == "message":
            yield self._extend_text(self._open_item["content"][0], "")
        yield from self._close(status)
        self._response = {
            **self._response,
            **finish_details(finish),
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": self._usage(finish),
        }
        if self._on_finish:
            self._on_finish(self._response, self._whole_reply())
        yield self._status_event("response.incomplete" if is_cut_off else "response.completed")

    def _whole_reply(self) -> list[api.OutputItem]:
        if not self._withheld_reasoning:
            return self._items
        reasoning = _reasoning_item()
        reasoning["content"].append({"type": "reasoning_text", "text": self._withheld_reasoning})
        reasoning["status"] = "completed"
        return [reasoning, *self._items]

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

    def _finish_item(self, item: api.ItemWithStatus, status: api.ItemStatus) -> api.ItemEvent:
        item["status"] = status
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

    def _command_position(self, index: int) -> api.CommandPosition:
        return {
            "sequence_number": next(self._sequence_numbers),
            "output_index": len(self._items) - 1,
            "command_index": index,
        }


def new_response(model: str, defaults: Sampling, body: ResponsesRequest) -> api.ResponseObject:
    as_sent = body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
    if len(orjson.dumps([as_sent, body.metadata])) > MAX_ECHOED_BYTES:
        message = f"tools and metadata are larger than {MAX_ECHOED_BYTES >> 20} MiB together"
        raise RequestError(message, status=413)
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
        "top_logprobs": body.top_logprobs,
        "truncation": body.truncation,
    }


def _reasoning_item() -> api.ReasoningItem:
    return api.ReasoningItem(
        id=new_id("rs_"), type="reasoning", summary=[], content=[], status="in_progress"
    )
