"""The routes of OpenAI's, Anthropic's and llama.cpp's APIs."""

import asyncio
from collections.abc import Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lucebox.inventory.description import Ability
from lucebox.server.dialects import (
    chat_completions,
    completions,
    infill,
    messages,
    pooling,
    responses,
    tokenization,
)
from lucebox.server.fleet import Startup
from lucebox.server.http.body import BodyHandler
from lucebox.server.routes.endpoint import model_route


def vendor_routes(startup: Startup, bodies: BodyHandler) -> list[Route]:
    return [
        *_generating_routes(startup, bodies),
        *_responses_routes(startup, bodies),
        *_pooling_routes(startup, bodies),
    ]


def _generating_routes(startup: Startup, bodies: BodyHandler) -> list[Route]:
    post = partial(model_route, startup, bodies, Ability.COMPLETION)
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


def _responses_routes(startup: Startup, bodies: BodyHandler) -> list[Route]:
    store = responses.ResponseStore()

    def post(path: str, handler: Callable[..., Response]) -> Route:
        body_type = responses.ResponsesRequest
        respond = partial(handler, store)
        return model_route(startup, bodies, Ability.COMPLETION, path, body_type, respond)

    def stored(method: str, path: str, handler: Callable[..., Response]) -> Route:
        async def endpoint(request: Request) -> Response:
            await startup.get()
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


def _pooling_routes(startup: Startup, bodies: BodyHandler) -> list[Route]:
    post = partial(model_route, startup, bodies)
    return [
        post(Ability.EMBEDDING, "/v1/embeddings", pooling.EmbeddingRequest, pooling.embed),
        post(Ability.RERANK, "/v1/rerank", pooling.RerankRequest, pooling.rerank),
    ]
