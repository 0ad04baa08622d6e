"""The OpenAPI document. Requests are described by the classes that parse them; responses here."""

from functools import cache

from pydantic.json_schema import models_json_schema

from lucebox import __version__
from lucebox.server.dialects.chat_completions import ChatRequest
from lucebox.server.dialects.completions import CompletionRequest
from lucebox.server.dialects.fields import Body
from lucebox.server.dialects.messages import MessagesRequest
from lucebox.server.dialects.responses import ResponsesRequest
from lucebox.server.dialects.writer import Json
from lucebox.server.introspection import response_schemas as out

REFERENCE = "#/components/schemas/{model}"
REQUESTS = (CompletionRequest, ChatRequest, MessagesRequest, ResponsesRequest)


def _responses(content: dict[str, Json], error: Json) -> Json:
    return {
        "200": {
            "description": "Success. For a stream, the schema is that of each event.",
            "content": {kind: {"schema": schema} for kind, schema in content.items()},
        },
        "default": {"description": "Failure", "content": {"application/json": {"schema": error}}},
    }


def _event(data: Json) -> Json:
    """A server-sent event holds its JSON as text."""
    encoded = out.STRING | {"contentMediaType": "application/json", "contentSchema": data}
    return out.record(data=out.any_of(encoded, {"const": "[DONE]"}))


def _get(summary: str, schema: Json, kind: str = "application/json", **more: object) -> Json:
    return {
        "get": {"summary": summary, "responses": _responses({kind: schema}, out.ANY_ERROR), **more}
    }


def _post(summary: str, body: type[Body], whole: Json, event: Json | None, error: Json) -> Json:
    request = {"application/json": {"schema": {"$ref": REFERENCE.format(model=body.__name__)}}}
    content = {"application/json": whole} | ({"text/event-stream": _event(event)} if event else {})
    operation = {"requestBody": {"required": True, "content": request}}
    return {"post": {"summary": summary, **operation, "responses": _responses(content, error)}}


def _parameter(name: str, place: str) -> list[Json]:
    return [{"name": name, "in": place, "required": place == "path", "schema": out.STRING}]


@cache
def openapi_document() -> Json:
    _, requests = models_json_schema([(r, "validation") for r in REQUESTS], ref_template=REFERENCE)
    openai, anthropic = out.OPENAI_ERROR, out.ANTHROPIC_ERROR
    paths = {
        "/": _get("A chat, and the live status", out.STRING, "text/html", security=[]),
        "/api/hello": _get("Answers Claude Code's probe", out.record(message=out.STRING)),
        "/health": _get("Whether the engine runs, or how far the load is", out.HEALTH, security=[]),
        "/metrics": _get("Metrics for Prometheus", out.STRING, "text/plain"),
        "/props": _get("The effective settings", out.PROPS),
        "/openapi.json": _get("This document", out.OBJECT),
        "/v1/models": _get(
            "The model; with client_version, as Codex's catalogue",
            out.any_of(out.MODEL_LIST, out.CODEX_CATALOGUE),
            parameters=_parameter("client_version", "query"),
        ),
        "/v1/models/{model}": _get(
            "The model, whatever name is asked for",
            out.MODEL,
            parameters=_parameter("model", "path"),
        ),
        "/v1/completions": _post(
            "OpenAI Completions", CompletionRequest, out.COMPLETION, out.COMPLETION_CHUNK, openai
        ),
        "/v1/chat/completions": _post(
            "OpenAI Chat Completions", ChatRequest, out.CHAT, out.CHAT_CHUNK, openai
        ),
        "/v1/messages": _post(
            "Anthropic Messages", MessagesRequest, out.MESSAGE, out.MESSAGE_EVENT, anthropic
        ),
        "/v1/messages/count_tokens": _post(
            "Counts a prompt", MessagesRequest, out.record(input_tokens=out.COUNT), None, anthropic
        ),
        "/v1/responses": _post(
            "OpenAI Responses", ResponsesRequest, out.RESPONSE, out.RESPONSE_EVENT, openai
        ),
    }
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "lucebox", "version": __version__},
        "security": [{}, {"bearer": []}, {"key": []}],
        "paths": paths,
        "components": {"schemas": requests["$defs"], "securitySchemes": schemes},
    }
