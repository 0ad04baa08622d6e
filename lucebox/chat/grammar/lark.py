"""Builds grammars in llguidance's dialect of Lark."""

import itertools
import json
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

from lucebox.chat.conversation import Schema
from lucebox.chat.grammar.protocol import DIGITS_COMMENT
from lucebox.chat.grammar.relaxation import keywords_in, relax
from lucebox.chat.grammar.trials import Trials
from lucebox.chat.schema import schemas_in
from lucebox.chat.schema_document import as_list
from lucebox.timeshare import cooperate

MAX_GRAMMAR_CHARACTERS = 8 << 20  # A rule counts each time that it is asked for.
DEFAULT_DIGITS = 20  # This is enough for 64 bits.
MAX_DIGITS = 400  # This is enough for any double that is written without an exponent.
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

ANY_TEXT = "/(?s:.*)/"
EMPTY = '""'
PARAMETER_BITS = 64  # A parametric rule has one parameter of this size.


def literal(text: str) -> str:
    # DEL is the one character that JSON leaves as it is, and that Lark's strings may not hold.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def any_literal(*texts: str) -> str:
    return f"({' | '.join(map(literal, texts))})"


class GrammarTooLargeError(Exception):
    """A schema's references and unions have multiplied its grammar beyond the limit."""


class Grammar(NamedTuple):
    text: str
    unenforced: frozenset[str] = frozenset()  # It leaves out these keywords of its schemas.
    digits: int = 0  # Its JSON numbers have no more digits than this, if it has any.


class Member(NamedTuple):
    """A member is the grammar of one key and its value."""

    expression: str
    required: bool


class OtherMembers(NamedTuple):
    """This is the grammar of a key that the schema does not list, and of its value."""

    expression: str
    after_required: bool  # Such a key may come only once all required members are there.


class LarkBuilder:
    """Each method returns an expression, and defines the rules that the expression needs."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._characters = 0
        self._digits = DEFAULT_DIGITS
        self._definitions: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()
        self._unenforced: set[str] = set()

    def new_name(self) -> str:
        """Returns a name for `define_as`, with which a rule can refer to itself."""
        return f"r{next(self._numbers)}"

    def define_as(self, name: str, body: str) -> None:
        self._count(body)
        self._definitions.append(f"{name}: {body}")

    def define(self, body: str, *, options: str = "") -> str:
        """Returns the name of a rule with this body. Equal rules are defined once."""
        if (options, body) in self._names:
            self._count(body)
        else:
            self._names[options, body] = name = self.new_name()
            self.define_as(name + options, body)
        return self._names[options, body]

    def terminal(self, body: str) -> str:
        """Matches `body` as one lexeme, in which `&` and `~` may be used."""
        name = self.new_name().upper()
        self.define_as(name, body)
        return name

    def lazy(self, body: str) -> str:
        """Matches `body` as one lexeme, which ends as soon as it can."""
        return self.define(body, options="[lazy]")

    def any_of(self, alternatives: Iterable[str]) -> str:
        return self.define(" | ".join(dict.fromkeys(alternatives)))

    def text_through(self, *ends: str) -> str:
        """Matches any text, up to and including the first of `ends` in it."""
        return self.lazy(f"{ANY_TEXT} {any_literal(*ends)}")

    def json(self, schema: Schema) -> str:
        """Matches JSON whose objects have their properties in the schema's order."""
        relaxed = relax(schema, self._trials)
        for part in schemas_in(schema):
            self.allow_numbers_of(part)
        self._unenforced |= relaxed.unenforced
        return self.define(f"%json {relaxed.json}")

    def nested(self, grammar: Grammar) -> str:
        """Matches what a whole grammar does, whose rules keep their own names."""
        self._unenforced |= grammar.unenforced
        self._digits = max(self._digits, grammar.digits)
        return self.define(f"%lark {{\n{grammar.text}\n}}")

    def note_unenforced(self, schema: Schema, keywords: set[str]) -> None:
        """Records that the expression for `schema` leaves out those of `keywords` that it has."""
        self._unenforced |= schema.keys() & keywords

    def note_unenforced_within(self, schema: Schema, keywords: set[str]) -> None:
        """Does the same for the schema and each one in it."""
        self._unenforced |= keywords_in(schema) & keywords

    def allow_numbers_of(self, schema: Schema) -> None:
        """Raises the limit on a number's digits to what the schema's bounds and constants need."""
        constants = [schema.get("const"), *as_list(schema.get("enum"))]
        # A bound that is a double usually just gives the range of doubles.
        bounds = [schema[name] for name in BOUNDS if isinstance(schema.get(name), int)]
        for number in (*constants, *bounds):
            if isinstance(number, int | float):
                cooperate()
                self._digits = max(self._digits, min(_digits_in(number), MAX_DIGITS))

    def members_in_any_order(
        self, members: Sequence[Member], separator: str, others: OtherMembers | None = None
    ) -> str:
        """Matches one or more members, with all that are required among them.

        The rules' parameter has a bit for each member, which is set once that is written. Optional
        members for which no bit is left may repeat. All required ones must get a bit.
        """
        members = sorted(members, key=lambda member: not member.required)
        n_required = sum(member.required for member in members)
        if_complete = f"%if is_ones([0:{n_required}])" if n_required else ""
        one = self.new_name()
        rest = self.new_name()

        choices = [
            f"{member.expression} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members[:PARAMETER_BITS])
        ]
        choices += [f"{member.expression} {rest}::_" for member in members[PARAMETER_BITS:]]
        if others:
            condition = if_complete if others.after_required else ""
            choices.append(f"{others.expression} {rest}::_ {condition}")
        self.define_as(f"{one}::_", " | ".join(choices))

        # A separator that no member can follow would be a dead end.
        can_run_out = not others and len(members) <= PARAMETER_BITS
        if_any_left = f"%if not(is_ones([0:{len(members)}]))" if can_run_out else ""
        comma = literal(separator) if separator else ""
        self.define_as(f"{rest}::_", f"{EMPTY} {if_complete} | {comma} {one}::_ {if_any_left}")
        return self.define(f"{one}::0x0")

    def members_in_order(self, members: Sequence[Member], separator: str) -> str:
        """Matches the members in order, of which those that are not required may be left out."""
        comma = literal(separator) if separator else ""
        # The rules are built from the last member back. One is for the members from here on when
        # none came before, and the other for when some did, so that each needs a separator.
        leading = EMPTY
        following = ""
        for member in reversed(members):
            if member.required:
                leading = self.define(f"{member.expression} {following}")
                following = self.define(f"({comma} {member.expression}) {following}")
            else:
                leading = self.define(f"{member.expression} {following} | {leading}")
                following = self.define(f"({comma} {member.expression})? {following}")
        return leading

    def grammar(self, start: str) -> Grammar:
        text = "\n".join([f"{DIGITS_COMMENT}{self._digits}", f"start: {start}", *self._definitions])
        return Grammar(text, frozenset(self._unenforced), self._digits)

    def _count(self, body: str) -> None:
        cooperate()
        self._characters += len(body)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise GrammarTooLargeError


def _digits_in(number: float) -> int:
    """Returns the length of the longer part of a number that is written without an exponent."""
    return max(map(len, f"{Decimal(repr(abs(number))):f}".split(".")))
