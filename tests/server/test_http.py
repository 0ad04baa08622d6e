"""These tests cover what all routes share: access, bad input, keep-alives and disconnects."""

import json
import random
import socket

import httpx
import jsonschema
import openapi_spec_validator
import pytest

from lucebox.runtime import engine_thread
from lucebox.server.http import body as request_body
from lucebox.server.http import streaming
from support.serving import check, scripted, user, wait_until
from support.vendors import CONVERSATION, TOOLS

CHAT = "/v1/chat/completions"
DIALECTS = [CHAT, "/v1/messages", "/v1/responses", "/v1/completions"]
BODY = {"messages": user("hi"), "input": "hi", "prompt": "hi"}


def test_the_openapi_document_is_valid_and_names_every_route(server):
    document = server.get("/openapi.json")
    props = server.get("/props")
    openapi_spec_validator.validate(document)
    described = [
        f"{method.upper()} {path}" for path, item in document["paths"].items() for method in item
    ]
    assert sorted(described) == sorted(props["api"]["endpoints"])


def test_props_and_health_of_a_model_without_a_card(server):
    props = server.get("/props")
    assert props["budget_envelope"]["model_card_source"] == "hard-fallback"
    assert props["model_card"] is None
    assert props["capabilities"] == {
        "reasoning_supported": True,
        "speculative_supported": True,
        "tools_supported": True,
    }
    assert server.get("/health") == {"status": "ok"}


@pytest.mark.parametrize("change", [{"role": "user"}, {"content": 1}, {"undeclared": ""}])
def test_the_document_refuses_a_chunk_that_its_types_do_not_allow(server, change):
    server.model.says("a")
    response = server.http.post(CHAT, json=BODY | {"stream": True})
    chunk = server.stream(CHAT, **BODY)[0]
    chunk["choices"][0]["delta"] |= change
    with pytest.raises(jsonschema.ValidationError):
        check(CHAT, "post", response, [chunk])


def test_the_model_list_in_each_form(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.context_length, model.max_model_len) == ("tiny", 4096, 4096)
    assert [model.display_name for model in server.anthropic.models.list()] == ["tiny"]
    assert (
        server.openai.models.retrieve("owner/any").id == server.get("/v1/models")["data"][0]["id"]
    )
    (entry,) = server.get("/v1/models", client_version="1.0")["models"]
    assert [level["effort"] for level in entry["supported_reasoning_levels"]] == [
        "low",
        "medium",
        "high",
        "xhigh",
    ]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"text": 5}]}]}, "messages.0.content.0.text"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "much"}, "top_p"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n": 1000}, "n"),
        ({"stop": [1]}, "stop.0"),
        ({"logit_bias": {"300": 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"tools": [{"function": {}}]}, "tools.0.function.name"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
    ],
)
def test_a_bad_field_is_named(server, change, param):
    error = server.chat(status=400, **change)["error"]
    assert error["param"] == param and param in error["message"]


@pytest.mark.parametrize("path", DIALECTS)
@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b"[" * 100000]
)
def test_a_body_that_is_not_a_json_object_is_refused(server, path, data):
    assert server.http.post(path, content=data).status_code == 400


def test_random_damage_never_gives_a_5xx(server):
    rng = random.Random(0)
    junk = [
        None,
        True,
        -1,
        2**70,
        1e308,
        "",
        "\0",
        [],
        [[]],
        {},
        {"type": 7},
        ["a"],
        {"$ref": "#"},
        "object",
    ]
    tool = TOOLS[0] | TOOLS[0]["function"] | {"input_schema": TOOLS[0]["function"]["parameters"]}
    valid_body = {
        "messages": CONVERSATION[1:4],
        "input": CONVERSATION[:4],
        "prompt": [1, 2],
        "tools": [tool],
        "max_tokens": 20,
        "seed": 1,
        "top_k": 3,
        "stop": ["x"],
        "logit_bias": {"1": 1},
        "thinking": {"type": "enabled", "budget_tokens": 4},
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": {"type": "array", "items": {}}},
        },
    }

    def damaged(value):
        if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
            return rng.choice(junk)
        copy = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = damaged(value[key])
        return copy

    server.model.says('<tool_call>\n{"name": "tide", "arguments": {"port": 1}}')
    statuses = {
        server.http.post(rng.choice(DIALECTS), json=damaged(valid_body)).status_code
        for _ in range(500)
    }
    assert statuses == {200, 400}


def test_half_a_surrogate_pair_and_a_32_mb_body_are_accepted(server, monkeypatch):
    body = json.dumps({"messages": user("a\ud83c"), "padding": "x" * (32 << 20)})
    assert server.http.post(CHAT, content=body).status_code == 200
    assert "a\ufffd" in server.model.prompt
    monkeypatch.setattr(request_body, "MAX_BODY_BYTES", 100)
    assert (
        server.post("/v1/messages", status=413, padding="x" * 100)["error"]["type"]
        == "request_too_large"
    )


def test_unknown_routes_and_methods(server):
    assert "/v1/moderations" in server.http.post("/v1/moderations").json()["error"]["message"]
    assert server.http.get("/v1/messages").json()["type"] == "error"
    assert server.http.get(CHAT).status_code == 405


def test_each_route_also_answers_without_v1(server):
    server.model.says("ok")
    stored = server.post("/v1/responses", input="hi")["id"]
    for endpoint in server.get("/props")["api"]["endpoints"]:
        method, path = endpoint.format(id=stored, model="a/b").split()
        if path.startswith("/v1/") and method != "DELETE":
            for body in (BODY, {"temperature": -1}):
                usual = server.http.request(method, path, json=body)
                short = server.http.request(method, path.removeprefix("/v1"), json=body)
                assert short.status_code == usual.status_code, endpoint
                assert short.json().keys() == usual.json().keys(), endpoint
    assert server.http.delete(f"/responses/{stored}").json()["deleted"]


def test_a_full_queue_asks_to_retry(server, monkeypatch):
    monkeypatch.setattr(engine_thread, "MAX_REQUESTS", 0)
    for stream in (False, True):
        response = server.http.post("/v1/messages", json=BODY | {"stream": stream})
        assert (response.status_code, response.headers["retry-after"]) == (503, "5")
        assert response.json()["error"]["type"] == "overloaded_error"


@pytest.mark.parametrize(
    ("path", "keep_alive"),
    [
        (CHAT, ": keep-alive"),
        ("/v1/messages", "event: ping"),
        ("/v1/responses", "event: response.in_progress"),
    ],
)
def test_a_silent_stream_gets_keep_alives(server, monkeypatch, path, keep_alive):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    server.model.says("", delay=0.3)
    assert server.http.post(path, json=BODY | {"stream": True}).text.count(keep_alive) >= 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_its_request_and_no_other_waits_for_it(server, stream):
    server.model.says("abcdefg" * 500, delay=0.02)
    pages = server.chat_engine.instance.scheduler.kv_cache.pages
    body = json.dumps(BODY | {"stream": stream})
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as client:
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: pages.free_count < pages.count)
        assert server.get("/props")["daemon"]["alive"]
        assert server.post("/v1/messages/count_tokens", **BODY)["input_tokens"]
        assert server.chat(max_tokens=3)["choices"][0]["message"]["content"] == "abc"
        assert pages.free_count < pages.count
    wait_until(lambda: pages.free_count == pages.count, 10)


def test_the_api_key_is_needed_on_all_but_the_open_routes(tiny_model):
    with scripted(tiny_model, api_key="sésame") as server:
        assert server.get("/health") == {"status": "ok"}
        for path in ("/props", "/v1/models", "/models", "/responses/a", "/openapi.json", "/absent"):
            assert server.http.get(path, headers={"authorization": "Bearer no"}).status_code == 401
        assert server.post("/v1/messages", status=401)["error"]["type"] == "authentication_error"
        assert server.http.post("/messages").json()["error"]["type"] == "authentication_error"
        server.post("/tokenize", status=401)
        for headers in (
            {"authorization": "bearer sésame".encode()},
            {"x-api-key": "sésame".encode()},
        ):
            assert server.http.post(CHAT, json=BODY, headers=headers).status_code == 200


def test_web_pages_are_kept_out_unless_allowed(server, tiny_model):
    def status(target, **headers):
        return target.http.get("/props", headers=headers).status_code

    page = "https://chat.example"
    assert status(server, host="evil.example") == 403
    assert status(server, origin=page) == 403
    assert status(server, origin="null") == 403
    assert status(server, host="localhost:1") == 200
    assert status(server, host="[::1]:1") == 200
    assert status(server, origin=server.url) == 200
    with scripted(tiny_model, allow_origin=page, api_key="k") as open_server:
        preflight = {
            "origin": page,
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        assert (
            open_server.http.options(CHAT, headers=preflight).headers["access-control-allow-origin"]
            == page
        )
        assert status(open_server, origin=page, host="chat.example", **{"x-api-key": "k"}) == 200
        assert status(open_server, origin="https://other.example") == 403
        headers = open_server.http.get("/health", headers={"origin": page}).headers
        assert headers["access-control-expose-headers"] == "lucebox-warning"


def test_a_closed_engine_shows_on_every_route(tiny_model):
    with scripted(tiny_model) as server:
        server.chat_engine.close()
        assert server.http.get("/health").status_code == 503
        assert server.get("/props")["daemon"] == {"alive": False}
        assert "stopping" in server.chat(status=503)["error"]["message"]
