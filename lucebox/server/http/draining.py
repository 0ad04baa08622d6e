"""While the daemon drains, each response tells its client not to use the connection again."""

from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class CloseWhenDraining:
    """A balancer of connections, such as a Kubernetes Service, can move only a new connection.

    HTTP/2 has no such header. Its clients get a GOAWAY once the port has closed.
    """

    def __init__(self, app: ASGIApp, is_draining: Callable[[], bool]) -> None:
        self._app = app
        self._is_draining = is_draining

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_notice(message: Message) -> None:
            if message["type"] == "http.response.start" and self._is_draining():
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        await self._app(scope, receive, send if scope["http_version"] == "2" else send_with_notice)
