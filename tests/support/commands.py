"""Runs `lucebox` in this process, which is quick, or in a terminal."""

import io
import json
import os
import pty
import select
import socket
import subprocess
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple
from unittest.mock import patch

import typer

from lucebox.cli.app import app
from lucebox.cli.output import print_error
from lucebox.errors import LuceboxError
from support import several
from support.serving import COMMAND

TIMEOUT_SECONDS = 300


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


@cache
def root_command():
    return typer.main.get_command(app)


def invoke(*args, piped=b""):
    stdin = io.TextIOWrapper(io.BytesIO(piped))
    with (
        patch("sys.stdin", stdin),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            root_command().main(list(map(str, args)), prog_name="lucebox")
        except SystemExit as ending:
            status = ending.code
        except LuceboxError as error:
            print_error(error)
            status = 1
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


def output(*args, **options):
    outcome = invoke(*args, **options)
    assert outcome.status == 0, outcome
    return outcome.stdout


def refusal(*args, **options):
    outcome = invoke(*args, **options)
    assert outcome.status == 1 and outcome.stderr.count("\n") == 1, outcome
    return outcome.stderr


@contextmanager
def nothing_configured(monkeypatch):
    """The configured port is one that refuses connections. Any server gives short replies."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("LUCEBOX_PORT", str(closed.getsockname()[1]))
        monkeypatch.setenv("LUCEBOX_DEFAULT_MAX_TOKENS", "3")
        monkeypatch.setenv("LUCEBOX_THREADS", "1")
        yield


@contextmanager
def configured_server(host, monkeypatch, default="alpha"):
    short = "[models.{}]\ndefault_max_tokens = 3\n"
    host.write_config("".join(map(short.format, ["alpha", "beta", "gamma"])))
    with several.serving(several.write_models(host.models), default) as server:
        monkeypatch.setenv("LUCEBOX_PORT", server.url.rpartition(":")[2])
        yield server


class _CannedAnswers(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.append(self.headers["authorization"])
        answer = self.server.answers.get(self.path.partition("?")[0])
        self.send_response_only(200 if answer else 404)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@contextmanager
def other_server(answers):
    """Another program, which answers these paths and notes each request's key in `keys`."""
    with HTTPServer(("127.0.0.1", 0), _CannedAnswers) as server:
        server.answers = answers
        server.keys = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Terminal:
    def __init__(self, process, controller):
        self.process = process
        self._controller = controller

    def type(self, keys, until="\n> "):
        """Returns what appears on the screen, up to the next prompt."""
        os.write(self._controller, keys.encode())
        screen = b""
        while until.encode() not in screen:
            assert select.select([self._controller], [], [], TIMEOUT_SECONDS)[0], screen
            screen += os.read(self._controller, 4096)
        return screen.decode()


@contextmanager
def in_terminal(*args):
    controller, terminal = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    process = subprocess.Popen(
        [*COMMAND, *map(str, args)],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        env=environment | {"TERM": "xterm"},
    )
    os.close(terminal)
    try:
        yield Terminal(process, controller)
    finally:
        process.kill()
        process.wait()
        os.close(controller)
