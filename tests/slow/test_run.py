"""Tests `run` where it downloads or starts a server, a change of model, and finding a daemon."""

import json
import re

import psutil
import pytest

from lucebox.clients.records import live_records
from support import several, tiny
from support.commands import (
    configured_server,
    in_terminal,
    invoke,
    nothing_configured,
    other_server,
    output,
    refusal,
)
from support.hub import serving_hub
from support.loading import stalled_daemon
from support.serving import daemon, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_port(host, monkeypatch):
    with nothing_configured(monkeypatch):
        yield


@pytest.fixture
def hub(host, monkeypatch):
    tiny.write_safetensors(host.folder / "hub/owner/fresh")
    with serving_hub(host.folder / "hub", monkeypatch) as source:
        monkeypatch.setenv("HF_ENDPOINT", source.url)
        yield source


def test_run_goes_from_nothing_to_an_answer(host, hub):
    host.write_config('model_name = "mine"\n')
    with in_terminal("run", "owner/fresh") as run:
        screen = run.type("")
        assert "fresh on http" in screen and "Loading the model" not in screen
        assert "tokens/s" in run.type("hi\n")
        run.type("/bye\n", until="")
        assert run.process.wait(30) == 0
    assert (host.models / "owner/fresh").is_dir() and not live_records()
    assert "owner/lacking" in host.refusal("run", "owner/lacking", "hi", lines=None)


def test_run_downloads_a_model_for_the_running_server(host, hub, monkeypatch):
    with configured_server(host, monkeypatch) as server:
        outcome = invoke("run", "owner/fresh", "hi")
        assert outcome.status == 0 and several.loaded(server) == {"alpha", "fresh"}
        output("run", host.models / "acme/beta", "hi")
        assert "beta" in several.loaded(server)


def test_a_file_that_the_server_cannot_see_is_served_for_the_question(host, monkeypatch):
    with configured_server(host, monkeypatch):
        outcome = invoke("run", tiny.write_gguf(host.folder / "elsewhere.gguf"), "hi")
    assert outcome.status == 0 and "does not offer" in outcome.stderr
    assert "tokens/s" in outcome.stderr and not live_records()


def test_run_says_why_a_model_cannot_be_served(host):
    (host.folder / "broken.gguf").write_bytes(b"GGUF")
    outcome = invoke("run", host.folder / "broken.gguf", "hi")
    assert outcome.status == 1 and "broken.gguf" in outcome.stderr.splitlines()[-1]


def test_run_serves_quietly_and_leaves_nothing_behind_when_killed(tiny_model):
    with in_terminal("run", tiny_model) as run:
        screen = run.type("") + run.type("hi\n")
        assert "tokens/s" in screen and "Listening" not in screen and "POST" not in screen
        assert "A temporary server is running" in output("status")
        assert "Run `lucebox serve`" in refusal("chat", "hi")
        (server,) = psutil.Process(run.process.pid).children()
        run.process.kill()
        wait_until(lambda: not live_records())
    wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)


def test_a_server_on_another_port_is_found_for_as_long_as_it_lives(tiny_model, monkeypatch):
    assert "no server is running" in refusal("ps")
    with other_server({}) as other:
        monkeypatch.setenv("LUCEBOX_PORT", str(other.server_port))
        with daemon(tiny_model, "--api-key", "sesame") as server:
            assert f"running at {server.url}, and needs its key" in output("status")
            assert "--api-key" in refusal("ps")
            monkeypatch.setenv("LUCEBOX_API_KEY", "sesame")
            assert "tiny" in output("ps") and output("chat", "hi")
            server.process.kill()
            server.process.wait()
        assert "another program answers" in refusal("status")
        outcome = invoke("status", "--json")
        assert [each["state"] for each in json.loads(outcome.stdout)["servers"]] == ["foreign"]
    assert outcome.status == 1 and not any(other.keys)


def test_another_model_takes_over_the_conversation(host, caplog, monkeypatch):
    caplog.set_level("INFO")
    with (
        configured_server(host, monkeypatch, "embedder") as server,
        in_terminal("chat", "--model", "alpha") as chat,
    ):
        chat.type("")
        chat.type("word " * 100 + "\n")
        listed = chat.type("/model\n")
        assert "* alpha  (loaded)" in listed and "  beta" in listed and "embedder" not in listed
        assert "did you mean beta?" in chat.type("/model betta\n")
        assert "does not chat" in chat.type("/model embedder\n")
        assert several.loaded(server) == {"alpha", "embedder"}
        assert "goes on with beta" in chat.type("/load beta\n")
        chat.type("hi\n")
        assert "* beta  (loaded)" in chat.type("/model\n")
        chat.type("/bye\n", until="")
        assert chat.process.wait(30) == 0
    first, second = map(int, re.findall(r"chat/completions.* prompt (\d+)", caplog.text))
    assert second > first


def test_status_and_ps_do_not_wait_for_a_load(host, monkeypatch):
    with stalled_daemon(host, monkeypatch) as server:
        assert f"{server.url} is starting. Downloading owner/tiny" in output("status")
        assert "Downloading owner/tiny" in invoke("ps").stderr
