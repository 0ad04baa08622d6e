"""The routes of Ollama's API."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lucebox.errors import RequestError
from lucebox.inventory.description import Ability
from lucebox.server.dialects.ollama import embedding, generating
from lucebox.server.dialects.ollama.chat_request import OllamaChatRequest
from lucebox.server.dialects.ollama.embedding import OllamaEmbeddingsRequest, OllamaEmbedRequest
from lucebox.server.dialects.ollama.fields import ModelFields, OllamaName
from lucebox.server.dialects.ollama.generate_request import OllamaGenerateRequest
from lucebox.server.dialects.ollama.receipt import Receipt
from lucebox.server.dialects.ollama.response import DoneReason
from lucebox.server.fleet import Fleet, Lease, ModelHolder, Startup, listing_of, listings
from lucebox.server.http.body import BodyHandler, Responder
from lucebox.server.http.writer import JsonObject, json_response
from lucebox.server.introspection.ollama import Pulled, running_models, shown_model, tags, version
from lucebox.server.routes.endpoint import ModelResponder, PostEndpoint

MAX_QUOTED_NAME = 200
IMPORT_ADVICE = "`lucebox pull MODEL` downloads a model, and `lucebox serve PATH` serves your files"
ALIAS_ADVICE = (
    "a [models.NAME] table in config.toml gives a model another name and its own settings"
)

FieldsT = TypeVar("FieldsT", bound=ModelFields)


class Operation(NamedTuple, Generic[FieldsT]):
    """A route whose requests need their model loaded."""

    body_type: type[FieldsT]
    kind: Ability
    handler: Callable[[Any, FieldsT, Receipt], Response]
    empty_reply: Callable[[Receipt, DoneReason], JsonObject]


OPERATIONS: dict[str, Operation[Any]] = {
    "/api/chat": Operation(
        OllamaChatRequest, Ability.COMPLETION, generating.chat, generating.empty_chat
    ),
    "/api/generate": Operation(
        OllamaGenerateRequest, Ability.COMPLETION, generating.generate, generating.empty_generate
    ),
    "/api/embed": Operation(
        OllamaEmbedRequest, Ability.EMBEDDING, embedding.embed, embedding.empty_embed
    ),
    "/api/embeddings": Operation(
        OllamaEmbeddingsRequest, Ability.EMBEDDING, embedding.embeddings, embedding.empty_embeddings
    ),
}
# Each of these routes is refused, with what to do instead.
REFUSALS = {
    "/api/create": f"{IMPORT_ADVICE}; {ALIAS_ADVICE}",
    "/api/blobs/{digest}": IMPORT_ADVICE,
    "/api/copy": ALIAS_ADVICE,
    "/api/delete": "`lucebox rm MODEL` removes a model",
    "/api/push": "lucebox uploads nothing, and `lucebox ls` lists the models that it has",
}


def ollama_routes(startup: Startup, bodies: BodyHandler) -> list[Route]:
    async def get_version(request: Request) -> Response:
        return json_response(version())

    async def get_tags(request: Request) -> Response:
        return json_response(tags(await asyncio.to_thread(listings, await startup.get())))

    async def get_ps(request: Request) -> Response:
        return json_response(running_models(await asyncio.to_thread(listings, await startup.get())))

    def named(path: str, answer: Callable[[Fleet, str], JsonObject]) -> Route:
        endpoint = PostEndpoint(
            startup, bodies, OllamaName, lambda lease: _NameResponder(lease.fleet, answer)
        )
        return Route(path, endpoint, methods=["POST"])

    def leased(path: str, operation: Operation[FieldsT]) -> Route:
        endpoint = PostEndpoint(
            startup, bodies, operation.body_type, lambda lease: _OllamaResponder(lease, operation)
        )
        return Route(path, endpoint, methods=["POST"])

    return [
        Route("/api/version", get_version),
        Route("/api/tags", get_tags),
        Route("/api/ps", get_ps),
        named("/api/show", lambda fleet, name: shown_model(listing_of(fleet, name))),
        named("/api/pull", _pull),
        *(leased(path, operation) for path, operation in OPERATIONS.items()),
        *(_refusal(path, advice) for path, advice in REFUSALS.items()),
    ]


class _OllamaResponder(ModelResponder[FieldsT]):
    """Adds Ollama's keep-alive, and its empty requests that load or unload any kind of model."""

    def __init__(self, lease: Lease, operation: Operation[FieldsT]) -> None:
        super().__init__(lease, operation.kind, self._handle)
        self._operation = operation
        self._receipt = Receipt()
        self._to_unload: ModelHolder | None = None

    def is_ready_for(self, body: FieldsT) -> bool:
        if self._to_unload:
            return True
        if body.is_empty and body.keep_alive == 0:
            self._to_unload = _holder_named(self.lease.fleet, body.model)
            return False
        kind = None if body.is_empty else self.kind
        return self.lease.try_take(body.model, kind, body.keep_alive)

    async def wait(self) -> None:
        if self._to_unload:
            await self.lease.fleet.unload(self._to_unload)
            return
        start_time = time.monotonic()
        await super().wait()
        self._receipt.load_seconds += time.monotonic() - start_time

    def respond(self, body: FieldsT) -> Response:
        self._receipt.model = self._name_for_reply(body.model)
        if not body.is_empty:
            return super().respond(body)
        reason: DoneReason = "unload" if self._to_unload else "load"
        return json_response(self._operation.empty_reply(self._receipt, reason))

    def explain(self, warning: str) -> str:
        return warning if self._to_unload else super().explain(warning)

    def _name_for_reply(self, asked: str) -> str:
        """Ollama repeats the client's spelling. But an unknown name must not hide who answered."""
        return asked if self.lease.is_name_known else self.lease.fleet.default.name

    def _handle(self, engine: Any, body: FieldsT) -> Response:
        return self._operation.handler(engine, body, self._receipt)


class _NameResponder(Responder[OllamaName]):
    """Answers a question about a model without loading it."""

    def __init__(self, fleet: Fleet, answer: Callable[[Fleet, str], JsonObject]) -> None:
        self._fleet = fleet
        self._answer = answer

    def respond(self, body: OllamaName) -> Response:
        return json_response(self._answer(self._fleet, body.model))


def _holder_named(fleet: Fleet, name: str) -> ModelHolder:
    """Here an unknown name does not mean the default, which a typo would then unload."""
    if holder := fleet.find(name):
        return holder
    raise _not_found_error(name, "`lucebox ps` lists the loaded models")


def _pull(fleet: Fleet, name: str) -> Pulled:
    """Programs pull a model to be sure that it is there, so for one that is, this succeeds."""
    if not fleet.find(name):
        raise _not_found_error(name, "a request starts no download, so run `lucebox pull MODEL`")
    return {"status": "success"}


def _not_found_error(name: str, advice: str) -> RequestError:
    """Ollama's clients match on the words "not found"."""
    return RequestError(f"model '{name[:MAX_QUOTED_NAME]}' not found: {advice}", status=404)


def _refusal(path: str, advice: str) -> Route:
    async def refuse(request: Request) -> Response:
        raise RequestError(f"a request cannot change which models there are: {advice}")

    return Route(path, refuse, methods=["POST", "DELETE", "HEAD"], include_in_schema=False)
