"""Connects a client command to the server."""

from lucebox.bench.connection import Connection, ServerError, server_address
from lucebox.errors import LuceboxError
from lucebox.settings import Settings


def connect(settings: Settings, url: str | None, api_key: str | None) -> Connection:
    """If the configured server cannot be reached, the error says how to start it."""
    address = server_address(settings, url, api_key)
    try:
        connection = Connection(address.url, address.api_key)
    except ServerError as error:
        if error.status or url:
            raise
        raise LuceboxError(f"{error}. Run `lucebox serve` or `lucebox start` first") from None
    connection.require_chat()
    return connection
