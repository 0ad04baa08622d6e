"""Serves /v1/embeddings in OpenAI's form, and /v1/rerank in Jina's, Cohere's and TEI's."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NotRequired, Self

import numpy as np
import orjson
from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictInt,
    field_validator,
    model_validator,
)
from starlette.responses import Response
from typing_extensions import TypedDict

from lucebox.errors import RequestError
from lucebox.models.pooling.head import ACTIVATIONS, Floats, normalized
from lucebox.retrieval.engine import PoolingEngine
from lucebox.retrieval.inputs import Limit, check_request_tokens
from lucebox.retrieval.openai_tokens import ENCODING, decode_openai_tokens, may_be_openai_tokens
from lucebox.runtime.pooling_steps import PoolingInput
from lucebox.server.dialects.fields import MAX_INT32, RequestModel
from lucebox.server.dialects.ids import new_id
from lucebox.server.http.pooling_response import PoolingResponse, count_tokens

MAX_INPUTS = 2048  # This is OpenAI's limit too.
DECODED_WARNING = f"the ids in input were read as OpenAI's ({ENCODING}), and turned back into text"
AMBIGUOUS_WARNING = (
    f"the ids in input were read as this model's own, though they may be OpenAI's ({ENCODING})"
)

Tokens = Annotated[list[Annotated[StrictInt, Field(ge=0, le=MAX_INT32)]], Field(min_length=1)]
BATCH = Field(min_length=1, max_length=MAX_INPUTS)


class PoolingFields(RequestModel):
    model: str | None = None
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    # This is vLLM's way to ask for truncation. With -1, the model's limit applies.
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_direction: Literal["right", "Right"] = "right"

    def limit(self, engine: PoolingEngine, field: str) -> Limit:
        context = engine.model.context
        asked = self.truncate_prompt_tokens
        tokens = context if asked is None or asked == -1 else min(asked, context)
        return Limit(tokens, self.truncate or asked is not None, field)


class EmbeddingRequest(PoolingFields):
    input: str | Annotated[list[str], BATCH] | Tokens | Annotated[list[Tokens], BATCH]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("dimensions", "output_dimension")
    )
    normalize: bool | None = None  # By default, the model's files decide.
    prompt_name: str | None = None
    add_special_tokens: bool = True

    @field_validator("input", mode="before")
    @classmethod
    def _count_first(cls, value: Any) -> Any:
        """The union would report a long list of texts as a bad list of ids."""
        if isinstance(value, list) and len(value) > MAX_INPUTS and not isinstance(value[0], int):
            raise ValueError(f"a request may have at most {MAX_INPUTS} inputs")
        return value

    @property
    def items(self) -> list[Any]:
        """These are all texts, or all lists of ids."""
        if isinstance(self.input, str) or isinstance(self.input[0], int):
            return [self.input]
        return self.input

    def warnings(self) -> Iterator[str]:
        if not self.add_special_tokens and isinstance(self.items[0], str):
            yield "add_special_tokens is ignored: a text always gets the model's special tokens"


class TextDocument(RequestModel):
    text: str


class RerankRequest(PoolingFields):
    query: str
    documents: Annotated[list[str | TextDocument], Field(max_length=MAX_INPUTS)] | None = None
    texts: Annotated[list[str], Field(max_length=MAX_INPUTS)] | None = None  # This is TEI's form.
    top_n: NonNegativeInt = Field(0, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = Field(
        False, validation_alias=AliasChoices("return_documents", "return_text")
    )
    raw_scores: bool | None = None  # By default, the model's files decide.
    instruction: str | None = None
    max_tokens_per_doc: PositiveInt | None = None
    rank_fields: list[str] = ["text"]

    @model_validator(mode="after")
    def _require_one_list(self) -> Self:
        if (self.documents is None) == (self.texts is None):
            raise RequestError("send exactly one of documents and texts", "documents")
        return self

    @property
    def passages(self) -> list[str]:
        documents = self.documents or self.texts or []
        return [each if isinstance(each, str) else each.text for each in documents]

    def warnings(self) -> Iterator[str]:
        if self.max_tokens_per_doc:
            yield "max_tokens_per_doc is ignored: truncate_prompt_tokens limits each pair"
        if self.rank_fields != ["text"]:
            yield "rank_fields is ignored: only a document's text is read"


class PoolingUsage(TypedDict):
    prompt_tokens: NonNegativeInt
    total_tokens: NonNegativeInt


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: NonNegativeInt
    embedding: list[float] | str  # The text is base64 of little-endian float32.


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: PoolingUsage


class Document(TypedDict):
    text: str


class RerankResult(TypedDict):
    index: NonNegativeInt
    relevance_score: float
    document: NotRequired[Document]


class Ranking(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: PoolingUsage


class RankedText(TypedDict):
    """TEI answers with a bare list of these."""

    index: NonNegativeInt
    score: float
    text: NotRequired[str]


def embed(engine: PoolingEngine, body: EmbeddingRequest) -> Response:
    head = engine.model.pooling_graph.head
    check_dimensions(engine, body.dimensions)
    normalizes = body.normalize
    if normalizes is None:
        normalizes = head.normalizes or body.dimensions is not None
    warnings: list[str] = []
    inputs = _embedding_inputs(engine, body, warnings)

    def write(results: Floats) -> bytes:
        vectors = results[:, : body.dimensions]
        data: list[Embedding] = [
            {"object": "embedding", "index": index, "embedding": _encoded(vector, body)}
            for index, vector in enumerate(map(normalized, vectors) if normalizes else vectors)
        ]
        usage = _usage(inputs)
        return orjson.dumps(EmbeddingList(object="list", model=engine.name, data=data, usage=usage))

    return PoolingResponse(engine, inputs, write, warnings)


def check_dimensions(engine: PoolingEngine, dimensions: int | None) -> None:
    width = engine.model.pooling_graph.head.width
    if dimensions and dimensions > width:
        raise RequestError(f"dimensions: this model's vectors have {width}", "dimensions")


def _embedding_inputs(
    engine: PoolingEngine, body: EmbeddingRequest, warnings: list[str]
) -> list[PoolingInput]:
    builder = engine.inputs
    limit = body.limit(engine, "input")
    items = body.items
    if isinstance(items[0], str):
        return builder.for_texts(items, builder.prompt(body.prompt_name), limit)
    own = list(filter(builder.are_own_tokens, items))
    are_surely_own = not all(map(may_be_openai_tokens, own))
    if len(own) == len(items):
        if body.prompt_name:
            raise RequestError("prompt_name needs text, and not token ids", "prompt_name")
        if not are_surely_own:
            warnings.append(AMBIGUOUS_WARNING)
        return builder.for_tokens(items, limit)
    if are_surely_own:
        message = "input: only some of these lists of ids have the model's special tokens around"
        raise RequestError(f"{message} them: send each with them, and without padding", "input")
    check_request_tokens(sum(map(len, items)), "input")
    texts = decode_openai_tokens(items)
    if texts is None:
        raise RequestError(
            "input: these token ids are neither this model's, with the special tokens around "
            f"them, nor OpenAI's ({ENCODING}): send text",
            "input",
        )
    warnings.append(DECODED_WARNING)
    return builder.for_texts(texts, builder.prompt(body.prompt_name), limit)


def _encoded(vector: Floats, body: EmbeddingRequest) -> Any:
    if body.encoding_format == "base64":
        return b64encode(vector.astype("<f4").tobytes()).decode()
    return vector_json(vector)


def vector_json(vector: Floats) -> Any:
    """Each vector is written by itself, since one call for them all would hold the GIL."""
    return orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))


def rerank(engine: PoolingEngine, body: RerankRequest) -> Response:
    passages = body.passages
    limit = body.limit(engine, "documents" if body.texts is None else "texts")
    inputs = engine.inputs.for_pairs(body.query, passages, body.instruction, limit)
    activation = str(engine.model.pooling_graph.score_activation)
    if body.raw_scores is not None:
        activation = "Identity" if body.raw_scores else "Sigmoid"

    def write(results: Floats) -> bytes:
        logits = results.ravel()
        # The logits decide the order, since a sigmoid rounds the best scores to the same 1.
        order = np.argsort(-logits, kind="stable")[: body.top_n or None].tolist()
        scores = {index: float(ACTIVATIONS[activation](logits[index])) for index in order}
        texts = passages if body.return_documents else None
        if body.texts is not None:
            return orjson.dumps(_ranked_texts(scores, texts))
        ranking: Ranking = {
            "id": new_id("rerank-"),
            "model": engine.name,
            "results": _results(scores, texts),
            "usage": _usage(inputs),
        }
        return orjson.dumps(ranking)

    if not inputs:
        return Response(write(np.zeros(0, np.float32)), media_type="application/json")
    return PoolingResponse(engine, inputs, write)


def _results(scores: dict[int, float], texts: list[str] | None) -> list[RerankResult]:
    results = [RerankResult(index=index, relevance_score=scores[index]) for index in scores]
    if texts:
        for result in results:
            result["document"] = {"text": texts[result["index"]]}
    return results


def _ranked_texts(scores: dict[int, float], texts: list[str] | None) -> list[RankedText]:
    results = [RankedText(index=index, score=scores[index]) for index in scores]
    if texts:
        for result in results:
            result["text"] = texts[result["index"]]
    return results


def _usage(inputs: list[PoolingInput]) -> PoolingUsage:
    tokens = count_tokens(inputs)
    return {"prompt_tokens": tokens, "total_tokens": tokens}
