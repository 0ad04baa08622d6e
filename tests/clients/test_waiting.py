"""Tests commands that are started while the daemon is still loading."""

import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lucebox.bench.client import Client
from lucebox.bench.connection import ServerError
from support.loading import stalled_daemon
from support.serving import COMMAND


@contextmanager
def started(server, *args):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *args, "--url", server.url], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_waiting(process, server):
    assert process.stderr.readline() == f"Waiting for {server.url} to load its model\n"
    assert process.stderr.readline().startswith("Downloading owner/tiny")


def test_chat_and_launch_wait_and_say_why(host, monkeypatch):
    host.has("claude", "echo $ANTHROPIC_MODEL")
    with (
        stalled_daemon(host, monkeypatch, "--max-tokens", "3") as server,
        started(server, "chat", "hi") as chat,
        started(server, "launch", "claude") as launch,
    ):
        assert_waiting(chat, server)
        assert_waiting(launch, server)
        server.resume()
        assert launch.wait(60) == 0 and launch.stdout.read() == "tiny\n"
        assert chat.wait(60) == 0 and "tokens/s" in chat.stderr.read()


def test_a_daemon_that_dies_meanwhile_is_reported(host, monkeypatch):
    with (
        stalled_daemon(host, monkeypatch) as server,
        started(server, "chat", "hi") as chat,
        started(server, "smoke") as smoke,
    ):
        assert_waiting(chat, server)
        assert_waiting(smoke, server)
        server.process.kill()
        for process in (chat, smoke):
            assert process.wait(60) == 1
            assert process.stderr.read() == (
                f"lucebox: {server.url} stopped before its model was loaded: see the server's log\n"
            )


@pytest.mark.parametrize(
    "body",
    [b"<h1>Busy</h1>", b"[]", b'{"error": {"message": "Loading model"}}', b'{"status": "loading"}'],
)
def test_the_503_of_another_server_is_not_waited_on(body):
    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Busy) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(ServerError, match="answered 503"):
            Client(f"127.0.0.1:{other.server_port}")
        other.shutdown()
