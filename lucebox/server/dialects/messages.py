"""Anthropic's /v1/messages, and its token counter."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import orjson
from pydantic import Field
from starlette.responses import Response

from lucebox.chat.conversation import Conversation, Message, Schema, Tool, ToolCall, ToolChoice
from lucebox.chat.engine import ChatEngine
from lucebox.chat.events import CallEvent, Event, Finish, FinishReason, Reasoning, Text
from lucebox.errors import ContextOverflowError
from lucebox.server.dialects.fields import (
    Body,
    Dialogue,
    OutputFormat,
    Part,
    StopStrings,
    ToolName,
    text_of,
)
from lucebox.server.dialects.writer import (
    Json,
    Writer,
    finish_details,
    message_of,
    new_id,
    status_of,
    timings,
)
from lucebox.server.http.streaming import GenerationResponse, json_response

BILLING_HEADER = "x-anthropic-billing-header:"  # differs by request, so it would spoil every prefix
STOP_REASONS: dict[FinishReason, str] = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "calls": "tool_use",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class Block(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[Block] | Block" = ""
    source: "str | Block | None" = None
    data: str = ""
    is_error: bool = False

    def as_text(self) -> str:
        match self.type:
            case "thinking" | "redacted_thinking" | "tool_use" | "tool_result":
                return ""  # each has a place of its own in a message
            case "tool_reference":
                return f"[the tool {self.tool_name} is available]"
            case "search_result":
                return self.inner_text()
            case "document" if isinstance(self.source, Block) and self.source.type == "text":
                return self.source.data
            case "document" if isinstance(self.source, Block) and self.source.type == "content":
                return self.source.inner_text()
        return super().as_text()

    def inner_text(self) -> str:
        text = text_of([self.content] if isinstance(self.content, Block) else self.content)
        return f"Error: {text}" if self.is_error else text


class Turn(Body):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]

    def as_messages(self) -> Iterator[Message]:
        blocks = [] if isinstance(self.content, str) else self.content
        text = text_of(self.content)
        if self.role == "assistant":
            calls = tuple(
                ToolCall(b.name, b.input if isinstance(b.input, dict) else {}, b.id)
                for b in blocks
                if b.type == "tool_use"
            )
            yield Message(
                "assistant", text, "\n".join(b.thinking for b in blocks if b.thinking), calls
            )
            return
        results = [block for block in blocks if block.type == "tool_result"]
        yield from (Message("tool", b.inner_text(), call_id=b.tool_use_id) for b in results)
        if text or not results:
            yield Message(self.role, text)


class MessagesTool(Body):
    type: str = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool = False


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        mode: Literal["auto", "none", "required"] = "required" if self.type == "any" else self.type
        return ToolChoice(mode, None, parallel=not self.disable_parallel_tool_use)


class MessagesRequest(Dialogue):
    system: str | list[Block] = ""
    messages: list[Turn] = Field(min_length=1)
    stop_sequences: StopStrings = []
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    output_format: OutputFormat | None = None  # the older place of output_config.format

    def conversation(self) -> Conversation:
        blocks = [Block(text=self.system)] if isinstance(self.system, str) else self.system
        texts = (b.as_text() for b in blocks)
        system = "\n".join(
            filter(
                None, (t.partition("\n")[2] if t.startswith(BILLING_HEADER) else t for t in texts)
            )
        )
        opening = (Message("system", system),) if system else ()
        output = self.output_config.format or self.output_format
        return Conversation(
            messages=(*opening, *(message for t in self.messages for message in t.as_messages())),
            tools=tuple(
                Tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools
                if tool.type == "custom" or tool.input_schema  # the rest are Anthropic's to run
            ),
            tool_choice=self.tool_choice.as_choice(),
            reply_schema=output.reply_schema() if output else None,
            thinking=self.thinking_wish(),
            template_variables=self.template_variables(),
            continues=True,
            decoding=self.decoding(stop=self.stop_sequences),
        )


def respond(chat_engine: ChatEngine, body: MessagesRequest) -> Response:
    generation = chat_engine.prepare(body.conversation())
    writer = MessagesWriter(chat_engine.name, generation.prompt_tokens)
    return GenerationResponse(generation, writer, body.stream)


def count_tokens(chat_engine: ChatEngine, body: MessagesRequest) -> Response:
    return json_response({"input_tokens": chat_engine.count_tokens(body.conversation())})


def anthropic_error(error: Exception) -> Json:
    message = message_of(error)
    if isinstance(error, ContextOverflowError):  # other words do not make Claude Code compact
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.context - 1} maximum"
    kind = ERROR_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesWriter(Writer):
    named_events = True

    def __init__(self, model: str, prompt_tokens: int) -> None:
        self._blocks: list[Json] = []
        self._message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": prompt_tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": 0,
                "output_tokens": 0,
            },
        }

    def start(self) -> Iterable[Json]:
        yield {"type": "message_start", "message": self._message}

    def write(self, choice: int, event: Event) -> Iterable[Json]:
        match event:
            case Reasoning(text):
                yield from self._extend({"type": "thinking", "thinking": "", "signature": ""}, text)
            case Text(text):
                yield from self._extend({"type": "text", "text": ""}, text)
            case CallEvent(name, arguments):
                yield from self._open(
                    {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
                )
                self._blocks[-1]["input"] = orjson.Fragment(arguments)
                yield self._delta("input_json_delta", partial_json=arguments)
            case Finish():
                yield from self._close()
                ending = {
                    "stop_reason": STOP_REASONS[event.reason],
                    "stop_sequence": event.stop_string,
                }
                usage = self._message["usage"]
                usage |= {
                    "input_tokens": usage["input_tokens"] - event.stats.cached_tokens,
                    "cache_read_input_tokens": event.stats.cached_tokens,
                    "output_tokens": event.tokens,
                    "timings": timings([event]),
                }
                self._message |= ending | finish_details(event)
                yield {"type": "message_delta", "delta": ending, "usage": usage} | finish_details(
                    event
                )
                yield {"type": "message_stop"}

    def whole(self) -> Json:
        return self._message

    def fail(self, error: Exception) -> Iterable[Json]:
        yield anthropic_error(error)

    def keep_alive(self) -> bytes:
        return self.encode([{"type": "ping"}])

    def _extend(self, empty: Json, text: str) -> Iterator[Json]:
        kind = empty["type"]
        if not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._open(empty)
        self._blocks[-1][kind] += text
        yield self._delta(f"{kind}_delta", **{kind: text})

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        self._blocks.append(dict(block))

    def _close(self) -> Iterator[Json]:
        if not self._blocks:
            return
        if (block := self._blocks[-1])["type"] == "thinking":
            # Clients need one to send the block back. Whatever comes back is accepted.
            block["signature"] = hashlib.sha256(block["thinking"].encode()).hexdigest()
            yield self._delta("signature_delta", signature=block["signature"])
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}
