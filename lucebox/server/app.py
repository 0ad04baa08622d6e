"""Builds the ASGI app: its routes, its middleware and its error handlers."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp

from lucebox.errors import LuceboxError
from lucebox.server.dialects.errors import error_response
from lucebox.server.fleet import Startup
from lucebox.server.http.access_log import AccessLog
from lucebox.server.http.body import BodyDrain, BodyHandler
from lucebox.server.http.draining import CloseWhenDraining
from lucebox.server.http.guard import Guard
from lucebox.server.http.metrics import RequestMetrics
from lucebox.server.http.origins import AllowedOrigins, Cors
from lucebox.server.routes.introspection import introspection_routes
from lucebox.server.routes.ollama import ollama_routes
from lucebox.server.routes.page import page_routes
from lucebox.server.routes.vendors import vendor_routes
from lucebox.settings import Settings

# Starlette raises again what only the handler of `Exception` takes, so that it is logged.
HANDLED_ERRORS = (HTTPException, ClientDisconnect, LuceboxError, Exception)


def create_app(settings: Settings, startup: Startup) -> ASGIApp:
    metrics = RequestMetrics()
    bodies = BodyHandler()
    routes = [
        *page_routes(bodies),
        *introspection_routes(startup, metrics),
        *vendor_routes(startup, bodies),
        *ollama_routes(startup, bodies),
    ]
    app = Starlette(
        routes=[*routes, *_without_version(routes)],
        middleware=_middleware(settings),
        exception_handlers=dict.fromkeys(HANDLED_ERRORS, error_response),
    )
    return AccessLog(CloseWhenDraining(BodyDrain(app), lambda: startup.is_draining), metrics)


def _middleware(settings: Settings) -> list[Middleware]:
    origins = AllowedOrigins(settings.allow_origin)
    origins.warn_of_malformed()
    guard = Middleware(Guard, settings, origins, error_response)
    if not settings.allow_origin:
        return [guard]
    # CORS comes first, because a browser's preflight request carries no API key.
    return [Middleware(Cors, origins), guard]


def _without_version(routes: list[Route]) -> list[Route]:
    """Clients differ in whether they add /v1 to a base URL, so each route answers without it."""
    return [
        Route(
            route.path.removeprefix("/v1"),
            route.endpoint,
            methods=route.methods,
            include_in_schema=False,
        )
        for route in routes
        if route.path.startswith("/v1/")
    ]
