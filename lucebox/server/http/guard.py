"""Who may call: the API key, and the checks that keep web pages away from a local server."""

import secrets
from collections.abc import Callable
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lucebox.errors import RequestError
from lucebox.settings import Process, Settings

OPEN_PATHS = ("/", "/health")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def is_local(settings: Settings) -> bool:
    """A container listens on all its addresses, but may be published on loopback only."""
    return is_loopback(Process().published_on or settings.host)


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


class Guard:
    def __init__(
        self, app: ASGIApp, settings: Settings, refuse: Callable[[Request, Exception], Response]
    ) -> None:
        self._app = app
        self._refuse = refuse
        self._key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        self._origins = settings.allow_origin
        self._checks_host = is_local(settings) and "*" not in self._origins
        # Docker Desktop forwards this name to the host's loopback.
        self._hosts = {"host.docker.internal", *map(_host_of, self._origins)} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (problem := self._problem(request := Request(scope))):
            app = self._refuse(request, problem)
        await app(scope, receive, send)

    def _problem(self, request: Request) -> RequestError | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        # A page can point its own name at 127.0.0.1, but cannot hide that name.
        name = _host_of(f"//{host}")
        if self._checks_host and host and not is_loopback(name) and name not in self._hosts:
            return RequestError(
                f"the host '{host}' is not this server: see --allow-origin", status=403
            )
        is_own = origin in (None, f"http://{host}", f"https://{host}")
        if not is_own and origin not in self._origins and "*" not in self._origins:
            return RequestError(
                f"the origin '{origin}' is not allowed: see --allow-origin", status=403
            )
        if self._key is None or request.scope["path"] in OPEN_PATHS:
            return None
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = (
            token.strip() * (scheme.lower() == "bearer"),
            request.headers.get("x-api-key", ""),
        )
        if any(secrets.compare_digest(key.encode("latin-1"), self._key) for key in offered):
            return None
        return RequestError("the API key is missing or wrong", code="invalid_api_key", status=401)
