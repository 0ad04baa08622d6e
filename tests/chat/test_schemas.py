"""Unions, intersections and references in a tool's schema work in every call format."""

import jsonschema
import pytest

from lucebox.chat.conversation import Conversation, Tool, ToolCall, ToolChoice
from lucebox.chat.grammar.grammars import grammar_for
from lucebox.chat.grammar.matcher import GrammarCompiler
from lucebox.chat.tools import call_format_named
from lucebox.chat.tools.scanner import CallScanner, calls_in
from lucebox.models import open_checkpoint
from support.grammars import grammar_accepts
from support.parsing import ARGUMENT_GRAMMARS

VOCAB_SIZE = 300
STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


BY_NAME = closed(kind={"const": "name"}, value=STRING)
BY_NUMBER = closed(kind={"const": "number"}, value=INTEGER)
TAGGED_VALID = [{"kind": "name", "value": "7"}, {"kind": "number", "value": 7}]
TAGGED_INVALID = [{}, {"kind": "number", "value": "x"}, {"kind": "name"}]

# Each case has a schema, arguments that it allows, and arguments that it forbids.
CASES = {
    "anyOf": ({"anyOf": [BY_NAME, BY_NUMBER]}, TAGGED_VALID, TAGGED_INVALID),
    "oneOf with a type and references": (
        {
            "type": "object",
            "oneOf": [{"$ref": "#/$defs/name"}, {"$ref": "#/$defs/number"}],
            "$defs": {"name": BY_NAME, "number": BY_NUMBER},
        },
        TAGGED_VALID,
        TAGGED_INVALID,
    ),
    "a union beside shared properties": (
        {
            "type": "object",
            "properties": {"days": INTEGER, "port": STRING},
            "anyOf": [{"required": ["days"]}, {"required": ["port"]}],
        },
        [{"days": 2}, {"port": "2"}, {"days": 2, "port": "Brest"}],
        [{}],
    ),
    "a union with what is no object": (
        {"anyOf": [{"type": "null"}, closed(days=INTEGER)]},
        [{"days": 2}],
        [{}],
    ),
    "allOf": (
        {
            "allOf": [
                {"properties": {"days": {"type": ["integer", "string"], "minimum": 2}}},
                {"properties": {"days": {"type": "number", "minimum": 3}}, "required": ["days"]},
                {"properties": {"port": STRING}, "required": ["port"]},
            ]
        },
        [{"days": 3, "port": "7"}],
        [{}, {"days": 3}, {"days": 2, "port": "7"}, {"days": "x", "port": "7"}],
    ),
    "two unions": (
        {
            "properties": {"a": INTEGER, "b": INTEGER, "c": INTEGER},
            "allOf": [
                {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
                {"anyOf": [{"required": ["b"]}, {"required": ["c"]}]},
            ],
        },
        [{"b": 1}, {"a": 1, "c": 1}],
        [{}, {"a": 1}, {"c": 1}],
    ),
    "a union of constants": (
        closed(sea={"anyOf": [{"const": "calm"}, {"enum": ["rough"]}, INTEGER]}),
        [{"sea": "calm"}, {"sea": "rough"}, {"sea": 7}],
        [{"sea": "wet"}],
    ),
    "escaped references": (
        closed(a={"$ref": "#/$defs/x~1y%20z"}, b={"$ref": "#/$defs/w/anyOf/0", "title": "B"})
        | {"$defs": {"x/y z": STRING, "w": {"anyOf": [INTEGER | {"title": "W"}]}}},
        [{"a": "7", "b": 7}],
        [{"a": "7", "b": "x"}],
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return open_checkpoint(tiny_model).load_tokenizer()


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, VOCAB_SIZE, tokenizer.special_tokens)


def required_call_grammar(tool, call_format):
    conversation = Conversation((), (tool,), ToolChoice("required"))
    return grammar_for(conversation, [tool], call_format).text


def parse_calls(text, tool, call_format):
    scanner = CallScanner(call_format, {tool.name: tool})
    return calls_in(scanner.feed(text) + scanner.flush(cut_short=False))


@pytest.mark.parametrize("name", ARGUMENT_GRAMMARS)
@pytest.mark.parametrize("case", CASES)
def test_a_required_call_follows_the_schema(compiler, tokenizer, name, case):
    schema, valid, invalid = CASES[case]
    call_format = call_format_named(name)
    tool = Tool("tide", parameters=schema)
    start = compiler.compile(required_call_grammar(tool, call_format))
    for arguments in valid + invalid:
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(arguments)
        assert is_valid == (arguments in valid)
        call = ToolCall("tide", arguments)
        text = call_format.write(call).replace("'", '"')  # Constrained LFM calls use JSON's quotes.
        assert grammar_accepts(start, tokenizer, text) == is_valid, text
        if is_valid:
            assert parse_calls(text, tool, call_format) == [call]


@pytest.mark.parametrize("name", ARGUMENT_GRAMMARS)
@pytest.mark.parametrize(
    "odd",
    [
        {"$ref": "other.json#/a"},
        {"$ref": "#/required/x"},
        {"$ref": "#/additionalProperties/x"},
        {"allOf": [{"type": [[]], "enum": 1, "required": [{}]}, {"type": 5, "required": [[]]}, 7]},
    ],
)
def test_a_schema_that_leads_nowhere_constrains_nothing(compiler, tokenizer, name, odd):
    call_format = call_format_named(name)
    tool = Tool("tide", parameters=closed(days=odd))
    call = ToolCall("tide", {"days": 2})
    start = compiler.compile(required_call_grammar(tool, call_format))
    assert grammar_accepts(start, tokenizer, call_format.write(call))
    assert parse_calls(call_format.write(call), tool, call_format) == [call]


@pytest.mark.parametrize("name", ARGUMENT_GRAMMARS)
@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
def test_a_cycle_of_references_does_not_stop_parsing(name, keyword):
    call_format = call_format_named(name)
    tool = Tool("tide", parameters=closed(days={keyword: [{"$ref": "#/properties/days"}] * 3}))
    call = ToolCall("tide", {"days": 2})
    assert parse_calls(call_format.write(call), tool, call_format) == [call]


def test_a_recursive_union_gives_a_small_grammar():
    operators = [closed(**{f"op{index}": {"$ref": "#"}}) for index in range(20)]
    tool = Tool("tide", parameters={"type": "object", "anyOf": [closed(n=INTEGER), *operators]})
    assert 1000 < len(required_call_grammar(tool, call_format_named("gemma"))) < 50_000
