"""Finds or starts a server that has the model which `lucebox run` names."""

from collections.abc import Iterator
from contextlib import contextmanager

from lucebox.bench.connection import ServerApi
from lucebox.clients.connect import connect, find_running
from lucebox.clients.served_models import ListedModel, find_model, require_model
from lucebox.console import console
from lucebox.host.temporary import temporary_server
from lucebox.settings import Settings


@contextmanager
def server_with_model(
    settings: Settings, url: str | None, api_key: str | None
) -> Iterator[tuple[ServerApi, ListedModel]]:
    name = str(settings.model)
    if url:
        named = connect(settings, url, api_key)
        yield named, require_model(named, name)
        return
    if running := find_running(settings, api_key):
        if model := find_model(running, name) or find_model(running, _pull(settings)):
            yield running, model
            return
        console.print(f"{running.url} does not offer {name}, so a temporary server starts")
    with temporary_server(name) as temporary_url:
        temporary = ServerApi(temporary_url, settings.plain("api_key"))
        yield temporary, require_model(temporary, None)


def _pull(settings: Settings) -> str:
    """Downloads the model unless it is here, and returns the name that a server would know."""
    # These imports are slow, and most runs need none of them.
    from lucebox.inventory.tables import with_own_table
    from lucebox.loader import fetch, find

    own = with_own_table(settings, may_ask_hub=True)
    location = find.find_model(own)
    if location.is_remote:
        fetch.fetch(own)
    elif location.path.is_relative_to(settings.models):
        return str(location.path.relative_to(settings.models))
    return str(settings.model)
