"""Connections over real sockets, around an app that shows what it hears."""

import asyncio
import gc
import inspect
import logging
import select
import socket
import ssl
from contextlib import ExitStack, closing, suppress

import httpx
import pytest
from hypercorn.protocol.h2 import H2Protocol

from lucebox.server.http import connection, http2
from lucebox.server.http import server as http_server
from support.serving import wait_until
from support.sockets import Http2Client, connect, get, post, read_until, serving_app

WINDOW = 65535  # of an HTTP/2 stream
H2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class App:
    """`/pause` reads its body once resumed, `/wait` answers never, and `/refuse` reads nothing."""

    def __init__(self):
        self.running = 0
        self.disconnects = 0
        self.resumed = asyncio.Event()

    async def __call__(self, scope, receive, send):
        self.running += 1
        try:
            await self._respond(scope["path"], receive, send)
        finally:
            self.running -= 1

    async def _respond(self, path, receive, send):
        if path == "/pause":
            await self.resumed.wait()
        size = 0
        has_more = path != "/refuse"
        while has_more or path == "/wait":
            message = await receive()
            if message["type"] == "http.disconnect":
                self.disconnects += 1
                return
            size += len(message["body"])
            has_more = message["more_body"]
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"%d " % size, "more_body": True})
        if path == "/big":
            await send({"type": "http.response.body", "body": bytes(1 << 20), "more_body": True})
        await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b"done"})


@pytest.fixture
def served(caplog):
    """Checks at the end that no error was logged."""
    app = App()
    with serving_app(app) as running:
        running.app = app
        running.resume = lambda: running.loop.call_soon_threadsafe(app.resumed.set)
        yield running
    gc.collect(1)  # A task reports an exception that nobody saw when it is freed.
    records = caplog.get_records("call") + caplog.records
    assert not [record for record in records if record.levelno >= logging.ERROR]


@pytest.fixture
def clients():
    """Gives a function that keeps a client open until the test ends."""
    with ExitStack() as stack:
        yield lambda client: stack.enter_context(closing(client))


@pytest.fixture
def four_connections(monkeypatch):
    monkeypatch.setattr(http_server, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(http_server, "LEAST_IDLE_SECONDS", 0.02)


def tls_hello():
    outgoing = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, False, "localhost")
    with suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return outgoing.read()


def test_hypercorn_still_has_the_methods_that_are_overridden():
    overrides = (
        "stream_send",
        "_handle_events",
        "_create_stream",
        "_close_stream",
        "_window_updated",
    )
    for name in overrides:
        original = inspect.signature(getattr(H2Protocol, name))
        override = inspect.signature(vars(http2.Http2)[name])
        assert list(original.parameters) == list(override.parameters)


@pytest.mark.parametrize(
    "sent",
    [get("/wait"), post("/", b"{", 9), post("/wait", b"{}") + b"\r\n", get("/wait") + get("/")],
    ids=["request", "upload", "stray newline", "pipelined"],
)
def test_the_app_hears_that_its_client_has_left(served, sent):
    with connect(served.url, sent):
        wait_until(lambda: served.app.running)
    wait_until(lambda: served.app.disconnects == 1 and not served.connections)


def test_a_client_that_has_finished_sending_gets_its_response(served):
    with connect(served.url, post("/", bytes(300_000))) as client:
        client.shutdown(socket.SHUT_WR)
        assert b"300000 " in read_until(client)


def fill_buffers(client):
    """Uploads until the server has stopped reading, and returns how much that took."""
    sent = 0
    while select.select([], [client], [], 0.1)[1]:
        sent += client.send(bytes(1 << 16))
    return sent


def test_a_paused_upload_is_held_back_and_then_hears_that_its_client_has_left(served):
    with connect(served.url, post("/pause", b"", 1 << 30)) as client:
        assert fill_buffers(client) < 32 << 20
    served.resume()
    wait_until(lambda: served.app.disconnects == 1 and not served.connections)


def test_a_response_ends_a_connection_whose_upload_was_never_read(served):
    with connect(served.url) as client:
        with suppress(ConnectionError):
            client.sendall(post("/refuse", bytes(4 << 20)))
        wait_until(lambda: not served.connections)


def test_http_1_serves_any_number_of_requests_on_a_connection(served):
    with connect(served.url) as client:
        for _ in range(1010):
            client.sendall(get("/"))
            assert b"connection: close" not in read_until(client, b"done\r\n0\r\n\r\n")


def test_http_2_serves_any_number_of_requests_and_keeps_nothing_of_them(served, clients):
    client = clients(Http2Client(served.url))
    for _ in range(22):
        streams = [client.request("/") for _ in range(50)]
        for _ in range(10):
            client.reset(client.request("/wait"))
        assert {client.response(stream) for stream in streams} == {(200, b"0 done")}
    wait_until(lambda: served.app.disconnects == 220 and not served.app.running)

    (protocol,) = (each._protocol for each in served.connections)
    assert not protocol.streams and not protocol.stream_buffers
    assert len(protocol.priority._streams) == 1  # That is its root.
    assert len(protocol.connection._closed_streams) <= http2.REMEMBERED_STREAMS


def test_a_paused_http_2_upload_holds_up_only_itself(served, clients):
    client = clients(Http2Client(served.url))
    paused = client.request("/pause", b"", end=False)
    for _ in range(WINDOW // 1000):
        client.upload(paused, bytes(1000), end=False)
    waiting = client.request("/wait")
    assert client.response(client.request("/", bytes(1 << 20))) == (200, b"1048576 done")
    assert client.h2.local_flow_control_window(paused) == WINDOW % 1000
    client.reset(waiting)
    wait_until(lambda: served.app.disconnects == 1)

    served.resume()
    client.upload(paused, bytes(35_000), end=True)
    assert client.response(paused) == (200, b"100000 done")


def test_an_early_http_2_response_stops_its_upload_and_spares_the_connection(served, clients):
    client = clients(Http2Client(served.url))
    refused = client.request("/refuse", b"{", end=False)
    select.select([client.socket], [], [])
    wait_until(lambda: not served.app.running)
    client.upload(refused, b"}", end=False)
    assert client.response(client.request("/big"))[1].endswith(b"done")
    assert client.response(refused) == (200, b"0 done") and client.resets[refused] == 0


@pytest.mark.parametrize("ending", ["leaves", "resets", "stalls"])
def test_an_http_2_response_that_is_not_read_ends(served, clients, monkeypatch, ending):
    if ending == "stalls":
        monkeypatch.setattr(http2, "STALL_SECONDS", 0.05)
    client = clients(Http2Client(served.url))
    client.reads_bodies = False
    stream = client.request("/big")
    client.read_until(lambda: len(client.bodies[stream]) == WINDOW)
    if ending == "leaves":
        client.close()
    elif ending == "resets":
        client.reset(stream)
    wait_until(lambda: not served.app.running)


def test_an_upgrade_to_http_2_is_served_and_one_to_a_websocket_is_refused(served):
    upgrade = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: "
    with connect(served.url, upgrade + b"h2c\r\nHTTP2-Settings: AAMAAABk\r\n\r\n") as client:
        assert read_until(client, b"done").startswith(b"HTTP/1.1 101")
    handshake = b"websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a2V5\r\n\r\n"
    with connect(served.url, upgrade + handshake) as client:
        assert read_until(client).startswith(b"HTTP/1.1 403")


@pytest.mark.parametrize(
    "sent",
    [
        tls_hello(),
        b"hello\r\n\r\n",
        get("/" + "a" * 200_000),
        get("/é"),
        b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: -1\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\nHTTP2-Settings: A\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nnot the preface",
        H2_PREFACE + b"\0\0\1\1\4\0\0\0\1\xff",
    ],
    ids=range(9),
)
def test_malformed_input_closes_its_connection_quietly(served, sent):
    with connect(served.url) as client:
        with suppress(ConnectionError):
            client.sendall(sent)
        assert b" 200 " not in read_until(client)
    wait_until(lambda: not served.connections)
    assert httpx.get(served.url).is_success


IDLE_CLIENTS = {
    "silent": b"",
    "half a header": b"GET / HTTP/1.1\r\nHo",
    "stalled upload": post("/", b"{", 9),
    "keep-alive": get("/"),
    "HTTP/2": H2_PREFACE + b"\0\0\0\4\0\0\0\0\0",
}


@pytest.mark.usefixtures("four_connections")
@pytest.mark.parametrize("kind", IDLE_CLIENTS)
def test_idle_connections_make_way_and_busy_ones_stay(served, clients, caplog, kind):
    busy = clients(connect(served.url, get("/pause")))
    uploading = clients(connect(served.url, post("/pause", bytes(100_000), 100_001)))
    wait_until(lambda: served.app.running == 2)
    wait_until(lambda: any(each.is_paused for each in list(served.connections)))
    idle = [clients(connect(served.url, IDLE_CLIENTS[kind])) for _ in range(8)]
    assert b"done" in read_until(clients(connect(served.url, get("/"))), b"done")
    read_until(idle[0])
    assert len(served.connections) <= 4
    assert caplog.text.count("which is the limit") == 1

    uploading.sendall(b"!")
    served.resume()
    assert b"0 " in read_until(busy, b"done") and b"100001 " in read_until(uploading, b"done")


@pytest.mark.usefixtures("four_connections")
def test_paused_uploads_cannot_take_all_connections(served, clients):
    for _ in range(6):
        clients(connect(served.url, post("/pause", bytes(50_000), 1 << 20)))
    assert b"done" in read_until(clients(connect(served.url, get("/"))), b"done")


@pytest.mark.usefixtures("four_connections")
def test_newcomers_wait_while_all_connections_are_busy(served, clients, caplog):
    waiting = [clients(connect(served.url, get("/pause"))) for _ in range(10)]
    wait_until(lambda: "which is the limit" in caplog.text and served.app.running == 4)
    served.resume()
    for client in waiting:
        assert b"done" in read_until(client, b"done")


@pytest.mark.parametrize("kind", [kind for kind in IDLE_CLIENTS if kind != "stalled upload"])
def test_an_idle_connection_is_closed_in_the_end(served, monkeypatch, kind):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.05)
    with connect(served.url, IDLE_CLIENTS[kind]) as client:
        read_until(client)
