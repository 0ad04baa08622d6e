"""The server replaces a private class of hypercorn, so these tests hold hypercorn to its shape."""

import inspect

import httpx
import psutil
from hypercorn.asyncio.tcp_server import TCPServer

from lucebox.server.http.connection import PromptlyClosedConnection
from support.serving import wait_until


def test_hypercorn_still_has_the_methods_that_are_overridden():
    overrides = {
        name: method
        for name, method in vars(PromptlyClosedConnection).items()
        if inspect.isfunction(method)
    }
    assert set(overrides) == {"_read_data", "protocol_send"}
    for name, override in overrides.items():
        original = getattr(TCPServer, name)
        assert inspect.iscoroutinefunction(original)
        assert list(inspect.signature(original).parameters) == list(
            inspect.signature(override).parameters
        )


def test_hypercorn_reads_a_connection_through_the_replaced_class(server, monkeypatch):
    read_data = PromptlyClosedConnection._read_data
    ended = []

    async def read_and_record(connection):
        await read_data(connection)
        ended.append(connection)

    monkeypatch.setattr(PromptlyClosedConnection, "_read_data", read_and_record)
    assert httpx.get(f"{server.url}/health").is_success
    assert wait_until(lambda: ended)[0]._client_has_left


def test_a_connection_that_the_client_closed_is_closed_by_the_server(server):
    port = httpx.URL(server.url).port

    def half_closed_sockets():
        return [
            connection
            for connection in psutil.Process().net_connections()
            if connection.laddr.port == port and connection.status == psutil.CONN_CLOSE_WAIT
        ]

    for _ in range(5):
        assert httpx.get(f"{server.url}/health").is_success
    server.get("/health")
    wait_until(lambda: not half_closed_sockets())
