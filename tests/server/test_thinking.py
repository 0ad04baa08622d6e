"""Thinking controls and budgets. A token is a byte or a marker, so counts can be read off."""

import json
import shutil
from contextlib import contextmanager

import pytest

from lucebox.chat.loops import ends_in_loop
from support import families, serving, tiny, vendors
from support.scheduling import fix_acceptance, make_rows_free
from support.serving import user

ON = {"thinking": {"type": "enabled"}}
RAMBLE = (
    "<think>" + "".join(chr(97 + i * i % 23 + i // 90 % 3) for i in range(1500)) + "</think>Answer"
)
CARD = {
    "name": "Tiny",
    "source": "https://example.com",
    "verified_at": "2026-01-01",
    "max_tokens": 2000,
}


def choice(server, **body):
    return server.chat(**body)["choices"][0]


def details(server, **body):
    return tuple(choice(server, **body)["finish_details"].values())


def budget(tokens, **more):
    return {"thinking": {"type": "enabled", "budget_tokens": tokens, **more}}


@pytest.fixture(scope="module", params=["plain", "speculating"])
def scripted(request):
    """Each test also runs with the caches on, and with the script drafted ahead."""

    @contextmanager
    def start(path, **options):
        if request.param == "speculating":
            options |= {"speculation": "auto", "prefix_cache_budget": "9MB", "raw_frontier": True}
        with serving.scripted(path, **options) as server:
            if request.param == "speculating":
                draft_the_script(server)
            yield server

    return start


def draft_the_script(server):
    """Makes the script the n-gram drafter's history, so that it is accepted many tokens a step."""
    instance = server.chat_engine.instance
    make_rows_free(instance)
    fix_acceptance(instance, 0.9)
    says = server.model.says

    def says_and_drafts(*arguments, **options):
        says(*arguments, **options)
        instance.scheduler.speculator.drafting.add_reply(server.model.script)

    server.model.says = says_and_drafts


@pytest.fixture(scope="module")
def server(scripted, tiny_model):
    with scripted(tiny_model) as running:
        yield running


@pytest.fixture
def carded(scripted, tiny_model, tmp_path):
    def start(card, **flags):
        (tmp_path / "tiny.json").write_text(json.dumps(CARD | card))
        return scripted(tiny_model, model_cards_dir=tmp_path, **flags)

    return start


@pytest.mark.parametrize(
    ("controls", "is_on"),
    [
        ({}, False),
        ({"thinking": None, "reasoning": None, "reasoning_effort": None}, False),
        (
            {"chat_template_kwargs": {"enable_thinking": True}, "thinking": {"type": "disabled"}},
            True,
        ),
        ({"chat_template_kwargs": {"enable_thinking": False}, **ON}, False),
        ({"thinking": {"type": "adaptive"}, "reasoning_effort": "none"}, True),
        ({"thinking": {"type": "disabled"}, "reasoning": {"effort": "high"}}, False),
        ({"reasoning": {"effort": "none"}, "reasoning_effort": "high"}, False),
        ({"reasoning": {}, "reasoning_effort": "none"}, False),
        ({"reasoning_effort": "minimal"}, True),
        ({"reasoning": {}}, True),
        ({"output_config": {"effort": "high"}}, False),
        ({**ON, "max_tokens": 15}, False),
        (budget(0), False),
    ],
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_every_dialect_takes_every_switch(server, path, controls, is_on):
    server.model.says("ok")
    reply = server.post(path, messages=user("hi"), input="hi", **controls)
    assert server.model.prompt.endswith("assistant\n" if is_on else "<think></think>")
    assert ("finish_details" in reply.get("choices", [reply])[0]) == is_on


def test_efforts_choose_tiers(scripted, tiny_model):
    tiers = {
        f"reasoning_effort_{name}": 20 + i
        for i, name in enumerate(["low", "medium", "high", "x_high", "max"])
    }
    with scripted(tiny_model, reasoning_default="medium", **tiers) as server:
        server.model.says(RAMBLE)
        for effort, tokens in {"minimal": 20, None: 21, "odd": 22, "xhigh": 23, "max": 24}.items():
            assert details(server, reasoning_effort=effort)[:2] == ("hard", tokens + 1)
        assert details(server, output_config={"effort": "low"}, **ON)[1] == 21
        assert server.get("/props")["reasoning"]["default"] == "medium"


def test_a_natural_close_is_counted_exactly(server):
    server.model.says("<think>abc</think>\n\nYes")
    reply = server.chat(**budget(5))
    assert tuple(reply["choices"][0]["finish_details"].values()) == ("natural", 5, 6, 11)
    assert reply["usage"]["completion_tokens"] == 11
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["reasoning"], message["content"]) == (
        "abc",
        "abc",
        "Yes",
    )
    assert message["reasoning_details"] == [{"type": "reasoning.text", "text": "abc"}]


def test_the_close_counts_generated_tokens_and_lands_in_the_live_sequence(carded):
    with carded({"hard_limit_reply_budget": 256}) as server:
        server.model.says(RAMBLE)
        assert details(server, max_tokens=1000, **ON) == ("hard", 745, 7, 752)
        (sequence,) = server.model.sequences  # no second prompt
        assert (
            sequence.tokens[sequence.prompt_length + 744]
            == server.model.tokenizer.added_tokens["</think>"]
        )


@pytest.mark.parametrize(
    ("body", "thinking"),
    [
        ({"max_tokens": 96, **budget(24)}, 25),
        ({"max_tokens": 100, **ON}, 51),  # below the reserve, each phase gets half
        ({"max_tokens": 100, **budget(30, reply_budget=30)}, 31),
        (
            {
                "max_tokens": 100,
                "thinking": {"type": "enabled", "max_thinking_tokens": 999, "reply_budget": 10},
            },
            91,
        ),
        ({"max_tokens": 16, **budget(1)}, 2),
    ],
)
def test_a_hard_close_still_answers(server, body, thinking):
    server.model.says(RAMBLE)
    found = choice(server, **body)
    assert (found["message"]["content"], found["finish_reason"]) == ("Answer", "stop")
    assert tuple(found["finish_details"].values())[:2] == ("hard", thinking)
    last = server.stream("/v1/chat/completions", messages=user("hi"), **body)[-1]["choices"][0]
    assert last["finish_details"] == found["finish_details"]


def test_the_reply_may_run_to_the_limit_and_is_never_cut_by_the_budget(server):
    server.model.says("<think>a</think>" + RAMBLE[7:400])
    found = choice(server, max_tokens=200, **budget(10, reply_budget=10))
    assert (found["finish_reason"], *found["finish_details"].values()) == (
        "length",
        "natural",
        3,
        197,
        200,
    )


def test_the_hint_is_forced_only_if_it_leaves_room(carded):
    with carded({"thinking_terminator_hint": " Enough.\n</think>\n\n"}) as server:
        server.model.says(RAMBLE)
        roomy = choice(server, max_tokens=100, **budget(10))
        assert (
            roomy["message"]["reasoning"].endswith(" Enough.")
            and roomy["message"]["content"] == "Answer"
        )
        assert tuple(roomy["finish_details"].values()) == ("hard", 20, 9, 29)
        assert details(server, max_tokens=100, **budget(10, reply_budget=23))[1] == 11


def test_a_hint_that_lacks_the_marker_still_closes_the_block(carded):
    with carded({"thinking_terminator_hint": " Enough."}) as server:
        server.model.says(RAMBLE)
        message = choice(server, max_tokens=100, **budget(10))["message"]
        assert message["reasoning"].endswith(" Enough.") and message["content"] == "Answer"


def test_the_soft_window_does_not_let_a_model_skip_the_reply_that_it_owes(carded):
    with carded({"hard_limit_reply_budget": 256, "soft_limit_reply_budget": 999}) as server:
        server.model.says("ab<|im_end|></think>{}")
        found = choice(server, response_format={"type": "json_object"}, **budget(100))
        assert (found["message"]["content"], found["finish_details"]["close_kind"]) == (
            "{}",
            "natural",
        )


def test_a_stop_in_mid_thought_closes_the_block_and_the_model_answers(server):
    server.model.says("<think>abc<|im_end|></think>Answer")
    found = choice(server, **ON)
    assert (found["message"]["reasoning"], found["message"]["content"]) == ("abc", "Answer")
    assert tuple(found["finish_details"].values()) == ("soft", 5, 7, 12)


@pytest.mark.parametrize("ending", ["", "</think>"])
def test_a_stop_after_a_call_in_the_thought_is_final(server, ending):
    call = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
    server.model.says(f"<think>abc{call}{ending}<|im_end|></think>More")
    found = choice(server, tools=vendors.TOOLS, **ON)
    assert (found["finish_reason"], found["message"]["content"]) == ("tool_calls", None)


def test_no_draft_is_accepted_beyond_a_stop_string(server):
    server.model.says("<think>abc</think>one two THREE four five six seven")
    reply = server.chat(stop="THREE", **ON)
    assert reply["choices"][0]["message"]["content"] == "one two "
    assert reply["usage"]["completion_tokens"] == 18
    is_speculating = server.chat_engine.settings.speculation == "auto"
    assert (reply["usage"]["timings"]["accepted_tokens"] in range(10, 18)) == is_speculating


def test_a_marker_of_several_tokens(carded):
    with carded({"thinking_marker": "[/T]"}) as server:
        server.model.says("[T]abcdefghij")
        found = choice(server, **budget(6))
        assert (found["message"]["reasoning"], found["message"]["content"]) == ("abc", "defghij")
        assert found["finish_details"]["thinking_tokens"] == 10


def test_the_soft_close_waits_for_its_window_and_its_rank(carded):
    with carded({"hard_limit_reply_budget": 256, "soft_limit_reply_budget": 276}) as server:
        server.model.says(RAMBLE, wants_to_close=True)
        assert details(server, **budget(100)) == ("soft", 81, 7, 88)
        server.model.says(RAMBLE)
        assert details(server, **budget(100))[:2] == ("hard", 101)


@pytest.mark.parametrize(
    ("form", "ending"),
    [
        ("directive", "<think>\n40 then 50\n"),
        ("comment", "<think>\n<!-- 40 then 50 -->\n"),
        ("none", "assistant\n"),
    ],
)
def test_the_preamble(carded, form, ending):
    with carded(
        {"thinking_preamble": "{think_max} then {reply_max}", "thinking_preamble_format": form}
    ) as server:
        server.model.says("<think>" * (form == "none") + "ab</think>c")
        assert choice(server, max_tokens=100, **budget(40))["message"]["reasoning"] == "ab"
        assert server.model.prompt.endswith(ending)
        counted = server.post(
            "/v1/messages/count_tokens", messages=user("hi"), max_tokens=100, **budget(40)
        )
        assert counted["input_tokens"] == len(server.model.prompt_tokens)


def test_the_watchdog_acts_only_after_a_forced_close(server):
    loop = "same old words. " * 9
    server.model.says("<think>abcdefghij</think>" + loop)
    cut = choice(server, **budget(5))
    assert (cut["finish_reason"], cut["message"]["content"]) == ("length", loop[:48])
    assert cut["finish_details"]["degenerate_decode"] is True
    assert choice(server, **budget(50))["message"]["content"] == loop
    run = list(range(80))
    assert ends_in_loop(run * 3) and not ends_in_loop([-1] * 80 + run * 2)
    assert not ends_in_loop([*run, 80] * 3) and not ends_in_loop(run[:11] * 3)


def test_a_stop_with_nothing_said_is_skipped_for_sixteen_tokens(server):
    server.model.says("<think>a</think>\n<|im_end|>Yes<|im_end|>more")
    assert choice(server, **ON)["message"]["content"] == "Yes"
    server.model.says("<think>a</think></think><|im_end|>Yes")
    assert choice(server, **ON)["message"]["content"] == "Yes"
    server.model.says("<think>a</think>" + "\n" * 16 + "<|im_end|>Yes")
    assert choice(server, **ON)["message"]["content"] == ""


def test_running_out_inside_thinking_is_reported_only_when_true(scripted, tiny_model):
    with scripted(tiny_model, hard_limit_reply_budget=0) as server:
        server.model.says(RAMBLE)
        found = choice(server, max_tokens=50, **budget(10))
        assert (found["finish_reason"], *found["finish_details"].values()) == (
            "length",
            "natural",
            50,
            0,
            50,
        )
        server.model.says("<think>abc")
        found = choice(server, max_tokens=50, **ON)
        assert (found["finish_reason"], *found["finish_details"].values()) == (
            "stop",
            "natural",
            5,
            0,
            5,
        )


def test_a_block_that_opens_unasked_is_budgeted_or_closed_at_once(server):
    server.model.says(RAMBLE)
    assert details(server, max_tokens=100)[:2] == ("hard", 51)
    refused = choice(server, reasoning_effort="none")["message"]
    assert refused == {"role": "assistant", "content": "Answer"}


def test_a_model_that_cannot_think_ignores_the_controls(scripted, tmp_path, capfd):
    template = "{{ messages[0].content }}"
    with scripted(
        tiny.write_safetensors(tmp_path, template=template), think_max_tokens=9
    ) as server:
        assert "--think-max-tokens has no effect" in capfd.readouterr().err
        server.model.says("<think>a")
        found = choice(server, **budget(1))
        assert found["message"]["content"] == "<think>a" and "finish_details" not in found
        assert server.get("/props")["reasoning"] == {
            "supported": False,
            "supported_efforts": [],
            "default": None,
        }


def test_gemmas_channels_use_the_same_machine_and_default_to_on_with_tools(scripted, tmp_path):
    folder = vendors.write_model(tmp_path / "gemma-4-31b-it", "gemma-4")
    gemma = families.write(tmp_path / "weights", "gemma4")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(gemma / name, folder)
    with scripted(folder) as server:
        call = '<|tool_call>call:tide{port:<|"|>Brest<|"|>}<tool_call|>'
        server.model.says(f"<|channel>thought\nabcdefgh<channel|>{call}<|tool_response>junk")
        found = choice(server, tools=vendors.TOOLS, thinking={"budget_tokens": 12})
        assert "<|think|>" in server.model.prompt
        assert (found["message"]["reasoning"], found["message"]["content"]) == ("abc", None)
        assert found["message"]["tool_calls"][0]["function"]["arguments"] == '{"port": "Brest"}'
        assert tuple(found["finish_details"].values())[:2] == ("hard", 13)
        server.model.says("Hi")
        assert "finish_details" not in choice(server)


def test_a_stop_after_a_draft_and_more_thought_closes_the_block(server):
    call = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
    server.model.says(f"<think>I could {call} but no.<|im_end|></think>May I?")
    message = server.chat(tools=vendors.TOOLS, reasoning_effort="low")["choices"][0]["message"]
    assert (message["content"], message.get("tool_calls")) == ("May I?", None)
