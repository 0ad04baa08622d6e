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

LIMITED_MAIN = """
import resource, signal, sys
from lucebox.cli.main import main
sys.dont_write_bytecode = True
size = int(sys.argv.pop(1))
failure = sys.argv.pop(1)
if failure == "killed":
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
main()
"""
EXIT_STATUS = {"killed": -signal.SIGXFSZ, "full": 1}
each_failure = pytest.mark.parametrize("failure", EXIT_STATUS)


def with_file_limit(size, failure):
    """Returns a lucebox command whose writes fail once a file has `size` bytes."""
    return [sys.executable, "-c", LIMITED_MAIN, str(size), failure]


def answer(server):
    return server.post("/v1/completions", prompt=tiny.PROMPT, max_tokens=5, logprobs=1)["choices"]


@pytest.fixture(scope="module")
def expected(tiny_model):
    with daemon(tiny_model) as server:
        return answer(server)


@each_failure
def test_a_failed_config_write_keeps_the_old_file(host, failure):
    host.write_config("[server]\nport = 1234\n")
    host.run(
        "config",
        "set",
        "port",
        "7",
        command=with_file_limit(10, failure),
        status=EXIT_STATUS[failure],
    )
    host.run("config", "set", "threads", "1")
    assert host.config.read_text().startswith("[server]\nport = 1234\n")
    assert list(host.config.parent.iterdir()) == [host.config]


@each_failure
def test_a_failed_download_is_resumed(host, failure, tmp_path, monkeypatch, expected):
    tiny.write_safetensors(tmp_path / "hub/owner/tiny")
    with hub(tmp_path / "hub") as source:
        monkeypatch.setenv("HF_ENDPOINT", source.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        args = ["download-models", "owner/tiny"]
        host.run(*args, command=with_file_limit(100_000, failure), status=EXIT_STATUS[failure])
        with daemon("owner/tiny") as server:
            assert answer(server) == expected
        assert source.downloads[-1] == ("model.safetensors", 100_000)


def test_a_killed_conversion_leaves_no_partial_file(host, tiny_model, expected):
    host.run(
        "serve",
        tiny_model,
        "--port",
        0,
        command=with_file_limit(30_000, "killed"),
        status=EXIT_STATUS["killed"],
    )
    with daemon(tiny_model) as server:
        assert answer(server) == expected
    assert [path.suffix for path in host.config.parent.glob("cache/*/*")] == [".safetensors"]


def test_a_killed_cache_write_is_only_a_miss(tmp_path, tiny_model, expected):
    args = [tiny_model, "--kv-cache-dir", tmp_path]
    with daemon(*args, command=with_file_limit(10_000, "killed")) as server:
        with suppress(httpx.TransportError):
            answer(server)
        assert server.process.wait(30) == EXIT_STATUS["killed"]
    assert [path.stat().st_size for path in tmp_path.glob("*.page")] == [10_000]
    with daemon(*args) as server:
        assert answer(server) == expected


def test_the_daemon_serves_with_no_room_for_its_caches(host, tmp_path, tiny_model, expected):
    args = [tiny_model, "--kv-cache-dir", tmp_path / "kv"]
    with daemon(*args, command=with_file_limit(10_000, "full")) as server:
        assert answer(server) == expected
        wait_until(lambda: "cannot write to the KV cache" in server.log())
        assert answer(server) == expected
        assert "every start will quantise again" in server.log()


def test_the_daemon_serves_with_no_room_for_its_log(host, tiny_model):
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
