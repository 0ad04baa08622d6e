"""Other servers' grammar fields hold a model with random weights to what they say."""

import functools
import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lucebox.chat.grammar.gbnf import gbnf_to_lark
from lucebox.chat.grammar.matcher import GrammarCompiler
from lucebox.models import open_checkpoint
from lucebox.settings import Settings
from support.grammars import grammar_accepts
from support.serving import in_thread, user
from support.stepping import load
from support.vendors import TOOLS

SCHEMA = {
    "type": "object",
    "properties": {"sea": {"enum": ["calm", "rough"]}},
    "required": ["sea"],
    "additionalProperties": False,
}
SEA = r'\{"sea": "(calm|rough)"\}'
GBNF = 'root ::= word "s" # a plural\nword ::= [a-z]{2,5}'
CHOICES = ["ebb", "ebb tide", '"é🌊"\n\x7f']
SAMPLING = {"temperature": 1, "seed": 1, "max_tokens": 200}


@pytest.fixture(scope="module")
def random(tiny_model):
    with in_thread(load(tiny_model), Settings()) as running:
        yield running


def texts(server, **fields):
    """Returns the reply of each route."""
    fields |= SAMPLING
    chat = server.chat(**fields)
    message = server.post("/v1/messages", messages=user("hi"), **fields)
    response = server.post("/v1/responses", input="hi", **fields)
    completion = server.post("/v1/completions", prompt="hi", **fields)
    return [
        chat["choices"][0]["message"]["content"],
        message["content"][-1]["text"],
        response["output"][-1]["content"][0]["text"],
        completion["choices"][0]["text"],
    ]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"grammar": GBNF}, "[a-z]{2,5}s"),
        ({"guided_grammar": 'start: "a" /[0-9]/'}, r"a\d"),
        ({"ebnf": 'root ::= start\nstart ::= "x"'}, "x"),
        ({"structured_outputs": {"grammar": GBNF}}, "[a-z]{2,5}s"),
        ({"json_schema": SCHEMA, "grammar": ""}, SEA),
        ({"guided_json": json.dumps(SCHEMA), "json_schema": SCHEMA}, SEA),
        ({"json_schema": {"name": "sea", "strict": True, "schema": SCHEMA}}, SEA),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, SEA),
        ({"guided_json": SCHEMA, "response_format": {"type": "json_object"}}, SEA),
        ({"structured_outputs": {"json_object": True}}, r"(?s)\{.*"),
        ({"guided_regex": r"^\d{2}/\d$"}, r"[0-9]{2}/[0-9]"),
        ({"regex": "a|b", "thinking": {"type": "enabled", "budget_tokens": 5}}, "a|b"),
        ({"regex": "\n\nx"}, "\n\nx"),
        ({"structured_outputs": {"regex": "<tool_call>x"}}, "<tool_call>x"),
        ({"guided_choice": CHOICES}, "|".join(CHOICES)),
        ({"guided_choice": CHOICES[2:], "ignore_eos": True}, CHOICES[2]),
        ({"structured_outputs": {"choice": [f"{n}." for n in range(3000)]}}, r"\d+\."),
    ],
)
def test_every_field_constrains_every_route(random, fields, pattern):
    for text in texts(random, **fields):
        assert re.fullmatch(pattern, text)


def test_a_bare_prompt_takes_a_response_format(random):
    response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    reply = random.post("/v1/completions", prompt=["a", "b"], response_format=response_format)
    for choice in reply["choices"]:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)


def test_a_grammar_may_allow_a_blank_reply_after_thinking(server):
    server.model.says("<think>a</think>")
    (choice,) = server.chat(guided_choice=[""], reasoning_effort="low")["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")


@pytest.mark.parametrize(
    "fields", [{"grammar": GBNF}, {"grammar": '%llguidance {}\nstart: "ebbs"'}]
)
def test_beside_tools_a_reply_is_a_call_or_follows_the_grammar(server, fields):
    server.model.says('<tool_call>\n{"name": "tide", "arguments": {"port": "X"}}\n</tool_call>')
    assert server.chat(tools=TOOLS, **fields)["choices"][0]["finish_reason"] == "tool_calls"
    server.model.says("1 ebbs!")
    assert server.chat(tools=TOOLS, **fields)["choices"][0]["message"]["content"] == "ebbs"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"grammar": 'root ::= "a'}, "line 1: unclosed '\"'"),
        ({"grammar": 'root ::= "a"\n  | b'}, "line 2: there is no rule named 'b'"),
        ({"grammar": 'a ::= "a"'}, "no rule named 'root'"),
        ({"grammar": 'root ::= ("a"'}, "expected ')'"),
        ({"grammar": 'root ::= root "a"'}, "no text matches it"),
        ({"grammar": "".join(f"a{n} ::= a{n + 1}\n" for n in range(9000))}, "512 rules"),
        ({"grammar": "root ::= " + "(" * 900 + ")" * 900}, "nested more than 64 deep"),
        ({"guided_json": '{"not":' * 900 + "{}" + "}" * 900}, "nested more than 64 deep"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_regex": "(a"}, "invalid regex"),
        ({"guided_regex": "a?" * 9000}, "2048 groups and repetitions"),
        ({"guided_regex": r"(\w{1,20}\s?){1,50}"}, "too ambiguous"),
        ({"guided_regex": "(?<=a)b"}, "look-around"),
        ({"guided_json": "{"}, "unexpected end"),
        ({"json_schema": {"type": "tide"}}, "tide"),
    ],
)
def test_a_fault_names_its_field(server, fields, cause):
    field = next(iter(fields))
    error = server.chat(status=400, **fields)["error"]
    assert error["param"] == field
    assert error["message"].startswith(field) and cause in error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        ("/v1/chat/completions", {"grammar": 'root ::= "ebb"'}, '"ebb"'),
        ("/v1/chat/completions", {"response_format": {"type": "json_object"}}, '"{}"'),
        ("/v1/completions", {"response_format": {"type": "json_object"}}, '"{}"'),
        ("/v1/chat/completions", {"tools": TOOLS, "tool_choice": "required"}, '"tool_calls"'),
    ],
)
def test_the_loser_of_a_conflict_draws_a_warning(server, path, fields, expected):
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "X"}}\n</tool_call>'
    server.model.says(call if "tools" in fields else "ebb{}")
    body = {"messages": user("hi"), "prompt": "hi", "regex": "e"} | fields
    response = server.http.post(path, json=body)
    assert expected in response.text
    assert response.headers["lucebox-warning"].startswith("regex is ignored, since")


@pytest.fixture(scope="module")
def accepts(tiny_model):
    tokenizer = open_checkpoint(tiny_model).load_tokenizer()
    compiler = GrammarCompiler(tokenizer, 300, tokenizer.special_tokens)

    @functools.lru_cache(2)
    def compiled(gbnf):
        return compiler.compile(gbnf_to_lark(gbnf))

    def accepts(gbnf, text):
        return grammar_accepts(compiled(gbnf), tokenizer, text)

    return accepts


# Each expression is a pair: its GBNF, and the same as a regular expression.
ATOMS = [
    ('"a"', "a"),
    (r'"a\u00e9"', "aé"),
    (r'"\n"', "\n"),
    ('""', ""),
    (r"[\x61-\u00e9]", "[a-é]"),
    ("[^a]", "[^a]"),
    ("[&&a-]", "[-&a]"),
    (".", "(?s:.)"),
]


def combinations(parts):
    return (
        st.builds(lambda a, b: (f"{a[0]} {b[0]}", a[1] + b[1]), parts, parts)
        | st.builds(lambda a, b: (f"({a[0]} |\n {b[0]})", f"(?:{a[1]}|{b[1]})"), parts, parts)
        | st.builds(
            lambda a, times: (f"({a[0]}){times}", f"(?:{a[1]}){times}"),
            parts,
            st.sampled_from(["*", "+", "?", "{0}", "{2}", "{1,}", "{1,2}"]),
        )
    )


@given(st.recursive(st.sampled_from(ATOMS), combinations, max_leaves=6), st.data())
def test_gbnf_accepts_what_the_same_regex_does(accepts, expression, data):
    gbnf, regex = expression
    matching = data.draw(st.from_regex(regex, fullmatch=True, alphabet="aé\n&-"))
    for text in (matching, matching[1:], matching + "a"):
        expected = bool(re.fullmatch(regex, text))
        assert accepts(f"root ::= {gbnf}", text) == expected
        assert accepts(f'root ::= {gbnf} | "(" root ")"', text) == expected


def test_a_recursive_grammar_counts_its_brackets(accepts):
    gbnf = 'root ::= word "s" | "(" root ")"\nword ::= [a-z]+'
    assert accepts(gbnf, "((tides))")
    assert not accepts(gbnf, "((tides)")
