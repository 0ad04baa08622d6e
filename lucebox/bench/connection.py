"""An HTTP connection to any compatible server, shared by the benchmarks and the clients."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import httpx

from lucebox.bench.waiting import wait_for_load
from lucebox.console import printable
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
    return ServerAddress(
        local_url(settings.host, settings.port), api_key or settings.plain("api_key")
    )


def local_url(host: str, port: int) -> str:
    """Returns the URL at which this machine reaches a server that listens on `host`."""
    host = LOOPBACK_FOR_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class ServerApi:
    """Sends requests to a server, and raises a `ServerError` for whatever goes wrong."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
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

    def wait_for_load(self) -> None:
        wait_for_load(self._http, self.url)

    def get(self, path: str, **params: str) -> Json:
        with self.translate_errors():
            return _json_of(self._http.get(path, params=params))

    def post(self, path: str, body: Json) -> Json:
        with self.translate_errors():
            return _json_of(self._http.post(path, json=self._with_defaults(body)))

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """Yields the server-sent events of a request. Read them within `translate_errors`."""
        body = self._with_defaults(body) | {"stream": True}
        with self._http.stream("POST", path, json=body) as response:
            _raise_for_status(response)
            for line in response.iter_lines():
                data = line.removeprefix("data:").strip()
                if not line.startswith("data:") or data == "[DONE]":
                    continue
                event = json.loads(data)
                if event.get("error"):
                    message = _error_message(data.encode())
                    raise ServerError(f"{self.url} failed in mid-stream: {message}")
                yield event

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turns a transport error, or JSON of an unexpected shape, into a `ServerError`."""
        try:
            yield
        except (httpx.ReadError, httpx.RemoteProtocolError) as error:
            raise ServerError(f"lost the connection to {self.url}: {error}") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(f"cannot reach {self.url}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerError(f"{self.url} sent something unexpected: {error!r}") from None

    def _with_defaults(self, body: Json) -> Json:
        return body


class Connection(ServerApi):
    """Addresses one model, by default the server's own. Opening it waits until that is loaded."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        super().__init__(url, api_key)
        with self.translate_errors():
            self.props = self._get_props(model)
            listed = {} if model else self._get_default_model()
            self.model: str = model or listed["id"]
            defaults = (self.props or {}).get("default_generation_settings", {})
            self.context: int | None = defaults.get("n_ctx") or listed.get("max_model_len")

    @property
    def pooling_task(self) -> str | None:
        """This is `embedding` or `rerank`, or None for a model that chats."""
        task: str | None = (self.props or {}).get("pooling", {}).get("task")
        return task

    def _with_defaults(self, body: Json) -> Json:
        return {"model": self.model} | body

    def _get_props(self, model: str | None) -> Json | None:
        params = {"model": model} if model else {}
        response = self._http.get("/props", params=params)
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            self.wait_for_load()
            response = self._http.get("/props", params=params)
        is_json = "json" in response.headers.get("content-type", "")
        return response.json() if response.is_success and is_json else None

    def _get_default_model(self) -> Json:
        models: list[Json] = self.get("/v1/models")["data"]
        return next((model for model in models if model.get("default")), models[0])


def _json_of(response: httpx.Response) -> Json:
    _raise_for_status(response)
    document: Json = response.json()
    return document


def _raise_for_status(response: httpx.Response) -> None:
    if response.is_success:
        return
    status = response.status_code
    message = _error_message(response.read())
    if status == httpx.codes.UNAUTHORIZED:
        message += " (see --api-key)"
    raise ServerError(f"{response.url} answered {status}: {message}", status)


def _error_message(body: bytes) -> str:
    """Returns the message of an error in the form of OpenAI or Ollama, or else the body's start."""
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        return printable(error if isinstance(error, str) else str(error["message"]))
    return printable(body[:QUOTED_ERROR_BYTES].decode(errors="replace"))
