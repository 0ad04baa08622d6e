"""Translates a tool's schema into the grammar of its arguments, which may come in any order.

llguidance's `%json` fixes the order of properties, so objects and the arrays around them are built
here, and `%json` is left with the values in them.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from lucebox.chat.conversation import Tool
from lucebox.chat.grammar.lark import (
    EMPTY,
    PARAMETER_BITS,
    LarkBuilder,
    Member,
    OtherMembers,
    literal,
)
from lucebox.chat.grammar.relaxation import (
    ARRAY_LIMITS,
    CONDITIONS,
    CONSTRAINTS,
    OBJECT_LIMITS,
    STRING_LIMITS,
    is_inexact,
)
from lucebox.chat.schema import UNION_KEYWORDS, SchemaNode, SchemaProperty
from lucebox.chat.schema_document import ANYTHING, JSON_TYPES, LINK_KEYWORDS, without
from lucebox.chat.tools.values import to_json, to_unquoted

# Beyond these limits a value is left to `%json`, or is free where the format is not JSON.
MAX_DEPTH = 24
MAX_VALUES = 4096  # This counts the different schemas in one tool.
MAX_ITEM_COUNT = 10_000

# A mask is slow when thousands of keys could come next, so wider unions keep the schema's order.
MAX_KEY_CHOICES = 1024

MULTIPLYING_KEYWORDS = {*LINK_KEYWORDS, *UNION_KEYWORDS}
PART_KEYWORDS = {"object": ("properties", "additionalProperties"), "array": ("items",)}

PLAIN_NAME = r"/[\w.-]+/"
JSON_NAME = r'/([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*/'
SCALAR_PATTERNS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "boolean": "/true|false/",
    "null": '"null"',
}


class ArgumentGrammar(ABC):
    """A grammar serves one tool. Subclasses say how keys and values are written."""

    before_key = ""
    after_key = ""
    separator = ""
    name_pattern = PLAIN_NAME  # This matches the names that a schema does not list.
    is_open_by_default = False  # Such names are allowed even if the schema does not say so.

    def __init__(self, lark: LarkBuilder) -> None:
        self._lark = lark

    def arguments(self, tool: Tool) -> str:
        """Returns the expression for all arguments of a call."""
        root = SchemaNode.root(tool.parameters)
        expression = self._arguments(root)
        if root.is_simplified:
            self._lark.note_unenforced_within(tool.parameters or {}, MULTIPLYING_KEYWORDS)
        return expression

    def _arguments(self, root: SchemaNode) -> str:
        branches = root.object_branches()
        in_order = _is_too_wide(branches)
        return self._lark.any_of(self._object(branch, in_order) for branch in branches)

    @abstractmethod
    def _after_key(self, name: str, node: SchemaNode) -> str:
        """Returns the expression for what follows a key. `name` is empty for an unlisted one."""

    def _object(self, node: SchemaNode, in_order: bool) -> str:
        limits = OBJECT_LIMITS | CONDITIONS
        if node.schema.get("minProperties") in (0, 1):
            limits.remove("minProperties")
        self._lark.note_unenforced(node.schema, limits)
        members = [
            Member(f"{self._key(prop.name)} {self._after_key(prop.name, prop.node)}", prop.required)
            for prop in self._listed(node)
            if prop.required or not prop.node.is_forbidden
        ]
        n_required = sum(member.required for member in members)
        others = self._other_members(node)
        if not members and not others:
            return EMPTY
        if members and (in_order or n_required > PARAMETER_BITS):
            return self._lark.members_in_order(members, self.separator)
        some = self._lark.members_in_any_order(members, self.separator, others)
        return some if n_required or node.schema.get("minProperties") else f"{some}?"

    def _listed(self, node: SchemaNode) -> list[SchemaProperty]:
        """Returns an object's properties, with those that only `required` names."""
        listed = {prop.name: prop for prop in node.properties()}
        for name in node.required_names():
            if name not in listed:
                listed[name] = SchemaProperty(name, node.additional_properties(), required=True)
        return list(listed.values())

    def _other_members(self, node: SchemaNode) -> OtherMembers | None:
        is_stated = "additionalProperties" in node.schema
        value = node.additional_properties()
        if value.is_forbidden or not (is_stated or self.is_open_by_default):
            return None
        key = self._any_key()
        if listed := " | ".join(self._key(prop.name) for prop in self._listed(node)):
            key = f"({key}) & ~({listed})"
        # Unless the schema invites other keys, one that comes early is a required key misspelt.
        expression = f"{self._lark.terminal(key)} {self._after_key('', value)}"
        return OtherMembers(expression, after_required=not is_stated)

    def _key(self, name: str) -> str:
        return literal(self.before_key + name + self.after_key)

    def _any_key(self) -> str:
        return f"{literal(self.before_key)} {self.name_pattern} {literal(self.after_key)}"


class _PendingRule(NamedTuple):
    name: str
    node: SchemaNode
    depth: int


class _NestedGrammar(ArgumentGrammar):
    """In these formats the arguments are an object in braces, like any object in a value."""

    def __init__(self, lark: LarkBuilder) -> None:
        super().__init__(lark)
        self._rules: dict[Hashable, str] = {}
        self._pending: deque[_PendingRule] = deque()
        self._depth = 0

    def value(self, node: SchemaNode) -> str:
        """Returns the name of the rule for a value. A recursive schema gives a recursive rule."""
        key = node.key
        if key not in self._rules:
            if self._depth >= MAX_DEPTH or len(self._rules) >= MAX_VALUES:
                self._rules[key] = self._beyond_limits(node)
            else:
                self._rules[key] = self._lark.new_name()
                self._pending.append(_PendingRule(self._rules[key], node, self._depth + 1))
                if not self._depth:
                    self._define_pending()
        return self._rules[key]

    def _define_pending(self) -> None:
        """Goes breadth first, so that a long detour to a definition does not make it deep."""
        while self._pending:
            name, node, self._depth = self._pending.popleft()
            self._lark.define_as(name, " | ".join(dict.fromkeys(self._alternatives(node))))
        self._depth = 0

    @abstractmethod
    def _alternatives(self, node: SchemaNode) -> list[str]: ...

    @abstractmethod
    def _beyond_limits(self, node: SchemaNode) -> str: ...

    def _object(self, node: SchemaNode, in_order: bool) -> str:
        return f'"{{" {super()._object(node, in_order)} "}}"'

    def _array(self, items: SchemaNode, least: int = 0, most: int | None = None) -> str:
        item = self.value(items)
        repeats = f"{max(least - 1, 0)},{most - 1 if most else ''}"
        more = "" if most == 1 else f"({literal(self.separator)} {item}){{{repeats}}}"
        return f'"[" {item} {more} "]"' if least else f'"[" ({item} {more})? "]"'


class JsonGrammar(_NestedGrammar):
    """{"port": "Brest", "days": 2}

    The lexemes are those of `%json`, so that a union can have branches of either kind.
    """

    before_key = '"'
    after_key = '"'
    separator = ", "
    name_pattern = JSON_NAME
    is_open_by_default = True

    def arguments(self, tool: Tool) -> str:
        parameters = tool.parameters or {"additionalProperties": False}
        return super().arguments(replace(tool, parameters=parameters))

    def _arguments(self, root: SchemaNode) -> str:
        return self.value(root.child(root.schema | {"type": "object"}))

    def _key(self, name: str) -> str:
        return literal(to_json(name))

    def _after_key(self, name: str, node: SchemaNode) -> str:
        return f'": " {self.value(node)}'

    def _beyond_limits(self, node: SchemaNode) -> str:
        return self._lark.json(node.standalone())

    def _alternatives(self, node: SchemaNode) -> list[str]:
        if any(map(is_inexact, node.enum_values())):
            self._lark.allow_numbers_of(node.schema)
            return [literal(to_json(value)) for value in node.enum_values()]
        if not node.has_all_branches or not any(map(_types_built_here, node.branches)):
            return [self._lark.json(node.standalone())]
        in_order = _is_too_wide(node.branches)
        alternatives = []
        for branch in node.branches:
            built = _types_built_here(branch)
            if "object" in built:
                alternatives.append(self._object(branch, in_order))
            if "array" in built:
                self._lark.note_unenforced(branch.schema, ARRAY_LIMITS - {"minItems", "maxItems"})
                least = branch.schema.get("minItems", 0)
                most = branch.schema.get("maxItems")
                alternatives.append(self._array(branch.items(), least, most))
            if other_types := sorted(set(branch.types() or JSON_TYPES.values()) - built):
                rest = _without_parts(branch, built).standalone()
                alternatives.append(self._lark.json(rest | {"type": other_types}))
        return alternatives


class GemmaGrammar(_NestedGrammar):
    """{days:2,port:<|"|>Brest<|"|>}"""

    after_key = ":"
    separator = ","

    def __init__(self, lark: LarkBuilder, quote: str, write_value: Callable[[Any], str]) -> None:
        super().__init__(lark)
        self._quote = quote
        self._write_value = write_value
        self._anything = ""

    def _listed(self, node: SchemaNode) -> list[SchemaProperty]:
        """The template sorts keys, so where an order must be fixed, the model knows that one."""
        return sorted(super()._listed(node), key=lambda prop: prop.name.lower())

    def _after_key(self, name: str, node: SchemaNode) -> str:
        return self.value(node)

    def _beyond_limits(self, node: SchemaNode) -> str:
        self._lark.note_unenforced(node.schema, CONSTRAINTS)
        return self._any_value()

    def _alternatives(self, node: SchemaNode) -> list[str]:
        if not node.types():
            return [self._any_value()]
        in_order = _is_too_wide(node.branches)
        alternatives: list[str] = []
        for branch in node.branches:
            if values := branch.enum_values():
                self._lark.allow_numbers_of(branch.schema)
                alternatives.append(self._lark.any_of(map(self._constant, values)))
            else:
                alternatives += [
                    self._typed(name, branch, in_order) for name in sorted(branch.types())
                ]
        return alternatives

    def _typed(self, type_name: str, node: SchemaNode, in_order: bool) -> str:
        match type_name:
            case "string":
                self._lark.note_unenforced(node.schema, STRING_LIMITS)
                return self._any_string()
            case "array":
                self._lark.note_unenforced(node.schema, ARRAY_LIMITS)
                return self._array(
                    node.child(ANYTHING) if "prefixItems" in node.schema else node.items()
                )
            case "object" if node.property_names():
                return self._object(node, in_order)
            case "object":
                return self._object(
                    node.child({"additionalProperties": {}} | node.schema), in_order
                )
        scalar = _without_parts(node, PART_KEYWORDS).standalone()
        return self._lark.json(scalar | {"type": type_name})

    def _constant(self, value: Any) -> str:
        if not isinstance(value, str):
            return literal(self._write_value(value))
        # These are the lexemes of any string, which another branch of a union may allow here.
        return f"{literal(self._quote)} {self._lark.lazy(literal(value + self._quote))}"

    def _any_string(self) -> str:
        return f"{literal(self._quote)} {self._lark.text_through(self._quote)}"

    def _any_value(self) -> str:
        if not self._anything:
            self._anything = value = self._lark.new_name()
            member = f"{self._lark.terminal(self._any_key())} {value}"
            alternatives = (
                self._any_string(),
                self._lark.json({"type": ["number", "boolean", "null"]}),
                f'"[" ({value} ("," {value})*)? "]"',
                f'"{{" ({member} ("," {member})*)? "}}"',
            )
            self._lark.define_as(value, " | ".join(alternatives))
        return self._anything


class KeywordGrammar(ArgumentGrammar):
    """port="Brest", days=2"""

    after_key = "="
    separator = ", "

    def __init__(self, lark: LarkBuilder) -> None:
        super().__init__(lark)
        self._json = JsonGrammar(lark)

    def _after_key(self, name: str, node: SchemaNode) -> str:
        return self._json.value(node)


class TaggedGrammar(ArgumentGrammar):
    """<parameter=port>Brest</parameter>, where any value but a string is JSON."""

    def __init__(self, lark: LarkBuilder, before_key: str, after_key: str, end: str) -> None:
        super().__init__(lark)
        self.before_key = before_key
        self.after_key = after_key
        self._end = end
        self._json = JsonGrammar(lark)
        self._text_keys: set[str] = set()  # Some branch of the arguments takes any text for these.

    def _arguments(self, root: SchemaNode) -> str:
        for branch in root.object_branches():
            self._text_keys |= {p.name for p in branch.properties() if p.node.allows_any_string()}
        return super()._arguments(root)

    def _after_key(self, name: str, node: SchemaNode) -> str:
        if node.allows_any_string() or (node.allows("string") and not node.has_all_branches):
            for branch in node.branches:
                self._lark.note_unenforced(branch.schema, STRING_LIMITS)
            return self._lark.text_through(self._end)  # This covers all other branches too.
        # While a value could be any text, the lexer reads on to the end tag. Another branch's
        # value is then seen only if it too is one lazy lexeme that ends there.
        end = literal(self._end)
        alternatives = []
        for branch in node.branches if node.has_all_branches else [node]:
            if values := branch.enum_values():
                self._lark.allow_numbers_of(branch.schema)
                texts = " | ".join(literal(to_unquoted(value)) for value in values)
                alternatives.append(self._lark.lazy(f"({texts}) {end}"))
            elif name in self._text_keys and (pattern := _scalar_pattern(branch)):
                alternatives.append(self._lark.lazy(f"({pattern}) {end}"))
            else:
                alternatives.append(f"{self._json.value(branch)} {end}")
        return self._lark.any_of(alternatives)


def _is_too_wide(branches: list[SchemaNode]) -> bool:
    n_keys = sum(len(branch.property_names()) for branch in branches)
    return len(branches) > 1 and n_keys > MAX_KEY_CHOICES


def _types_built_here(branch: SchemaNode) -> set[str]:
    """Returns which of "object" and "array" a branch describes, and needs no `%json` to enforce."""
    schema = branch.schema
    types: set[str] = set()
    if branch.enum_values():
        return types

    has_names = branch.property_names() or branch.required_names()
    has_members = has_names or "additionalProperties" in schema
    has_plain_keys = "patternProperties" not in schema and "maxProperties" not in schema
    if has_members and has_plain_keys and schema.get("minProperties", 0) in (0, 1):
        types.add("object")

    least = schema.get("minItems", 0)
    most = schema.get("maxItems", MAX_ITEM_COUNT)
    has_plain_count = type(least) is type(most) is int and 0 <= least <= most <= MAX_ITEM_COUNT
    has_plain_items = isinstance(schema.get("items"), dict) and "prefixItems" not in schema
    if has_plain_count and most > 0 and has_plain_items:
        types.add("array")
    return set(filter(branch.allows, types))


def _without_parts(node: SchemaNode, types: Iterable[str]) -> SchemaNode:
    """Leaves out what is inside values of these types, which can be most of the whole schema."""
    keywords = [keyword for name in types for keyword in PART_KEYWORDS[name]]
    return node.child(without(node.schema, *keywords))


def _scalar_pattern(branch: SchemaNode) -> str:
    """Returns the pattern of a schema that only names scalar types, and otherwise nothing."""
    types = branch.types()
    if branch.constraints().keys() != {"type"} or not types <= SCALAR_PATTERNS.keys():
        return ""
    return " | ".join(SCALAR_PATTERNS[name] for name in sorted(types))
