"""Writes events as a response's items."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.engine import ChatEngine
from lucebox.chat.events import CallEvent, Event, Finish, Reasoning, Text
from lucebox.server.dialects.responses.request import CUSTOM_INPUT, ResponsesRequest
from lucebox.server.dialects.writer import (
    Json,
    Writer,
    finish_details,
    new_id,
    openai_error,
    timings,
)


class ResponsesWriter(Writer):
    named_events = True

    def __init__(
        self, chat_engine: ChatEngine, body: ResponsesRequest, keep: Callable[[str, Message], None]
    ) -> None:
        self.prompt_tokens = 0
        self._keep = keep
        self._offers = body.offers()
        self._shows_reasoning = bool(
            body.reasoning and body.reasoning.summary not in (None, "none")
        )
        self._numbers = count()
        self._reply = Message("assistant")
        self._items: list[Json] = []
        self._part: Json | None = None  # the text that the last item is still taking
        given = body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        defaults = chat_engine.default_sampling
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": chat_engine.name,
            "status": "in_progress",
            "output": self._items,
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
            "tools": given.get("tools", []),
            "tool_choice": given.get("tool_choice", "auto"),
        }

    def start(self) -> Iterable[Json]:
        yield self._frame("created", response=self._response)
        yield self._frame("in_progress", response=self._response)

    def write(self, choice: int, event: Event) -> Iterable[Json]:
        match event:
            case Reasoning(text):
                self._reply = replace(self._reply, reasoning=self._reply.reasoning + text)
                if self._shows_reasoning:
                    yield from self._extend("reasoning_text", text)
            case Text(text):
                self._reply = replace(self._reply, content=self._reply.content + text)
                yield from self._extend("output_text", text)
            case CallEvent():
                yield from self._close("completed")
                yield from self._call(event)
            case Finish():
                yield from self._finish(event)

    def whole(self) -> Json:
        return self._response

    def fail(self, error: Exception) -> Iterable[Json]:
        problem = openai_error(error)["error"]
        reason = {"code": problem["code"] or "server_error", "message": problem["message"]}
        self._response |= {"status": "failed", "error": reason}
        yield self._frame("failed", response=self._response)

    def keep_alive(self) -> bytes:
        # Comments do not reset Codex's idle timer.
        return self.encode([self._frame("in_progress", response=self._response | {"output": []})])

    def _extend(self, kind: str, text: str) -> Iterator[Json]:
        if self._part is None or self._part["type"] != kind:
            yield from self._close("completed")
            if kind == "output_text":
                yield self._add(
                    {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
                )
                self._part = {"type": kind, "text": "", "annotations": [], "logprobs": []}
            else:
                yield self._add(
                    {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
                )
                self._part = {"type": kind, "text": ""}
            yield self._item_frame("content_part.added", content_index=0, part=self._part)
            self._items[-1]["content"].append(self._part)
        self._part["text"] += text
        yield self._text_frame(kind, "delta", delta=text)

    def _close(self, status: str) -> Iterator[Json]:
        part, self._part = self._part, None
        if part:
            yield self._text_frame(part["type"], "done", text=part["text"])
            yield self._item_frame("content_part.done", content_index=0, part=part)
            if "summary" in self._items[-1]:
                self._items[-1]["summary"] = [{"type": "summary_text", "text": part["text"]}]
            yield self._done(status)

    def _call(self, call: CallEvent) -> Iterator[Json]:
        arguments, call_id = json.loads(call.arguments), new_id("call_")
        self._reply = replace(
            self._reply, calls=(*self._reply.calls, ToolCall(call.name, arguments, call_id))
        )
        offer = self._offers.get(call.name)
        item = {"call_id": call_id, "name": offer.source.name if offer else call.name}
        if offer and offer.namespace:
            item["namespace"] = offer.namespace
        if offer and offer.source.type == "custom":
            kind, prefix, field, value = "custom_tool_call", "ctc_", "input", _free_text(arguments)
        else:
            kind, prefix, field, value = "function_call", "fc_", "arguments", call.arguments
        yield self._add({"id": new_id(prefix), "type": kind, **item, field: ""})
        self._items[-1][field] = value
        yield self._item_frame(f"{kind}_{field}.delta", delta=value)
        yield self._item_frame(f"{kind}_{field}.done", name=item["name"], **{field: value})
        yield self._done("completed")

    def _finish(self, finish: Finish) -> Iterator[Json]:
        status = "incomplete" if finish.reason in ("length", "context") else "completed"
        yield from self._close(status)
        self._response |= finish_details(finish) | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": finish.stats.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": finish.tokens,
                "output_tokens_details": {"reasoning_tokens": finish.thinking_tokens},
                "total_tokens": self.prompt_tokens + finish.tokens,
                "timings": timings([finish]),
            },
        }
        self._keep(self._response["id"], self._reply)
        yield self._frame(status, response=self._response)

    def _add(self, item: Json) -> Json:
        self._items.append(item | {"status": "in_progress"})
        return self._frame(
            "output_item.added", output_index=len(self._items) - 1, item=self._items[-1]
        )

    def _done(self, status: str) -> Json:
        self._items[-1]["status"] = status
        return self._frame(
            "output_item.done", output_index=len(self._items) - 1, item=self._items[-1]
        )

    def _text_frame(self, kind: str, stage: str, **fields: Any) -> Json:
        fields |= {"logprobs": []} if kind == "output_text" else {}
        return self._item_frame(f"{kind}.{stage}", content_index=0, **fields)

    def _item_frame(self, kind: str, /, **fields: Any) -> Json:
        index = len(self._items) - 1
        return self._frame(kind, item_id=self._items[index]["id"], output_index=index, **fields)

    def _frame(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _free_text(arguments: Json) -> str:
    """Models sometimes give a custom tool's only argument another name."""
    value = arguments.get(CUSTOM_INPUT, next(iter(arguments.values()), ""))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
