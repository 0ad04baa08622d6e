"""Connects a client command to the server, and to one of its models."""

import httpx

from lucebox.bench.connection import Connection, ServerApi, ServerError
from lucebox.clients.discovery import choose_server, lasting_server, probe_all
from lucebox.clients.loading import load
from lucebox.clients.served_models import ListedModel, list_models, require_chat
from lucebox.errors import LuceboxError
from lucebox.settings import Settings


def connect(settings: Settings, url: str | None, api_key: str | None) -> ServerApi:
    """If the configured server cannot be reached, the error says how to start it."""
    server = choose_server(settings, url, api_key)
    try:
        _wait_until_ready(server)
    except ServerError as error:
        if error.status or url:
            raise
        raise LuceboxError(f"{error}. Run `lucebox serve` or `lucebox start` first") from None
    return server


def find_running(settings: Settings, api_key: str | None) -> ServerApi | None:
    """Returns a lucebox of the user's once it is ready, or None if there is none."""
    if server := lasting_server(probe_all(settings, None, api_key)):
        _wait_until_ready(server)
    return server


def _wait_until_ready(server: ServerApi) -> None:
    try:
        list_models(server)
    except ServerError as error:
        if error.status != httpx.codes.SERVICE_UNAVAILABLE:
            raise
        server.wait_for_load()


def connect_to_chat_model(server: ServerApi, model: ListedModel) -> Connection:
    """Loads the model, since its context depends on the memory that it then finds."""
    require_chat(server, model)
    load(server, model)
    connection = Connection(server.url, server.api_key, model.id)
    connection.context = connection.context or model.max_model_len
    return connection
