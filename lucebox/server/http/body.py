"""Reads a request's body, within limits that are far above what agents send."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import orjson
from pydantic import ValidationError
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lucebox.errors import RequestError, first_problem
from lucebox.server.dialects.fields import Body

MAX_BODY_BYTES = 64 << 20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
STALL_SECONDS = 120  # for a client that neither sends nor reads

B = TypeVar("B", bound=Body)
T = TypeVar("T")


async def prepare(request: Request, shape: type[B], work: Callable[[B], T]) -> T:
    """Parses the body and calls `work` on it, off the event loop: prompts can be huge."""
    data = await _read(request)
    try:
        return await asyncio.to_thread(lambda: work(_validated(shape, _parsed(data))))
    except RecursionError:  # JSON inside a string, such as a call's arguments
        raise _too_deep() from None


async def _read(request: Request) -> bytearray:
    data, chunks = bytearray(), request.stream()
    announced = int(request.headers.get("content-length", 0))
    while max(announced, len(data)) <= MAX_BODY_BYTES:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                data += await anext(chunks)
        except StopAsyncIteration:
            return data
        except TimeoutError:
            raise RequestError(f"the body stalled for {STALL_SECONDS} s", status=408) from None
    raise RequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", status=413)


def _parsed(data: bytearray) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        # JavaScript clients cut strings in the middle of a surrogate pair.
        with suppress(ValueError):
            text = json.dumps(json.loads(data), ensure_ascii=False)
            return orjson.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        raise RequestError(f"the body is not valid JSON: {error}") from None


def _validated(shape: type[B], document: Any) -> B:
    if not isinstance(document, dict):
        raise RequestError("the body must be a JSON object")
    _check_extent(document)
    try:
        return shape.model_validate(document)
    except ValidationError as error:
        field, complaint = first_problem(error)
        raise RequestError(f"{field}: {complaint}", field) from None


def _check_extent(document: dict[str, Any]) -> None:
    level: list[Any] = [document]
    values = 0
    for _ in range(MAX_DEPTH):
        if (values := values + sum(map(len, level))) > MAX_VALUES:
            raise RequestError(f"the body has more than {MAX_VALUES} values", status=413)
        level = [
            member
            for parent in level
            for member in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(member, dict | list)
        ]
    if level:
        raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"the body is nested more than {MAX_DEPTH} deep")


class BodyDrain:
    """Throws away the rest of a body that was refused early, once the refusal is out.

    Most clients read nothing until they have sent it all, and would hang or be reset.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_unread = True

        async def reading() -> Message:
            nonlocal is_unread
            is_unread = False  # for good, if this wait is given up
            message = await receive()
            is_unread = message.get("more_body", False)
            return message

        async def sending(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and is_unread:
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(STALL_SECONDS):
                        while is_unread:
                            await reading()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, reading, sending)
