"""The real command, the real engine and, where it matters, a real model."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import tiny
from support.serving import COMMAND, daemon, user
from support.stepping import log_softmax

COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def real(smollm2):
    with daemon(smollm2) as server:
        yield server


@pytest.fixture(scope="module")
def small(tiny_model):
    with daemon(
        tiny_model,
        "--quant",
        "none",
        "--model-name",
        "pet",
        "--max-ctx",
        "400",
        "--max-tokens",
        "7",
    ) as server:
        yield server


def test_it_answers_all_three_sdk_dialects(real):
    question = "What is the capital of France?"
    options = {"model": "any", "extra_body": {"temperature": 0}}
    chat = real.openai.chat.completions.create(messages=user(question), **options)
    text = chat.choices[0].message.content
    assert "Paris" in text and chat.choices[0].finish_reason == "stop"
    chunks = real.openai.chat.completions.create(messages=user(question), stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    with real.anthropic.messages.stream(
        messages=user(question), max_tokens=99, **options
    ) as stream:
        assert stream.get_final_text() == text
    with real.openai.responses.stream(input=question, **options) as stream:
        assert stream.get_final_response().output_text == text
    assert min(chat.usage.timings[key] for key in ("prefill_ms", "decode_ms")) > 0


def test_the_banner_and_props_say_what_is_in_use(real):
    props = real.get("/props")
    assert (props["runtime"]["weights"], props["default_generation_settings"]["n_ctx"]) == (
        "q8_0",
        8192,
    )
    assert (
        props["default_generation_settings"]["temperature"]
        == props["model_card"]["sampling"]["temperature"]
    )
    for phrase in (
        "quantised to q8_0",
        props["runtime"]["kernels"],
        "share/model_cards/smollm2.json",
    ):
        assert phrase in real.log()


def test_a_real_model_under_a_grammar(real):
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    }
    tools = [{"function": {"name": "weather", "parameters": schema}}]
    reply = real.chat(
        "Weather in Paris?", tools=tools, tool_choice=tools[0], temperature=0, max_tokens=60
    )
    assert json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {
        "city": "Paris"
    }


def test_logprobs_are_bit_identical_alone_or_among_ten(real, smollm2):
    def ask(server, i):
        options = {
            "temperature": i % 2,
            "seed": i,
            "max_tokens": 12,
            "logprobs": True,
            "top_logprobs": 3,
        }
        return server.chat(f"Tell me {i} things about the sea. " * (1 + 4 * i), **options)[
            "choices"
        ]

    alone = [ask(real, i) for i in range(10)]
    assert len(alone[9][0]["logprobs"]["content"]) == 12
    with daemon(smollm2, "--threads", "3", "--chunk", "19") as other:
        for server in (real, other):
            with ThreadPoolExecutor(10) as clients:
                assert list(clients.map(ask, [server] * 10, range(10))) == alone


def test_flags_take_effect(small):
    reply = small.post(COMPLETIONS, prompt="a", ignore_eos=True)
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("pet", 7)
    assert "400 tokens (flag)" in small.log()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, about this route
def test_an_echoed_prompt_is_scored_as_by_transformers(small):
    reply = small.openai.completions.create(
        model="m", prompt=tiny.PROMPT, echo=True, logprobs=1, max_tokens=0
    )
    found = reply.choices[0].logprobs
    wanted = log_softmax(np.load(tiny.DATA / "tiny_logits.npz")["llama"])
    assert (len(found.tokens), found.token_logprobs[0], reply.usage.completion_tokens) == (
        300,
        None,
        0,
    )
    for position, row in zip(tiny.STORED_POSITIONS[:-1], wanted, strict=False):
        assert found.token_logprobs[position + 1] == pytest.approx(
            row[tiny.PROMPT[position + 1]], abs=0.01
        )
        assert max(found.top_logprobs[position + 1].values()) == pytest.approx(row.max(), abs=0.01)


def test_prompts_as_text_ids_and_lists_streamed_and_whole(small):
    options = {"temperature": 1, "seed": 5, "logprobs": 2, "ignore_eos": True, "max_tokens": 30}
    (text,), (ids,) = (
        small.post(COMPLETIONS, prompt=p, **options)["choices"] for p in ("ab", [97, 98])
    )
    several = small.post(COMPLETIONS, prompt=["c", "ab"], n=2, **options)
    assert text == ids == several["choices"][2] | {"index": 0}
    assert (
        several["choices"][3]["text"]
        == small.post(COMPLETIONS, prompt="ab", **options | {"seed": 6})["choices"][0]["text"]
    )
    assert (several["usage"]["prompt_tokens"], several["usage"]["completion_tokens"]) == (3, 120)
    chunks = [chunk["choices"][0] for chunk in small.stream(COMPLETIONS, prompt="ab", **options)]
    assert "".join(chunk["text"] for chunk in chunks) == text["text"]
    assert [p for c in chunks if c["logprobs"] for p in c["logprobs"]["token_logprobs"]] == text[
        "logprobs"
    ]["token_logprobs"]


@pytest.mark.parametrize(
    "setting",
    [{"top_k": 1}, {"top_p": 0.1}, {"min_p": 0.9}, {"logit_bias": {"65": 100}}, {"temperature": 5}]
    + [{penalty: 2} for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty")],
    ids=str,
)
def test_each_sampling_field_reaches_the_engine(small, setting):
    options = {"prompt": "ab", "temperature": 1, "seed": 1, "ignore_eos": True, "max_tokens": 80}
    plain, changed = (
        small.post(COMPLETIONS, **options | extra)["choices"][0]["text"] for extra in ({}, setting)
    )
    assert plain != changed


@pytest.mark.parametrize(
    "body",
    [{"prompt": p} for p in ("", [], [300], [-1], [1] * 400, [1, "a"])]
    + [{"prompt": "a", "suffix": "b"}],
)
def test_bad_prompts(small, body):
    assert small.post(COMPLETIONS, status=400, **body)["error"]["message"]


def test_damaged_weights_fail_the_request_and_not_the_daemon(tmp_path):
    tensors = tiny.weights(tiny.BASE | {"tie_word_embeddings": False})
    tensors["model.embed_tokens.weight"][7] = np.nan
    tiny.write_safetensors(tmp_path, tiny.BASE | {"tie_word_embeddings": False}, tensors=tensors)
    with daemon(tmp_path, "--quant", "none") as server:
        before = server.post(COMPLETIONS, prompt=[1], max_tokens=3, logprobs=0)["choices"]
        assert (
            "not finite" in server.post(COMPLETIONS, status=500, prompt=[7] * 9)["error"]["message"]
        )
        assert server.post(COMPLETIONS, prompt=[1], max_tokens=3, logprobs=0)["choices"] == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_stops_cleanly(tiny_model, number):
    with daemon(tiny_model) as server:
        server.chat(max_tokens=1)
        server.process.send_signal(number)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log()


def refusal(*arguments):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def test_failures_to_start_are_one_line(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("hello")
    assert "not a GGUF file" in refusal("serve", tmp_path / "notes.txt", "--port", 0)
    assert "--quant: Input should be 'auto'" in refusal("serve", "--quant", "q3")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal(
            "serve", tiny_model, "--port", taken.getsockname()[1]
        )
    monkeypatch.setenv("LUCEBOX_THREADS", "many")
    assert "LUCEBOX_THREADS" in refusal("serve")


def test_bench_reports_rates(tiny_model):
    argv = [*COMMAND, "bench", tiny_model, "--depth", "100", "--runs", "1"]
    rates = json.loads(subprocess.check_output([*argv, "--json"]))
    assert (
        rates["depth"] == 100
        and min(rates["prefill"], rates["decode"], rates["decode_gb_per_s"]) > 0
    )
    assert "GB/s" in subprocess.check_output(argv, text=True)
