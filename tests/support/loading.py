"""The real command, caught in the middle of its download."""

import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import httpx

from support import tiny
from support.hub import hub
from support.serving import COMMAND, Server, wait_until

SENT_BYTES = 30_000  # of the weights, before the hub stalls


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def progress_of(server):
    with suppress(httpx.ConnectError):
        return server.get("/health").get("progress", {})
    return {}


@contextmanager
def stalled_daemon(host, monkeypatch, *arguments, key="none", refusals=()):
    """Yields a server whose download waits for `server.resume()`, or for `server.spoil()`."""
    tiny.write_safetensors(host.folder / "hub/owner/tiny")
    resumed = threading.Event()
    spoilt = threading.Event()

    def send(out, body):
        out.write(body[:SENT_BYTES])
        if rest := body[SENT_BYTES:]:
            resumed.wait()
            out.write(bytes(len(rest)) if spoilt.is_set() else rest)

    def spoil():
        spoilt.set()
        resumed.set()

    log = host.folder / "daemon.log"
    port = free_port()
    with hub(host.folder / "hub") as source, log.open("w") as stderr:
        source.send = send
        source.refusals["file"] += refusals
        monkeypatch.setenv("HF_ENDPOINT", source.url)
        monkeypatch.setenv("HF_HOME", str(host.folder / "hf"))
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        argv = [*COMMAND, "serve", "owner/tiny", "--port", str(port), *arguments]
        server = Server(f"http://127.0.0.1:{port}", key)
        server.process = subprocess.Popen(argv, stderr=stderr)
        server.log = log.read_text
        server.resume = resumed.set
        server.spoil = spoil

        def has_stalled():
            assert server.process.poll() is None, server.log()
            progress = progress_of(server)
            return (
                progress.get("stage") == "rate_limited" or (progress.get("done") or 0) >= SENT_BYTES
            )

        try:
            wait_until(has_stalled, 120)
            yield server
        finally:
            server.process.kill()
            server.process.wait()
            resumed.set()
