"""A write that is killed, or finds the disk full, leaves a state that starts and answers the same.

A limit on file size stops the write at a chosen byte: with an error, or with a signal that
ends the process there and then, as SIGKILL would.
"""

import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from support import tiny
from support.hub import hub
from support.serving import COMMAND, daemon, wait_until

pytestmark = pytest.mark.slow

LIMITED = """
import resource, signal, sys
from lucebox.cli.main import main
sys.dont_write_bytecode = True
size, fate = int(sys.argv.pop(1)), sys.argv.pop(1)
if fate == "killed":
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
main()
"""
STATUS = {"killed": -signal.SIGXFSZ, "full": 1}
fates = pytest.mark.parametrize("fate", STATUS)


def limited(size, fate):
    return [sys.executable, "-c", LIMITED, str(size), fate]


def answer(server):
    return server.post("/v1/completions", prompt=tiny.PROMPT, max_tokens=5, logprobs=1)["choices"]


@pytest.fixture(scope="module")
def wanted(tiny_model):
    with daemon(tiny_model) as server:
        return answer(server)


@fates
def test_a_config_write(host, fate):
    host.write_config("[server]\nport = 1234\n")
    host.run("config", "set", "port", "7", command=limited(10, fate), status=STATUS[fate])
    host.run("config", "set", "threads", "1")
    assert host.config.read_text().startswith("[server]\nport = 1234\n")
    assert list(host.config.parent.iterdir()) == [host.config]


@fates
def test_a_download(host, fate, tmp_path, monkeypatch, wanted):
    tiny.write_safetensors(tmp_path / "hub/owner/tiny")
    with hub(tmp_path / "hub") as source:
        monkeypatch.setenv("HF_ENDPOINT", source.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        words = "download-models", "owner/tiny"
        host.run(*words, command=limited(100_000, fate), status=STATUS[fate])
        with daemon("owner/tiny") as server:
            assert answer(server) == wanted
        assert source.downloads[-1] == ("model.safetensors", 100_000)


def test_a_conversion_that_is_killed(host, tiny_model, wanted):
    host.run(
        "serve", tiny_model, "--port", 0, command=limited(30_000, "killed"), status=STATUS["killed"]
    )
    with daemon(tiny_model) as server:
        assert answer(server) == wanted
    assert [path.suffix for path in host.config.parent.glob("cache/*/*")] == [".safetensors"]


def test_a_cache_write_that_is_killed(tmp_path, tiny_model, wanted):
    words = tiny_model, "--kv-cache-dir", tmp_path
    with daemon(*words, command=limited(10_000, "killed")) as server:
        with suppress(httpx.TransportError):
            answer(server)
        assert server.process.wait(30) == STATUS["killed"]
    assert [path.stat().st_size for path in tmp_path.glob("*.page")] == [10_000]
    with daemon(*words) as server:
        assert answer(server) == wanted


def test_it_serves_with_no_room_for_its_caches(host, tmp_path, tiny_model, wanted):
    words = tiny_model, "--kv-cache-dir", tmp_path / "kv"
    with daemon(*words, command=limited(10_000, "full")) as server:
        assert answer(server) == wanted
        wait_until(lambda: "cannot write to the KV cache" in server.log())
        assert answer(server) == wanted and "every start will quantise again" in server.log()


def test_it_serves_with_no_room_for_its_log(host, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_healthy():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/props").is_success

    with Path("/dev/full").open("w") as full:
        process = subprocess.Popen([*COMMAND, "serve", tiny_model, f"--port={port}"], stderr=full)
    try:
        wait_until(is_healthy)
        assert is_healthy()
    finally:
        process.kill()
        process.wait()
