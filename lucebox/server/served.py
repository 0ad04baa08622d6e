"""The two kinds of model that the daemon serves, and the routes that each kind answers."""

from typing import NamedTuple

from lucebox.chat.engine import ChatEngine
from lucebox.errors import RequestError
from lucebox.inventory.description import Ability
from lucebox.loader.find import SMALL_MODEL, find_model
from lucebox.loader.sharing import Sharing
from lucebox.models.pooling import is_pooling_model
from lucebox.retrieval.engine import PoolingEngine
from lucebox.settings import Settings

# Each has a `name`, `settings`, `model.context`, `stats`, `memory_use`, `is_alive` and `stopped`,
# and a `close` that gives all its memory back.
ServedModel = ChatEngine | PoolingEngine

MAX_SUGGESTED_MODELS = 5


class _Kind(NamedTuple):
    description: str
    route: str
    example: str


KINDS = {
    Ability.COMPLETION: _Kind("a chat model", "/v1/chat/completions", SMALL_MODEL),
    Ability.EMBEDDING: _Kind(
        "an embedding model", "/v1/embeddings", "sentence-transformers/all-MiniLM-L6-v2"
    ),
    Ability.RERANK: _Kind("a reranking model", "/v1/rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}


def load_served(settings: Settings, sharing: Sharing | None = None) -> ServedModel:
    if settings.model and is_pooling_model(*find_model(settings)):
        return PoolingEngine.load(settings, sharing)
    return ChatEngine.load(settings, sharing)


def kind_of(served: ServedModel) -> Ability:
    if isinstance(served, ChatEngine):
        return Ability.COMPLETION
    return Ability.RERANK if served.model.pooling_graph.is_reranker else Ability.EMBEDDING


def wrong_kind_error(
    name: str, kind: Ability, needed: Ability, suitable: list[str]
) -> RequestError:
    """`suitable` names the models on the disk that are of the needed kind."""
    own = KINDS[kind]
    other = KINDS[needed]
    remedy = f"download one, as with `lucebox pull {other.example}`, and name it in `model`"
    if suitable:
        remedy = f"set `model` to {' or '.join(suitable[:MAX_SUGGESTED_MODELS])}"
    return RequestError(
        f"{name} is {own.description}, which answers {own.route}. This route needs "
        f"{other.description}: {remedy}",
        "model",
        code="model_not_supported",
    )
