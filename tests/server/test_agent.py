"""Long conversations on the real engine, with thinking, grammars, tools and side requests."""

import json
from contextlib import contextmanager
from itertools import pairwise

import pytest

from lucebox.loader.model import load_model
from lucebox.settings import load_settings
from support import drafts, families
from support.scheduling import make_rows_free
from support.serving import daemon, in_thread, user

PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Oslo"]}}, "required": ["port"]}
TOOLS = [{"function": {"name": "tide", "parameters": PORT | {"additionalProperties": False}}}]
ASCII = {str(token): -100 for token in range(128, 256)}  # a random model's text must survive JSON
# A reply is not remembered if it has control tokens, stray thinking markers or padding ids.
ONLY_SHOWN = ASCII | {str(token): -100 for token in (256, 257, 259, 260, *range(263, 320))}


@contextmanager
def serving(path, **options):
    settings = load_settings(model=str(path), threads=2, **options)
    with in_thread(load_model(settings), settings) as server:
        yield server


def converse(server, turns=10, **fields):
    """An agent that sends back what it got, less the reasoning. Returns each reply."""
    messages = user("Plan a voyage. " * 20)
    replies = []
    for turn in range(turns):
        reply = server.chat(
            messages=messages,
            tools=TOOLS,
            tool_choice="auto" if turn % 2 else TOOLS[0],
            **{
                "temperature": turn % 3 / 2,
                "seed": turn,
                "logprobs": True,
                "max_tokens": 30 if turn % 2 else 120,
            },
            **fields,
        )
        replies.append(reply)
        said = {k: v for k, v in reply["choices"][0]["message"].items() if "reasoning" not in k}
        calls = said.get("tool_calls", [])
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "06:12"} for call in calls
        ]
        messages = [*messages, said, *(results or user(f"Go on, step {turn}."))]
        server.chat(f"Give a title to talk {turn}.", max_tokens=3)
    return replies


def essence(replies):
    choices = [json.loads(json.dumps(reply["choices"][0])) for reply in replies]
    for call in (call for choice in choices for call in choice["message"].get("tool_calls", [])):
        del call["id"]
    return choices


def ends_inside_a_call(reply):
    (choice,) = reply["choices"]
    text = "".join(entry["token"] for entry in (choice.get("logprobs") or {}).get("content", []))
    return text.count("<tool_call>") > text.count("</tool_call>")


def assert_only_what_is_new(replies):
    for last, reply in pairwise(replies):
        # The client never saw a call that was cut off, so the next turn goes on without it.
        known = last["usage"]["prompt_tokens" if ends_inside_a_call(last) else "total_tokens"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= known - 1


THINKING = {"thinking": {"type": "enabled", "budget_tokens": 8}, "logit_bias": ONLY_SHOWN}


@pytest.mark.parametrize(
    ("family", "kind"),
    [("qwen35", "mtp"), ("qwen35moe", "dflash"), ("gemma4", "model"), ("laguna", "lookup")],
)
def test_ten_turns_give_the_same_bits_and_prefill_only_what_is_new(tmp_path, family, kind):
    path = families.write(tmp_path / "model", family, mtp=kind == "mtp")
    draft = {"dflash": str(drafts.write(tmp_path / "draft")), "model": str(path)}.get(kind)
    with serving(path, speculation="off", prefix_cache_budget=0) as server:
        wanted = converse(server, **THINKING)
    assert all(choice["message"]["tool_calls"] for choice in essence(wanted)[::2])

    for is_restored in (False, True):
        with serving(path, draft=draft, kv_cache_dir=tmp_path / "kv") as server:
            make_rows_free(server.chat_engine.instance)
            replies = converse(server, **THINKING)
            props = server.get("/props")
        assert essence(replies) == essence(wanted)
        assert_only_what_is_new(replies)
        assert sum(reply["usage"]["timings"]["accepted_tokens"] for reply in replies) > 100
        assert props["speculative_mode"] == kind and props["prefix_cache"]["lifetime_hits"] >= 9
        assert bool(props["full_cache"]["lifetime_hits"]) == is_restored
        assert props["tool_replay"]["current_entries"] >= 10


def test_a_thinking_conversation_goes_on_after_a_restart(tmp_path):
    path = families.write(tmp_path, "qwen35")
    messages = user("Plan a voyage.")
    usages = []
    for _ in range(3):
        with serving(path, kv_cache_dir=tmp_path / "kv") as server:
            usages.append(reply := server.chat(messages=messages, max_tokens=40, **THINKING))
        said = {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
        messages = [*messages, said, *user("<b>More</b>")]
    assert_only_what_is_new(usages)


def test_without_the_token_history_a_reply_does_not_depend_on_the_servers_past(tmp_path):
    path = families.write(tmp_path, "qwen35")
    with serving(path, raw_frontier=False) as server:
        first, second = converse(server, 2, **THINKING)
        assert not server.get("/props")["tool_replay"]["max_entries"]
    assert first["choices"][0]["message"]["reasoning_content"]  # The second turn lacks this.
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert -32 < cached - first["usage"]["prompt_tokens"] < 9


def test_smollm2_prefills_only_what_is_new(smollm2):
    with daemon(smollm2) as server:
        assert_only_what_is_new(converse(server))


def test_cached_tokens_in_every_dialect(tiny_model):
    with serving(tiny_model) as server:
        usage = server.chat("x" * 200, max_tokens=1, n=3)["usage"]
        total = usage["prompt_tokens"]
        text = user("x" * 200)
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        assert (
            server.chat("x" * 200, max_tokens=1, n=3)["usage"]["prompt_tokens_details"][
                "cached_tokens"
            ]
            == total - 1
        )
        found = server.openai.responses.create(model="m", input=text, max_output_tokens=1).usage
        assert (found.input_tokens, found.input_tokens_details.cached_tokens) == (total, total - 1)
        with server.anthropic.messages.stream(model="m", messages=text, max_tokens=1) as stream:
            found = stream.get_final_message().usage
        assert (found.input_tokens, found.cache_read_input_tokens) == (1, total - 1)


@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_a_recurrent_model_resumes_at_a_stop_string(tmp_path, speculation):
    options = {"temperature": 1, "seed": 1, "ignore_eos": True, "logit_bias": ASCII}
    path = families.write(tmp_path, "qwen35")
    with serving(path, speculation=speculation) as server:
        whole = server.post("/v1/completions", prompt="Tides", max_tokens=200, **options)
    with serving(path, speculation=speculation, draft=str(path)) as server:
        if speculation == "auto":
            make_rows_free(server.chat_engine.instance)
        recorded = []
        submit = server.chat_engine.instance.engine.submit
        server.chat_engine.instance.engine.submit = lambda requests, _: (
            recorded.extend(requests) or submit(requests)
        )
        stop = whole["choices"][0]["text"][100:104]
        cut = server.post("/v1/completions", prompt="Tides", max_tokens=200, stop=stop, **options)
        known = cut["usage"]["total_tokens"]
        # The next prompt parts from the reply at its last token.
        prompt = [*recorded[0].sequence.tokens[: known - 1], 200, 201]
        usage = server.post("/v1/completions", prompt=prompt, max_tokens=1)["usage"]
    assert cut["choices"][0]["finish_reason"] == "stop"
    assert usage["prompt_tokens_details"]["cached_tokens"] == known - 1
