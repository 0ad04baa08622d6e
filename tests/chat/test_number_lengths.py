"""Under a schema a number must end, wherever it stands, and real numbers still fit."""

import json

import pytest

from lucebox.chat.conversation import (
    ClientGrammar,
    Conversation,
    Decoding,
    Tool,
    ToolCall,
    ToolChoice,
)
from lucebox.chat.grammar.grammars import grammar_for
from lucebox.chat.grammar.matcher import GrammarCompiler
from lucebox.chat.tools import CALL_FORMATS
from lucebox.models import open_checkpoint
from support.grammars import grammar_accepts
from support.parsing import ARGUMENT_GRAMMARS
from support.schemas import closed

NUMBER = {"type": "number"}
REAL = ["18446744073709551615", "-0.00012345678901234567", "1.5e-300", "1.7976931348623157e+308"]
ENDLESS = ["1" * 21, "0." + "1" * 25, "1e0001", "1e999"]
PLACEHOLDER = 777


@pytest.fixture(scope="module")
def acceptor(tiny_model):
    tokenizer = open_checkpoint(tiny_model).load_tokenizer()
    compiler = GrammarCompiler(tokenizer, 300, tokenizer.special_tokens)

    def for_conversation(name="json", **fields):
        conversation = Conversation((), **fields)
        grammar = grammar_for(conversation, list(conversation.tools), CALL_FORMATS[name])
        start = compiler.compile(grammar.text)
        return lambda text: grammar_accepts(start, tokenizer, text)

    return for_conversation


def check(accepts, text):
    for number in REAL + ENDLESS:
        assert accepts(text.replace(str(PLACEHOLDER), number)) == (number in REAL), number


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (NUMBER, PLACEHOLDER),
        ({"type": "object"}, {"a": [PLACEHOLDER]}),
        ({"patternProperties": {"^a": NUMBER}}, {"a": PLACEHOLDER, "b": "1" * 40}),
    ],
)
def test_in_a_response_format(acceptor, schema, value):
    check(acceptor(reply_schema=schema), json.dumps(value))


@pytest.mark.parametrize("name", ARGUMENT_GRAMMARS)
def test_in_a_call(acceptor, name):
    tool = Tool(
        "f", parameters=closed({"a": NUMBER, "b": {"type": "array"}, "c": {"type": "string"}})
    )
    accepts = acceptor(name, tools=(tool,), tool_choice=ToolChoice("required"))
    for a, b in ((PLACEHOLDER, 1), (1, PLACEHOLDER)):
        call = ToolCall("f", {"a": a, "b": [b], "c": "1" * 40})
        check(accepts, CALL_FORMATS[name].write(call).replace("'", '"'))


@pytest.mark.parametrize("name", ARGUMENT_GRAMMARS)
def test_a_call_keeps_large_constants_exact(acceptor, name):
    constants = [2**53 + 1, 10**21, 10**25]
    tool = Tool("f", parameters=closed({"a": {"enum": constants}}))
    accepts = acceptor(name, tools=(tool,), tool_choice=ToolChoice("required"))
    for number in (*constants, 2**53):
        assert accepts(CALL_FORMATS[name].write(ToolCall("f", {"a": number}))) == (number != 2**53)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "integer", "minimum": 10**30}, str(10**30), "1" * 32),
        ({"type": "number", "exclusiveMinimum": 0}, f"0.{'0' * 24}1", f"0.{'0' * 25}1"),
        ({"type": "string", "pattern": r"^n \d+$"}, f'"n {"1" * 40}"', '"n "'),
    ],
)
def test_a_schema_may_demand_more_digits(acceptor, schema, allowed, refused):
    accepts = acceptor(reply_schema=schema)
    assert accepts(allowed)
    assert not accepts(refused)


def test_a_clients_regex_has_no_limit(acceptor):
    assert acceptor(decoding=Decoding(grammar=ClientGrammar("regex", "regex", r"\d+")))("1" * 40)
