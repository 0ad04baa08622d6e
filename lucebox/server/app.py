"""Builds the ASGI app: its routes, its middleware and its error handlers."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from lucebox.chat.engine import ChatEngine
from lucebox.errors import LuceboxError
from lucebox.server.dialects import (
    chat_completions,
    completions,
    infill,
    messages,
    pooling,
    responses,
    tokenization,
)
from lucebox.server.dialects.content import explain_warning
from lucebox.server.dialects.errors import error_response
from lucebox.server.holder import ModelHolder
from lucebox.server.http.access_log import AccessLog
from lucebox.server.http.body import BodyDrain, BodyHandler, BodyT
from lucebox.server.http.draining import CloseWhenDraining
from lucebox.server.http.guard import Guard
from lucebox.server.http.metrics import RequestMetrics
from lucebox.server.http.warnings import WARNING_HEADER
from lucebox.server.http.writer import json_response
from lucebox.server.introspection.health import Hello, liveness_response, readiness_response
from lucebox.server.introspection.loads import loads
from lucebox.server.introspection.metrics import metrics_response
from lucebox.server.introspection.models import codex_catalogue, model_entry, model_list
from lucebox.server.introspection.openapi import openapi_document
from lucebox.server.introspection.pooling import pooling_props
from lucebox.server.introspection.props import props
from lucebox.server.page import page_response
from lucebox.server.served import Ability, ServedModel, as_chat_engine, as_pooling_engine
from lucebox.settings import Settings

# Starlette raises again what only the handler of `Exception` takes, so that it is logged.
HANDLED_ERRORS = (HTTPException, ClientDisconnect, LuceboxError, Exception)

EngineT = TypeVar("EngineT")


def create_app(settings: Settings, holder: ModelHolder) -> ASGIApp:
    request_metrics = RequestMetrics()
    bodies = BodyHandler()
    routes = [
        *_introspection_routes(holder, request_metrics),
        *_dialect_routes(holder, bodies),
        *_responses_routes(holder, bodies),
        *_pooling_routes(holder, bodies),
    ]
    app = Starlette(
        routes=[*routes, *_without_version(routes)],
        middleware=_middleware(settings),
        exception_handlers=dict.fromkeys(HANDLED_ERRORS, error_response),
    )
    return AccessLog(CloseWhenDraining(BodyDrain(app), lambda: holder.is_draining), request_metrics)


def _middleware(settings: Settings) -> list[Middleware]:
    guard = Middleware(Guard, settings, error_response)
    if not settings.allow_origin:
        return [guard]
    # CORS comes first, because a browser's preflight request carries no API key.
    cors = Middleware(
        CORSMiddleware,
        settings.allow_origin,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[WARNING_HEADER],
    )
    return [cors, guard]


def _introspection_routes(holder: ModelHolder, request_metrics: RequestMetrics) -> list[Route]:
    """The routes that do not call `holder.get` also work while the model loads."""

    async def get_page(request: Request) -> Response:
        return page_response()

    async def get_hello(request: Request) -> Response:
        return json_response(Hello(message="hello"))

    async def get_health(request: Request) -> Response:
        return readiness_response(holder, request)

    async def get_liveness(request: Request) -> Response:
        return liveness_response(holder)

    async def get_loads(request: Request) -> Response:
        served = await holder.get()
        return json_response(loads(served.stats))

    async def get_metrics(request: Request) -> Response:
        served = await holder.get()
        return metrics_response(request_metrics, served.stats, served.name)

    async def get_props(request: Request) -> Response:
        served = await holder.get()
        endpoints = _endpoint_names(request.app.routes)
        if isinstance(served, ChatEngine):
            return json_response(props(served, endpoints))
        return json_response(pooling_props(served, endpoints))

    async def get_openapi(request: Request) -> Response:
        # The first call takes long enough to stall the streams.
        return json_response(await asyncio.to_thread(openapi_document))

    async def get_models(request: Request) -> Response:
        served = await holder.get()
        if "client_version" in request.query_params:  # Only Codex sends this.
            return json_response(codex_catalogue(served))
        return json_response(model_list(served))

    async def get_model(request: Request) -> Response:
        return json_response(model_entry(await holder.get()))

    return [
        Route("/", get_page),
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


def _dialect_routes(holder: ModelHolder, bodies: BodyHandler) -> list[Route]:
    post = partial(_post_route, holder, bodies, as_chat_engine)
    return [
        post("/v1/completions", completions.CompletionRequest, completions.respond),
        post("/v1/chat/completions", chat_completions.ChatRequest, chat_completions.respond),
        post("/v1/messages", messages.MessagesRequest, messages.respond),
        post("/v1/messages/count_tokens", messages.MessagesRequest, messages.count_tokens),
        post("/infill", infill.InfillRequest, infill.respond),
        post("/tokenize", tokenization.TokenizeRequest, tokenization.tokenize),
        post("/detokenize", tokenization.DetokenizeRequest, tokenization.detokenize),
        post("/apply-template", tokenization.TemplateRequest, tokenization.apply_template),
    ]


def _responses_routes(holder: ModelHolder, bodies: BodyHandler) -> list[Route]:
    store = responses.ResponseStore()

    def post(path: str, handler: Callable[..., Response]) -> Route:
        return _post_route(
            holder,
            bodies,
            as_chat_engine,
            path,
            responses.ResponsesRequest,
            partial(handler, store),
        )

    def stored(method: str, path: str, handler: Callable[..., Response]) -> Route:
        async def endpoint(request: Request) -> Response:
            await holder.get()
            return await asyncio.to_thread(handler, store, request)

        return Route(path, endpoint, methods=[method])

    return [
        post("/v1/responses", responses.respond),
        post("/v1/responses/compact", responses.compact),
        post("/v1/responses/input_tokens", responses.count_tokens),
        stored("GET", "/v1/responses/{id}", responses.retrieve),
        stored("DELETE", "/v1/responses/{id}", responses.delete),
        stored("GET", "/v1/responses/{id}/input_items", responses.list_input_items),
    ]


def _pooling_routes(holder: ModelHolder, bodies: BodyHandler) -> list[Route]:
    embedder = partial(as_pooling_engine, ability=Ability.EMBEDDING)
    reranker = partial(as_pooling_engine, ability=Ability.RERANK)
    post = partial(_post_route, holder, bodies)
    return [
        post(embedder, "/v1/embeddings", pooling.EmbeddingRequest, pooling.embed),
        post(reranker, "/v1/rerank", pooling.RerankRequest, pooling.rerank),
    ]


def _post_route(
    holder: ModelHolder,
    bodies: BodyHandler,
    as_engine: Callable[[ServedModel], EngineT],
    path: str,
    body_type: type[BodyT],
    handler: Callable[[EngineT, BodyT], Response],
) -> Route:
    """`as_engine` refuses a model of the wrong kind."""

    async def endpoint(request: Request) -> Response:
        served = await holder.get()
        respond = partial(handler, as_engine(served))
        return await bodies.handle(request, body_type, respond, partial(explain_warning, served))

    return Route(path, endpoint, methods=["POST"])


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


def _endpoint_names(routes: list[Route]) -> list[str]:
    return [
        f"{method} {route.path_format}"
        for route in routes
        for method in route.methods or ()
        if route.include_in_schema and method != "HEAD"
    ]
