"""Checks the API key, and keeps web pages away from a local server."""

import secrets
from collections.abc import Callable
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lucebox.errors import RequestError
from lucebox.server.http.origins import OPAQUE_ORIGIN, AllowedOrigins, value_to_admit
from lucebox.settings import Settings, read_environment

PATHS_WITHOUT_KEY = ("/", "/health", "/health/live")
PAGE_ASSETS = "/page/assets/"  # The page needs its scripts before it can ask for the key.
DOCKER_HOSTNAME = "host.docker.internal"  # Docker Desktop forwards it to the host's loopback.
SETTING = "--allow-origin (allow_origin in config.toml)"

ErrorHandler = Callable[[Request, Exception], Response]


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def is_local(settings: Settings) -> bool:
    """Tells whether only this machine can reach the server.

    A container listens on all its addresses, but may be published on loopback only.
    """
    return is_loopback(read_environment().published_on or settings.host)


def _hostname_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _origin_refusal(origin: str) -> str:
    message = f"the origin '{origin}' is not allowed: add {value_to_admit(origin)} to {SETTING}"
    if origin == OPAQUE_ORIGIN:
        return f"{message}, but only with an API key, since any web page can send it"
    return message


class Guard:
    """This middleware refuses a request whose Host, Origin or API key is not allowed."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        origins: AllowedOrigins,
        error_response: ErrorHandler,
    ) -> None:
        self._app = app
        self._error_response = error_response
        self._api_key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        self._origins = origins
        self._checks_host = is_local(settings) and not origins.admits_all
        # Only names that are spelled out count, so a wildcard opens no way to rebinding.
        self._hostnames = {DOCKER_HOSTNAME, *map(_hostname_of, origins.values)} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            request = Request(scope)
            if error := self._refusal(request):
                app = self._error_response(request, error)
        await app(scope, receive, send)

    def _refusal(self, request: Request) -> RequestError | None:
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        if not self._allows_host(host):
            message = (
                f"the host '{host}' is not this server: if it is, add http://{host} to {SETTING}"
            )
            return RequestError(message, status=403)
        if origin is not None and not self._allows_origin(origin, host):
            return RequestError(_origin_refusal(origin), status=403)
        if not self._is_authorized(request):
            message = "the API key is missing or wrong"
            return RequestError(message, code="invalid_api_key", status=401)
        return None

    def _allows_host(self, host: str) -> bool:
        """Stops DNS rebinding: a page can point its own name at 127.0.0.1, but cannot hide it."""
        if not self._checks_host or not host:
            return True
        hostname = _hostname_of(f"//{host}")
        return is_loopback(hostname) or hostname in self._hostnames

    def _allows_origin(self, origin: str, host: str) -> bool:
        is_same_origin = origin in (f"http://{host}", f"https://{host}")
        return is_same_origin or self._origins.admits(origin)

    def _is_authorized(self, request: Request) -> bool:
        path = request.scope["path"]
        if self._api_key is None or path in PATHS_WITHOUT_KEY or path.startswith(PAGE_ASSETS):
            return True
        keys = [request.headers.get("x-api-key", "")]
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            keys.append(token.strip())
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        return any(secrets.compare_digest(key.encode("latin-1"), self._api_key) for key in keys)
