"""A grammar admits a call's arguments in any order, and still holds them to the schema."""

import itertools
import json
import random

import jsonschema
import pytest

from lucebox.chat.conversation import Conversation, Tool, ToolChoice
from lucebox.chat.grammar.grammars import grammar_for
from lucebox.chat.grammar.matcher import GrammarCompiler
from lucebox.chat.tools import CALL_FORMATS
from lucebox.models import open_checkpoint
from support.grammars import grammar_accepts
from support.parsing import ARGUMENT_GRAMMARS

VOCAB_SIZE = 300
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
QUOTE = '<|"|>'


def an_object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def closed(required=(), **properties):
    return an_object(required, **properties) | {"additionalProperties": False}


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def write(name, pairs):
    """Writes a call whose arguments are in the given order, and may repeat."""

    def joined(pattern, separator="", spell=json.dumps):
        return separator.join(pattern.format(key, spell(value)) for key, value in pairs)

    def bare(value):
        return value if isinstance(value, str) else json.dumps(value)

    members = joined('"{}": {}', ", ")
    match name:
        case "json":
            return f'<tool_call>\n{{"name": "f", "arguments": {{{members}}}}}\n</tool_call>'
        case "llama":
            return f'{{"name": "f", "parameters": {{{members}}}}}'
        case "xml":
            body = joined("<parameter={}>\n{}\n</parameter>\n", spell=bare)
            return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
        case "laguna":
            body = joined("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", spell=bare)
            return f"<tool_call>f\n{body}</tool_call>"
        case "gemma":
            return f"<|tool_call>call:f{{{joined('{}:{}', ',', gemma_value)}}}<tool_call|>"
        case "lfm":
            return f"<|tool_call_start|>[f({joined('{}={}', ', ')})]<|tool_call_end|>"


@pytest.fixture(scope="module")
def acceptor(tiny_model):
    """Gives, for a grammar, a function that says whether it admits a text."""
    tokenizer = open_checkpoint(tiny_model).load_tokenizer()
    compiler = GrammarCompiler(tokenizer, VOCAB_SIZE, tokenizer.special_tokens)

    def for_grammar(grammar):
        start = compiler.compile(grammar)

        def accepts(text):
            return grammar_accepts(start, tokenizer, text)

        return accepts

    return for_grammar


def call_grammar(name, schema):
    tool = Tool("f", parameters=schema)
    conversation = Conversation((), (tool,), ToolChoice("required"))
    return grammar_for(conversation, [tool], CALL_FORMATS[name]).text


@pytest.fixture(params=ARGUMENT_GRAMMARS)
def name(request):
    return request.param


@pytest.fixture
def admitter(acceptor, name):
    """Gives, for a schema, a function that says whether a call may have these arguments."""

    def for_schema(schema):
        accepts = acceptor(call_grammar(name, schema))
        return lambda pairs: accepts(write(name, list(pairs)))

    return for_schema


def check(admits, schema, *arguments):
    """The grammar agrees with jsonschema on these arguments, in each of their orders."""
    verdicts = set()
    for value in arguments:
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
        verdicts.add(is_valid)
        for pairs in itertools.permutations(value.items()):
            assert admits(pairs) == is_valid, pairs
    assert verdicts == {True, False}


def test_each_argument_comes_at_most_once_and_the_required_ones_all(admitter):
    admits = admitter(an_object(["path", "at"], path=STRING, offset=INTEGER, at=INTEGER))
    values = {"path": "a", "offset": 9, "at": 5}
    for length in range(5):
        for keys in itertools.product(values, repeat=length):
            is_valid = len(set(keys)) == length and {"path", "at"} <= set(keys)
            assert admits((key, values[key]) for key in keys) == is_valid, keys


POINT = closed(["x", "y"], x=INTEGER, y=INTEGER)
CASES = {
    "no required argument": (closed(a=INTEGER, ab=INTEGER), {}, {"ab": 1, "a": 2}, {"b": 1}),
    "nested objects": (
        closed(
            to={"anyOf": [POINT, {"type": "null"}]}, via={"type": ["array", "null"], "items": POINT}
        ),
        {"to": {"y": 1, "x": 2}, "via": [{"x": 1, "y": 2}, {"y": 1, "x": 2}]},
        {"to": None, "via": []},
        {"via": None},
        {"to": {"y": 1}},
        {"via": [{"y": 1, "x": 2, "z": 3}]},
    ),
    "a union at the root": (
        {
            "oneOf": [
                closed(["kind", "value"], kind={"const": "name"}, value=STRING),
                closed(["kind", "value"], kind={"const": "number"}, value=INTEGER),
                closed(["kind", "value"], kind={"const": "mode"}, value={"enum": ["on"]}),
            ]
        },
        {"kind": "name", "value": "on"},
        {"kind": "name", "value": "7"},
        {"kind": "number", "value": 7},
        {"kind": "mode", "value": "on"},
        {"kind": "mode", "value": "off"},
        {"kind": "number", "value": "x"},
    ),
    "recursion": (
        closed(["n"], n=INTEGER, below={"type": "array", "items": {"$ref": "#"}}),
        {"below": [{"below": [{"below": [{"n": 4}], "n": 3}], "n": 2}], "n": 1},
        {"below": [{"below": [{"below": [{"n": "x"}], "n": 3}], "n": 2}], "n": 1},
    ),
    "references into the properties, and to an anchor": (
        closed(
            a=INTEGER | {"minimum": 5, "$anchor": "big"},
            b={"type": "array", "items": {"$ref": "#/properties/a"}},
            c={"$ref": "#big"},
        ),
        {"b": [5], "a": 6, "c": 7},
        {"b": [4]},
        {"c": 4},
    ),
    "additional properties": (
        an_object(["a"], a={"type": "boolean"}) | {"additionalProperties": INTEGER},
        {"a": True, "ab": 1, "c": 2},
        {"a": 1},
        {"a": True, "c": "x"},
        {"c": 2},
    ),
    "a required name without a schema": ({"required": ["a"]}, {"a": 1}, {}),
    "a forbidden property": (closed(a=INTEGER, b=False), {"a": 1}, {"b": 1}),
    "a closed member of allOf": (
        {"allOf": [closed(a=INTEGER), an_object(b=INTEGER)]},
        {"a": 1},
        {"a": 1, "b": 1},
    ),
    "at least one property": (closed(a=INTEGER, b=INTEGER) | {"minProperties": 1}, {"b": 1}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_any_order_follows_the_schema(admitter, case):
    schema, *arguments = CASES[case]
    check(admitter(schema), schema, *arguments)


@pytest.mark.parametrize("name", sorted(set(ARGUMENT_GRAMMARS) - {"gemma"}))
def test_json_values_keep_their_patterns_and_counts(admitter):
    row = closed(["id"], id=STRING | {"pattern": "^[a-c]+$"}, n=INTEGER)
    schema = closed(
        rows={"type": "array", "items": row, "minItems": 1, "maxItems": 2},
        env={
            "type": "object",
            "patternProperties": {"^X": {"$ref": "#/properties/rows/items/properties/n"}},
            "additionalProperties": False,
        },
    )
    rows = [{"rows": [{"n": 1, "id": "ab"}] * count} for count in range(4)]
    others = [{"rows": [{"id": "x"}]}, {"env": {"X1": 1}}, {"env": {"Y": 1}}, {"env": {"X": "a"}}]
    check(admitter(schema), schema, *rows, *others)


@pytest.mark.parametrize("name", ["json", "llama"])
def test_an_open_object_takes_other_keys_once_it_has_the_required_ones(admitter):
    admits = admitter(an_object(["port"], port=STRING, days=INTEGER))
    assert admits([("port", "a"), ("tide", [1]), ("days", 2)])
    assert not admits([("harbour", "a"), ("port", "a")])


@pytest.mark.parametrize("n_properties", [63, 64, 65, 400])
def test_many_properties_come_in_any_order(admitter, name, n_properties):
    keys = [f"p{index}" for index in range(n_properties)]
    schema = closed(keys[-2:], **dict.fromkeys(keys, INTEGER))
    assert len(call_grammar(name, schema)) < 100 * n_properties
    admits = admitter(schema)
    some = random.Random(0).sample(keys[:-2], 12)
    assert admits((key, 1) for key in [keys[-1], *some, keys[-2]])
    assert not admits((key, 1) for key in [keys[-1], *some])
    assert not admits((key, 1) for key in [*keys[-2:], "p0", "p0"])


@pytest.mark.parametrize("n_required", [64, 65])
def test_more_than_64_required_arguments_keep_their_order(admitter, n_required):
    keys = [f"p{index:02}" for index in range(n_required)]
    admits = admitter(closed(keys, **dict.fromkeys(keys, INTEGER)))
    assert admits((key, 1) for key in keys)
    assert not admits((key, 1) for key in keys[:-1])
    assert admits((key, 1) for key in reversed(keys)) == (n_required == 64)


def test_a_very_wide_union_is_still_enforced(admitter):
    fields = {f"p{index}": INTEGER for index in range(12)}
    branches = [closed(["kind"], kind={"const": kind}, **fields) for kind in range(200)]
    admits = admitter({"anyOf": branches})
    assert admits([("kind", 199), ("p3", 1)])
    assert not admits([("kind", 200)])


def test_references_that_multiply_give_a_small_grammar(admitter, name):
    levels = {
        f"d{depth}": closed(**{key: {"$ref": f"#/$defs/d{depth + 1}"} for key in "abc"})
        for depth in range(40)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": levels | {"d40": INTEGER}}
    assert len(call_grammar(name, schema)) < 50_000
    assert admitter(schema)([("c", {"b": {}, "a": {}}), ("a", {})])


def test_a_response_format_keeps_the_order_of_its_schema(acceptor):
    conversation = Conversation((), reply_schema=POINT)
    accepts = acceptor(grammar_for(conversation, [], CALL_FORMATS["json"]).text)
    assert accepts('{"x": 1, "y": 2}')
    assert not accepts('{"y": 2, "x": 1}')
