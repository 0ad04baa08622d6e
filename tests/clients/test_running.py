"""Tests `ps`, `status`, `stop MODEL` and `run`, and how they find a server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from lucebox.clients.records import live_records
from lucebox.progress import task
from lucebox.server.fleet import loading
from support import several
from support.commands import (
    configured_server,
    in_terminal,
    invoke,
    nothing_configured,
    output,
    refusal,
)
from support.serving import daemon, wait_until


@pytest.fixture(autouse=True)
def _own_port(host, monkeypatch):
    with nothing_configured(monkeypatch):
        yield


@pytest.fixture
def fleet(host, monkeypatch):
    with configured_server(host, monkeypatch) as server:
        yield server


def test_run_loads_a_model_which_ps_lists_and_stop_unloads(fleet):
    expected = fleet.chat("Why not?\n\nTides", model="beta")["choices"][0]["message"]["content"]
    assert output("stop", "beta") == f"Unloaded beta from {fleet.url}\n"
    assert several.loaded(fleet) == {"alpha"}
    assert output("stop", "beta") == "beta is not loaded\n"

    answer = output("run", "acme/beta", "Why", "not?", piped=b"\xef\xbb\xbfTides\r\n")
    assert answer == f"{expected}\n" and several.loaded(fleet) == {"alpha", "beta"}
    heading, alpha, beta = output("ps").splitlines()
    assert heading.split() == ["NAME", "MEMORY", "DEVICE", "CONTEXT", "REQUESTS", "UNLOADS"]
    assert alpha.split()[2:6] == ["GB", "cpu", "4096", "0"] and alpha.endswith("only for room")
    assert beta.startswith("beta ") and " in " in beta
    listed = json.loads(output("ps", "--json"))["models"]
    assert [(each["name"], each["default"]) for each in listed] == [
        ("alpha", True),
        ("beta", False),
    ]
    assert output("status") == f"The server is running at {fleet.url}, with alpha, beta\n"


def test_ps_shows_a_load_and_stop_lets_its_request_end(fleet, monkeypatch):
    resumed = threading.Event()
    load_served = loading.load_served

    def stalled_load(*args):
        with task("reading", "Reading", total=4, done=1):
            resumed.wait()
        return load_served(*args)

    monkeypatch.setattr(loading, "load_served", stalled_load)
    with ThreadPoolExecutor() as clients:
        try:
            reply = clients.submit(fleet.chat, model="beta")
            wait_until(lambda: output("ps").endswith("Reading: 25%\n"))
            assert output("status").endswith("with alpha, beta (loading)\n")
            assert "beta is busy" in output("stop", "beta")
        finally:
            resumed.set()
        assert reply.result()["model"] == "beta"
    wait_until(lambda: several.loaded(fleet) == {"alpha"})


def test_an_unknown_name_never_means_the_default(fleet):
    assert "did you mean alpha?" in refusal("stop", "alpah")
    assert "did you mean alpha?" in refusal("chat", "hi", "--model", "alpah")
    assert "did you mean alpha?" in refusal("run", "alpah", "hi")
    assert "has no model" in refusal("run", "acme/other", "hi", "--url", fleet.url)
    for name in ("", "..", "a b?c#d"):
        assert "has no model" in refusal("stop", name)
    assert "need a MODEL" in refusal("stop", "--url", fleet.url)
    assert several.loaded(fleet) == {"alpha"}
    assert "Unloaded alpha" in output("stop", "acme/alpha")
    output("chat", "hi", "--model", "gamma")
    assert several.loaded(fleet) == {"gamma"}
    assert "/props: alpha," in output("smoke")


def test_run_prints_an_embedding(fleet):
    expected = fleet.post("/v1/embeddings", model="embedder", input="a lamp")["data"][0]
    assert json.loads(output("run", "embedder", "a lamp")) == expected["embedding"]
    assert "reranker is a reranking model" in refusal("run", "reranker", "a lamp")


def test_launch_tells_the_agent_of_the_named_model(fleet):
    printed = output("launch", "opencode", "--model", "acme/seer", "--print")
    assert '"model": "lucebox/seer"' in printed and '"attachment": true' in printed
    assert "--model" not in printed
    outcome = invoke("launch", "codex", "exec", "--model", "gpt-5", "-chi", "go", "--print")
    assert outcome.stdout.endswith(" exec --model gpt-5 -chi go\n")
    assert "--model goes to codex" in outcome.stderr
    printed = output("launch", "claude", "--print", "--", "--model", "beta", "-h")
    assert "ANTHROPIC_MODEL=alpha" in printed and printed.endswith("claude --model beta -h\n")
    assert "did you mean beta?" in refusal("launch", "--model", "betta", "claude", "--print")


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
    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.append(self.headers["authorization"])
            self.send_response_only(404)
            self.end_headers()

    keys = []
    assert "no server is running" in refusal("ps")
    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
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
        other.shutdown()
    assert outcome.status == 1 and not any(keys)


def test_an_installed_service_decides_the_exit_status(fleet, host):
    unit = host.folder / "my config/systemd/user/lucebox.service"
    unit.parent.mkdir(parents=True)
    unit.touch()
    host.has("systemctl", "[[ $* != *status* ]] || exit 3")
    assert invoke("status")[:2] == (3, f"The server is running at {fleet.url}, with alpha\n")
    assert json.loads(output("status", "--json"))["servers"][0]["models"] == ["alpha"]
    host.write_config("not toml")
    assert invoke("status").status == 3
