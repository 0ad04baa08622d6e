"""An HTTP connection to any compatible server, shared by the benchmarks and the clients."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx

from lucebox.bench.waiting import wait_for_load
from lucebox.errors import LuceboxError
from lucebox.settings import Settings

Json = dict[str, Any]

TIMEOUT_SECONDS = 1800  # A server may send nothing for the whole of a long prefill.
QUOTED_ERROR_BYTES = 300
LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ServerError(LuceboxError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ServerAddress(NamedTuple):
    url: str
    api_key: str | None


def server_address(settings: Settings, url: str | None, api_key: str | None) -> ServerAddress:
    """Defaults to the configured server, which is the only one to get the configured key."""
    if url:
        return ServerAddress(url, api_key)
    host = LOOPBACK_FOR_WILDCARD.get(settings.host, settings.host)
    if ":" in host:
        host = f"[{host}]"
    return ServerAddress(f"http://{host}:{settings.port}", api_key or settings.plain("api_key"))


class Connection:
    """Opening a connection waits for the server to load, and asks for its model and context."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        if "://" not in url:
            url = f"http://{url}"
        self.url = url.rstrip("/").removesuffix("/v1")
        self.api_key = api_key
        headers = {}
        if api_key:
            headers[b"authorization"] = f"Bearer {api_key}".encode()
            headers[b"x-api-key"] = api_key.encode()
        with self.translate_errors():
            # A proxy from the environment would be timed along with the server.
            self._http = httpx.Client(
                base_url=self.url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False
            )
            self.props = self._get_props()
            listed = {} if model else self._get_first_model()
            self.model: str = model or listed["id"]
            defaults = (self.props or {}).get("default_generation_settings", {})
            self.context: int | None = defaults.get("n_ctx") or listed.get("max_model_len")

    @property
    def pooling_task(self) -> str | None:
        """This is `embedding` or `rerank`, or None for a model that chats."""
        task: str | None = (self.props or {}).get("pooling", {}).get("task")
        return task

    def require_chat(self) -> None:
        if self.pooling_task:
            raise ServerError(
                f"{self.url} serves the {self.pooling_task} model {self.model}, which does not "
                "chat: name a chat model's server with --url"
            )

    def post(self, path: str, body: Json) -> Json:
        with self.translate_errors():
            response = self._http.post(path, json={"model": self.model} | body)
            _raise_for_status(response)
            reply: Json = response.json()
            return reply

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """Yields the server-sent events of a request. Read them within `translate_errors`."""
        body = {"model": self.model, "stream": True} | body
        with self._http.stream("POST", path, json=body) as response:
            _raise_for_status(response)
            for line in response.iter_lines():
                data = line.removeprefix("data:").strip()
                if not line.startswith("data:") or data == "[DONE]":
                    continue
                event = json.loads(data)
                if event.get("error"):
                    raise ServerError(f"{self.url} failed in mid-stream: {event['error']}")
                yield event

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turns a transport error, or JSON of an unexpected shape, into a `ServerError`."""
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(f"cannot reach {self.url}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerError(f"{self.url} sent something unexpected: {error!r}") from None

    def _get_props(self) -> Json | None:
        response = self._http.get("/props")
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            wait_for_load(self._http, self.url)
            response = self._http.get("/props")
        is_json = "json" in response.headers.get("content-type", "")
        return response.json() if response.is_success and is_json else None

    def _get_first_model(self) -> Json:
        response = self._http.get("/v1/models")
        _raise_for_status(response)
        model: Json = response.json()["data"][0]
        return model


def _raise_for_status(response: httpx.Response) -> None:
    if not response.is_success:
        text = response.read()[:QUOTED_ERROR_BYTES].decode(errors="replace")
        status = response.status_code
        raise ServerError(f"{response.url} answered {status}: {text}", status)
