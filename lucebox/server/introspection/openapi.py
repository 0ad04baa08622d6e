"""Derives the OpenAPI document from the classes that parse requests and the types of responses."""

from functools import cache

from pydantic.json_schema import models_json_schema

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
from lucebox.server.dialects.errors import AnthropicError, OllamaError, OpenAIError
from lucebox.server.dialects.infill import Infill, InfillChunk, InfillRequest, SelectedFields
from lucebox.server.dialects.messages import MessagesRequest
from lucebox.server.dialects.messages.response import (
    FinalMessage,
    MessageStreamEvent,
    MessageTokensCount,
)
from lucebox.server.dialects.ollama.chat_request import OllamaChatRequest
from lucebox.server.dialects.ollama.embedding import (
    OllamaEmbeddingsRequest,
    OllamaEmbedRequest,
    Vector,
    Vectors,
)
from lucebox.server.dialects.ollama.fields import OllamaName
from lucebox.server.dialects.ollama.generate_request import OllamaGenerateRequest
from lucebox.server.dialects.ollama.response import ChatLine, GenerateLine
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
from lucebox.server.introspection.ollama import Pulled, RunningModels, ShownModel, Tags, Version
from lucebox.server.introspection.openapi_operations import (
    REQUEST_REF,
    Json,
    delete,
    get,
    parameter,
    post,
    query_parameters,
)
from lucebox.server.introspection.pooling import PoolingProps
from lucebox.server.introspection.props_response import Props
from lucebox.server.page.markdown import MarkdownRequest, ParsedMarkdown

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
    MarkdownRequest,
    OllamaChatRequest,
    OllamaGenerateRequest,
    OllamaEmbedRequest,
    OllamaEmbeddingsRequest,
    OllamaName,
)
DESCRIPTION = "Each route under /v1 also answers without that prefix."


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
        "paths": _paths() | _ollama_paths(),
        "components": {"schemas": request_schemas["$defs"], "securitySchemes": security_schemes},
    }


def _paths() -> Json:
    response_id = parameter("id", "path")
    return {
        "/": get("A chat, and the live status", str, "text/html", security=[]),
        "/page/markdown": post(
            "Parses a reply for the page at /", MarkdownRequest, ParsedMarkdown, OpenAIError
        ),
        "/api/hello": get("Answers Claude Code's probe", Hello),
        "/health": get("Readiness: 200 only while requests should come", Health, security=[]),
        "/health/live": get("Liveness: 200 unless something has failed", Health, security=[]),
        "/v1/loads": get("How busy the daemon is, for routers", Loads),
        "/metrics": get("Metrics for Prometheus", str, "text/plain"),
        "/props": get(
            "A model's effective settings; it is loaded for this, unless autoload is false",
            Props | PoolingProps,
            parameters=[parameter("model", "query"), parameter("autoload", "query")],
        ),
        "/openapi.json": get("This document", Json),
        "/v1/models": get(
            "The models; with client_version, as Codex's catalogue",
            ModelList | CodexCatalogue,
            parameters=[parameter("client_version", "query")],
        ),
        "/v1/models/{model}": get(
            "One model; an unknown name means the default, or a 404 if exact is true",
            ModelEntry,
            parameters=[parameter("model", "path"), parameter("exact", "query")],
        ),
        "/v1/completions": post(
            "OpenAI Completions",
            CompletionRequest,
            Completion,
            OpenAIError,
            event_type=CompletionChunk | CompletionUsageChunk | OpenAIError,
        ),
        "/v1/chat/completions": post(
            "OpenAI Chat Completions",
            ChatRequest,
            ChatCompletion,
            OpenAIError,
            event_type=ChatCompletionChunk | ChatUsageChunk | OpenAIError,
        ),
        "/v1/messages": post(
            "Anthropic Messages",
            MessagesRequest,
            FinalMessage,
            AnthropicError,
            event_type=MessageStreamEvent,
        ),
        "/v1/messages/count_tokens": post(
            "Counts a prompt", MessagesRequest, MessageTokensCount, AnthropicError
        ),
        "/v1/responses": post(
            "OpenAI Responses",
            ResponsesRequest,
            ResponseObject,
            OpenAIError,
            event_type=ResponseStreamEvent,
        ),
        "/v1/responses/compact": post(
            "Summarises a history", ResponsesRequest, CompactedResponse, OpenAIError
        ),
        "/v1/responses/input_tokens": post(
            "Counts a prompt", ResponsesRequest, InputTokenCount, OpenAIError
        ),
        "/v1/responses/{id}": {
            **get("A stored response", ResponseObject, parameters=[response_id]),
            **delete("Forgets a stored response", DeletedResponse, parameters=[response_id]),
        },
        "/v1/responses/{id}/input_items": get(
            "The items that a stored response was made from",
            ItemList,
            parameters=[response_id, *query_parameters(PageQuery)],
        ),
        "/v1/embeddings": post("OpenAI Embeddings", EmbeddingRequest, EmbeddingList, OpenAIError),
        "/v1/rerank": post(
            "Sorts documents by their relevance to a query",
            RerankRequest,
            Ranking | list[RankedText],
            OpenAIError,
        ),
        "/infill": post(
            "llama.cpp's fill in the middle; with response_fields, only those values",
            InfillRequest,
            Infill | SelectedFields,
            OpenAIError,
            event_type=InfillChunk | Infill | SelectedFields | OpenAIError,
        ),
        "/tokenize": post("Text or messages to token ids", TokenizeRequest, Tokenized, OpenAIError),
        "/detokenize": post("Token ids to text", DetokenizeRequest, Detokenized, OpenAIError),
        "/apply-template": post(
            "The prompt of a Chat request", TemplateRequest, AppliedTemplate, OpenAIError
        ),
    }


def _ollama_paths() -> Json:
    return {
        "/api/version": get(
            "The release of Ollama whose API this is", Version, error_type=OllamaError
        ),
        "/api/tags": get("The models, in Ollama's form", Tags, error_type=OllamaError),
        "/api/ps": get("The loaded models", RunningModels, error_type=OllamaError),
        "/api/show": post("Describes a model", OllamaName, ShownModel, OllamaError),
        "/api/pull": post(
            "Succeeds if the model is here, and downloads nothing", OllamaName, Pulled, OllamaError
        ),
        "/api/chat": post(
            "Ollama's chat; without messages, it loads or unloads",
            OllamaChatRequest,
            ChatLine,
            OllamaError,
            line_type=ChatLine | OllamaError,
        ),
        "/api/generate": post(
            "Ollama's generate; without a prompt, it loads or unloads",
            OllamaGenerateRequest,
            GenerateLine,
            OllamaError,
            line_type=GenerateLine | OllamaError,
        ),
        "/api/embed": post("Ollama's embeddings", OllamaEmbedRequest, Vectors, OllamaError),
        "/api/embeddings": post(
            "Ollama's older route, for one vector", OllamaEmbeddingsRequest, Vector, OllamaError
        ),
    }
