"""The real command under Ctrl-C and SIGTERM, at chosen moments. tests/slow sweeps the moment."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from support.serving import daemon, user, wait_until
from support.sockets import Http2Client, connect, get, post, read_until

# This is shorter than SIGTERM's drain, so a daemon that sits that out fails.
EXIT_SECONDS = 25
ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 4000, "logprobs": 20}

SIGNAL_AT_IMPORT = """
import signal, sys
module, number = sys.argv.pop(1), int(sys.argv.pop(1))
signal.signal(signal.SIGINT, signal.default_int_handler)
def signal_at_import(event, arguments):
    if event == "import" and arguments[0] == module:
        signal.raise_signal(number)
sys.addaudithook(signal_at_import)
from lucebox.cli.main import main
main()
"""
WITH_SLOW_STEPS = """
import time
from lucebox.runtime.scheduler import Scheduler
step = Scheduler.step
Scheduler.step = lambda *arguments: time.sleep(0.02) or step(*arguments)
from lucebox.cli.main import main
main()
"""
WITH_FAILING_DEVICE = """
from lucebox.errors import EngineError
from lucebox.runtime.scheduler import Scheduler
def fail(*arguments):
    raise EngineError("the device has failed")
Scheduler._prefill_batch = fail
from lucebox.cli.main import main
main()
"""
WITH_ENDLESS_CLOSING = """
import sys, threading
from lucebox.chat.engine import ChatEngine
ChatEngine.close = lambda self: print("closing", file=sys.stderr) or threading.Event().wait()
from lucebox.cli.main import main
main()
"""


@pytest.mark.parametrize(
    ("command", "module", "number", "status"),
    [
        ("serve", "importlib.metadata", signal.SIGINT, 0),
        ("serve", "typer", signal.SIGTERM, 0),
        ("serve", "lucebox.server.daemon", signal.SIGINT, 0),
        ("check", "typer", signal.SIGINT, 130),
    ],
)
def test_a_signal_during_the_imports_is_quiet(command, module, number, status):
    argv = [sys.executable, "-c", SIGNAL_AT_IMPORT, module, str(int(number)), command]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (status, "")


def is_listening(server):
    try:
        connect(server.url).close()
    except ConnectionError:
        return False
    return True


def test_ctrl_c_cuts_a_drain_short_whatever_the_clients_do(tiny_model, tmp_path):
    command = [sys.executable, "-c", WITH_SLOW_STEPS]
    with (
        daemon(tiny_model, "--kv-cache-dir", tmp_path, command=command) as server,
        ExitStack() as stack,
    ):

        def client(data):
            return stack.enter_context(connect(server.url, data))

        silent = client(b"")
        half_header = client(get("/health")[:-4])
        refused = client(post("/absent", b"{", 99))
        stalled = client(post("/v1/messages", b"{", 99))
        chat = json.dumps({"messages": user("hi"), "max_tokens": 1}).encode()
        in_time = client(post("/v1/chat/completions", chat[:-1], len(chat)))
        whole = client(post("/v1/completions", ENDLESS | {"prompt": "b" * 70}))
        streamed = client(post("/v1/completions", ENDLESS | {"stream": True}))
        http2 = stack.enter_context(closing(Http2Client(server.url)))
        http2.reads_bodies = False
        http2_upload = http2.request("/v1/responses", b"{", end=False)
        unread = http2.request(
            "/v1/completions", json.dumps(ENDLESS | {"stream": True, "n": 16}).encode()
        )
        http2.read_until(lambda: len(http2.bodies[unread]) == 65535)
        http2.h2.increment_flow_control_window(1 << 20)  # The other stream may still be answered.
        http2.flush()
        read_until(streamed, b"data:")

        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(server))
        assert read_until(silent) == read_until(half_header) == b""
        in_time.sendall(chat[-1:])
        assert read_until(in_time).startswith(b"HTTP/1.1 200")

        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(EXIT_SECONDS) == 0
        assert read_until(refused).startswith(b"HTTP/1.1 404")
        refusal = read_until(stalled)
        assert refusal.startswith(b"HTTP/1.1 503") and b"overloaded_error" in refusal
        assert read_until(whole).startswith(b"HTTP/1.1 503")
        assert b"the server is stopping" in read_until(streamed)
        assert http2.response(http2_upload)[0] == 503
        assert "POST /v1/messages 503" in server.log() and "Traceback" not in server.log()
        assert list(tmp_path.glob("*.page"))


def test_during_the_delay_it_serves_but_is_not_ready_and_ctrl_c_is_quick(tiny_model):
    with daemon(tiny_model, "--drain-delay", 3600) as server, connect(server.url) as kept_alive:
        kept_alive.sendall(get("/health"))
        assert b"connection: close" not in read_until(kept_alive, b"}")

        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        live = server.http.get("/health/live")
        assert live.is_success and live.json() == server.get("/health") == {"status": "stopping"}
        assert server.chat(max_tokens=1)["usage"]["completion_tokens"] == 1
        kept_alive.sendall(post("/v1/completions", {"prompt": "a", "max_tokens": 1}))
        last = read_until(kept_alive)
        assert last.startswith(b"HTTP/1.1 200") and b"connection: close" in last
        with closing(Http2Client(server.url)) as http2:
            assert http2.response(http2.request("/v1/models"))[0] == 200

        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(EXIT_SECONDS) == 0
        assert "/health" not in server.log()


def test_the_port_closes_after_the_delay_and_requests_end_after_the_timeout(tiny_model):
    command = [sys.executable, "-c", WITH_SLOW_STEPS]
    with (
        daemon(tiny_model, "--drain-delay", 1, "--drain-timeout", 1, command=command) as server,
        connect(server.url, post("/v1/completions", ENDLESS | {"stream": True})) as streamed,
    ):
        read_until(streamed, b"data:")
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(server))
        assert server.process.wait(EXIT_SECONDS) == 0
        assert b"the server is stopping" in read_until(streamed)


def test_a_failure_of_the_engine_ends_the_daemon_without_a_drain(tiny_model):
    command = [sys.executable, "-c", WITH_FAILING_DEVICE]
    with daemon(tiny_model, "--drain-delay", 3600, command=command) as server:
        server.chat(status=503)
        assert server.process.wait(EXIT_SECONDS) == 1
        assert "the device has failed" in server.log()


def test_a_second_ctrl_c_gives_up_on_closing(tiny_model):
    with daemon(tiny_model, command=[sys.executable, "-c", WITH_ENDLESS_CLOSING]) as server:
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "closing" in server.log())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(EXIT_SECONDS) == 0
        assert server.log().endswith("closing\n")
