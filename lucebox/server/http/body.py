"""Reads a request's body, within limits that are far above what agents send."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol, TypeVar, runtime_checkable

import orjson
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lucebox.errors import RequestError, first_problem
from lucebox.server.http.warnings import report_warnings

MAX_BODY_BYTES = 64 << 20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
STALL_SECONDS = 120  # A client that neither sends nor reads for this long is dropped.

BodyT = TypeVar("BodyT", bound=BaseModel)


@runtime_checkable
class WithWarnings(Protocol):
    def warnings(self) -> Iterator[str]:
        """Yields a sentence for each part of the request that is accepted but not served."""


async def handle_body(
    request: Request, body_type: type[BodyT], handler: Callable[[BodyT], Response]
) -> Response:
    """Parses the body and calls the handler in a thread, because prompts can be huge."""
    data = await _read(request)

    def parse_and_handle() -> Response:
        body = _validated(body_type, _parse_json(data), request.headers)
        response = handler(body)
        report_warnings([*_warnings_of(body), *_warnings_of(response)], response)
        return response

    try:
        return await asyncio.to_thread(parse_and_handle)
    except RecursionError:
        # The depth check cannot see JSON inside a string, such as a tool call's arguments.
        raise _too_deep_error() from None


def _warnings_of(source: object) -> Iterator[str]:
    if isinstance(source, WithWarnings):
        yield from source.warnings()


async def _read(request: Request) -> bytearray:
    data = bytearray()
    chunks = request.stream()
    content_length = int(request.headers.get("content-length", 0))
    while max(content_length, len(data)) <= MAX_BODY_BYTES:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                data += await anext(chunks)
        except StopAsyncIteration:
            return data
        except TimeoutError:
            raise RequestError(f"the body stalled for {STALL_SECONDS} s", status=408) from None
    raise RequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", status=413)


def _parse_json(data: bytearray) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        # JavaScript clients cut strings in the middle of a surrogate pair, which orjson refuses.
        with suppress(ValueError):
            text = json.dumps(json.loads(data), ensure_ascii=False)
            repaired = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            return orjson.loads(repaired)
        raise RequestError(f"the body is not valid JSON: {error}") from None


def _validated(body_type: type[BodyT], document: Any, headers: Headers) -> BodyT:
    """The headers are the context of validation, for the bodies whose meaning they change."""
    if not isinstance(document, dict):
        raise RequestError("the body must be a JSON object")
    _check_depth_and_size(document)
    try:
        return body_type.model_validate(document, context=headers)
    except ValidationError as error:
        problem = first_problem(error)
        raise RequestError(f"{problem.field}: {problem.message}", problem.field) from None


def _check_depth_and_size(document: dict[str, Any]) -> None:
    """Walks the objects and arrays level by level, so that it needs no recursion itself."""
    containers: list[Any] = [document]
    value_count = 0
    for _ in range(MAX_DEPTH):
        value_count += sum(map(len, containers))
        if value_count > MAX_VALUES:
            raise RequestError(f"the body has more than {MAX_VALUES} values", status=413)
        containers = _nested_containers(containers)
    if containers:
        raise _too_deep_error()


def _nested_containers(containers: list[Any]) -> list[Any]:
    nested = []
    for container in containers:
        for value in container.values() if isinstance(container, dict) else container:
            if isinstance(value, dict | list):
                nested.append(value)
    return nested


def _too_deep_error() -> RequestError:
    return RequestError(f"the body is nested more than {MAX_DEPTH} deep")


class BodyDrain:
    """This middleware discards the rest of a body that was refused early, once the refusal is out.

    Most clients read nothing until they have sent it all, and would hang or be reset.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = True

        async def receive_and_track() -> Message:
            nonlocal has_unread_body
            # If this wait is cancelled the client has stalled, and is not waited for again.
            has_unread_body = False
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_and_drain(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and has_unread_body:
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(STALL_SECONDS):
                        while has_unread_body:
                            await receive_and_track()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_and_track, send_and_drain)
