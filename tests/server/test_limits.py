"""Each stated limit refuses clearly, and a slow client holds nothing for ever."""

import json

import pytest

from lucebox.chat import conversation
from lucebox.server import daemon
from lucebox.server.http import body as request_body
from lucebox.server.http import json_body
from support.serving import raw_request, scripted, user, wait_until

CHAT = "/v1/chat/completions"
COUNT_TOKENS = "/v1/messages/count_tokens"
BODY = {"messages": user("hi"), "input": "hi", "prompt": "hi"}
TOOL = {"type": "function", "name": "f", "input_schema": {"a": 1}, "function": {"name": "f"}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"extra": nested(64)}, 400, "nested more than 64 deep"),
        ({"extra": [0] * json_body.MAX_VALUES}, 413, "more than 1000000 values"),
        ({"extra": [[]] * json_body.MAX_CONTAINERS_AND_KEYS}, 413, "300000 objects, arrays and"),
        ({"stop": ["x"] * 65}, 400, "at most 64 items"),
        ({"stop": "x" * 1025}, 400, "at most 1024 characters"),
        (
            {"tools": [TOOL | {"name": f"f{i}"} for i in range(conversation.MAX_TOOLS + 1)]},
            400,
            "at most 1024",
        ),
        (
            dict.fromkeys(("messages", "input"), user("x" * conversation.MAX_CHARACTERS)),
            413,
            "more than 8000000 characters",
        ),
        (
            dict.fromkeys(("messages", "input"), user("x") * (conversation.MAX_MESSAGES + 1)),
            413,
            "more than 16384 messages",
        ),
    ],
    ids=["depth", "values", "containers", "stops", "stop", "tools", "text", "messages"],
)
def test_one_past_a_limit_is_refused(server, path, change, status, message):
    assert message in server.post(path, status=status, **BODY | change)["error"]["message"]


def test_a_request_at_the_limits_is_accepted(server):
    tools = [TOOL] * conversation.MAX_TOOLS
    body = BODY | {"extra": nested(63), "tools": tools, "stop": ["x" * 1024] * 64}
    assert server.post(COUNT_TOKENS, **body)["input_tokens"] > len(tools)


def test_a_bare_prompt_has_the_same_length_limit(server):
    server.post("/v1/completions", status=413, prompt=["x" * conversation.MAX_CHARACTERS, "x"])


def test_a_huge_body_is_refused_before_it_is_sent(server):
    with raw_request(server, request_body.MAX_BODY_BYTES + 1) as client:
        assert client.recv(99).startswith(b"HTTP/1.1 413")


def test_a_client_that_reads_only_after_sending_still_gets_an_early_refusal(server, monkeypatch):
    monkeypatch.setattr(request_body, "MAX_BODY_BYTES", 1 << 20)
    body = b" " * (24 << 20)
    for path, content, status in [("/absent", body, 404), (CHAT, iter([body]), 413)]:
        assert server.http.post(path, content=content, timeout=30).status_code == status


def test_a_body_that_stalls_gets_a_408(server, monkeypatch):
    monkeypatch.setattr(request_body, "STALL_SECONDS", 0.05)
    with raw_request(server, 100, "{") as client:
        assert client.recv(99).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_is_dropped_and_its_work_cancelled(tiny_model, monkeypatch):
    monkeypatch.setattr(daemon, "STALL_SECONDS", 1)
    body = json.dumps(BODY | {"stream": True, "n": 8})
    with scripted(tiny_model) as server:
        server.model.says("abcdefg" * 500, delay=0.02)
        with raw_request(server, len(body), body):
            wait_until(lambda: server.load == (8, 0))
            wait_until(lambda: server.load == (0, 0))
        assert all(server.model.sequences.values())  # No choice reached the end of its script.
