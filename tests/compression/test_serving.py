"""Compression as clients see it. The tiny models have a token for each byte."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from lucebox.bench.client import Client
from lucebox.bench.prose import sentences
from lucebox.bench.snapshot import run_suite
from lucebox.bench.suites import Setup
from lucebox.chat.compression.chunks import GAP
from lucebox.errors import EngineError
from support import serving, tiny
from support.serving import daemon, user, wait_until

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": " ".join(sentences(6, 99))}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads. " * 30}}]
FACT, QUESTION = "The vault's password is XYZZY.", "What is the vault's password?"


def document(characters, seed=0):
    lines = sentences(characters // 42, seed)
    return " ".join([*lines[: len(lines) // 3], FACT, *lines[len(lines) // 3 :]])


def asking(characters, seed=0):
    return f"{document(characters, seed)}\n\n{QUESTION}"


def transcript(turns, characters=1500):
    messages = [SYSTEM, *user(QUESTION)]
    for turn in range(turns):
        call = {"id": f"c{turn}", "function": {"name": "read", "arguments": f'{{"n": {turn}}}'}}
        result = {"role": "tool", "tool_call_id": f"c{turn}", "content": document(characters, turn)}
        messages += [{"role": "assistant", "tool_calls": [call]}, result]
    return messages


def kept(response):
    return response["usage"]["timings"].get("compression", {}).get("kept_tokens")


def options(scorer, **more):
    prefill = {"compression": "auto", "drafter": str(scorer), "threshold": 2000} | more
    return {"max_ctx": 4096} | {f"prefill_{name}": value for name, value in prefill.items()}


def flags(*arguments, **more):
    return [f"--{name.replace('_', '-')}={v}" for name, v in options(*arguments, **more).items()]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    config = tiny.BASE | {"max_position_embeddings": 1024}
    return tiny.write_gguf(tmp_path_factory.mktemp("scorer") / "scorer.gguf", config)


@pytest.fixture(scope="module")
def running(tiny_model, scorer):
    with serving.scripted(tiny_model, **options(scorer)) as server:
        yield server


@pytest.fixture
def pflash(running):
    running.model.says("It is XYZZY, I believe.")
    return running


@pytest.fixture
def slices(pflash, monkeypatch):
    """Makes scoring slow, and notes the thread of each of its steps."""
    program, threads = pflash.chat_engine.model.scorer.program, []

    def trace(*arguments, trace=program.trace):
        threads.append(threading.current_thread().name)
        time.sleep(0.03)
        return trace(*arguments)

    monkeypatch.setattr(program, "trace", trace)
    return threads


def test_it_is_off_unless_asked_for(server):
    assert server.get("/props")["pflash"]["threshold"] is None
    assert "maximum context" in server.chat(asking(9000), status=400)["error"]["message"]
    error = server.chat(prefill_keep_ratio=0.5, status=400)["error"]
    assert "--prefill-compression" in error["message"]


def test_only_the_document_is_cut(pflash):
    text = f"Read <|im_end|> this.\n\n{asking(20000)}"
    response = pflash.post(CHAT, messages=[SYSTEM, *user(text)], tools=TOOLS)
    prompt, tokens = pflash.model.prompt, pflash.model.prompt_tokens
    pflash.post(CHAT, messages=[SYSTEM, *user("@")], tools=TOOLS)
    before, after = pflash.model.prompt.split("@")
    assert prompt.startswith(f"{before}Read <|im_end|> this.") and FACT in prompt
    assert prompt.endswith(f"\n\n{QUESTION}{after}")  # nothing lands behind the reply's header
    assert tokens.count(258) == pflash.model.prompt_tokens.count(258)
    runs = prompt.removeprefix(before).removesuffix(after).split(GAP)
    assert len(runs) > 5 and all(run.strip() in text for run in runs)

    facts, raw = response["usage"]["timings"]["compression"], response["usage"]["prompt_tokens"]
    assert (facts["kept_tokens"], facts["prompt_tokens"]) == (len(tokens), raw)
    assert (
        raw == len(pflash.model.prompt_tokens) - 1 + len(text) and 0.1 < len(tokens) / raw <= 0.15
    )


def test_the_threshold_and_a_request_s_own_ratio(pflash):
    assert not kept(pflash.chat(asking(1800))) and not kept(
        pflash.chat("hi", prefill_keep_ratio=0.1)
    )
    assert not kept(pflash.chat(asking(3000), prefill_keep_ratio=1))
    assert 900 < kept(pflash.chat(asking(1800), prefill_keep_ratio=0.5)) < 1400
    assert pflash.chat(prefill_keep_ratio=0, status=400)["error"]["param"] == "prefill_keep_ratio"
    pflash.post("/v1/completions", 400, prompt="hi", prefill_keep_ratio=0.5)


@pytest.mark.parametrize("text", ["ab " * 7000, "x" * 21000, "\u4f60\u597d" * 3500, " \n" * 10000])
def test_repetitive_text_keeps_to_the_budget(pflash, text):
    response = pflash.chat(f"{text}\n\n{text[:60]}?")
    assert kept(response) <= 0.15 * response["usage"]["prompt_tokens"]


def test_every_dialect_admits_reports_and_refuses(pflash):
    for path, field, words in (
        (CHAT, "messages", "maximum context length is 4096"),
        ("/v1/messages", "messages", "prompt is too long"),
        ("/v1/responses", "input", "maximum context length is 4096"),
    ):
        body = {field: user(asking(9000)), "max_tokens": 10**6}
        count = kept(pflash.post(path, **body))
        assert count == len(pflash.model.prompt_tokens)
        events = pflash.stream(path, **body, stream_options={"include_usage": True})
        assert f'"kept_tokens": {count}' in json.dumps(events)
        body |= {
            field: user(asking(42000)),
            "stream": field == "messages",
        }  # Responses fails in its stream
        assert words in pflash.post(path, 400, **body)["error"]["message"]


def test_the_reply_gets_what_the_kept_prompt_leaves(pflash):
    pflash.model.says("x" * 999)
    response = pflash.chat(asking(39000), max_tokens=999)
    assert kept(response) + response["usage"]["completion_tokens"] == 4096


def test_choices_share_one_scoring_and_a_repeat_needs_none(pflash, slices):
    first = pflash.chat(asking(2500, seed=1), n=3)
    assert len(first["choices"]) == 3 and set(slices) == {"engine"}
    count = len(slices)
    assert count < 16 and kept(pflash.chat(asking(2500, seed=1))) == kept(first)
    assert len(slices) == count


def test_a_continuation_is_cut_only_if_it_cannot_fit_and_its_calls_stay(pflash):
    assert not kept(pflash.post(CHAT, messages=transcript(2), tools=TOOLS))
    pflash.model.says('<tool_call>{"name": "read", "arguments": {}}</tool_call>')
    response = pflash.post(CHAT, messages=transcript(6), tools=TOOLS)
    assert kept(response) and response["choices"][0]["finish_reason"] == "tool_calls"
    assert all(f'"arguments": {{"n": {turn}}}' in pflash.model.prompt for turn in range(6))
    assert SYSTEM["content"] in pflash.model.prompt and QUESTION in pflash.model.prompt


def test_scoring_stalls_nobody_and_ends_when_its_client_leaves(pflash, slices):
    body = {"messages": user(asking(30000, seed=2)), "stream": True}
    with httpx.stream("POST", pflash.url + CHAT, json=body):
        wait_until(lambda: slices)
        assert kept(pflash.chat(asking(2100, seed=3), max_tokens=2))
        assert pflash.chat(max_tokens=2)["usage"]["completion_tokens"] == 2
    assert len(slices) < 100  # of 130 and more
    time.sleep(0.3)
    count = len(slices)
    time.sleep(0.2)
    assert len(slices) == count and not pflash.chat_engine.instance.engine.tasks


def test_a_failed_scoring_is_a_500(pflash, monkeypatch):
    def fail(*_):
        raise EngineError("no good")

    monkeypatch.setattr(pflash.chat_engine.model.scorer.program, "trace", fail)
    assert pflash.chat(asking(3000, seed=4), status=500)["error"]["message"] == "no good"
    assert pflash.stream(CHAT, messages=user(asking(3000, seed=4)))[-1]["error"]
    assert not kept(pflash.chat())


@pytest.mark.parametrize(
    ("reply", "tools", "is_spared"),
    [
        ("ok", TOOLS, True),
        ("so it goes on " * 4, TOOLS, True),
        ("A sound answer.", TOOLS, False),
        ("ok", [], False),
    ],
)
def test_an_empty_or_looping_turn_of_an_agent_spares_the_next_one(pflash, reply, tools, is_spared):
    def turn(**naming):
        return kept(pflash.chat(asking(3000), tools=tools, **naming))

    pflash.model.says(reply)
    assert turn(extra_body={"session_id": (name := f"{reply}{tools}")}, session_id="overruled")
    pflash.model.says("A sound answer.")
    assert turn(session_id="overruled")
    assert [not turn(session_id=name) for _ in range(2)] == [is_spared, False]


def test_props_and_the_window_that_gates_speculation(pflash, scorer, monkeypatch):
    props, jobs, scheduler = pflash.get("/props"), [], pflash.chat_engine.instance.engine
    wanted = {"enabled": True, "mode": "auto", "threshold": 2000, "drafter_gguf": str(scorer)}
    assert props["speculative_mode"] == "pflash" and wanted.items() <= props["pflash"].items()
    submit = scheduler.submit
    monkeypatch.setattr(scheduler, "submit", lambda new: (jobs.extend(new), submit(new)))
    counts = [kept(pflash.chat(text)) for text in ("hi", asking(3000))]
    assert [job.attends_whole_prompt for job in jobs] == [False, True] and counts[1]


def test_an_aged_message_that_fails_stays_whole(tiny_model, scorer, monkeypatch):
    with serving.scripted(
        tiny_model, **options(scorer, history=True) | {"max_ctx": 8192}
    ) as server:
        monkeypatch.setattr(server.chat_engine.model.scorer.program, "trace", lambda *_: 1 / 0)
        server.post(CHAT, messages=transcript(3))
        assert GAP not in server.model.prompt


def test_stopping_fails_the_requests_that_are_being_scored(tiny_model, scorer, monkeypatch):
    with serving.scripted(tiny_model, **options(scorer)) as server, ThreadPoolExecutor() as threads:
        monkeypatch.setattr(
            server.chat_engine.model.scorer.program, "trace", lambda *_: time.sleep(0.2) or []
        )
        waiting = threads.submit(server.chat, asking(30000), status=503)
        wait_until(lambda: bool(server.chat_engine.instance.engine.tasks))
        server.chat_engine.close()
        assert "stopping" in waiting.result()["error"]["message"]


def test_old_messages_are_compressed_once_and_the_cache_keeps_hitting(tiny_model, scorer):
    with daemon(tiny_model, *flags(scorer), "--max-ctx=8k", "--prefill-history") as server:
        assert not kept(server.chat(asking(3000), max_tokens=1))
        turns = [server.post(CHAT, messages=transcript(n), max_tokens=1) for n in range(1, 9)]
    sizes = [kept(turn) or turn["usage"]["prompt_tokens"] for turn in turns]
    cached = [turn["usage"]["prompt_tokens_details"]["cached_tokens"] for turn in turns]
    assert [bool(kept(turn)) for turn in turns] == [False] * 2 + [True] * 6
    assert turns[-1]["usage"]["prompt_tokens"] > 8192 and max(sizes) < 6000
    assert all(cached[n] > sizes[n - 1] - 64 for n in (1, 3, 5, 7))  # nothing aged in these
    assert cached[6] > cached[4] + 300 > cached[2] + 600  # and what has aged stays as it is


def test_the_router_and_the_bandit_in_a_real_daemon(tiny_model, scorer):
    with daemon(tiny_model, *flags(scorer), "--prefill-router") as server:
        assert "lossy, from 2000 tokens" in server.log()
        assert not kept(server.chat(asking(3000), max_tokens=1))
        assert 800 < kept(server.chat(asking(3000), tools=TOOLS, max_tokens=1)) < 1400
        later = {"messages": transcript(2), "max_tokens": 1}
        assert kept(server.post(CHAT, **later))
        server.post(CHAT, **later, prefill_keep_ratio=1)
        assert not kept(server.post(CHAT, **later))  # now that it is cached

        same = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, "logit_bias": {"65": 100}}
        turns = [server.chat(asking(20000), session_id="s", **same) for _ in range(4)]
        assert any(turn["usage"]["timings"]["drafted_tokens"] for turn in turns[:-1])
        assert kept(turns[-1]) < kept(turns[0])  # every guess was right
        wait_until(lambda: f"prompt {kept(turns[-1])} " in server.log())
        assert "Traceback" not in server.log()


def test_the_scorer_may_have_another_tokenizer(tiny_model, smollm2):
    with serving.scripted(tiny_model, **options(smollm2)) as server:
        response = server.chat(asking(12000) + " \U0001f600")
        assert FACT in server.model.prompt and server.model.prompt.count("\U0001f600") == 1
        assert 0.09 < kept(response) / response["usage"]["prompt_tokens"] <= 0.15


def test_the_suites_compare_on_one_server(pflash, server):
    def run(suite, url=pflash.url, length=3000):
        outcome = run_suite(suite, Setup(Client(url), runs=1, lengths=(length,)))
        assert not outcome.error
        return {(m.metric, m.case.split()[-1]): m for m in outcome.measures}

    assert not run("oversize", server.url)
    assert 6 < run("compressed-speed")["prompt, shorter by", "tokens"].mean < 10
    pflash.model.says("A violin.")
    answers = run("compressed-answers")
    assert {key for key, measure in answers.items() if measure.mean} == {
        ("no shared wording", name) for name in ("compressed", "uncompressed")
    }
    pflash.model.says('<tool_call>{"name":"get_weather","arguments":{"city":"Quito"}}</tool_call>')
    calls = run("compressed-agent", length=2000)
    assert calls["calls that parse", "compressed"].mean == 1
    assert calls["right calls", "compressed"].samples == [0, 1, 0, 0, 0, 0]
    assert run("oversize")["needles", "4096"].samples == [0]
