"""Derives the OpenAPI document from the classes that parse requests and the types of responses."""

from functools import cache
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from lucebox import __version__
from lucebox.server.dialects.chat_completions import ChatRequest
from lucebox.server.dialects.chat_completions.response import (
    ChatCompletion,
    ChatCompletionChunk,
    ChatUsageChunk,
)
from lucebox.server.dialects.completions import (
    Completion,
    CompletionChunk,
    CompletionRequest,
    CompletionUsageChunk,
)
from lucebox.server.dialects.errors import AnthropicError, OpenAIError
from lucebox.server.dialects.infill import Infill, InfillChunk, InfillRequest, SelectedFields
from lucebox.server.dialects.messages import MessagesRequest
from lucebox.server.dialects.messages.response import (
    FinalMessage,
    MessageStreamEvent,
    MessageTokensCount,
)
from lucebox.server.dialects.pooling import (
    EmbeddingList,
    EmbeddingRequest,
    RankedText,
    Ranking,
    RerankRequest,
)
from lucebox.server.dialects.responses import ResponsesRequest
from lucebox.server.dialects.responses.response import (
    CompactedResponse,
    DeletedResponse,
    InputTokenCount,
    ItemList,
    ResponseObject,
    ResponseStreamEvent,
)
from lucebox.server.dialects.responses.retrieval import PageQuery
from lucebox.server.dialects.tokenization import (
    AppliedTemplate,
    Detokenized,
    DetokenizeRequest,
    TemplateRequest,
    Tokenized,
    TokenizeRequest,
)
from lucebox.server.introspection.health import Health, Hello
from lucebox.server.introspection.loads import Loads
from lucebox.server.introspection.models import CodexCatalogue, ModelEntry, ModelList
from lucebox.server.introspection.pooling import PoolingProps
from lucebox.server.introspection.props_response import Props

REQUEST_REF = "#/components/schemas/{model}"
REQUEST_TYPES = (
    CompletionRequest,
    ChatRequest,
    MessagesRequest,
    ResponsesRequest,
    EmbeddingRequest,
    RerankRequest,
    InfillRequest,
    TokenizeRequest,
    DetokenizeRequest,
    TemplateRequest,
)
JSON = "application/json"
DESCRIPTION = "Each route under /v1 also answers without that prefix."

Json = dict[str, Any]


@cache
def openapi_document() -> Json:
    """Builds the document when it is first asked for, so that start-up does not pay for it."""
    _, request_schemas = models_json_schema(
        [(request_type, "validation") for request_type in REQUEST_TYPES], ref_template=REQUEST_REF
    )
    security_schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "lucebox", "version": __version__, "description": DESCRIPTION},
        "security": [{}, {"bearer": []}, {"key": []}],
        "paths": _paths(),
        "components": {"schemas": request_schemas["$defs"], "securitySchemes": security_schemes},
    }


def _paths() -> Json:
    response_id = _parameter("id", "path")
    return {
        "/": _get("A chat, and the live status", str, "text/html", security=[]),
        "/api/hello": _get("Answers Claude Code's probe", Hello),
        "/health": _get("Readiness: 200 only while requests should come", Health, security=[]),
        "/health/live": _get("Liveness: 200 unless something has failed", Health, security=[]),
        "/v1/loads": _get("How busy the daemon is, for routers", Loads),
        "/metrics": _get("Metrics for Prometheus", str, "text/plain"),
        "/props": _get("The effective settings", Props | PoolingProps),
        "/openapi.json": _get("This document", Json),
        "/v1/models": _get(
            "The model; with client_version, as Codex's catalogue",
            ModelList | CodexCatalogue,
            parameters=[_parameter("client_version", "query")],
        ),
        "/v1/models/{model}": _get(
            "The model, whatever name is asked for",
            ModelEntry,
            parameters=[_parameter("model", "path")],
        ),
        "/v1/completions": _post(
            "OpenAI Completions",
            CompletionRequest,
            Completion,
            OpenAIError,
            event_type=CompletionChunk | CompletionUsageChunk | OpenAIError,
        ),
        "/v1/chat/completions": _post(
            "OpenAI Chat Completions",
            ChatRequest,
            ChatCompletion,
            OpenAIError,
            event_type=ChatCompletionChunk | ChatUsageChunk | OpenAIError,
        ),
        "/v1/messages": _post(
            "Anthropic Messages",
            MessagesRequest,
            FinalMessage,
            AnthropicError,
            event_type=MessageStreamEvent,
        ),
        "/v1/messages/count_tokens": _post(
            "Counts a prompt", MessagesRequest, MessageTokensCount, AnthropicError
        ),
        "/v1/responses": _post(
            "OpenAI Responses",
            ResponsesRequest,
            ResponseObject,
            OpenAIError,
            event_type=ResponseStreamEvent,
        ),
        "/v1/responses/compact": _post(
            "Summarises a history", ResponsesRequest, CompactedResponse, OpenAIError
        ),
        "/v1/responses/input_tokens": _post(
            "Counts a prompt", ResponsesRequest, InputTokenCount, OpenAIError
        ),
        "/v1/responses/{id}": {
            **_get("A stored response", ResponseObject, parameters=[response_id]),
            **_delete("Forgets a stored response", DeletedResponse, parameters=[response_id]),
        },
        "/v1/responses/{id}/input_items": _get(
            "The items that a stored response was made from",
            ItemList,
            parameters=[response_id, *_query_parameters(PageQuery)],
        ),
        "/v1/embeddings": _post("OpenAI Embeddings", EmbeddingRequest, EmbeddingList, OpenAIError),
        "/v1/rerank": _post(
            "Sorts documents by their relevance to a query",
            RerankRequest,
            Ranking | list[RankedText],
            OpenAIError,
        ),
        "/infill": _post(
            "llama.cpp's fill in the middle; with response_fields, only those values",
            InfillRequest,
            Infill | SelectedFields,
            OpenAIError,
            event_type=InfillChunk | Infill | SelectedFields | OpenAIError,
        ),
        "/tokenize": _post(
            "Text or messages to token ids", TokenizeRequest, Tokenized, OpenAIError
        ),
        "/detokenize": _post("Token ids to text", DetokenizeRequest, Detokenized, OpenAIError),
        "/apply-template": _post(
            "The prompt of a Chat request", TemplateRequest, AppliedTemplate, OpenAIError
        ),
    }


def _get(summary: str, response_type: Any, media_type: str = JSON, **fields: object) -> Json:
    content = {media_type: {"schema": _schema_of(response_type)}}
    responses = _responses(content, OpenAIError | AnthropicError | Health)
    return {"get": {"summary": summary, "responses": responses, **fields}}


def _delete(summary: str, response_type: Any, **fields: object) -> Json:
    responses = _responses({JSON: {"schema": _schema_of(response_type)}}, OpenAIError)
    return {"delete": {"summary": summary, "responses": responses, **fields}}


def _post(
    summary: str,
    request_type: type[BaseModel],
    response_type: Any,
    error_type: Any,
    event_type: Any = None,
) -> Json:
    request_schema = {"$ref": REQUEST_REF.format(model=request_type.__name__)}
    content = {JSON: {"schema": _schema_of(response_type)}}
    if event_type:
        content["text/event-stream"] = {"schema": _event_schema(event_type)}
    operation = {
        "summary": summary,
        "requestBody": {"required": True, "content": {JSON: {"schema": request_schema}}},
        "responses": _responses(content, error_type),
    }
    return {"post": operation}


def _responses(content: Json, error_type: Any) -> Json:
    return {
        "200": {
            "description": "Success. For a stream, the schema is that of each event.",
            "content": content,
        },
        "default": {
            "description": "Failure",
            "content": {JSON: {"schema": _schema_of(error_type)}},
        },
    }


def _parameter(name: str, location: str) -> Json:
    is_required = location == "path"
    return {"name": name, "in": location, "required": is_required, "schema": {"type": "string"}}


def _query_parameters(query_type: type[BaseModel]) -> list[Json]:
    schemas = query_type.model_json_schema()["properties"]
    return [_parameter(name, "query") | {"schema": schema} for name, schema in schemas.items()]


def _event_schema(event_type: Any) -> Json:
    """Describes a server-sent event, whose data is JSON held as text."""
    json_text = {
        "type": "string",
        "contentMediaType": JSON,
        "contentSchema": _schema_of(event_type),
    }
    return {
        "type": "object",
        "properties": {"data": {"anyOf": [json_text, {"const": "[DONE]"}]}},
        "required": ["data"],
    }


class _ResponseSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title would only repeat the key.

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        """Always states `required`, which tells an object with fixed keys from a free map."""
        return {"required": [], **super().typed_dict_schema(schema)}


@cache
def _schema_of(response_type: Any) -> Json:
    """Returns a schema that has no references, so that it can be used out of the document."""
    schema = TypeAdapter(response_type).json_schema(
        mode="serialization", ref_template="{model}", schema_generator=_ResponseSchemaGenerator
    )
    definitions = schema.pop("$defs", {})
    inlined: Json = _inline_references(schema, definitions)
    return inlined


def _inline_references(node: Any, definitions: Json) -> Any:
    """Replaces each reference by its definition. No response type contains itself."""
    if isinstance(node, list):
        return [_inline_references(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inline_references(definitions[node["$ref"]], definitions)
    return {key: _inline_references(value, definitions) for key, value in node.items()}
