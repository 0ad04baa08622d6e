"""Joins a request's body to the model that it names, and both to a dialect's handler."""

from collections.abc import Callable
from typing import Any, Generic

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from lucebox.inventory.description import Ability
from lucebox.server.dialects.content import explain_warning
from lucebox.server.fleet import Lease, Startup
from lucebox.server.http.access_log import log_entry_of
from lucebox.server.http.body import BodyHandler, BodyT, Responder

# This is given the engine of the route's kind, and the body.
Handler = Callable[[Any, BodyT], Response]


class ModelResponder(Responder[BodyT]):
    """Answers once the model is loaded. A `kind` of None takes a model of any kind."""

    def __init__(self, lease: Lease, kind: Ability | None, handler: Handler[BodyT]) -> None:
        self.lease = lease
        self.kind = kind
        self._handler = handler

    def is_ready_for(self, body: Any) -> bool:
        return self.lease.try_take(body.model or "", self.kind)

    async def wait(self) -> None:
        await self.lease.wait()

    def respond(self, body: BodyT) -> Response:
        return self._handler(self.lease.model, body)

    def explain(self, warning: str) -> str:
        return explain_warning(self.lease.model, warning)


class PostEndpoint(Generic[BodyT]):
    """This is an ASGI app, and not a function, so that the lease lasts until the reply is sent."""

    def __init__(
        self,
        startup: Startup,
        bodies: BodyHandler,
        body_type: type[BodyT],
        responder_for: Callable[[Lease], Responder[BodyT]],
    ) -> None:
        self._startup = startup
        self._bodies = bodies
        self._body_type = body_type
        self._responder_for = responder_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with Lease(await self._startup.get()) as lease:
            responder = self._responder_for(lease)
            response = await self._bodies.handle(request, self._body_type, responder)
            if lease.holder and not lease.holder.is_default:
                log_entry_of(scope).model = lease.holder.name
            await response(scope, receive, send)


def model_route(
    startup: Startup,
    bodies: BodyHandler,
    kind: Ability,
    path: str,
    body_type: type[BodyT],
    handler: Handler[BodyT],
) -> Route:
    endpoint = PostEndpoint(
        startup, bodies, body_type, lambda lease: ModelResponder(lease, kind, handler)
    )
    return Route(path, endpoint, methods=["POST"])
