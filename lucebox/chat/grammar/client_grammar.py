"""Turns a grammar that the client wrote, in any of its notations, into llguidance's Lark."""

import json
import re

from lucebox.chat.conversation import ClientGrammar
from lucebox.chat.grammar.gbnf import gbnf_to_lark
from lucebox.chat.grammar.lark import Grammar, LarkBuilder
from lucebox.chat.grammar.protocol import Outcome
from lucebox.chat.grammar.relaxation import fault_in
from lucebox.chat.grammar.sandbox import WorkerDiedError
from lucebox.chat.grammar.trials import Trials
from lucebox.errors import RequestError

MAX_CHARACTERS = 1 << 18
# Unlike a schema, a grammar cannot be relaxed, so one that is likely to fail is refused early.
MAX_RULES = 512
MAX_OPERATORS = 2048
OPERATORS = "(?*+{"

LARK_START = re.compile(r"^[ \t]*(%llguidance|start[ \t]*:(?!:=))", re.MULTILINE)


def as_lark(grammar: ClientGrammar) -> Grammar:
    """Returns a whole Lark grammar, or raises an error that names the client's field."""
    try:
        if len(grammar.text) > MAX_CHARACTERS:
            raise ValueError(f"it has more than {MAX_CHARACTERS} characters")
        trials = Trials()
        lark = _translate(grammar, trials)
        # Other faults are left to the compiler, whose vocabulary has the model's special tokens.
        if grammar.notation != "json" and trials.verdict(lark.text).outcome is Outcome.TOO_COMPLEX:
            raise ValueError("it is too ambiguous or too large: its trial exceeds the work limits")
        return lark
    except (ValueError, WorkerDiedError) as error:
        raise RequestError(f"{grammar.field}: {error}", grammar.field) from None


def _translate(grammar: ClientGrammar, trials: Trials) -> Grammar:
    text = grammar.text
    match grammar.notation:
        case "choice":
            # As one terminal, any number of choices cost the parser a single item.
            choices = " | ".join(map(json.dumps, json.loads(text)))
            return Grammar(f"start: CHOICE\nCHOICE: {choices}")
        case "regex":
            _check_size(text, rules=1)
            regex = trials.session.run("regex_to_lark", text)
            return Grammar(f"start: /{regex}/")
        case "json":
            schema = json.loads(text)
            # A faulty schema would otherwise be relaxed until it constrains nothing.
            if fault := fault_in(schema, trials):
                raise ValueError(fault)
            lark = LarkBuilder(trials)
            return lark.grammar(lark.json(schema))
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
