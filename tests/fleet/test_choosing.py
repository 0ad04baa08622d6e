"""A request's `model` chooses among the downloaded models, on every route."""

import gc
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lucebox.errors import EngineError
from lucebox.loader import conversion
from lucebox.server import daemon
from lucebox.settings import load_settings
from support import several, tiny
from support.retrieving import refusal, scores_of, vectors_of
from support.serving import CHAT, user, wait_until
from support.several import bits_of, loaded, unload

CHATTING = {"messages": user("hi"), "max_tokens": 1}
RESPONDING = {"input": "hi", "max_output_tokens": 1}
ROUTES = {
    "/v1/completions": ("beta", {"prompt": "hi", "max_tokens": 1}),
    CHAT: ("beta", CHATTING),
    "/v1/messages": ("beta", CHATTING),
    "/v1/messages/count_tokens": ("beta", CHATTING),
    "/v1/responses": ("beta", RESPONDING),
    "/v1/responses/compact": ("beta", RESPONDING),
    "/v1/responses/input_tokens": ("beta", RESPONDING),
    "/infill": ("beta", {"input_prefix": "a", "input_suffix": "b"}),
    "/tokenize": ("beta", {"content": "hi"}),
    "/detokenize": ("beta", {"tokens": [104]}),
    "/apply-template": ("beta", CHATTING),
    "/v1/embeddings": ("embedder", {"input": "hi"}),
    "/v1/rerank": ("reranker", {"query": "a", "documents": ["b"]}),
}
BEYOND_A_TINY_MODEL = ("/infill", "/v1/responses/compact")


@pytest.fixture(scope="module")
def server(folder):
    with several.serving(folder) as running:
        yield running


def test_every_route_goes_to_the_model_that_it_names(server):
    for path, (name, body) in ROUTES.items():
        holder = server.fleet.find(name)
        before = holder.last_used, server.fleet.default.last_used
        response = server.http.post(path, json=body | {"model": name})
        assert response.is_success or path in BEYOND_A_TINY_MODEL, response.text
        assert response.json().get("model", name) == name
        several.wait_until_idle(server)
        assert holder.last_used > before[0] and server.fleet.default.last_used == before[1]


def test_side_by_side_each_gives_the_bits_that_it_gives_alone(server, folder):
    asks = {
        "beta": lambda on: bits_of(on, "beta"),
        "embedder": lambda on: vectors_of(on, ["a tide"], model="embedder").tolist(),
        "reranker": lambda on: scores_of(on, "a", ["b"], model="reranker").tolist(),
    }
    for name, ask in asks.items():
        with several.serving(folder, name, on_demand=False, quant="auto") as alone:
            assert ask(server) == ask(alone)
    assert loaded(server) >= {"alpha", *asks}
    assert bits_of(server, "gpt-5") == bits_of(server, "alpha") != bits_of(server, "beta")


def test_a_refused_request_and_a_poll_load_nothing(server, caplog):
    assert "set `model` to embedder" in refusal(server, "/v1/embeddings", model="gamma", input="a")
    server.post(CHAT, 400, model="gamma", messages=7)
    before = server.fleet.default.last_used
    with caplog.at_level(logging.INFO, "lucebox"):
        for path in ("/v1/models", "/v1/models/gamma", "/metrics", "/health", "/props"):
            assert server.http.get(path).is_success
        error = server.get("/props", model="gamma", autoload="false")["error"]
    assert error["code"] == "model_not_loaded" and "GET /v1/models" not in caplog.text
    assert "gamma" not in loaded(server) and server.fleet.default.last_used == before


def test_a_client_may_ask_whether_a_name_is_known(server):
    assert server.http.get("/v1/models/typo").json()["id"] == "alpha"
    assert server.http.get("/v1/models/typo?exact=true").status_code == 404
    assert server.http.get("/v1/models/acme/beta?exact=true").json()["id"] == "beta"


def test_counters_outlast_their_model(server):
    def counters():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {
            str(sample[:2]): sample.value
            for family in families
            if family.type == "counter"
            for sample in family.samples
        }

    bits_of(server, "beta")
    several.wait_until_idle(server)
    before = counters()
    unload(server, "beta")
    after = counters()
    assert "beta" not in loaded(server)
    assert before and all(after[name] >= value for name, value in before.items())


def test_a_crashed_engine_fails_only_its_own_request(server):
    def fail(*_):
        raise EngineError("the device has failed")

    wanted = bits_of(server, "beta")
    crashing = server.fleet.find("beta").model
    crashing.instance.scheduler._prefill_batch = fail
    assert server.http.post(CHAT, json=CHATTING | {"model": "beta"}).is_server_error
    assert crashing.stopped.exception(60)
    assert server.get("/health") == {"status": "ok"} and bits_of(server, "beta") == wanted


def test_a_damaged_model_fails_alone_and_loads_once_it_is_mended(tmp_path):
    tokenizer = several.write_models(tmp_path, ["alpha", "beta"]) / "acme/beta/tokenizer.json"
    sound = tokenizer.read_text()
    with several.serving(tmp_path, max_models=1) as server:
        default = server.fleet.default.model
        tokenizer.write_text(sound[:100])
        error = server.chat(status=400, model="beta")["error"]
        assert error["code"] == "model_load_failed" and "tokenizer" in error["message"]
        assert server.fleet.default.model is default
        tokenizer.write_text(sound)
        wanted = bits_of(server, "beta")
        assert loaded(server) == {"beta"}

        shutil.rmtree(tokenizer.parent)
        for name in ("beta", "Beta:latest"):
            assert bits_of(server, name) == wanted, "what is listed as loaded is served"


def test_a_loaded_model_keeps_the_name_that_its_replies_carry(tmp_path):
    several.write_models(tmp_path, ["alpha"])
    path = tiny.write_gguf(tmp_path / "delta.gguf")
    with several.serving(tmp_path) as server:
        name = server.chat(model="delta", max_tokens=1)["model"]
        path.write_bytes(b"")
        assert name != "delta" and server.chat(model=name, max_tokens=1)["model"] == name


def test_the_default_stays_first_in_the_list_without_its_files(tmp_path):
    several.write_models(tmp_path, ["alpha", "beta"])
    with several.serving(tmp_path, "beta") as server:
        shutil.rmtree(tmp_path / "acme/beta")
        assert list(several.statuses(server).items()) == [("beta", "loaded"), ("alpha", "unloaded")]
        assert server.chat(model="gpt-5", max_tokens=1)["model"] == "beta"


@pytest.mark.parametrize("step", ["is_cached", "through_cache"])
@pytest.mark.parametrize("harm", [Path.unlink, partial(os.truncate, length=9000)])
def test_files_that_go_during_a_load_fail_only_that_load(tmp_path, monkeypatch, step, harm):
    several.write_models(tmp_path, ["alpha", "beta"])
    original = getattr(conversion, step)

    def harm_first(*arguments):
        harm(tmp_path / "acme/beta/model.safetensors")
        return original(*arguments)

    with several.serving(tmp_path, cache_dir=tmp_path / "cache", max_models=1) as server:
        default = server.fleet.default.model
        monkeypatch.setattr(conversion, step, harm_first)
        error = server.chat(status=400, model="beta")["error"]
        assert error["code"] == "model_load_failed" and "model.safetensors" in error["message"]
        assert server.fleet.default.model is default


def test_a_model_that_changes_its_kind_while_a_request_waits_is_refused(tmp_path, gate):
    several.write_models(tmp_path, ["alpha", "beta", "embedder"])
    with several.serving(tmp_path) as server, ThreadPoolExecutor(1) as client:
        reply = client.submit(server.chat, status=400, model="beta")
        wait_until(lambda: server.fleet.find("beta").waiters)
        shutil.rmtree(tmp_path / "acme/beta")
        (tmp_path / "acme/embedder").rename(tmp_path / "acme/beta")
        gate.set()
        assert reply.result()["error"]["code"] == "model_not_supported"


def test_in_the_image_a_tables_model_gets_the_volumes_drafter(host, monkeypatch):
    monkeypatch.setenv("LUCEBOX_IN_IMAGE", "1")
    monkeypatch.setattr(gc, "freeze", lambda: None)
    (host.models / "draft").mkdir(parents=True)
    for name in ("a.gguf", "draft/d.gguf"):
        tiny.write_gguf(host.models / name)
    host.write_config(several.tables(["quick"], model="a.gguf"))
    settings, served = daemon._load(load_settings(model="quick", threads=1))
    served.close()
    assert (served.name, settings.draft) == ("quick", "d.gguf")
