"""Whatever a model with random weights writes under a grammar must pass jsonschema."""

import json

import jsonschema
import pytest

from lucebox.chat.conversation import Conversation, Tool, ToolCall, ToolChoice
from lucebox.chat.grammar.grammars import grammar_for
from lucebox.chat.grammar.matcher import GrammarCompiler
from lucebox.chat.tools import CALL_FORMATS, call_format_named
from lucebox.models import open_checkpoint
from lucebox.settings import Settings
from support import serving, vendors
from support.grammars import grammar_accepts
from support.parsing import ARGUMENT_GRAMMARS
from support.stepping import load

VOCAB_SIZE = 300
SCHEMA = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 99},
        "sea": {"$ref": "#/$defs/sea"},
        "deep": {"type": "boolean"},
        "at": {
            "type": "object",
            "properties": {"x": {"const": 3}},
            "required": ["x"],
            "additionalProperties": False,
        },
    },
    "required": ["sea", "at"],
    "additionalProperties": False,
    "$defs": {"sea": {"enum": ["calm", "rough"]}},
}
TOOLS = [{"function": {"name": name, "parameters": SCHEMA}} for name in ("tide", "wind")]
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}


def random_server(path, **settings):
    return serving.in_thread(load(path), Settings(**settings))


@pytest.fixture(scope="module")
def server(tiny_model):
    with random_server(tiny_model) as server:
        yield server


@pytest.mark.parametrize("name", ARGUMENT_GRAMMARS)
def test_a_required_call_is_valid_in_every_argument_grammar(tiny_model, name):
    with random_server(tiny_model, tool_format=name) as server:
        options = {"tools": TOOLS, "temperature": 2, "seed": 0, "n": 8, "max_tokens": 2500}
        required = server.chat(tool_choice="required", parallel_tool_calls=False, **options)
        named = server.chat(tool_choice={"function": {"name": "wind"}}, **options)
    for choice in required["choices"] + named["choices"]:
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
        (call,) = choice["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
    for choice in named["choices"]:
        assert choice["message"]["tool_calls"][0]["function"]["name"] == "wind"


def test_a_grammar_can_require_markers_that_are_control_tokens(tmp_path):
    with random_server(vendors.write_model(tmp_path, "gemma-4")) as server:
        reply = server.chat(
            tools=TOOLS, tool_choice={"function": {"name": "tide"}}, thinking={"budget_tokens": 9}
        )
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


@pytest.mark.parametrize("thinking", [{}, {"thinking": {"type": "enabled", "budget_tokens": 12}}])
def test_a_response_format_in_every_dialect_starts_after_thinking(server, thinking):
    options = {"temperature": 1, "seed": 3, "max_tokens": 200, **thinking}
    flat = {"type": "json_schema", "schema": SCHEMA}
    chat = server.chat(response_format=RESPONSE_FORMAT, **options)["choices"][0]
    message = server.post(
        "/v1/messages", messages=serving.user("hi"), output_config={"format": flat}, **options
    )
    response = server.post("/v1/responses", input="hi", text={"format": flat}, **options)
    text = chat["message"]["content"]
    assert text == message["content"][-1]["text"] == response["output"][-1]["content"][0]["text"]
    jsonschema.validate(json.loads(text), SCHEMA)
    assert chat["finish_reason"] == "stop"
    assert bool(chat["message"].get("reasoning")) == bool(thinking)


@pytest.mark.parametrize(
    "unenforceable",
    [
        {"type": "string", "pattern": "(?<=a)(", "maxLength": 2},
        {"type": "string", "format": "unheard-of", "maxLength": 2},
        {"type": "boolean", "not": {"const": 1}, "if": {}, "x-guidance": 1},
        {"type": "boolean", "$ref": "#/nowhere"},
        {"enum": [1], "minimum": 5, "maximum": 0},
    ],
)
def test_what_cannot_be_enforced_is_relaxed(server, unenforceable):
    schema = {
        "type": "object",
        "properties": {"a": unenforceable},
        "required": ["a"],
        "additionalProperties": False,
    }
    reply = server.chat(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}, max_tokens=99
    )
    assert list(json.loads(reply["choices"][0]["message"]["content"])) == ["a"]


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_strict_tools_leave_prose_free_and_hold_calls_to_the_schema(tiny_model, name):
    tokenizer = open_checkpoint(tiny_model).load_tokenizer()
    call_format = call_format_named(name)
    parameters = vendors.TIDE["parameters"] | {"additionalProperties": False}
    tool = Tool("tide", parameters=parameters, strict=True)
    grammar = grammar_for(Conversation((), (tool,), ToolChoice()), [tool], call_format).text
    start = GrammarCompiler(tokenizer, VOCAB_SIZE, tokenizer.special_tokens).compile(grammar)

    def accepts(text):
        return grammar_accepts(start, tokenizer, text)

    def written(**arguments):
        text = call_format.write(ToolCall("tide", arguments))
        return text.replace("'", '"')  # Constrained LFM calls use JSON's quotes.

    assert accepts("No call <b> today.")
    assert accepts("Looking. " + written(port="a <b>\né", days=2))
    assert accepts(written(port=""))
    assert not accepts(written(days=2))
    for opener in call_format.other_openers:
        assert accepts(written(port="a").replace(call_format.opener, opener))
        assert not accepts(written(days=2).replace(call_format.opener, opener))
    two_calls = call_format.write_all([ToolCall("tide", {"port": port}) for port in "ab"])
    assert accepts(two_calls.replace("'", '"')) == call_format.parallel
    assert not accepts(written(port="a").replace("tide", "tidy"))


def test_impossible_constraints_are_refused(server):
    def error_for(**options):
        return server.chat(status=400, **options)["error"]["message"]

    assert "no tools" in error_for(tool_choice="required")
    assert "'x'" in error_for(tools=TOOLS, tool_choice={"function": {"name": "x"}})
    assert "schema" in error_for(response_format={"type": "json_schema"})
