"""SIGTERM and Ctrl-C, while a model other than the default is coming or going."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from support import several
from support.serving import CHAT, daemon, user, wait_until

pytestmark = pytest.mark.slow

EXIT_SECONDS = 25  # This is shorter than the drain, so a daemon that sits that out fails.
# The named function of the daemon waits until a file exists, and notices a cancelled load.
HELD = """
import pathlib, sys, time
from lucebox.loader.instance import ModelInstance
from lucebox.progress import task
from lucebox.runtime.scheduler import Scheduler
from lucebox.server.fleet import loading, room
owner, name = {
    "loading": (loading, "load_served"),
    "converting": (room, "convert"),
    "waiting": (Scheduler, "_prefill_batch"),
    "unloading": (ModelInstance, "close"),
}[sys.argv.pop(1)]
opened = pathlib.Path(sys.argv.pop(1))
function = getattr(owner, name)
def held(*arguments):
    print("held", file=sys.stderr)
    with task("held", "Held", quiet=True) as advance:
        while not opened.exists():
            advance(0)
            time.sleep(0.01)
    return function(*arguments)
setattr(owner, name, held)
from lucebox.cli.main import main
main()
"""


def is_stopping(server):
    with suppress(httpx.TransportError):
        return server.http.get("/health").status_code == 503
    return True


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
@pytest.mark.parametrize("state", ["loading", "converting", "waiting", "unloading"])
def test_sigterm_serves_the_waiting_request_and_ctrl_c_refuses_it(host, state, number):
    def ask(model):
        body = {"model": model, "messages": user("Tell of the sea. " * 8), "max_tokens": 1}
        return server.http.post(CHAT, json=body).status_code

    several.write_models(host.models, ["alpha", "beta"])
    opened = host.folder / "opened"
    command = [sys.executable, "-c", HELD, state, opened]
    flags = "--max-models", 1, "--kv-cache-dir", host.folder / "kv"
    with daemon("alpha", *flags, command=command) as server, ThreadPoolExecutor(2) as clients:
        first = clients.submit(ask, "alpha")
        if state == "waiting":
            wait_until(lambda: "held" in server.log())
        else:
            assert first.result() == 200
        second = clients.submit(ask, "beta")
        wait_until(lambda: "held" in server.log() and several.statuses(server)["beta"] == "loading")

        server.process.send_signal(number)
        wait_until(lambda: is_stopping(server))
        opened.touch()
        assert second.result() == (200 if number == signal.SIGTERM else 503)
        assert server.process.wait(EXIT_SECONDS) == 0
        assert "Traceback" not in server.log() and "never retrieved" not in server.log()
        if state != "waiting":
            assert list(host.folder.glob("kv/*.page"))


def test_a_default_with_no_keep_alive_is_announced_and_served(host):
    several.write_models(host.models, ["alpha"])
    with daemon("alpha", "--keep-alive", 0) as server:
        wait_until(lambda: not several.loaded(server))
        assert server.get("/health") == {"status": "ok"}
        assert server.chat(max_tokens=1)["model"] == "alpha"
