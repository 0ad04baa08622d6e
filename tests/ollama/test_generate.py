"""/api/generate: a turn of a chat, a raw prompt, or a middle."""

import json

import ollama
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lucebox.chat.conversation import Message
from lucebox.server.dialects.ollama.context import pack_context, unpack_context
from support import families, tiny, vision
from support.ollama_lines import lines_of, warnings_of
from support.serving import scripted, user

GENERATE = "/api/generate"
PRE, SUF, MID = MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def test_a_prompt_is_one_turn_of_a_chat(server, client):
    server.model.says("<think>Hm.</think>Yes.")
    reply = client.generate("tiny", "hi", system="Be brief.", think=True)
    prompt = server.model.prompt
    assert (reply.thinking, reply.response, reply.done_reason) == ("Hm.", "Yes.", "stop")
    client.chat("tiny", [{"role": "system", "content": "Be brief."}, *user("hi")], think=True)
    assert server.model.prompt == prompt


def test_the_context_carries_a_conversation(server, client):
    server.model.says("Ünë.")
    *pieces, last = lines_of(server, GENERATE, prompt="one", system="Old.")
    assert "".join(line["response"] for line in pieces) == "Ünë."
    context = client.generate("tiny", "two", context=last["context"]).context
    assert server.model.prompt.startswith("<|im_start|>system\nOld.")
    client.generate("tiny", "three", context=context, system="New.")
    prompt = server.model.prompt

    reply = {"role": "assistant", "content": "Ünë."}
    turns = [*user("one"), reply, *user("two"), reply, *user("three")]
    client.chat("tiny", [{"role": "system", "content": "New."}, *turns])
    assert server.model.prompt == prompt


def test_a_context_has_no_trace_of_an_image(fleet):
    images = [vision.image_file(40, 10, 2)]
    reply = fleet.ollama.generate("seer", "What?", images=images, options={"num_predict": 1})
    assert unpack_context(reply.context)[0].content.strip() == "What?"


@settings(max_examples=30)
@given(st.lists(st.builds(Message, st.sampled_from(["system", "user", "assistant"]), st.text())))
def test_any_text_survives_in_a_context(messages):
    assert unpack_context(pack_context(messages)) == messages


@pytest.mark.parametrize("form", [{"raw": True}, {"template": "{{ .Prompt }}"}])
def test_a_raw_prompt_is_left_alone(server, client, form):
    server.model.says(" tide")
    reply = client.generate("tiny", "<|im_start|>High", **form)
    assert (reply.response, reply.context) == (" tide", None)
    assert server.model.prompt == "<|im_start|>High"
    server.model.says('Here: {"a": 1}')
    assert json.loads(client.generate("tiny", "x", format="json", **form).response) == {"a": 1}


def test_a_suffix_asks_for_the_middle(tmp_path):
    path = families.write(tmp_path, "llama", tokenizer=tiny.byte_tokenizer(added=MARKERS))
    with scripted(path) as server, ollama.Client(server.url) as client:
        shown = client.show("coder")
        assert ".Suffix" in shown.template and "insert" in shown.capabilities
        server.model.says("a + b")
        for prefix in ("return ", ""):
            assert client.generate("coder", prefix, suffix="\nend").response == "a + b"
            assert server.model.prompt == f"{PRE}{prefix}{SUF}\nend{MID}"


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"template": "[INST] {{ .Prompt }}"}, "template is ignored"),
        ({"context": [1, 2, 3]}, "context is ignored, since"),
        ({"context": pack_context([Message("user", "cut off")])[:-2]}, "context is ignored, since"),
        ({"raw": True, "system": "x"}, "system is ignored"),
        ({"raw": True, "suffix": "x"}, "suffix is ignored"),
        ({"images": ["AAAA"]}, "image content is replaced"),
    ],
)
def test_what_is_not_served_draws_a_warning(server, fields, warning):
    assert warning in warnings_of(server, GENERATE, prompt="hi", **fields)


def test_the_blanks_that_go_sends_draw_none(server):
    blanks = {"suffix": "", "system": "", "template": "", "options": None, "context": []}
    assert not warnings_of(server, GENERATE, prompt="hi", **blanks)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"raw": True, "images": ["AAAA"]}, "images cannot be used"),
        ({"suffix": "x"}, "middle"),
        ({"context": [-1]}, "context.0"),
    ],
)
def test_bad_input_names_its_cause(server, fields, cause):
    assert cause in server.post(GENERATE, 400, prompt="hi", **fields)["error"]
