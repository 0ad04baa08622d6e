"""Tests `ps`, `status`, `stop MODEL` and `run`, and how they find a server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lucebox.clients import records
from lucebox.host.temporary import under_own_name
from lucebox.progress import task
from lucebox.server.fleet import loading
from lucebox.settings import load_settings
from support import several
from support.commands import (
    configured_server,
    invoke,
    nothing_configured,
    other_server,
    output,
    refusal,
)
from support.serving import wait_until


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
    assert alpha.split()[2:6] == ["MB", "cpu", "4096", "0"] and alpha.endswith("only for room")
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
    output("chat", "hi", "there", "--model", "gamma")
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
    assert output("launch", "claude", "--print", "-h").endswith("claude -h\n")
    assert "did you mean beta?" in refusal("launch", "--model", "betta", "claude", "--print")


def test_a_record_leads_to_a_server_only_on_its_own_network(monkeypatch):
    monkeypatch.setenv("LUCEBOX_API_KEY", "sesame")
    answers = {"/health/live": {"status": "ok"}, "/v1/models": {"data": []}}
    with other_server(answers) as other:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(records, "_this_network", lambda: "another machine")
            records.write_record("127.0.0.1", other.server_port, is_temporary=False)
        for command in (["ps"], ["chat", "hi"], ["smoke"]):
            assert "`lucebox serve`" in refusal(*command)
        assert not other.keys

        output("ps", "--url", f"127.0.0.1:{other.server_port}")
        assert not any(other.keys)

        records.write_record("127.0.0.1", other.server_port, is_temporary=False)
        output("ps")
        assert other.keys[-1] == "Bearer sesame"


def test_stop_does_not_call_a_model_unloaded_if_a_server_would_not_say(fleet):
    with other_server({"/health/live": {"status": "ok"}}) as other:
        records.write_record("127.0.0.1", other.server_port, is_temporary=False)
        assert f":{other.server_port}/v1/models answered 404" in refusal("stop", "beta")
        assert "Unloaded alpha" in output("stop", "alpha")


def test_another_servers_list_may_use_our_keys_in_its_own_way():
    entry = {"id": "theirs", "loaded": True, "status": {"value": "up"}, "max_model_len": 50_000}
    with other_server({"/v1/models": {"data": [entry]}}) as other:
        printed = output("launch", "claude", "--print", "--url", f"127.0.0.1:{other.server_port}")
    assert "ANTHROPIC_MODEL=theirs" in printed and "CONTEXT_TOKENS=50000" in printed


@pytest.mark.parametrize(
    ("model", "name"),
    [("acme/beta", None), ("acme/alpha", "mine"), ("alpha", "mine"), ("mine", "mine")],
)
def test_only_the_configured_model_has_the_configured_name_in_a_temporary_server(host, model, name):
    several.write_models(host.models, ["alpha", "beta"])
    host.write_config('model = "acme/alpha"\nmodel_name = "mine"\n')
    assert under_own_name(load_settings(model=model)).model_name == name


def test_an_installed_service_decides_the_exit_status(fleet, host):
    unit = host.folder / "my config/systemd/user/lucebox.service"
    unit.parent.mkdir(parents=True)
    unit.touch()
    host.has("systemctl", "[[ $* != *status* ]] || exit 3")
    assert invoke("status")[:2] == (3, f"The server is running at {fleet.url}, with alpha\n")
    assert json.loads(output("status", "--json"))["servers"][0]["models"] == ["alpha"]
    host.write_config("not toml")
    assert invoke("status").status == 3
