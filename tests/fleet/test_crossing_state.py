"""What the daemon keeps between requests, when the next request goes to another model."""

import base64

import pytest

from support import several, tiny, vision
from support.serving import user
from support.several import bits_of

RESPONSES = "/v1/responses"
IMAGE = base64.b64encode(vision.image_file()).decode()
URL = f"data:image/png;base64,{IMAGE}"
SCREENSHOT = {"type": "computer_screenshot", "image_url": URL}
WITH_IMAGES = {
    "message": {"role": "user", "content": [{"type": "input_image", "image_url": URL}]},
    "screenshot": {"type": "computer_call_output", "call_id": "c", "output": SCREENSHOT},
    "generated": {"type": "image_generation_call", "id": "g", "result": IMAGE},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = several.write_models(tmp_path_factory.mktemp("seeing"), ["alpha", "seer"])
    config, preprocessor = vision.ODD_CONFIG, vision.ODD_PREPROCESSOR
    vision.write_smolvlm(models / "acme/other-seer", config, preprocessor=preprocessor)
    with several.serving(models) as running:
        yield running


def store(server, model, items, previous=None):
    body = {"input": items, "max_output_tokens": 1, "previous_response_id": previous}
    return server.http.post(RESPONSES, json=body | {"model": model}).raise_for_status()


def count(server, model, items):
    body = {"model": model, "input": [*items, *user("And now?")]}
    return server.post(f"{RESPONSES}/input_tokens", **body)["input_tokens"]


def references(server, response):
    path = f"{RESPONSES}/{response.json()['id']}/input_items"
    listed = server.http.get(path, params={"order": "asc"}).json()["data"]
    return [{"type": "item_reference", "id": item["id"]} for item in listed]


@pytest.mark.parametrize("kind", WITH_IMAGES)
def test_a_stored_image_reaches_each_model_as_if_the_client_had_sent_it(server, kind):
    items = [*user("Look."), WITH_IMAGES[kind]]
    seen = store(server, "seer", items)
    for model in ("alpha", "other-seer"):
        assert count(server, model, references(server, seen)) == count(server, model, items)

    unseen = store(server, "alpha", "Go on.", previous=seen.json()["id"])
    assert "replaced by a placeholder" in unseen.headers["lucebox-warning"]
    kept = references(server, unseen)[: len(items)]
    assert count(server, "seer", kept) == count(server, "seer", items)


@pytest.mark.parametrize("kind", WITH_IMAGES)
def test_an_image_that_was_never_read_stays_a_placeholder(server, kind):
    unseen = store(server, "alpha", [*user("Look."), WITH_IMAGES[kind]])
    assert store(server, "seer", "Go on.", previous=unseen.json()["id"]).json()["model"] == "seer"


def test_one_models_tokens_never_reach_another(tmp_path):
    """The twin has the same weights and template, and other ids for the template's tokens."""
    models = several.write_models(tmp_path / "models", ["alpha"])
    tokenizer = tiny.byte_tokenizer(added=tiny.ADDED[::-1])
    tiny.write_safetensors(models / "acme/twin", tokenizer=tokenizer)
    options = {"max_tokens": 8, "temperature": 0, "logprobs": True}

    def go_on(server):
        reply = server.chat(messages=messages, model="twin", **options)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with several.serving(models, kv_cache_dir=tmp_path / "kv") as server:
        question = "Think of the sea. " * 8
        reply = server.chat(question, **options)["choices"][0]["message"]
        messages = [*user(question), reply, *user("And?")]
        found = go_on(server)
    with several.serving(models, "twin", quant="auto") as alone:
        assert found == go_on(alone)


def test_two_models_keep_one_disk_cache_within_its_budget(folder, tmp_path):
    budget = 400_000
    with several.serving(folder, kv_cache_dir=tmp_path, kv_cache_budget=budget) as server:
        for start in range(6):
            for model in ("alpha", "gamma"):
                bits_of(server, model, tiny.PROMPT[start:])
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert budget / 2 < size <= budget
