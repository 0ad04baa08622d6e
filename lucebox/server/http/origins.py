"""Which web origins may call: one matcher for the guard and for CORS."""

import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from lucebox.console import warn
from lucebox.server.http.warnings import WARNING_HEADER

EVERY_ORIGIN = "*"
OPAQUE_ORIGIN = "null"  # Any web page can send this from a sandboxed frame.
APPS = "apps"
# The web views of editors and desktop apps send these, and no web site can.
APP_ORIGINS = (
    *("app://*", "file://*", "vscode-webview://*", "vscode-file://*", "capacitor://*"),
    *("tauri://*", "http://tauri.localhost", "https://tauri.localhost"),
    *("wails://*", "http://wails.localhost"),
)

SCHEME = r"[a-z][a-z\d+.-]*"
LABELS = r"[\w-]+(?:\.[\w-]+)*"
# A host has a wildcard only where it cannot match a stranger's name, as `localhost*` would.
HOST = rf"\*|\*\.{LABELS}|\d+(?:\.(?:\d+|\*)){{3}}|\[[\da-f:.]+\]|[^\s*/:@?#]*"
ALLOWED_VALUE = re.compile(
    rf"(?P<scheme>{SCHEME}|\*)://(?P<host>{HOST})(?::(?P<port>\d+|\*))?(?:[/?#].*)?"
)
DEFAULT_PORTS = {"http": "80", "https": "443"}  # A browser leaves these out of an origin.


class AllowedOrigins:
    """The origins that the values of `allow_origin` admit."""

    def __init__(self, values: Iterable[str]) -> None:
        self.values = [value.lower() for value in values]
        self.admits_all = EVERY_ORIGIN in self.values
        spelled_out = [*self.values, *(APP_ORIGINS if APPS in self.values else ())]
        self._patterns = [re.compile(_pattern_of(value)) for value in spelled_out]

    def admits(self, origin: str) -> bool:
        return self.admits_all or any(each.fullmatch(origin.lower()) for each in self._patterns)

    def warn_of_malformed(self) -> None:
        for value in self.values:
            if not (value in (EVERY_ORIGIN, OPAQUE_ORIGIN, APPS) or ALLOWED_VALUE.fullmatch(value)):
                warn(
                    f"allow_origin: no browser sends '{value}'; write {APPS}, or such as "
                    "http://localhost:3000, http://localhost:* or https://*.example.com"
                )


def value_to_admit(origin: str) -> str:
    """Returns what to add to `allow_origin`. An editor's own origin may change with each start."""
    return APPS if AllowedOrigins([APPS]).admits(origin) else origin


def _pattern_of(value: str) -> str:
    match = ALLOWED_VALUE.fullmatch(value)
    if not match:
        return re.escape(value)
    scheme, host, port = match.group("scheme", "host", "port")
    scheme_pattern = SCHEME if scheme == "*" else re.escape(scheme)
    if port == "*" or (host == "*" and not port):
        port_pattern = r"(?::\d+)?"
    elif port and port == DEFAULT_PORTS.get(scheme):
        port_pattern = f"(?::{port})?"
    else:
        port_pattern = f":{port}" if port else ""
    return f"{scheme_pattern}://{_host_pattern(host)}{port_pattern}/?"


def _host_pattern(host: str) -> str:
    if host == "*":
        return r"(?:\[[^\]]*\]|[^/:]*)"
    wildcard = LABELS if host.startswith("*") else r"\d+"
    return wildcard.join(map(re.escape, host.split("*")))


class Cors(CORSMiddleware):
    """This middleware leaves any other origin to the guard, whose refusal says what to do."""

    def __init__(self, app: ASGIApp, origins: AllowedOrigins) -> None:
        super().__init__(
            app,
            [EVERY_ORIGIN] if origins.admits_all else [],
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[WARNING_HEADER],
        )
        self._origins = origins

    def is_allowed_origin(self, origin: str) -> bool:
        return self._origins.admits(origin)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        is_refused = origin is not None and not self.is_allowed_origin(origin)
        await (self.app if is_refused else super().__call__)(scope, receive, send)
