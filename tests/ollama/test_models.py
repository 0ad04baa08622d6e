"""Listing, loading and unloading through Ollama's own client."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

import ollama
import pytest

from support import several
from support.serving import scripted, user, wait_until

NAMES = ["alpha", "beta", "embedder", "gamma", "reranker", "seer"]


@pytest.fixture(autouse=True)
def _only_the_default(fleet):
    for model in fleet.ollama.ps().models[1:]:
        fleet.ollama.generate(model.model, keep_alive=0)
    fleet.ollama.generate("alpha")


def running(fleet):
    return {model.model: model for model in fleet.ollama.ps().models}


def test_listing_and_showing_load_nothing(fleet):
    models = fleet.ollama.list().models
    assert sorted(model.model for model in models) == NAMES
    for model in models:
        shown = fleet.ollama.show(model.model)
        assert shown.details == model.details and shown.modified_at == model.modified_at
        assert model.size > 0 and re.fullmatch("[0-9a-f]{64}", model.digest)
    assert fleet.ollama.show("embedder").capabilities == ["embedding"]
    assert several.loaded(fleet) == {"alpha"} == set(running(fleet))
    for path in ("/api/tags", "/api/ps"):
        assert fleet.get(path)["models"][0]["name"] == "alpha"


def test_what_editors_read_before_they_chat(fleet):
    assert tuple(map(int, fleet.get("/api/version")["version"].split("."))) >= (0, 6, 4)
    assert fleet.http.head("/").status_code == 200
    context = fleet.get("/v1/models")["data"][0]["context_length"]
    shown = fleet.post("/api/show", name="alpha")
    facts = shown["model_info"]
    assert facts[f"{facts['general.architecture']}.context_length"] == context
    assert facts["general.basename"] == "alpha"
    assert shown["parameters"].split() == ["num_ctx", str(context)]
    assert shown["capabilities"] == ["completion", "tools", "thinking"]
    assert ".Suffix" not in shown["template"]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"model": "", "name": "beta"}, "beta"),
        ({"model": "beta", "name": ""}, "beta"),
        ({"model": None, "name": "beta"}, "beta"),
        ({"model": "llama3:8b"}, "alpha"),
    ],
)
def test_the_ways_to_name_a_model_to_show(fleet, body, name):
    assert fleet.post("/api/show", **body)["model_info"]["general.basename"] == name


@pytest.mark.parametrize(
    ("method", "name"), [("generate", "beta"), ("chat", "embedder"), ("generate", "reranker")]
)
def test_an_empty_request_loads_and_unloads_any_kind(fleet, method, name):
    ask = getattr(fleet.ollama, method)
    (loaded,) = ask(name, stream=True)
    assert (loaded.model, loaded.done, loaded.done_reason) == (name, True, "load")
    assert loaded.total_duration >= loaded.load_duration > 1
    assert ask(name).load_duration == 1
    model = running(fleet)[name]
    assert model.size > 0 == model.size_vram and model.context_length > 0
    assert ask(name, keep_alive=0).done_reason == "unload"
    assert several.loaded(fleet) == {"alpha"}


def test_unloading_loads_nothing_and_spares_the_default(fleet, monkeypatch):
    monkeypatch.setattr(fleet.fleet, "enqueue", None)  # A load would now be a 500.
    assert fleet.post("/api/generate", model="gamma", keep_alive="0s")["done_reason"] == "unload"
    for name in ("gama", ""):
        error = fleet.post("/api/generate", 404, model=name, keep_alive=0)["error"]
        assert error.startswith(f"model '{name}' not found")
    assert several.loaded(fleet) == {"alpha"}


def test_the_default_is_unloaded_by_name_and_comes_back(fleet):
    fleet.ollama.generate("alpha", keep_alive=0)
    assert not running(fleet)
    reply = fleet.ollama.generate("any name", "hi", options={"num_predict": 1})
    assert reply.load_duration > 1 and list(running(fleet)) == ["alpha"]


def test_a_reply_repeats_only_a_name_that_is_known(fleet):
    assert fleet.ollama.generate("Beta:latest").model == "Beta:latest"
    assert fleet.ollama.generate("llama3").model == "alpha"


@pytest.mark.parametrize(("keep_alive", "hours"), [("2h", 2), (36000, 10), ("36000s", 10)])
def test_keep_alive_shows_in_ps(fleet, keep_alive, hours):
    before = datetime.now(UTC) - timedelta(seconds=1)
    fleet.ollama.chat("alpha", user("hi"), keep_alive=keep_alive, options={"num_predict": 1})
    asked_at = running(fleet)["alpha"].expires_at - timedelta(hours=hours)
    assert before <= asked_at <= datetime.now(UTC) + timedelta(seconds=1)


@pytest.mark.parametrize("keep_alive", [-1, "-1s", "-1m", 1e300])
def test_a_negative_or_endless_keep_alive_is_for_ever(fleet, keep_alive):
    fleet.ollama.generate("alpha", keep_alive="1h")
    fleet.ollama.generate("alpha", keep_alive=keep_alive)
    assert running(fleet)["alpha"].expires_at.year == 2300


def test_with_no_keep_alive_a_model_answers_and_then_leaves(fleet):
    assert fleet.ollama.embed("embedder", "tide", keep_alive=0).embeddings
    wait_until(lambda: several.loaded(fleet) == {"alpha"})


def test_a_pull_succeeds_only_for_a_model_that_is_here(fleet):
    assert [step.status for step in fleet.ollama.pull("beta", stream=True)] == ["success"]
    with pytest.raises(ollama.ResponseError, match=r"not found.*lucebox pull") as refusal:
        fleet.ollama.pull("llama3")
    assert refusal.value.status_code == 404 and several.loaded(fleet) == {"alpha"}


def test_changes_to_the_models_are_refused_with_what_to_do(fleet, tmp_path):
    (tmp_path / "blob").write_bytes(bytes(1 << 20))
    client = fleet.ollama
    for change, advice in [
        (lambda: client.delete("beta"), "lucebox rm"),
        (lambda: client.copy("beta", "delta"), r"\[models.NAME\]"),
        (lambda: client.create("delta", from_="beta"), "lucebox pull"),
        (lambda: client.create_blob(tmp_path / "blob"), "lucebox serve"),
        (lambda: client.push("beta"), "uploads nothing"),
    ]:
        with pytest.raises(ollama.ResponseError, match=advice):
            change()
    assert len(client.list().models) == len(NAMES)


def test_the_async_client(fleet):
    async def use():
        async with ollama.AsyncClient(fleet.url) as client:
            short = {"options": {"num_predict": 3, "temperature": 0, "ignore_eos": True}}
            lines = [x async for x in await client.chat("beta", user("hi"), stream=True, **short)]
            whole, vectors, vector = await asyncio.gather(
                client.generate("beta", "hi", **short),
                client.embed("embedder", ["a", "b"]),
                client.embeddings("embedder", "a"),
            )
            assert "".join(line.message.content for line in lines) == whole.response
            assert len(vectors.embeddings[1]) == len(vector.embedding) > 0
            assert len((await client.list()).models) == len(NAMES)
            assert len((await client.ps()).models) == 3
            assert "completion" in (await client.show("beta")).capabilities
            assert (await client.pull("beta")).status == "success"

    asyncio.run(use())


def test_every_refusal_under_api_is_a_text(tiny_model):
    with scripted(tiny_model, api_key="secret") as server:
        key = {"authorization": "Bearer secret"}
        for method, path, headers, status in [
            ("GET", "/api/tags", {}, 401),
            ("GET", "/api/tags", key | {"origin": "https://example.com"}, 403),
            ("GET", "/api/nothing", key, 404),
            ("GET", "/api/chat", key, 405),
            ("POST", "/api/chat", key, 400),
        ]:
            response = server.http.request(method, path, headers=headers)
            assert response.status_code == status
            assert [type(value) for value in response.json().values()] == [str]
        assert server.http.get("/api/hello").json()["error"]["code"] == "invalid_api_key"
        assert ollama.Client(server.url, headers=key).list().models
