"""Turns a grammar that the client wrote, in any of its notations, into llguidance's Lark."""

import json
import re

from lucebox.chat.conversation import ClientGrammar, Schema
from lucebox.chat.grammar.gbnf import gbnf_to_lark
from lucebox.chat.grammar.lark import Grammar, LarkBuilder
from lucebox.chat.grammar.relaxation import JSON_OPTIONS
from lucebox.errors import RequestError

MAX_CHARACTERS = 1 << 18
# llguidance recurses through rules and operators, and a few thousand in a chain overflow its stack.
MAX_RULES = 512
MAX_OPERATORS = 2048
OPERATORS = "(?*+{"

LARK_START = re.compile(r"^[ \t]*(%llguidance|start[ \t]*:(?!:=))", re.MULTILINE)


def as_lark(grammar: ClientGrammar) -> Grammar:
    """Returns a whole Lark grammar, or raises an error that names the client's field."""
    try:
        if len(grammar.text) > MAX_CHARACTERS:
            raise ValueError(f"it has more than {MAX_CHARACTERS} characters")
        return _translate(grammar)
    except ValueError as error:
        raise RequestError(f"{grammar.field}: {error}", grammar.field) from None


def _translate(grammar: ClientGrammar) -> Grammar:
    from llguidance import regex_to_lark

    text = grammar.text
    match grammar.notation:
        case "choice":
            # As one terminal, any number of choices cost the parser a single item.
            choices = " | ".join(map(json.dumps, json.loads(text)))
            return Grammar(f"start: CHOICE\nCHOICE: {choices}")
        case "regex":
            _check_size(text, rules=1)
            regex = regex_to_lark(text, use_ascii="d")  # Nobody means other digits.
            return Grammar(f"start: /{regex}/")
        case "json":
            _check_size(text, rules=text.count('"$ref"'))
            _check_schema(text)
            lark = LarkBuilder()
            return lark.grammar(lark.json(json.loads(text)))
        case "grammar" if LARK_START.search(text):
            _check_size(text, rules=text.count(":"))
            return Grammar(text)
        case _:
            _check_size(text, rules=text.count("::="))
            return Grammar(gbnf_to_lark(text))


def _check_size(text: str, rules: int) -> None:
    if rules > MAX_RULES:
        raise ValueError(f"it has more than {MAX_RULES} rules")
    if sum(map(text.count, OPERATORS)) > MAX_OPERATORS:
        raise ValueError(f"it has more than {MAX_OPERATORS} groups and repetitions")


def _check_schema(text: str) -> None:
    """Refuses a faulty schema, which would otherwise be relaxed until it constrains nothing.

    Patterns are not checked, because a valid one may look ahead, which llguidance cannot.
    """
    from llguidance import LLMatcher

    schema = json.loads(text, object_hook=_without_pattern) | {"x-guidance": JSON_OPTIONS}
    if problem := LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}"):
        raise ValueError(problem.splitlines()[0])


def _without_pattern(schema: Schema) -> Schema:
    if isinstance(schema.get("pattern"), str):
        del schema["pattern"]
    return schema
