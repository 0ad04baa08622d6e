"""Translates GBNF, which is llama.cpp's notation for grammars, into llguidance's Lark.

GBNF matches character by character, but llguidance's lexer takes the longest terminal and never
backs up. Its own converter ignores that, so that `word "s"` can never end. Here a grammar without
recursion becomes one terminal, and in any other each terminal is one character.
"""

import json
import re
import sys
from collections import deque
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from lucebox.chat.grammar.lark import EMPTY
from lucebox.timeshare import cooperate

ROOT = "root"
MAX_NESTING = 64
TOKEN = re.compile(
    r"""(?P<space> \s+ | \#[^\r\n]* )
      | (?P<rule> [\w-]+ ) \s* ::=
      | (?P<reference> [\w-]+ )
      | "(?P<literal> (?: [^"\\] | \\. )* )"
      | \[(?P<characters> (?: [^]\\] | \\. )* )]
      | (?P<repetition> [*+?] | \{ \s* \d+ \s* (?: , \s* \d* \s* )? } )
      | (?P<symbol> [.|()] )
      | (?P<unknown> . )""",
    re.VERBOSE | re.DOTALL,
)
CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
NO_REPETITIONS = ("{0}", "{0,0}")  # Lark refuses these.


class _Token(NamedTuple):
    kind: str  # This is the name of a group in `TOKEN`, or the symbol itself.
    text: str
    position: int


def gbnf_to_lark(source: str) -> str:
    """Raises ValueError, with the line of the fault, for a grammar that is not GBNF."""
    return _Translator(source).translate()


class _Translator:
    def __init__(self, source: str) -> None:
        self._source = source
        self._nesting = 0
        self._tokens = deque(self._scan())
        references = self._references()
        # In Lark a terminal's name is in upper case, and a rule's in lower case.
        prefix = "rule" if _is_recursive(references) else "TERMINAL"
        self._names = {name: f"{prefix}_{index}" for index, name in enumerate(references)}

    def translate(self) -> str:
        bodies = {}
        while self._tokens[0].kind != "end":
            name = self._take("rule", "a rule such as 'root ::= ...'").text
            bodies[name] = self._alternatives()
        if ROOT not in bodies:
            raise ValueError(f"there is no rule named '{ROOT}'")
        rules = [f"{self._names[name]}: {body}" for name, body in bodies.items()]
        return "\n".join([f"start: {self._names[ROOT]}", *rules])

    def _scan(self) -> Iterator[_Token]:
        for match in TOKEN.finditer(self._source):
            cooperate()
            kind = str(match.lastgroup)
            token = _Token(match[kind] if kind == "symbol" else kind, match[kind], match.start())
            if kind == "unknown":
                problem = "unclosed" if token.text in '"[' else "unexpected"
                raise self._error(token, f"{problem} '{token.text}'")
            if kind != "space":
                yield token
        yield _Token("end", "", len(self._source))

    def _references(self) -> dict[str, set[str]]:
        """Returns the names that each rule refers to."""
        references: dict[str, set[str]] = {}
        names: set[str] = set()
        for token in self._tokens:
            if token.kind == "rule":
                names = references.setdefault(token.text, set())
            elif token.kind == "reference":
                names.add(token.text)
        return references

    def _alternatives(self) -> str:
        sequences = [self._sequence()]
        while self._tokens[0].kind == "|":
            self._tokens.popleft()
            sequences.append(self._sequence())
        return " | ".join(sequences)

    def _sequence(self) -> str:
        items = []
        while self._tokens[0].kind not in ("|", ")", "rule", "end"):
            cooperate()
            item = self._item(self._tokens.popleft())
            while self._tokens[0].kind == "repetition":
                repetition = "".join(self._tokens.popleft().text.split())
                item = EMPTY if repetition in NO_REPETITIONS else f"({item}){repetition}"
            items.append(item)
        return " ".join(items) or EMPTY

    def _item(self, token: _Token) -> str:
        match token.kind:
            case "literal":
                characters = map(_unescaped, re.findall(CHARACTER, token.text, re.DOTALL))
                return " ".join(map(json.dumps, characters)) or EMPTY
            case "characters":
                return _character_class(token.text)
            case ".":
                return "/(?s:.)/"
            case "(":
                return self._group(token)
            case "reference" if token.text in self._names:
                return self._names[token.text]
            case "reference":
                raise self._error(token, f"there is no rule named '{token.text}'")
        raise self._error(token, f"unexpected '{token.text}'")

    def _group(self, opening: _Token) -> str:
        if self._nesting == MAX_NESTING:
            raise self._error(opening, f"groups are nested more than {MAX_NESTING} deep")
        self._nesting += 1
        group = self._alternatives()
        self._nesting -= 1
        self._take(")", "')'")
        return f"({group})"

    def _take(self, kind: str, expected: str) -> _Token:
        if self._tokens[0].kind != kind:
            raise self._error(self._tokens[0], f"expected {expected}")
        return self._tokens.popleft()

    def _error(self, token: _Token, message: str) -> ValueError:
        line = self._source.count("\n", 0, token.position) + 1
        return ValueError(f"line {line}: {message}")


def _is_recursive(references: dict[str, set[str]]) -> bool:
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False


def _character_class(text: str) -> str:
    """Gives every character by its number, since many more are special in a regex than in GBNF."""
    negation = "^" if text.startswith("^") else ""
    ranges = []
    for ends in re.findall(f"({CHARACTER})(?:-({CHARACTER}))?", text[len(negation) :], re.DOTALL):
        ranges.append("-".join(f"\\x{{{ord(_unescaped(end)):x}}}" for end in ends if end))
    return f"/[{negation}{''.join(ranges)}]/"


def _unescaped(character: str) -> str:
    if not character.startswith("\\"):
        return character
    letter, digits = character[1], character[2:]
    if digits:
        return chr(min(int(digits, 16), sys.maxunicode))  # Ranges often end beyond Unicode.
    if letter.isalnum() and letter not in ESCAPES:
        raise ValueError(f"unknown escape '{character}'")
    return ESCAPES.get(letter, letter)
