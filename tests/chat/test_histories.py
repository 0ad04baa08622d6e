"""No template refuses a history, or loses a part of it."""

import itertools
import logging
import random

import pytest

from lucebox.chat.conversation import Message, Tool, ToolCall
from support import prompts, vendors

TOOLS = [Tool(**vendors.TIDE)]
SYSTEM = Message("system", "RULE")
USER = Message("user", "ASK")
REPLY = Message("assistant", "DONE")
CALL = Message("assistant", calls=(ToolCall("tide", {"port": "BREST"}, "call_1"),))
RESULT = Message("tool", "HIGH", call_id="call_1")


def random_history(rng):
    """Returns messages in any order of roles, and the texts in them."""
    texts = []

    def text(chance=0.9):
        if rng.random() > chance:
            return ""
        texts.append(f"text{len(texts)}x")
        return texts[-1]

    def call_id():
        return rng.choice(["", "a", "call_b", "toolu_0123456789"])

    def message(kind):
        if kind == "calls":
            count = rng.randint(1, 3)
            calls = tuple(ToolCall("tide", {"port": text(1)}, call_id()) for _ in range(count))
            return Message("assistant", text(0.5), rng.choice(["", "hm"]), calls)
        return Message(kind, text(), call_id=call_id() if kind == "tool" else "")

    kinds = rng.choices(
        ["system", "user", "assistant", "calls", "tool", "tool"], k=rng.randint(1, 8)
    )
    return list(map(message, kinds)), texts


@pytest.mark.parametrize("name", vendors.ALL)
def test_every_text_of_any_history_reaches_the_prompt_once(name, caplog):
    caplog.set_level(logging.INFO, "lucebox")
    rng = random.Random(0)
    for _ in range(50):
        messages, texts = random_history(rng)
        prompt = prompts.of_vendor(name).text(messages, rng.choice([TOOLS, []]))
        assert [text for text in texts if prompt.count(text) != 1] == [], messages
    assert "plain turns" not in caplog.text  # The trials foresaw each of the template's rules.


@pytest.mark.parametrize("name", vendors.ALL)
def test_a_history_without_a_user_turn_keeps_its_prefix(name):
    steps = [
        [
            Message("assistant", calls=(ToolCall("tide", {"port": f"PORT{step}"}, f"c{step}"),)),
            Message("tool", f"HIGH{step}", call_id=f"c{step}"),
        ]
        for step in range(3)
    ]
    history = [SYSTEM]
    known = "RULE"
    earlier = prompts.of_vendor(name).text(history, TOOLS)
    for step in steps:
        history += step
        prompt = prompts.of_vendor(name).text(history, TOOLS)
        assert prompt.startswith(earlier[: earlier.index(known) + len(known)])
        earlier = prompt
        known = step[-1].content


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        (
            "qwen3.5",
            [SYSTEM],
            "RULE<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant",
        ),
        ("qwen3.5", [SYSTEM, REPLY, USER], "RULE<|im_end|>\n<|im_start|>assistant\nDONE"),
        ("qwen3", [SYSTEM], "RULE<|im_end|>\n<|im_start|>assistant"),
        ("ministral-3", [SYSTEM, REPLY, REPLY, USER], "[INST][/INST]DONE\n\nDONE</s>[INST]ASK"),
        ("ministral-3", [USER, CALL, RESULT, USER], "HIGH[/TOOL_RESULTS] </s>[INST]ASK"),
        ("llama-3.1", [REPLY, USER], "\n\n<|eot_id|><|start_header_id|>assistant"),
    ],
)
def test_a_blank_turn_is_added_only_where_the_template_needs_it(name, messages, expected):
    assert expected in prompts.of_vendor(name).text(messages)


def test_a_split_reply_keeps_each_result_with_its_call():
    calls = (ToolCall("tide", {"port": "BREST"}, "a"), ToolCall("tide", {"port": "OSLO"}, "b"))
    history = [USER, Message("assistant", calls=calls), Message("tool", "LOW", call_id="b")]
    prompt = prompts.of_vendor("llama-3.1").text(history, TOOLS)
    assert prompt.index("BREST") < prompt.index("OSLO") < prompt.index("LOW")


def test_ids_get_the_form_that_a_template_demands(tiny_model, tmp_path):
    source = (
        "{% macro id(text) %}{% if text | length != 9 or not text.isalnum() %}"
        "{{ raise_exception('bad id') }}{% endif %}({{ text }}){% endmacro %}"
        "{% for m in messages %}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function }}{{ id(call.id) }}{% endfor %}"
        "{% if m.role == 'tool' %}{{ id(m.tool_call_id) }}{% endif %}{% endfor %}"
    )
    prompter = prompts.of_source(source, tiny_model, tmp_path)
    prompt = prompter.text([USER, CALL, RESULT])
    short_id = prompt[-len("(123456789)") :]
    assert prompt.endswith(f"{short_id}HIGH{short_id}")
    assert prompter.text([USER, CALL, RESULT, REPLY]).startswith(prompt)


def test_a_template_that_only_alternates_takes_every_order_of_roles(tiny_model, tmp_path):
    source = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    prompter = prompts.of_source(source, tiny_model, tmp_path)
    for history in itertools.permutations([SYSTEM, USER, REPLY, CALL, RESULT]):
        prompt = prompter.text(history)
        assert all(text in prompt for text in ("RULE", "ASK", "DONE", "BREST", "HIGH"))


def test_text_that_a_strict_template_drops_beside_calls_gets_a_turn(tiny_model, tmp_path):
    source = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}"
        "{% endif %}{% endfor %}{% for m in messages %}"
        "[{{ m.tool_calls[0].function.arguments.port if m.tool_calls else m.content }}]{% endfor %}"
    )
    history = [USER, Message("assistant", "PLAN", calls=CALL.calls), RESULT, REPLY]
    prompt = prompts.of_source(source, tiny_model, tmp_path).text(history)
    assert prompt == "[ASK][PLAN][BREST][HIGH][][DONE]"


def test_a_refusal_that_no_trial_foresaw_gives_plain_turns(tiny_model, tmp_path):
    source = (
        "{% for m in messages %}[{{ m.content }}{% for call in m.tool_calls %}"
        "{{ call.function.arguments.port + '' }}{% endfor %}]{% endfor %}"
    )
    call = Message("assistant", calls=(ToolCall("wind", {}, "call_1"),))
    prompt = prompts.of_source(source, tiny_model, tmp_path).text([USER, call, RESULT])
    written = '<tool_call>\n{"name": "wind", "arguments": {}}\n</tool_call>'
    assert prompt == f"[ASK][{written}][Tool result:\nHIGH]"


def test_a_refusal_that_quotes_the_prompt_stays_out_of_the_log(tiny_model, tmp_path, caplog):
    source = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{{ call.function.arguments.port or raise_exception(messages[0].content) }}"
        "{% endfor %}{% endfor %}"
    )
    call = Message("assistant", calls=(ToolCall("wind", {}, "call_1"),))
    with caplog.at_level(logging.INFO):
        prompts.of_source(source, tiny_model, tmp_path).text([USER, call, RESULT])
    assert "plain turns" in caplog.text
    assert USER.content not in caplog.text
