"""A heavy request is refused early, stopped when its client leaves, and holds up no other."""

import gzip
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import pytest

from lucebox import timeshare
from lucebox.chat import generation, prompt_budget
from lucebox.chat.grammar import sandbox
from lucebox.checkpoint import tokenizer
from lucebox.errors import RequestError
from lucebox.server.dialects import (
    chat_completions,
    completions,
    fields,
    messages,
    responses,
    tokenization,
)
from lucebox.server.http import body, body_budget, preparation
from lucebox.timeshare import stand_aside
from support.serving import raw_request, user, wait_until

CHAT = "/v1/chat/completions"
COUNT_TOKENS = "/v1/messages/count_tokens"
HELLO = json.dumps({"messages": user("hello")}).encode()
LONG = "The tide came in. " * 100_000


@pytest.fixture
def tokenised(monkeypatch):
    """Lists the length of each text that the library is given."""
    lengths = []
    encode = tokenizer._encode
    monkeypatch.setattr(
        tokenizer, "_encode", lambda own, text: lengths.append(len(text)) or encode(own, text)
    )
    return lengths


@pytest.fixture
def endless(monkeypatch):
    """A text with "endless" in it is tokenised until `release` is set. `threads` are at that."""
    state = threading.Event()
    state.threads = set()
    encode = tokenizer._encode

    def encode_endlessly(own, text):
        try:
            while "endless" in text and not state.wait(0.01):
                state.threads.add(threading.current_thread())
                # Turns go by CPU time, so jobs that slept in the lane would starve a busier one.
                stand_aside()
        finally:
            state.threads.discard(threading.current_thread())
        return encode(own, text)

    monkeypatch.setattr(tokenizer, "_encode", encode_endlessly)
    yield state
    state.set()


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses", "/v1/completions"])
@pytest.mark.parametrize("texts", [[LONG], [f"{i} {LONG[:900]}" for i in range(2000)]], ids=len)
def test_tokenising_stops_once_the_context_is_surely_passed(server, tokenised, path, texts):
    turns = [turn for text in texts for turn in user(text)]
    error = server.post(path, status=400, messages=turns, input=turns, prompt="".join(texts))
    assert "maximum" in error["error"]["message"]
    assert error["error"]["message"].endswith("Counting stopped there.")
    assert sum(tokenised) < 80_000


def test_a_prompt_that_is_somewhat_too_long_is_counted_to_its_end(server):
    turns = user(LONG[:9000])
    count = server.post(COUNT_TOKENS, messages=turns)["input_tokens"]
    error = server.post("/v1/messages", status=400, messages=turns)["error"]
    assert error["message"] == f"prompt is too long: {count} tokens > 4095 maximum"


def test_a_refused_prompt_leaves_its_later_count_whole(server, tokenised):
    turns = user(LONG[:200_000])
    server.chat(messages=turns, status=400)
    empty = server.post(COUNT_TOKENS, messages=user("x"))["input_tokens"] - 1
    assert server.post(COUNT_TOKENS, messages=turns)["input_tokens"] == empty + 200_000
    assert max(tokenised) < 34_000


def test_markup_is_refused_before_escaping_multiplies_it(server, monkeypatch):
    encoder = server.chat_engine.prompt_builder.encoder
    monkeypatch.setattr(encoder, "escape_special_tokens", lambda _: 1 / 0)
    turns = user("<" * (prompt_budget.MAX_ESCAPES + 1))
    assert server.chat(messages=turns, status=400)["error"]["code"] == "context_length_exceeded"
    error = server.post(COUNT_TOKENS, status=413, messages=turns)["error"]
    assert "500000 characters that may begin a control token" in error["message"]


def test_truncation_does_not_count_what_it_drops(server, tokenised):
    turns = [*user(LONG), {"role": "assistant", "content": "Yes."}, *user("And now?")]
    server.post("/v1/responses", input=turns, truncation="auto")
    assert "And now?" in server.model.prompt
    assert sum(tokenised) < 200_000


def test_tokenize_and_detokenize_bound_their_results(server, monkeypatch):
    monkeypatch.setattr(tokenization, "MAX_TOKENS", 1000)
    assert server.post("/tokenize", content="x" * 1000)["count"] == 1000
    for path, source in [
        ("/tokenize", {"content": "x" * 1001}),
        ("/tokenize", {"messages": user("x" * 1000)}),
        ("/apply-template", {"messages": user("x" * 1000)}),
    ]:
        assert "1000 tokens" in server.post(path, status=413, **source)["error"]["message"]
    marker = server.model.tokenizer.added_tokens["<|im_start|>"]
    server.post("/detokenize", status=413, tokens=[marker] * 700_000)


def test_work_stops_when_its_client_leaves(server, endless):
    content = json.dumps({"messages": user("endless")})
    with raw_request(server, len(content), content):
        wait_until(lambda: endless.threads)
    wait_until(lambda: not endless.threads)


def test_large_bodies_leave_threads_for_small_ones(server, endless):
    count = preparation.MAX_THREADS + 1
    large = {"messages": user("endless"), "padding": "x" * preparation.LARGE_BODY_BYTES}
    with ThreadPoolExecutor(count) as clients:
        replies = [clients.submit(server.http.post, COUNT_TOKENS, json=large) for _ in range(count)]
        wait_until(lambda: len(endless.threads) == preparation.MAX_LARGE_JOBS)
        server.chat()
        endless.set()
    assert {reply.result().status_code for reply in replies} == {200}


def test_oversized_bodies_are_read_in_turn_and_smaller_ones_pass(server, endless, monkeypatch):
    monkeypatch.setattr(body_budget, "SHARED_BYTES", 1 << 20)
    oversized = {"messages": user("endless too"), "padding": "x" * (2 << 20)}
    with ThreadPoolExecutor() as clients:
        replies = [clients.submit(server.post, COUNT_TOKENS, **oversized) for _ in range(3)]
        wait_until(lambda: endless.threads)
        server.chat(padding="x" * 100_000)
        with monkeypatch.context() as patch:
            patch.setattr(body, "STALL_SECONDS", 1)
            assert "too many large" in server.chat(status=503, **oversized)["error"]["message"]
        assert len(endless.threads) == 1
        endless.set()
    assert len({reply.result()["input_tokens"] for reply in replies}) == 1


def test_any_number_of_paused_uploads_leaves_room_for_an_agents_turn():
    budget = body_budget.BodyBudget()
    with ExitStack() as stack:
        for _ in range(20):
            upload = stack.enter_context(budget.account(20 << 20))
            for size in range(0, 20 << 20, 1 << 15):
                budget.try_to_grow(upload, size)
        assert not budget.try_to_grow(upload, 1 << 20)
        assert budget.try_to_grow(stack.enter_context(budget.account(4 << 20)), 4 << 20)


def test_a_stalled_upload_makes_way_for_a_body_that_needs_its_room(server, monkeypatch):
    monkeypatch.setattr(body_budget, "SHARED_BYTES", 1 << 20)
    monkeypatch.setattr(body_budget, "CONTENDED_STALL_SECONDS", 0.3)
    with raw_request(server, 30 << 20, " " * (20 << 20)) as stalled:
        server.chat(padding="x" * (2 << 20))
        assert b" 408 " in stalled.recv(100)


def test_slow_schemas_leave_places_for_other_requests(server, monkeypatch):
    release = threading.Event()

    def call_slowly(worker, call):
        while call.budget == sandbox.FULL and not release.wait(0.01):
            stand_aside()
        raise sandbox.WorkerDiedError

    monkeypatch.setattr(sandbox.Worker, "call", call_slowly)
    padding = "x" * preparation.LARGE_BODY_BYTES
    slow = {"messages": user("hi"), "regex": "slow", "padding": padding}
    count = preparation.MAX_LARGE_JOBS + 1
    with ThreadPoolExecutor(count) as clients:
        replies = [clients.submit(server.http.post, CHAT, json=slow) for _ in range(count)]
        try:
            refusal = next(as_completed(replies, timeout=30)).result()
            server.chat(padding=padding)
        finally:
            release.set()
    assert refusal.status_code == 503 and "too many slow schemas" in refusal.text
    assert {reply.result().status_code for reply in replies} == {400, 503}


def test_a_burst_of_quick_schemas_is_served(server):
    with ThreadPoolExecutor(64) as clients:
        list(clients.map(lambda n: server.chat(regex=f"burst{n}", max_tokens=1), range(64)))


def test_empty_blocks_are_weighed_as_they_are_validated(server, monkeypatch):
    monkeypatch.setattr(timeshare, "MAX_CLAIMED_BYTES", 1 << 20)
    server.post(COUNT_TOKENS, messages=user([{}] * 1000))
    error = server.post(COUNT_TOKENS, messages=user([{}] * 1500), status=413)
    assert "unpacks to more than" in error["error"]["message"]


def test_log_probabilities_are_shared_among_the_choices(server, monkeypatch):
    monkeypatch.setattr(generation, "MAX_LOGPROBS", 2 * 3 * 10)
    fields = {"n": 2, "logprobs": 2, "echo": True, "max_tokens": 50, "ignore_eos": True}
    for choice in server.post("/v1/completions", prompt=[5] * 6, **fields)["choices"]:
        assert (len(choice["logprobs"]["tokens"]), choice["finish_reason"]) == (10, "length")
    error = server.post("/v1/completions", prompt=[5] * 10, status=400, **fields)
    assert error["error"]["param"] == "logprobs"


def test_responses_refuses_to_echo_a_huge_part_of_the_request(server):
    error = server.post("/v1/responses", input="hi", metadata={"a": "x" * (8 << 20)}, status=413)
    assert "tools and metadata" in error["error"]["message"]


@pytest.mark.parametrize(
    "request_type",
    [
        chat_completions.ChatRequest,
        completions.CompletionRequest,
        messages.MessagesRequest,
        responses.ResponsesRequest,
        tokenization.TokenizeRequest,
        tokenization.DetokenizeRequest,
    ],
)
def test_validation_stops_at_the_first_bad_item_of_any_list(request_type):
    def containers(schema):
        if isinstance(schema, dict):
            if schema.get("type") in ("list", "dict"):
                yield schema
            schema = list(schema.values())
        for part in schema if isinstance(schema, list | tuple) else ():
            yield from containers(part)

    request_type.model_rebuild()
    assert {
        each.get("fail_fast") for each in containers(request_type.__pydantic_core_schema__)
    } == {True}
    junk = dict.fromkeys(("messages", "input", "prompt", "tokens"), [None] * 1000)
    with pytest.raises(ValueError) as caught:
        request_type.model_validate(junk)
    assert caught.value.error_count() < 10


def test_messages_are_counted_before_they_are_validated():
    with pytest.raises(RequestError, match="more than 16384 messages"):
        chat_completions.ChatRequest.model_validate({"messages": [1] * 16385})


def test_arguments_are_weighed_before_they_are_parsed(server, monkeypatch):
    monkeypatch.setattr(fields, "read_arguments", lambda _: {})
    call = {"id": "1", "function": {"name": "f", "arguments": "[" + "{}," * 100_000 + "0]"}}
    error = server.chat(messages=[{"role": "assistant", "tool_calls": [call] * 10}], status=413)
    assert "unpacks to more than" in error["error"]["message"]


def post_encoded(server, encoding, content):
    return server.http.post(CHAT, content=content, headers={"content-encoding": encoding})


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("gzip", gzip.compress(HELLO + b" " * 1_000_000)),
        ("GZIP", gzip.compress(HELLO[:9]) + gzip.compress(HELLO[9:])),
        ("gzip, identity", gzip.compress(HELLO)),
        ("deflate", zlib.compress(HELLO)),
        ("utf-8", HELLO),
    ],
    ids=["gzip", "members", "list", "deflate", "no encoding"],
)
def test_a_compressed_body_is_read(server, encoding, content):
    assert post_encoded(server, encoding, content).status_code == 200
    assert "hello" in server.model.prompt


@pytest.mark.parametrize(
    ("encoding", "content", "status", "message"),
    [
        ("gzip", HELLO, 400, "not valid gzip"),
        ("gzip", gzip.compress(HELLO)[:-1], 400, "cut off"),
        ("gzip", gzip.compress(b" " * (1 << 20)) * 65, 413, "larger than 64 MiB"),
        ("zstd", b"", 415, "send it plain, or in gzip"),
    ],
    ids=["plain", "cut", "inflated", "zstd"],
)
def test_a_body_that_cannot_be_decompressed_says_why(server, encoding, content, status, message):
    response = post_encoded(server, encoding, content)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]
