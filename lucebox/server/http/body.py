"""Admits a request's body. Each check comes before the dearer work that it can save."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lucebox.errors import RequestError, first_problem
from lucebox.server.http.body_budget import Account, BodyBudget
from lucebox.server.http.content_encoding import decoded
from lucebox.server.http.json_body import parse_json, too_deep_error
from lucebox.server.http.preparation import Preparer, unless_client_leaves
from lucebox.server.http.warnings import report_warnings

MAX_BODY_BYTES = 64 << 20
STALL_SECONDS = 120  # A client that neither sends nor reads for this long is dropped.

BodyT = TypeVar("BodyT", bound=BaseModel)


@runtime_checkable
class WithWarnings(Protocol):
    def warnings(self) -> Iterator[str]:
        """Yields a sentence for each part of the request that is accepted but not served."""


class Responder(ABC, Generic[BodyT]):
    """Answers one request. All but `wait` run in a thread."""

    def is_ready_for(self, body: BodyT) -> bool:
        """If not, the body is offered again after `wait`."""
        return True

    async def wait(self) -> None:
        raise NotImplementedError

    @abstractmethod
    def respond(self, body: BodyT) -> Response: ...

    def explain(self, warning: str) -> str:
        """Adds to a warning what only the log may show."""
        return warning


class BodyHandler:
    """All routes share one, and with it the memory and the CPU for preparing requests."""

    def __init__(self) -> None:
        self._budget = BodyBudget()
        self._preparer = Preparer()

    async def handle(
        self, request: Request, body_type: type[BodyT], responder: Responder[BodyT]
    ) -> Response:
        data = bytearray()
        receive = request.receive

        def prepare() -> Response | None:
            try:
                body = _validated(body_type, parse_json(data), request.headers)
                if not responder.is_ready_for(body):
                    return None  # Only its bytes are kept, since the budget bounds those.
                data.clear()
                response = responder.respond(body)
            except RecursionError:
                # The depth check cannot see JSON inside a string, such as a call's arguments.
                raise too_deep_error() from None
            warnings = [*_warnings_of(body), *_warnings_of(response)]
            report_warnings(warnings, response, responder.explain)
            return response

        with self._budget.account(int(request.headers.get("content-length", 0))) as account:
            try:
                await self._read(request, data, account)
                while not (response := await self._preparer.run(prepare, len(data), receive)):
                    with self._budget.set_aside(account, len(data)):
                        await unless_client_leaves(responder.wait(), receive)
                        await self._wait_for_room(account, len(data))
                return response
            except (RequestError, ClientDisconnect):
                data.clear()  # The error keeps this frame until the collector runs.
                raise

    async def _read(self, request: Request, data: bytearray, account: Account) -> None:
        _check_size(account.declared_bytes)
        encodings = request.headers.get("content-encoding", "")
        async for chunk in decoded(self._upload(request, account), encodings):
            size = len(data) + len(chunk)
            _check_size(size)
            if not self._budget.try_to_grow(account, size):
                await self._wait_for_room(account, size)
            data += chunk

    async def _wait_for_room(self, account: Account, size: int) -> None:
        try:
            await asyncio.wait_for(self._budget.grow(account, size), STALL_SECONDS)
        except TimeoutError:
            raise RequestError("too many large bodies are being read", status=503) from None

    async def _upload(self, request: Request, account: Account) -> AsyncIterator[bytes]:
        chunks = request.stream()
        size = 0
        while True:
            try:
                async with self._budget.stall_timeout(account, STALL_SECONDS):
                    chunk = await anext(chunks)
            except StopAsyncIteration:
                return
            except TimeoutError:
                raise RequestError(f"the body stalled after {size} bytes", status=408) from None
            size += len(chunk)
            _check_size(size)
            yield chunk


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", status=413)


def _validated(body_type: type[BodyT], document: Any, headers: Headers) -> BodyT:
    """The headers are the context of validation, for the bodies whose meaning they change."""
    if not isinstance(document, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return body_type.model_validate(document, context=headers)
    except ValidationError as error:
        problem = first_problem(error)
        raise RequestError(f"{problem.field}: {problem.message}", problem.field) from None


def _warnings_of(source: object) -> Iterator[str]:
    if isinstance(source, WithWarnings):
        yield from source.warnings()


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
