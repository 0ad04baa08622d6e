"""Tests `run` where it downloads a model or starts a server, and `status` during a download."""

import pytest

from lucebox.clients.records import live_records
from support import several, tiny
from support.commands import configured_server, invoke, nothing_configured, output
from support.hub import serving_hub
from support.loading import stalled_daemon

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
    assert "tokens/s" in host.run("run", "owner/fresh", "hi").stderr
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


def test_status_and_ps_do_not_wait_for_a_load(host, monkeypatch):
    with stalled_daemon(host, monkeypatch) as server:
        assert f"{server.url} is starting. Downloading owner/tiny" in output("status")
        assert "Downloading owner/tiny" in invoke("ps").stderr
