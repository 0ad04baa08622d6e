"""The routes that tell of the daemon and its models. None of them keeps a model loaded."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lucebox.chat.engine import ChatEngine
from lucebox.errors import RequestError
from lucebox.server.fleet import Lease, Startup, listing_of, listings
from lucebox.server.http.metrics import RequestMetrics
from lucebox.server.http.preparation import unless_client_leaves
from lucebox.server.http.writer import json_response
from lucebox.server.introspection.health import Hello, liveness_response, readiness_response
from lucebox.server.introspection.loads import loads
from lucebox.server.introspection.metrics import metrics_response
from lucebox.server.introspection.models import codex_catalogue, model_entry, model_list
from lucebox.server.introspection.openapi import openapi_document
from lucebox.server.introspection.pooling import pooling_props
from lucebox.server.introspection.props import props
from lucebox.server.served import ServedModel


def introspection_routes(startup: Startup, request_metrics: RequestMetrics) -> list[Route]:
    """The routes that do not call `startup.get` also work while the first model loads."""

    async def get_hello(request: Request) -> Response:
        return json_response(Hello(message="hello"))

    async def get_health(request: Request) -> Response:
        return readiness_response(startup, request)

    async def get_liveness(request: Request) -> Response:
        return liveness_response(startup)

    async def get_loads(request: Request) -> Response:
        fleet = await startup.get()
        return json_response(loads(fleet.stats))

    async def get_metrics(request: Request) -> Response:
        return metrics_response(request_metrics, await startup.get())

    async def get_props(request: Request) -> Response:
        fleet = await startup.get()
        name = request.query_params.get("model", "")
        named = await asyncio.to_thread(fleet.find, name) if name else None
        holder = named or fleet.default
        if holder.model:
            return _props_response(holder.model, request)
        if request.query_params.get("autoload") == "false":
            raise RequestError(f"{holder.name} is not loaded", "model", code="model_not_loaded")
        with Lease(fleet, holder) as lease:  # Most of the values come from the load.
            await unless_client_leaves(lease.wait(), request.receive)
            return _props_response(lease.model, request)

    async def get_openapi(request: Request) -> Response:
        # The first call takes long enough to stall the streams.
        return json_response(await asyncio.to_thread(openapi_document))

    async def get_models(request: Request) -> Response:
        listed = await asyncio.to_thread(listings, await startup.get())
        if "client_version" in request.query_params:  # Only Codex sends this.
            return json_response(codex_catalogue(listed))
        return json_response(model_list(listed))

    async def get_model(request: Request) -> Response:
        name = request.path_params["model"]
        fleet = await startup.get()
        is_exact = request.query_params.get("exact") == "true"
        if is_exact and not await asyncio.to_thread(fleet.find, name):
            message = f"there is no model {name}: see `lucebox ls`"
            raise RequestError(message, "model", code="model_not_found", status=404)
        return json_response(model_entry(await asyncio.to_thread(listing_of, fleet, name)))

    return [
        Route("/api/hello", get_hello),
        Route("/health", get_health),
        Route("/health/live", get_liveness),
        Route("/v1/loads", get_loads),
        Route("/metrics", get_metrics),
        Route("/props", get_props),
        Route("/openapi.json", get_openapi),
        Route("/v1/models", get_models),
        Route("/v1/models/{model:path}", get_model),
    ]


def _props_response(served: ServedModel, request: Request) -> Response:
    endpoints = _endpoint_names(request.app.routes)
    if isinstance(served, ChatEngine):
        return json_response(props(served, endpoints))
    return json_response(pooling_props(served, endpoints))


def _endpoint_names(routes: list[Route]) -> list[str]:
    return [
        f"{method} {route.path_format}"
        for route in routes
        for method in route.methods or ()
        if route.include_in_schema and method != "HEAD"
    ]
