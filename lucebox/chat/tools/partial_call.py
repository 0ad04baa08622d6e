"""A call while it is being read."""

from collections.abc import KeysView, Mapping
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.schema import SchemaNode
from lucebox.chat.tools.cursor import IncompleteError, MalformedError
from lucebox.chat.tools.literals import LiteralReader, add_member
from lucebox.chat.tools.values import conforms, stays_a_string, to_json, typed_call

Tools = Mapping[str, Tool]

PARSING_FUEL = 50_000  # Calls are parsed on the engine's thread, for which all requests wait.


class OfferedTools(dict[str, Tool]):
    """A call is read again and again as it grows, so this keeps what is known of its schema."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._schemas: dict[str, SchemaNode] = {}
        self._declared_keys: dict[str, KeysView[str]] = {}

    def schema(self, name: str) -> SchemaNode:
        if name not in self:
            return SchemaNode.root(None)
        if name not in self._schemas:
            self._schemas[name] = SchemaNode.root(self[name].parameters, PARSING_FUEL)
        return self._schemas[name]

    def declared_keys(self, name: str) -> KeysView[str]:
        if name not in self._declared_keys:
            self._declared_keys[name] = _declared_keys(self.schema(name))
        return self._declared_keys[name]


class PartialCall:
    """A format's reader fills this in as it goes, so what it has read outlives an error."""

    def __init__(self, tools: OfferedTools, *, has_opener: bool) -> None:
        self.tools = tools
        self.has_opener = has_opener
        self.name = ""
        self.arguments: dict[str, Any] = {}
        self.unquoted = False  # Each value is plain text that says nothing about its own type.
        self.lacks_ending = False  # Nothing shows that it has all its arguments.
        self._open_key = ""
        self._open_string = ""

    @property
    def schema(self) -> SchemaNode:
        return self.tools.schema(self.name)

    @property
    def has_arguments(self) -> bool:
        """An argument has at least begun."""
        return bool(self.arguments or self._open_key)

    @property
    def is_under_way(self) -> bool:
        """Without an opener, a tool's name alone could still begin an answer about that tool."""
        return bool(self.name) and (self.has_opener or self.has_arguments)

    def set_name(self, name: object) -> None:
        """Only an opener shows that a call is meant, if there is no tool of that name."""
        if not isinstance(name, str) or not name:
            raise MalformedError("a call needs a name")
        if self.name not in ("", name):
            raise MalformedError("a call has two names")
        if not self.has_opener and name not in self.tools:
            raise MalformedError("no such tool is offered")
        self.name = name

    def declared_keys(self) -> KeysView[str]:
        return self.tools.declared_keys(self.name)

    def missing_keys(self) -> set[str]:
        """Returns the keys that are absent, and that every branch of the schema requires."""
        required = [set(branch.required_properties()) for branch in self.schema.object_branches()]
        return set.intersection(*required) - self.arguments.keys()

    def add(self, key: str, value: Any) -> None:
        add_member(self.arguments, key, value)

    def read_argument(self, key: str, reader: LiteralReader) -> None:
        self.set_open_string(key, "")
        depth = reader.depth
        try:
            self.add(key, reader.read_value())
        except IncompleteError:
            if reader.depth == depth:
                self.set_open_string(key, reader.open_string)
            raise

    def set_open_string(self, key: str, start: str) -> None:
        """Notes the argument that is being read, and how its value begins if it is a string."""
        self._open_key = key
        self._open_string = start

    def check_supplied_brackets(self, reader: LiteralReader) -> None:
        """A missing bracket may have stood earlier, if an inner object could end sooner."""
        if not reader.supplied_bracket:
            return
        self.lacks_ending = True
        outer: Any = self.arguments
        node = self.schema
        while isinstance(outer, dict) and outer:
            key, inner = list(outer.items())[-1]
            later_keys = set(list(inner)[1:]) if isinstance(inner, dict) else set()
            declared = _declared_keys(node)
            if later_keys and (not declared or later_keys & (declared - outer.keys())):
                raise MalformedError("a missing bracket could stand in two places")
            outer = inner
            node = node.property_named(key)

    def complete(self) -> ToolCall:
        if not self.name:
            raise MalformedError("a call needs a name")
        if self.lacks_ending and self.missing_keys():
            raise MalformedError("the call breaks off")
        call = self._typed()
        # The grammar of a strict tool starts only at an opener.
        is_unchecked = not self.has_opener and self.tools[self.name].strict
        if is_unchecked and not conforms(call.arguments, self.schema):
            raise MalformedError("the call breaks a strict schema")
        return call

    def may_become(self, other: ToolCall) -> bool:
        """Returns whether all that is known of this call agrees with the other."""
        if (
            other.name != self.name
            or not self._typed().arguments.items() <= other.arguments.items()
        ):
            return False
        value = other.arguments.get(self._open_key, "")
        return not isinstance(value, str) or value.startswith(self._open_string)

    def certain_json(self) -> str:
        """Returns the start of the arguments' JSON, as far as no later text can change it."""
        schema = self.schema
        if len(schema.branches) > 1:
            return "{"  # The types depend on the branch, and so on the arguments still to come.
        arguments = self._typed().arguments
        key = self._open_key
        start = self._open_string
        is_new = bool(start) and key not in arguments
        if is_new and stays_a_string(start, schema.property_named(key), unquoted=self.unquoted):
            return to_json(arguments | {key: start}).removesuffix('"}')
        return to_json(arguments).removesuffix("}")

    def _typed(self) -> ToolCall:
        return typed_call(self.name, self.arguments, self.schema, unquoted=self.unquoted)


def _declared_keys(node: SchemaNode) -> KeysView[str]:
    names = (name for branch in node.object_branches() for name in branch.property_names())
    return dict.fromkeys(names).keys()
