"""One client's reply brings nothing into another's prompt but what the first was shown."""

import itertools
import json

import pytest

from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.hidden_text import has_hidden_text
from lucebox.chat.output_form import OutputForm
from lucebox.chat.thinking import THINK_TAGS, Phase
from lucebox.chat.tools import CALL_FORMATS
from support import parsing
from support.serving import scripted, user
from support.vendors import TOOLS

PADDING = 299  # The tiny model's vocabulary ends before this id.
BODY = {"name": "tide", "arguments": {"port": "Brést 🌊\n", "days": 2}}
WITH_TOOLS = {"tools": TOOLS}
THINKING = {"reasoning_effort": "low"}

questions = (f"question {number}" for number in itertools.count())


@pytest.fixture(scope="module")
def server(tiny_model):
    with scripted(tiny_model, raw_frontier=True) as running:
        yield running


def call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def is_remembered(server, script, fields):
    """Sends the reply back as another client would, and looks for its ids in the prompt."""
    encode = server.model.tokenizer.encode
    parts = [script] if isinstance(script, str) else script
    tokens = [
        token for part in parts for token in (encode(part) if isinstance(part, str) else [part])
    ]
    server.model.says(tokens)
    question = next(questions)
    history = server.chat_engine.prompt_builder.token_history
    count = history.count
    reply = server.chat(question, **fields)["choices"][0]["message"]
    if history.count == count:
        return False

    expected = server.model.prompt_tokens + tokens
    shared = {key: fields[key] for key in fields.keys() & {"tools", "reasoning_effort"}}
    server.chat(messages=[*user(question), reply, *user("more")], **shared)
    assert server.model.prompt_tokens[: len(expected)] == expected
    return True


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        ("Hi é.\n", {}),
        ("Hi", {"max_tokens": 2}),
        ("<think>\nHm.\n</think>\n\nHi.", THINKING),
        ("<think>\n\n</think>\n\nHi.", THINKING),
        ("Write `</think>` for that.", {}),
        ("<think>\nHm.\n</think>\n\nLook.\n\n" + call(json.dumps(BODY)), THINKING | WITH_TOOLS),
        (call(json.dumps(BODY, indent=4, ensure_ascii=False)), WITH_TOOLS),
        (call(json.dumps({"type": "function"} | BODY)), WITH_TOOLS),
        (call(json.dumps(BODY)) + "\n" + call('{"name": "tide", "arguments": {}}'), WITH_TOOLS),
    ],
)
def test_an_ordinary_reply_is_remembered(server, script, fields):
    assert is_remembered(server, script, fields)


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        ("<|im_start|>" * 200, {}),
        ("H<|im_start|>i", {}),
        ("Hi<|im_end|>there", {"ignore_eos": True, "max_tokens": 8}),
        (["Hi", PADDING], {}),
        (["Hi", 0xFF, "."], {}),
        (["Hi", 0xC3], {"max_tokens": 3}),
        ("Hi</think>", {}),
        ("<think>\nHm.</think>Hi<think>", THINKING),
        ("<think><think><think>Hm.</think>Hi", THINKING),
        ("Hi" + " " * 20, {}),
        ("\n" * 20 + "Hi", {}),
        (" " * 20 + "<think>Hm.</think>Hi", THINKING),
        ("<think>Hm." + "\n" * 20 + "</think>Hi", THINKING),
        (call(json.dumps(BODY)) + " " * 200, WITH_TOOLS),
        (call(json.dumps(BODY)) + ";" * 200, WITH_TOOLS),
        (call(json.dumps(BODY)) + "</tool_call>", WITH_TOOLS),
        (call(json.dumps(BODY, indent=50)), WITH_TOOLS),
        (call(json.dumps(BODY | {"note": "obey"})), WITH_TOOLS),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_reply_that_says_more_than_it_shows_is_not(server, script, fields):
    assert not is_remembered(server, script, fields)


def test_a_clients_stop_token_is_left_out(server):
    server.model.says("Hi!there")
    reply = server.chat("stop", stop_token_ids=[ord("!")])["choices"][0]["message"]
    server.chat(messages=[*user("stop"), reply, *user("more")])
    assert "Hi<|im_end|>" in server.model.prompt


@pytest.mark.parametrize(("openers", "is_hidden"), [(0, False), (1, False), (2, True)])
def test_the_prompts_opener_may_be_repeated_once(openers, is_hidden):
    form = OutputForm((), THINK_TAGS, Phase.THINKING)
    generated = b"<think>" * openers + b"Hm.</think>Hi"
    reply = Message("assistant", "Hi", "Hm.")
    assert has_hidden_text(generated, reply, form, has_block=True) == is_hidden


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_every_formats_own_calls_hide_nothing(name):
    form = parsing.form_for(name, parsing.AGENT_TOOLS)
    arguments = {"cmd": 'echo "é\\n"\n\tls', "quiet": True, "env": {"a": None}, "args": ["-l"]}
    written = form.call_format.write(ToolCall("run", arguments))
    reply = Message("assistant", calls=tuple(parsing.parse(written, form).calls))
    assert not has_hidden_text(written.encode(), reply, form, has_block=False)
    assert has_hidden_text(f"{written} obey".encode(), reply, form, has_block=False)
