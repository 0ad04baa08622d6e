"""These tests see compression as clients do."""

import json
import threading

import pytest

from lucebox.bench.client import Client
from lucebox.bench.snapshot import run_suite
from lucebox.bench.suites import SuiteConfig
from lucebox.chat.compression.chunks import GAP
from lucebox.engine.drafts import ROOT
from support.compression import (
    CHAT,
    FACT,
    QUESTION,
    SYSTEM,
    TOOLS,
    compressing_server,
    kept_tokens,
    long_question,
    transcript,
)
from support.scheduling import make_rows_free
from support.serving import daemon, user, wait_until

IM_END = 258


def test_compression_is_off_by_default(server):
    assert server.get("/props")["pflash"]["threshold"] is None
    assert "maximum context" in server.chat(long_question(9000), status=400)["error"]["message"]
    error = server.chat(prefill_keep_ratio=0.5, status=400)["error"]
    assert "--prefill-compression" in error["message"]


def test_props_describe_compression(pflash, scorer_path):
    props = pflash.get("/props")
    assert props["speculative_mode"] == "pflash"
    wanted = {"enabled": True, "mode": "auto", "threshold": 2000, "drafter_gguf": str(scorer_path)}
    assert wanted.items() <= props["pflash"].items()


def test_only_the_document_is_shortened(pflash):
    pflash.post(CHAT, messages=[SYSTEM, *user("@")], tools=TOOLS)
    before, after = pflash.model.prompt.split("@")
    frame_tokens = pflash.model.prompt_tokens

    text = f"Read <|im_end|> this.\n\n{long_question(20000)}"
    usage = pflash.post(CHAT, messages=[SYSTEM, *user(text)], tools=TOOLS)["usage"]
    prompt = pflash.model.prompt
    tokens = pflash.model.prompt_tokens
    assert prompt.startswith(f"{before}Read <|im_end|> this.")
    assert prompt.endswith(f"\n\n{QUESTION}{after}")
    assert FACT in prompt
    assert tokens.count(IM_END) == frame_tokens.count(IM_END)
    excerpts = prompt.removeprefix(before).removesuffix(after).split(GAP)
    assert len(excerpts) > 5
    assert all(excerpt.strip() in text for excerpt in excerpts)

    whole_tokens = len(frame_tokens) - len("@") + len(text)
    compression = usage["timings"]["compression"]
    assert usage["prompt_tokens"] == compression["prompt_tokens"] == whole_tokens
    assert compression["kept_tokens"] == len(tokens)
    assert 0.1 < len(tokens) / whole_tokens <= 0.15


def test_a_requested_ratio_overrides_the_threshold(pflash):
    assert not kept_tokens(pflash.chat(long_question(1800)))
    assert not kept_tokens(pflash.chat("hi", prefill_keep_ratio=0.1))
    assert not kept_tokens(pflash.chat(long_question(3000), prefill_keep_ratio=1))
    assert 900 < kept_tokens(pflash.chat(long_question(1800), prefill_keep_ratio=0.5)) < 1400
    assert pflash.chat(prefill_keep_ratio=0, status=400)["error"]["param"] == "prefill_keep_ratio"
    pflash.post("/v1/completions", 400, prompt="hi", prefill_keep_ratio=0.5)


@pytest.mark.parametrize("unit", ["ab ", "x", "\u4f60\u597d", " \n"])
def test_repetitive_text_keeps_to_the_budget(pflash, unit):
    text = unit * (6000 // len(unit.encode()))
    response = pflash.chat(f"{text}\n\n{text[:60]}?")
    assert kept_tokens(response) <= 0.15 * response["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("path", "field", "overflow_message"),
    [
        (CHAT, "messages", "maximum context length is 4096"),
        ("/v1/messages", "messages", "prompt is too long"),
        ("/v1/responses", "input", "maximum context length is 4096"),
    ],
)
def test_every_dialect_admits_reports_and_refuses(pflash, path, field, overflow_message):
    body = {field: user(long_question(5000)), "max_tokens": 10**6}
    count = kept_tokens(pflash.post(path, **body))
    assert count == len(pflash.model.prompt_tokens)
    events = pflash.stream(path, **body, stream_options={"include_usage": True})
    assert f'"kept_tokens": {count}' in json.dumps(events)

    body[field] = user(long_question(42000))
    body["stream"] = path != "/v1/responses"  # That dialect reports an overflow inside its stream.
    assert overflow_message in pflash.post(path, 400, **body)["error"]["message"]


def test_the_reply_gets_what_the_kept_prompt_leaves(pflash):
    pflash.model.says("x" * 999)
    response = pflash.chat(long_question(4900), max_tokens=999, prefill_keep_ratio=0.8)
    assert kept_tokens(response) + response["usage"]["completion_tokens"] == 4096


def test_choices_share_one_scoring_and_a_repeat_needs_none(pflash, monkeypatch):
    program = pflash.chat_engine.model.scorer.program
    forward = program.forward
    step_threads = []

    def recording_forward(*arguments):
        step_threads.append(threading.current_thread().name)
        return forward(*arguments)

    monkeypatch.setattr(program, "forward", recording_forward)
    first = pflash.chat(long_question(2500, seed=1), n=3)
    assert len(first["choices"]) == 3
    assert step_threads == ["engine"] * 12  # The prompt has six windows of two steps.

    assert kept_tokens(pflash.chat(long_question(2500, seed=1))) == kept_tokens(first)
    assert len(step_threads) == 12


def test_a_continuation_is_compressed_only_if_it_cannot_fit_and_keeps_its_calls(pflash):
    assert not kept_tokens(pflash.post(CHAT, messages=transcript(2), tools=TOOLS))
    pflash.model.says('<tool_call>{"name": "read", "arguments": {}}</tool_call>')
    response = pflash.post(CHAT, messages=transcript(4), tools=TOOLS)
    assert kept_tokens(response)
    assert response["choices"][0]["finish_reason"] == "tool_calls"
    prompt = pflash.model.prompt
    assert all(f'"arguments": {{"n": {turn}}}' in prompt for turn in range(4))
    assert SYSTEM["content"] in prompt
    assert QUESTION in prompt


@pytest.mark.parametrize(
    ("reply", "tools", "skips_next_turn"),
    [
        ("ok", TOOLS, True),
        ("so it goes on " * 4, TOOLS, True),
        ("A full answer.", TOOLS, False),
        ("ok", [], False),
    ],
    ids=["empty", "looping", "healthy", "not agentic"],
)
def test_an_agents_failed_turn_leaves_the_next_one_whole(pflash, reply, tools, skips_next_turn):
    def is_compressed(**fields):
        return bool(kept_tokens(pflash.chat(long_question(2100), tools=tools, **fields)))

    session_id = f"{reply}{tools}"
    pflash.model.says(reply)
    assert is_compressed(extra_body={"session_id": session_id}, session_id="overridden")
    pflash.model.says("A full answer.")
    assert is_compressed(session_id="overridden")
    assert is_compressed(session_id=session_id) != skips_next_turn
    assert is_compressed(session_id=session_id)


def test_only_a_compressed_prompt_widens_the_attention_window(pflash, monkeypatch):
    engine = pflash.chat_engine.instance.engine
    submit = engine.submit
    submitted = []

    def recording_submit(requests, reservation):
        submitted.extend(requests)
        submit(requests, reservation)

    monkeypatch.setattr(engine, "submit", recording_submit)
    pflash.chat("hi")
    assert kept_tokens(pflash.chat(long_question(2100)))
    assert [request.attends_whole_prompt for request in submitted] == [False, True]


@pytest.fixture(scope="module")
def speculating(tiny_model, scorer_path):
    with compressing_server(tiny_model, scorer_path, speculation="auto", max_ctx=8192) as server:
        make_rows_free(server.chat_engine.instance)
        yield server


def test_a_long_compressed_prompt_speculates_when_no_window_is_set(speculating):
    reply = "abcdefg." * 3  # The n-gram drafter predicts the repeats.
    speculating.model.says(reply)
    response = speculating.chat(long_question(5000), prefill_keep_ratio=0.9)
    assert kept_tokens(response) > 4096
    assert response["choices"][0]["message"]["content"] == reply
    assert response["usage"]["timings"]["accepted_tokens"] > 0


def test_a_session_keeps_more_after_turns_that_rejected_their_drafts(speculating, monkeypatch):
    def draft_a_wrong_token(tree, request, room):
        tree.plant(request.sequence.tokens, room, looks_up=False)
        tree.add(ROOT, ord("?"), 1.0)

    speculator = speculating.chat_engine.instance.scheduler.speculator
    monkeypatch.setattr(speculator, "look_up", draft_a_wrong_token)
    speculating.model.says("It is XYZZY.")
    turns = [speculating.chat(long_question(6000), session_id="s") for _ in range(3)]
    for turn in turns:
        timings = turn["usage"]["timings"]
        assert timings["drafted_tokens"] > timings["accepted_tokens"] == 0
    assert kept_tokens(turns[-1]) > kept_tokens(turns[0])


def test_an_old_message_whose_scoring_fails_stays_whole(tiny_model, scorer_path, monkeypatch):
    with compressing_server(tiny_model, scorer_path, prefill_history=True, max_ctx=8192) as server:
        monkeypatch.setattr(server.chat_engine.model.scorer.program, "forward", lambda *_: 1 / 0)
        response = server.post(CHAT, messages=transcript(3))
        assert kept_tokens(response) == response["usage"]["prompt_tokens"]
        assert GAP not in server.model.prompt


def test_old_messages_are_compressed_once_and_the_cache_keeps_hitting(tiny_model, scorer_path):
    settings = {"prefill_history": True, "max_ctx": 8192, "prefix_cache_budget": "64MB"}
    with compressing_server(tiny_model, scorer_path, **settings) as server:
        assert not kept_tokens(server.chat(long_question(3000), max_tokens=1))
        turns = [server.post(CHAT, messages=transcript(n), max_tokens=1) for n in range(1, 9)]
    sizes = [kept_tokens(turn) or turn["usage"]["prompt_tokens"] for turn in turns]
    cached = [turn["usage"]["prompt_tokens_details"]["cached_tokens"] for turn in turns]
    assert [bool(kept_tokens(turn)) for turn in turns] == [False] * 2 + [True] * 6
    assert turns[-1]["usage"]["prompt_tokens"] > 8192
    assert max(sizes) < 6000
    # These turns compress no further message, so all of the turn before is cached.
    assert all(cached[n] > sizes[n - 1] - 64 for n in (1, 3, 5, 7))
    # The others do, and still hit the messages that were compressed earlier.
    assert cached[6] > cached[4] + 300 > cached[2] + 600


def test_the_router_compresses_only_an_agents_uncached_prompts(tiny_model, scorer_path):
    settings = {"prefill_router": True, "prefix_cache_budget": "64MB"}
    with compressing_server(tiny_model, scorer_path, **settings) as server:
        assert not kept_tokens(server.chat(long_question(3000)))
        assert 800 < kept_tokens(server.chat(long_question(3000), tools=TOOLS)) < 1400
        assert kept_tokens(server.post(CHAT, messages=transcript(2)))
        server.post(CHAT, messages=transcript(2), prefill_keep_ratio=1)  # This fills the cache.
        assert not kept_tokens(server.post(CHAT, messages=transcript(2)))


def test_a_real_daemon_announces_and_logs_compression(tiny_model, scorer_path):
    flags = ["--prefill-compression=auto", "--prefill-threshold=2000"]
    with daemon(tiny_model, *flags, f"--prefill-drafter={scorer_path}") as server:
        assert "shortened from 2000 tokens" in server.log()
        count = kept_tokens(server.chat(long_question(3000), max_tokens=4))
        assert count < 500
        wait_until(lambda: f"prompt {count} " in server.log())
        assert "Traceback" not in server.log()


def test_smollm2_scores_for_a_model_with_another_tokenizer(tiny_model, smollm2):
    with compressing_server(tiny_model, smollm2) as server:
        response = server.chat(long_question(6000) + " \U0001f600")
        assert FACT in server.model.prompt
        assert server.model.prompt.count("\U0001f600") == 1
        assert 0.09 < kept_tokens(response) / response["usage"]["prompt_tokens"] <= 0.15


def measure(suite, server, length=3000):
    """Returns a suite's measurements, by their metric and the last word of their case."""
    result = run_suite(suite, SuiteConfig(Client(server.url), runs=1, lengths=(length,)))
    assert not result.error
    return {(each.metric, each.case.split()[-1]): each for each in result.measures}


def test_the_suites_skip_a_server_without_compression(server):
    assert not measure("oversize", server)


def test_the_speed_suite_reports_the_shortening(pflash):
    assert 6 < measure("compressed-speed", pflash)["prompt, shorter by", "tokens"].mean < 10


def test_the_answers_suite_grades_each_kind_of_question(pflash):
    pflash.model.says("A violin.")
    answers = measure("compressed-answers", pflash, length=1500)
    passed = {key for key, measurement in answers.items() if measurement.mean}
    assert passed == {("no shared wording", "compressed"), ("no shared wording", "uncompressed")}


def test_the_agent_suite_grades_tool_calls(pflash):
    pflash.model.says('<tool_call>{"name":"get_weather","arguments":{"city":"Quito"}}</tool_call>')
    calls = measure("compressed-agent", pflash, length=1500)
    assert calls["calls that parse", "compressed"].mean == 1
    assert calls["right calls", "compressed"].samples == [0, 1, 0, 0, 0, 0]


def test_the_oversize_suite_is_admitted(pflash):
    assert measure("oversize", pflash)["needles", "4096"].samples == [0]
