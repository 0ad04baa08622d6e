"""The routes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from lucebox.chat.engine import ChatEngine
from lucebox.errors import LuceboxError, RequestError
from lucebox.server.dialects import chat_completions, completions, messages, responses
from lucebox.server.dialects.writer import openai_error, status_of
from lucebox.server.holder import ModelHolder, StillLoadingError
from lucebox.server.http.access_log import AccessLog, entry_of
from lucebox.server.http.body import B, BodyDrain, prepare
from lucebox.server.http.guard import Guard
from lucebox.server.http.streaming import json_response
from lucebox.server.introspection import catalogue
from lucebox.server.introspection.metrics import Metrics
from lucebox.server.introspection.openapi import openapi_document
from lucebox.server.introspection.props import props
from lucebox.server.page import page
from lucebox.settings import Settings

RETRY_SECONDS = "5"


def create_app(settings: Settings, holder: ModelHolder) -> ASGIApp:
    def post(path: str, shape: type[B], respond: Callable[[ChatEngine, B], Response]) -> Route:
        async def endpoint(request: Request) -> Response:
            return await prepare(request, shape, partial(respond, await holder.get()))

        return Route(path, endpoint, methods=["POST"])

    def get(path: str, answer: Callable[[ChatEngine, Request], Any]) -> Route:
        async def endpoint(request: Request) -> Response:
            return _as_response(answer(await holder.get(), request))

        return Route(path, endpoint, methods=["GET"])

    def get_without_model(path: str, answer: Callable[[Request], Any]) -> Route:
        async def endpoint(request: Request) -> Response:
            return _as_response(answer(request))

        return Route(path, endpoint, methods=["GET"])

    def models(chat_engine: ChatEngine, request: Request) -> Any:
        is_codex = "client_version" in request.query_params
        return (catalogue.codex_catalogue if is_codex else catalogue.model_list)(chat_engine)

    metrics = Metrics()
    routes = [
        get_without_model("/", lambda _: page()),
        get_without_model("/api/hello", lambda _: {"message": "hello"}),  # Claude Code's probe
        get_without_model("/health", partial(health, holder)),
        get("/metrics", lambda chat_engine, _: metrics.response(chat_engine.stats)),
        get("/props", lambda chat_engine, _: props(chat_engine, endpoints)),
        get_without_model("/openapi.json", lambda _: openapi_document()),
        get("/v1/models", models),
        get("/v1/models/{model:path}", lambda chat_engine, _: catalogue.model_entry(chat_engine)),
        post("/v1/completions", completions.CompletionRequest, completions.respond),
        post("/v1/chat/completions", chat_completions.ChatRequest, chat_completions.respond),
        post("/v1/messages", messages.MessagesRequest, messages.respond),
        post("/v1/messages/count_tokens", messages.MessagesRequest, messages.count_tokens),
        post(
            "/v1/responses",
            responses.ResponsesRequest,
            partial(responses.respond, responses.Store()),
        ),
    ]
    endpoints: list[str] = [f"{min(route.methods or ())} {route.path_format}" for route in routes]

    middleware = [Middleware(Guard, settings, error_response)]
    if origins := settings.allow_origin:
        cors = Middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
        middleware.insert(0, cors)
    failures = (HTTPException, ClientDisconnect, LuceboxError, Exception)
    app = Starlette(
        routes=routes,
        middleware=middleware,
        exception_handlers=dict.fromkeys(failures, error_response),
    )
    return AccessLog(BodyDrain(app), metrics)


def _as_response(answer: Any) -> Response:
    return answer if isinstance(answer, Response) else json_response(answer)


def health(holder: ModelHolder, request: Request) -> Response:
    if holder.chat_engine and holder.chat_engine.is_alive:
        return json_response({"status": "ok"})
    if not holder.is_loading:
        return json_response({"status": "failed"}, 503)
    entry_of(request.scope).error = StillLoadingError(holder.progress)
    response = json_response({"status": "loading", "progress": holder.progress}, 503)
    response.headers["retry-after"] = RETRY_SECONDS
    return response


def error_response(request: Request, error: Exception) -> Response:
    """In the dialect of the route that was called."""
    path, headers = request.scope["path"], {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        error = RequestError(f"{error.detail}: {request.method} {path}", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("the body was cut off")
    entry_of(request.scope).error = error
    is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
    envelope = messages.anthropic_error(error) if is_anthropic else openai_error(error)
    response = json_response(envelope, status_of(error))
    response.headers.update(headers)
    if response.status_code == 503:
        response.headers["retry-after"] = RETRY_SECONDS
    return response
