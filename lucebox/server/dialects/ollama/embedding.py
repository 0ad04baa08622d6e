"""Serves /api/embed, and the older /api/embeddings."""

from typing import Annotated

import orjson
from pydantic import Field, NonNegativeInt
from starlette.responses import Response
from typing_extensions import TypedDict

from lucebox.models.pooling.head import Floats, normalized
from lucebox.retrieval.engine import PoolingEngine
from lucebox.retrieval.inputs import Limit
from lucebox.runtime.pooling_steps import PoolingInput
from lucebox.server.dialects.ollama.fields import ModelFields
from lucebox.server.dialects.ollama.receipt import Receipt
from lucebox.server.dialects.ollama.response import DoneReason, Durations
from lucebox.server.dialects.pooling import MAX_INPUTS, check_dimensions, vector_json
from lucebox.server.http.pooling_response import PoolingResponse, count_tokens


class OllamaEmbedRequest(ModelFields):
    input: str | Annotated[list[str], Field(max_length=MAX_INPUTS)] = ""
    truncate: bool = True
    dimensions: NonNegativeInt = 0  # With 0, a vector is whole.

    @property
    def is_empty(self) -> bool:
        return not self.input


class OllamaEmbeddingsRequest(ModelFields):
    prompt: str = ""
    truncate: bool = True

    @property
    def is_empty(self) -> bool:
        return not self.prompt


class Vectors(Durations):
    model: str
    embeddings: list[list[float]]
    prompt_eval_count: NonNegativeInt


class Vector(TypedDict):
    embedding: list[float]


def embed(engine: PoolingEngine, body: OllamaEmbedRequest, receipt: Receipt) -> Response:
    check_dimensions(engine, body.dimensions)
    texts = [body.input] if isinstance(body.input, str) else body.input
    inputs = _inputs(engine, texts, body.truncate, "input")

    def write(results: Floats) -> bytes:
        vectors = results[:, : body.dimensions or None]
        embeddings = [vector_json(normalized(vector)) for vector in vectors]
        return orjson.dumps(_vectors(receipt, embeddings, count_tokens(inputs)))

    return PoolingResponse(engine, inputs, write)


def embeddings(engine: PoolingEngine, body: OllamaEmbeddingsRequest, receipt: Receipt) -> Response:
    """Ollama does not normalise this route's vector, and stored ones must stay comparable."""

    def write(results: Floats) -> bytes:
        return orjson.dumps(Vector(embedding=vector_json(results[0])))

    return PoolingResponse(engine, _inputs(engine, [body.prompt], body.truncate, "prompt"), write)


def empty_embed(receipt: Receipt, reason: DoneReason) -> Vectors:
    return _vectors(receipt, [], tokens=0)


def empty_embeddings(receipt: Receipt, reason: DoneReason) -> Vector:
    return {"embedding": []}


def _inputs(
    engine: PoolingEngine, texts: list[str], truncates: bool, field: str
) -> list[PoolingInput]:
    limit = Limit(engine.model.context, truncates, field)
    return engine.inputs.for_texts(texts, engine.inputs.prompt(None), limit)


def _vectors(receipt: Receipt, embeddings: list[list[float]], tokens: int) -> Vectors:
    return {
        "model": receipt.model,
        "embeddings": embeddings,
        **receipt.durations(),
        "prompt_eval_count": tokens,
    }
