"""Clients that stop wherever a test wants them to, and a server around any ASGI app."""

import asyncio
import json
import socket
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import h2.connection
import h2.events

from lucebox.server.daemon import listen
from lucebox.server.http.server import HttpServer

TIMEOUT_SECONDS = 30  # Only a test that fails waits this long.


def connect(url, data=b""):
    client = socket.create_connection(("127.0.0.1", urlsplit(url).port), TIMEOUT_SECONDS)
    client.sendall(data)
    return client


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


def post(path, body, length=None):
    """With a greater `length`, the upload is unfinished."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}"
    return f"{head}\r\n\r\n".encode() + data


def read_until(client, ending=None):
    """Without an ending, this reads until the server closes the connection."""
    data = b""
    with suppress(ConnectionResetError):
        while (not ending or ending not in data) and (piece := client.recv(1 << 16)):
            data += piece
    return data


class Http2Client:
    def __init__(self, url):
        self.socket = connect(url)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.reads_bodies = True
        self.statuses = {}
        self.bodies = defaultdict(bytes)
        self.ended = set()
        self.resets = {}
        self.flush()

    def request(self, path, body=None, *, end=True):
        stream = self.h2.get_next_available_stream_id()
        method = "GET" if body is None else "POST"
        headers = {":method": method, ":path": path, ":scheme": "http", ":authority": "localhost"}
        self.h2.send_headers(stream, headers.items(), end_stream=end and body is None)
        if body is not None:
            self.upload(stream, body, end=end)
        self.flush()
        return stream

    def upload(self, stream, body, *, end):
        while body:
            self.read_until(lambda: self.h2.local_flow_control_window(stream))
            size = min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size)
            self.h2.send_data(stream, body[:size])
            body = body[size:]
        if end:
            self.h2.end_stream(stream)
        self.flush()

    def reset(self, stream):
        self.h2.reset_stream(stream)
        self.flush()

    def response(self, stream):
        self.read_until(lambda: stream in self.ended)
        return self.statuses[stream], self.bodies[stream]

    def read_until(self, condition):
        while not condition():
            self.flush()
            data = self.socket.recv(1 << 16)
            assert data, "the server closed the connection"
            for event in self.h2.receive_data(data):
                self._note(event)

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def close(self):
        self.socket.close()

    def _note(self, event):
        if isinstance(event, h2.events.ResponseReceived):
            self.statuses[event.stream_id] = int(dict(event.headers)[b":status"])
        elif isinstance(event, h2.events.DataReceived):
            self.bodies[event.stream_id] += event.data
            if self.reads_bodies:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, h2.events.StreamEnded):
            self.ended.add(event.stream_id)
        elif isinstance(event, h2.events.StreamReset):
            self.resets[event.stream_id] = event.error_code


@contextmanager
def serving_app(app):
    listener = listen("127.0.0.1", 0)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def call(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(TIMEOUT_SECONDS)

    async def start():
        return HttpServer(app, listener)

    async def stop():
        await server.close()
        server.drop_connections()
        await server.wait_closed()

    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = call(start())
    try:
        yield SimpleNamespace(url=url, connections=server._connections, loop=loop)
    finally:
        try:
            call(stop())
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
