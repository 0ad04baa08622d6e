"""Describes one operation of the OpenAPI document, from the types of its request and responses."""

from functools import cache
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from lucebox.server.dialects.errors import AnthropicError, OpenAIError
from lucebox.server.dialects.ollama.writer import JSON_LINES
from lucebox.server.introspection.health import Health

REQUEST_REF = "#/components/schemas/{model}"
JSON = "application/json"

Json = dict[str, Any]


def get(
    summary: str,
    response_type: Any,
    media_type: str = JSON,
    error_type: Any = OpenAIError | AnthropicError | Health,
    **fields: object,
) -> Json:
    content = {media_type: {"schema": _schema_of(response_type)}}
    responses = _responses(content, error_type)
    return {"get": {"summary": summary, "responses": responses, **fields}}


def delete(summary: str, response_type: Any, **fields: object) -> Json:
    responses = _responses({JSON: {"schema": _schema_of(response_type)}}, OpenAIError)
    return {"delete": {"summary": summary, "responses": responses, **fields}}


def post(
    summary: str,
    request_type: type[BaseModel],
    response_type: Any,
    error_type: Any,
    event_type: Any = None,
    line_type: Any = None,
) -> Json:
    """A stream is either server-sent events of `event_type`, or lines of JSON of `line_type`."""
    request_schema = {"$ref": REQUEST_REF.format(model=request_type.__name__)}
    content = {JSON: {"schema": _schema_of(response_type)}}
    if event_type:
        content["text/event-stream"] = {"schema": _event_schema(event_type)}
    if line_type:
        content[JSON_LINES] = {"schema": _schema_of(line_type)}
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


def parameter(name: str, location: str) -> Json:
    is_required = location == "path"
    return {"name": name, "in": location, "required": is_required, "schema": {"type": "string"}}


def query_parameters(query_type: type[BaseModel]) -> list[Json]:
    schemas = query_type.model_json_schema()["properties"]
    return [parameter(name, "query") | {"schema": schema} for name, schema in schemas.items()]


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
