"""Writes a generation's events as a message's content blocks."""

import hashlib
from collections.abc import Iterator

import orjson

from lucebox.chat.events import (
    CallAbandoned,
    CallDelta,
    CallEvent,
    Event,
    Finish,
    FinishReason,
    Reasoning,
    Text,
)
from lucebox.server.dialects.errors import AnthropicError, anthropic_error
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.messages.response import (
    BlockDelta,
    BlockDeltaEvent,
    FinalMessage,
    InitialMessage,
    MessageDelta,
    MessageDeltaEvent,
    MessageHeader,
    MessageStartEvent,
    MessageStreamEvent,
    MessageUsage,
    OutputBlock,
    PingEvent,
    StopReason,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)
from lucebox.server.dialects.usage import finish_details, timings
from lucebox.server.http.writer import ResponseWriter

STOP_REASONS: dict[FinishReason, StopReason] = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "calls": "tool_use",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}


class MessagesWriter(ResponseWriter):
    """A call's block stops with the call, and any other when the next begins or all is over."""

    names_events = True

    def __init__(self, model: str, prompt_tokens: int) -> None:
        self._header: MessageHeader = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._prompt_tokens = prompt_tokens
        self._blocks: list[OutputBlock] = []
        self._open_block: OutputBlock | None = None
        self._sent_arguments = ""  # These belong to the open block, if that is a call.
        self._finish: Finish | None = None

    def start(self) -> Iterator[MessageStartEvent]:
        message: InitialMessage = {
            **self._header,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": self._prompt_tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": 0,
                "output_tokens": 0,
            },
        }
        yield {"type": "message_start", "message": message}

    def write(self, choice: int, event: Event) -> Iterator[MessageStreamEvent]:
        match event:
            case Reasoning(text):
                return self._write_thinking(text)
            case Text(text):
                return self._write_text(text)
            case CallDelta(name, piece):
                return self._write_arguments(name, piece)
            case CallEvent():
                return self._write_call(event)
            case CallAbandoned():
                return self._stop_block()
            case Finish():
                return self._write_finish(event)

    def fail(self, error: Exception) -> Iterator[AnthropicError]:
        yield anthropic_error(error)

    def final_response(self) -> FinalMessage:
        assert self._finish
        return {
            **self._header,
            "content": self._blocks,
            **_message_delta(self._finish),
            "usage": self._usage(self._finish),
            **finish_details(self._finish),
        }

    def keep_alive(self) -> bytes:
        ping: PingEvent = {"type": "ping"}
        return self.encode([ping])

    def _write_thinking(self, text: str) -> Iterator[MessageStreamEvent]:
        block = self._open_block
        if block is None or block["type"] != "thinking":
            block = ThinkingBlock(type="thinking", thinking="", signature="")
            yield from self._start_block(block)
        block["thinking"] += text
        yield self._delta_event({"type": "thinking_delta", "thinking": text})

    def _write_text(self, text: str) -> Iterator[MessageStreamEvent]:
        block = self._open_block
        if block is None or block["type"] != "text":
            block = TextBlock(type="text", text="")
            yield from self._start_block(block)
        block["text"] += text
        yield self._delta_event({"type": "text_delta", "text": text})

    def _write_arguments(self, name: str, piece: str) -> Iterator[MessageStreamEvent]:
        if self._open_block is None or self._open_block["type"] != "tool_use":
            block = ToolUseBlock(type="tool_use", id=new_id("toolu_"), name=name, input={})
            yield from self._start_block(block)
        if piece:
            self._sent_arguments += piece
            yield self._delta_event({"type": "input_json_delta", "partial_json": piece})

    def _write_call(self, call: CallEvent) -> Iterator[MessageStreamEvent]:
        unsent = call.arguments.removeprefix(self._sent_arguments)
        yield from self._write_arguments(call.name, unsent)
        block = self._blocks[-1]
        assert block["type"] == "tool_use"
        block["input"] = orjson.Fragment(call.arguments)
        yield from self._stop_block()

    def _write_finish(self, finish: Finish) -> Iterator[MessageStreamEvent]:
        self._finish = finish
        yield from self._stop_block()
        delta_event: MessageDeltaEvent = {
            "type": "message_delta",
            "delta": _message_delta(finish),
            "usage": self._usage(finish),
            **finish_details(finish),
        }
        yield delta_event
        yield {"type": "message_stop"}

    def _start_block(self, block: OutputBlock) -> Iterator[MessageStreamEvent]:
        yield from self._stop_block()
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        self._blocks.append(block)
        self._open_block = block

    def _stop_block(self) -> Iterator[MessageStreamEvent]:
        block = self._open_block
        if block is None:
            return
        self._open_block = None
        self._sent_arguments = ""
        if block["type"] == "thinking":
            # Clients send a block back only if it has a signature. Ours are never verified.
            block["signature"] = hashlib.sha256(block["thinking"].encode()).hexdigest()
            yield self._delta_event({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _delta_event(self, delta: BlockDelta) -> BlockDeltaEvent:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _usage(self, finish: Finish) -> MessageUsage:
        """Unlike OpenAI, Anthropic does not count cached tokens among the input tokens."""
        cached_tokens = finish.stats.cached_tokens
        return {
            "input_tokens": self._prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": finish.tokens,
            "timings": timings([finish]),
        }


def _message_delta(finish: Finish) -> MessageDelta:
    return {"stop_reason": STOP_REASONS[finish.reason], "stop_sequence": finish.stop_string}
