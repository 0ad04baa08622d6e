"""Streams replies from any compatible server, and times them as a client sees them."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from lucebox.bench.waiting import wait_for_load
from lucebox.errors import LuceboxError

Json = dict[str, Any]
PATIENCE_SECONDS = 1800  # a peer may be silent for the whole of a long prefill


class ServerError(LuceboxError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Call:
    id: str = ""
    name: str = ""
    arguments: str = ""

    def matches(self, name: str, arguments: Json) -> bool:
        try:
            return bool(self.name == name and json.loads(self.arguments) == arguments)
        except ValueError:
            return False


@dataclass
class Answer:
    text: str = ""
    calls: dict[int, Call] = field(default_factory=dict)
    prompt_tokens: int = 0
    kept_tokens: int | None = None  # of those, if the prompt was compressed
    tokens: int = 0
    first_seconds: float = 0.0  # until the first output of any kind
    seconds: float = 0.0
    _began: float = field(default_factory=time.perf_counter)

    @property
    def decode_rate(self) -> float:
        if self.tokens < 2 or self.seconds <= self.first_seconds:
            raise ServerError(f"a reply of {self.tokens} counted tokens is too short to time")
        return (self.tokens - 1) / (self.seconds - self.first_seconds)

    def is_call(self, name: str, arguments: Json) -> bool:
        return [call.matches(name, arguments) for call in self.calls.values()] == [True]

    def tick(self) -> None:
        self.seconds = time.perf_counter() - self._began
        self.first_seconds = self.first_seconds or self.seconds


class Client:
    """Requests are greedy with thinking off, so that servers can be compared."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        key = (api_key or "").encode()
        headers = {b"authorization": b"Bearer " + key, b"x-api-key": key} if key else {}
        with self._failures():
            # A proxy from the environment would be timed along with the server.
            self._http = httpx.Client(
                base_url=self.url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False
            )
            self.props = self._props()
            listed = {} if model else self._checked(self._http.get("/v1/models")).json()["data"][0]
            self.model: str = model or listed["id"]
            settings = (self.props or {}).get("default_generation_settings", {})
            self.context: int | None = settings.get("n_ctx") or listed.get("max_model_len")

    def ask(self, text: str, max_tokens: int, **fields: Any) -> Answer:
        return self.chat([{"role": "user", "content": text}], max_tokens, **fields)

    def chat(self, messages: list[Json], max_tokens: int, **fields: Any) -> Answer:
        answer = Answer()
        fields |= {"stream_options": {"include_usage": True}}
        with self._failures():
            for chunk in self._stream("/v1/chat/completions", messages, max_tokens, fields):
                if usage := chunk.get("usage"):
                    answer.prompt_tokens = usage["prompt_tokens"]
                    answer.tokens = usage["completion_tokens"]
                    compression = (usage.get("timings") or {}).get("compression", {})
                    answer.kept_tokens = compression.get("kept_tokens")
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    if choice.get("finish_reason") or any(delta[k] for k in delta if k != "role"):
                        answer.tick()
                    answer.text += delta.get("content") or ""
                    for part in delta.get("tool_calls") or ():
                        call = answer.calls.setdefault(part.get("index", 0), Call())
                        call.id = part.get("id") or call.id
                        call.name += part["function"].get("name") or ""
                        call.arguments += part["function"].get("arguments") or ""
        return self._finished(answer)

    def message(self, messages: list[Json], max_tokens: int, **fields: Any) -> Answer:
        """As `chat`, in Anthropic's dialect."""
        answer, usage = Answer(), Json()
        with self._failures():
            for event in self._stream("/v1/messages", messages, max_tokens, fields):
                counts = event.get("message", event).get("usage") or {}
                usage |= {key: count for key, count in counts.items() if count}
                if (block := event.get("content_block", {})).get("type") == "tool_use":
                    answer.calls[event["index"]] = Call(block["id"], block["name"])
                if delta := event.get("delta"):
                    answer.tick()
                    answer.text += delta.get("text", "")
                    if "partial_json" in delta:
                        answer.calls[event["index"]].arguments += delta["partial_json"]
            answer.tokens = usage.get("output_tokens", 0)
            answer.prompt_tokens = sum(usage[key] for key in usage if key.endswith("input_tokens"))
        return self._finished(answer)

    def _stream(
        self, path: str, messages: list[Json], max_tokens: int, fields: Json
    ) -> Iterator[Json]:
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "chat_template_kwargs": {"enable_thinking": False},
            "stream": True,
        }
        with self._http.stream("POST", path, json=body | fields) as response:
            for line in self._checked(response).iter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    if (event := json.loads(data)).get("error"):
                        raise ServerError(f"{self.url} failed in mid-stream: {event['error']}")
                    yield event

    def _props(self) -> Json | None:
        response = self._http.get("/props")
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            wait_for_load(self._http, self.url)
            response = self._http.get("/props")
        is_json = "json" in response.headers.get("content-type", "")
        return response.json() if response.is_success and is_json else None

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if not response.is_success:
            text, status = response.read()[:300].decode(errors="replace"), response.status_code
            raise ServerError(f"{response.url} answered {status}: {text}", status)
        return response

    def _finished(self, answer: Answer) -> Answer:
        if not answer.seconds:
            raise ServerError(f"{self.url} ended a stream with no reply in it")
        return answer

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(f"cannot reach {self.url}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerError(f"{self.url} sent something unexpected: {error!r}") from None
