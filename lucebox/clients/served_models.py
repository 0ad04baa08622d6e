"""Lists and finds the models of a running server."""

from difflib import get_close_matches
from typing import Literal
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from lucebox.bench.connection import Json, ServerApi, ServerError
from lucebox.console import printable
from lucebox.errors import LuceboxError
from lucebox.inventory.description import Ability
from lucebox.progress import Progress

MAX_SUGGESTIONS = 5
KIND_NAMES: dict[str, str] = {Ability.EMBEDDING: "an embedding", Ability.RERANK: "a reranking"}


class Residence(BaseModel):
    device: str
    memory_bytes: int
    gpu_bytes: int
    requests: int
    expires_at: int | None


class ListedModel(BaseModel):
    """This is an entry of /v1/models. Another server, or a router, may give the id alone."""

    id: str
    abilities: list[str] = [Ability.COMPLETION]
    max_model_len: int | None = None
    default: bool = False
    status: Literal["loaded", "loading", "unloaded"] | None = None
    progress: Progress | None = None
    loaded: Residence | None = None

    @property
    def name(self) -> str:
        return printable(self.id)

    @property
    def can_chat(self) -> bool:
        return not KIND_NAMES.keys() & self.abilities

    @property
    def kind_name(self) -> str:
        return next((KIND_NAMES[each] for each in self.abilities if each in KIND_NAMES), "a chat")


def list_models(server: ServerApi) -> list[ListedModel]:
    with server.translate_errors():
        return [_parsed(entry) for entry in server.get("/v1/models")["data"]]


def _parsed(entry: Json) -> ListedModel:
    try:
        return ListedModel.model_validate(entry)
    except ValidationError:  # Another server may mean something else by one of our keys.
        return ListedModel(id=entry["id"], max_model_len=entry.get("max_model_len"))


def find_model(server: ServerApi, name: str) -> ListedModel | None:
    """Takes any name that a request could give, but an unknown one does not mean the default."""
    models = list_models(server)
    if listed := next((model for model in models if model.id == name), None):
        return listed
    is_lucebox = any(model.status for model in models)
    fits_in_url = bool(name.strip(". "))  # "." and ".." would name another route.
    return get_model(server, name) if is_lucebox and fits_in_url else None


def require_model(server: ServerApi, name: str | None) -> ListedModel:
    """With no name, returns the default model."""
    if name is not None:
        if model := find_model(server, name):
            return model
        raise unknown_model_error(server, name)
    models = list_models(server)
    if not models:
        raise LuceboxError(f"{server.url} lists no model")
    return next((model for model in models if model.default), models[0])


def unknown_model_error(server: ServerApi, name: str) -> LuceboxError:
    return LuceboxError(f"{server.url} has no model {name!r}: {_suggestion(server, name)}")


def _suggestion(server: ServerApi, unknown_name: str) -> str:
    typed = unknown_name.lower()
    names = {model.name.lower(): model.name for model in list_models(server)}
    close = [each for each in names if typed in each] or get_close_matches(typed, names)
    if close:
        return f"did you mean {' or '.join(names[each] for each in close[:MAX_SUGGESTIONS])}?"
    return "`lucebox ls` lists the models, and `lucebox pull` gets more"


def require_chat(server: ServerApi, model: ListedModel) -> None:
    if model.can_chat:
        return
    others = [each.name for each in list_models(server) if each.can_chat]
    remedy = "download a chat model with `lucebox pull`"
    if others:
        remedy = f"choose {' or '.join(others[:MAX_SUGGESTIONS])}"
    raise LuceboxError(f"{model.name} is {model.kind_name} model, which does not chat: {remedy}")


def get_model(server: ServerApi, name: str) -> ListedModel | None:
    """Asks a lucebox, which knows each model by several names."""
    try:
        with server.translate_errors():
            path = f"/v1/models/{quote(name, safe='', errors='replace')}"
            return ListedModel.model_validate(server.get(path, exact="true"))
    except ServerError as error:
        if error.status == httpx.codes.NOT_FOUND:
            return None
        raise
