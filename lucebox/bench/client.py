"""Streams replies from any compatible server, and times them as a client sees them."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from lucebox.bench.connection import Connection, Json, ServerError


@dataclass
class StreamedToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""

    def matches(self, name: str, arguments: Json) -> bool:
        try:
            return bool(self.name == name and json.loads(self.arguments) == arguments)
        except ValueError:
            return False


@dataclass
class TimedReply:
    text: str = ""
    tool_calls: dict[int, StreamedToolCall] = field(default_factory=dict)  # by stream index
    prompt_tokens: int = 0
    kept_tokens: int | None = None  # the prompt tokens left after compression
    completion_tokens: int = 0
    ttft: float = 0.0  # the seconds until the first output of any kind
    latency: float = 0.0  # the seconds until the last output
    _started_at: float = field(default_factory=time.perf_counter)

    @property
    def decode_rate(self) -> float:
        """Returns the tokens a second after the first token."""
        if self.completion_tokens < 2 or self.latency <= self.ttft:
            count = self.completion_tokens
            raise ServerError(f"a reply of {count} counted tokens is too short to time")
        return (self.completion_tokens - 1) / (self.latency - self.ttft)

    def is_call(self, name: str, arguments: Json) -> bool:
        """Returns whether the reply makes this tool call and no other."""
        calls = list(self.tool_calls.values())
        return len(calls) == 1 and calls[0].matches(name, arguments)

    def record_output_time(self) -> None:
        self.latency = time.perf_counter() - self._started_at
        if not self.ttft:
            self.ttft = self.latency


class Client(Connection):
    """The benchmarks' client asks greedily with thinking off, so that servers can be compared."""

    def ask(self, text: str, max_tokens: int, **fields: Any) -> TimedReply:
        return self.chat([{"role": "user", "content": text}], max_tokens, **fields)

    def chat(self, messages: list[Json], max_tokens: int, **fields: Any) -> TimedReply:
        """Sends a request to OpenAI's Chat Completions API."""
        body = _greedy_body(messages, max_tokens) | fields
        body["stream_options"] = {"include_usage": True}
        reply = TimedReply()
        with self.translate_errors():
            for chunk in self.stream("/v1/chat/completions", body):
                if usage := chunk.get("usage"):
                    _add_chat_usage(reply, usage)
                for choice in chunk.get("choices") or ():
                    _add_chat_choice(reply, choice)
        self._check_not_empty(reply)
        return reply

    def message(self, messages: list[Json], max_tokens: int, **fields: Any) -> TimedReply:
        """Sends a request to Anthropic's Messages API."""
        body = _greedy_body(messages, max_tokens) | fields
        reply = TimedReply()
        usage: Json = {}
        with self.translate_errors():
            for event in self.stream("/v1/messages", body):
                counts = event.get("message", event).get("usage") or {}
                usage |= {key: count for key, count in counts.items() if count}
                _add_messages_event(reply, event)
            reply.completion_tokens = usage.get("output_tokens", 0)
            # This API counts the cached input tokens under keys of their own.
            reply.prompt_tokens = sum(usage[key] for key in usage if key.endswith("input_tokens"))
        self._check_not_empty(reply)
        return reply

    def _check_not_empty(self, reply: TimedReply) -> None:
        if not reply.latency:
            raise ServerError(f"{self.url} ended a stream with no reply in it")


def _greedy_body(messages: list[Json], max_tokens: int) -> Json:
    return {
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": 0,
        "chat_template_kwargs": {"enable_thinking": False},
    }


def _add_chat_usage(reply: TimedReply, usage: Json) -> None:
    reply.prompt_tokens = usage["prompt_tokens"]
    reply.completion_tokens = usage["completion_tokens"]
    timings = usage.get("timings") or {}
    reply.kept_tokens = timings.get("compression", {}).get("kept_tokens")


def _add_chat_choice(reply: TimedReply, choice: Json) -> None:
    delta = choice.get("delta") or {}
    has_output = any(value for key, value in delta.items() if key != "role")
    if has_output or choice.get("finish_reason"):
        reply.record_output_time()
    reply.text += delta.get("content") or ""
    for part in delta.get("tool_calls") or ():
        call = reply.tool_calls.setdefault(part.get("index", 0), StreamedToolCall())
        call.id = part.get("id") or call.id
        call.name += part["function"].get("name") or ""
        call.arguments += part["function"].get("arguments") or ""


def _add_messages_event(reply: TimedReply, event: Json) -> None:
    block = event.get("content_block", {})
    if block.get("type") == "tool_use":
        reply.tool_calls[event["index"]] = StreamedToolCall(block["id"], block["name"])
    if delta := event.get("delta"):
        reply.record_output_time()
        reply.text += delta.get("text", "")
        if "partial_json" in delta:
            reply.tool_calls[event["index"]].arguments += delta["partial_json"]
