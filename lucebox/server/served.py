"""The two kinds of model that the daemon serves, and what each of them can do."""

from enum import StrEnum
from typing import NamedTuple

from lucebox.chat.engine import ChatEngine
from lucebox.errors import RequestError
from lucebox.loader.find import SMALL_MODEL, find_model
from lucebox.models.pooling import is_pooling_model
from lucebox.retrieval.engine import PoolingEngine
from lucebox.settings import Settings

# Each has a `name`, `settings`, `model.context`, `stats`, `is_alive` and `stopped`, and a `close`
# that gives all its memory back.
ServedModel = ChatEngine | PoolingEngine


class Ability(StrEnum):
    COMPLETION = "completion"
    TOOLS = "tools"
    THINKING = "thinking"
    VISION = "vision"
    INFILL = "infill"
    EMBEDDING = "embedding"
    RERANK = "rerank"


class _Kind(NamedTuple):
    description: str
    route: str
    example: str


# A model's first ability is one of these.
KINDS = {
    Ability.COMPLETION: _Kind("a chat model", "/v1/chat/completions", SMALL_MODEL),
    Ability.EMBEDDING: _Kind(
        "an embedding model", "/v1/embeddings", "sentence-transformers/all-MiniLM-L6-v2"
    ),
    Ability.RERANK: _Kind("a reranking model", "/v1/rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}


def load_served(settings: Settings) -> ServedModel:
    if settings.model and is_pooling_model(*find_model(settings)):
        return PoolingEngine.load(settings)
    return ChatEngine.load(settings)


def abilities_of(served: ServedModel) -> list[Ability]:
    if isinstance(served, PoolingEngine):
        return [Ability.RERANK if served.model.pooling_graph.is_reranker else Ability.EMBEDDING]
    prompt_builder = served.prompt_builder
    has = {
        Ability.COMPLETION: True,
        Ability.TOOLS: prompt_builder.has_template and prompt_builder.tool_calls_readable,
        Ability.THINKING: prompt_builder.markers is not None,
        Ability.VISION: served.model.vision is not None,
        Ability.INFILL: served.model.tokenizer.fim_markers is not None,
    }
    return [ability for ability in has if has[ability]]


def as_chat_engine(served: ServedModel) -> ChatEngine:
    if not isinstance(served, ChatEngine):
        raise _wrong_kind_error(served, Ability.COMPLETION)
    return served


def as_pooling_engine(served: ServedModel, ability: Ability) -> PoolingEngine:
    if not isinstance(served, PoolingEngine) or ability not in abilities_of(served):
        raise _wrong_kind_error(served, ability)
    return served


def _wrong_kind_error(served: ServedModel, needed: Ability) -> RequestError:
    own = KINDS[abilities_of(served)[0]]
    other = KINDS[needed]
    return RequestError(
        f"{served.name} is {own.description}, which answers {own.route}. This route needs "
        f"{other.description}: start a server with one, such as "
        f"`lucebox serve {other.example} --port 8081`",
        "model",
        code="model_not_supported",
    )
