"""Call formats that write a JSON object: ChatML's, Llama 3's, and lists of such objects."""

from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.grammar.lark import LarkBuilder, literal
from lucebox.chat.tools.argument_grammars import JsonGrammar
from lucebox.chat.tools.call_format import NAME, ListCallFormat, ToolCallFormat
from lucebox.chat.tools.cursor import Cursor, MalformedError
from lucebox.chat.tools.literals import LiteralReader, read_value
from lucebox.chat.tools.partial_call import PartialCall, Tools
from lucebox.chat.tools.values import to_json

FUNCTION = "<function="
ARGUMENT_KEYS = ("arguments", "parameters")
ENVELOPE_KEYS = ("type", "id")  # OpenAI's form of a call has these too.


class JsonCallFormat(ToolCallFormat):
    """<tool_call>{"name": "tide", "arguments": {"days": 2}}</tool_call>"""

    opener = "<tool_call>"
    closer = "</tool_call>"

    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        return "{", "["

    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        return bool(cursor.sees("{"))

    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        CallObjectReader(cursor, call, self.closer).read()

    def write(self, call: ToolCall) -> str:
        body = to_json({"name": call.name, "arguments": call.arguments})
        return f"{self.opener}\n{body}\n{self.closer}"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        head = literal(f'\n{{"name": {to_json(tool.name)}, "arguments": ')
        tail = literal(f"}}\n{self.closer}")
        return f"{head} {JsonGrammar(lark).arguments(tool)} {tail}"


class LlamaCallFormat(ToolCallFormat):
    """{"name": "tide", "parameters": {"days": 2}}, or <function=tide>{"days": 2}</function>"""

    opener = "<|python_tag|>"
    closer = "</function>"
    parallel = False
    omits_opener = True

    @property
    def trigger(self) -> str:
        return '{"name": "'

    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        return "{", "[", FUNCTION

    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        return bool(cursor.sees("{", FUNCTION))

    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        reader = CallObjectReader(cursor, call, self.closer)
        if not cursor.skip(FUNCTION):
            reader.read()
            return
        call.set_name(cursor.take_word(NAME))
        cursor.expect(">")
        reader.read_arguments()

    def write(self, call: ToolCall) -> str:
        return to_json({"name": call.name, "parameters": call.arguments})

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        head = f'{{"name": {to_json(tool.name)}, "parameters": '.removeprefix(self.trigger)
        return f"{literal(head)} {JsonGrammar(lark).arguments(tool)} {literal('}')}"


class _JsonListCallFormat(ListCallFormat):
    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        return "{", "["

    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        return bool(cursor.sees("{"))

    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        CallObjectReader(cursor, call, "]").read()  # The list's end stands for missing braces.

    def write_body(self, call: ToolCall) -> str:
        return to_json({"name": call.name, "arguments": call.arguments})

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        head = literal(f'{{"name": {to_json(tool.name)}, "arguments": ')
        return f"{head} {JsonGrammar(lark).arguments(tool)} {literal('}')}"


class GraniteCallFormat(_JsonListCallFormat):
    """<|tool_call|>[{"name": "tide", "arguments": {"days": 2}}]"""

    opener = "<|tool_call|>"
    other_openers = ("<tool_call>",)  # Granite 3.1 spells this out, whatever its template asks.
    body_closers = ("</tool_call>",)


class MistralListCallFormat(_JsonListCallFormat):
    """[TOOL_CALLS][{"name": "tide", "arguments": {"days": 2}}]"""

    opener = "[TOOL_CALLS]"


class CallObjectReader:
    """Reads the object that holds a call's name and its arguments."""

    def __init__(self, cursor: Cursor, call: PartialCall, closer: str) -> None:
        self._cursor = cursor
        self._call = call
        self._reader = LiteralReader(cursor, closer)
        self._has_arguments = False
        self._other_members: dict[str, Any] = {}

    def read(self) -> None:
        call = self._call
        self._read_members()
        # Arguments stand beside the name if their own braces are missing, or closed too early.
        declared = call.declared_keys()
        for key, value in self._other_members.items():
            if key in declared:
                call.add(key, value)
            elif key == "name" or not self._has_arguments:
                raise MalformedError(f"{key} is no part of a call")
        if not self._has_arguments and (self._reader.supplied_bracket or not call.has_opener):
            raise MalformedError("a call needs arguments")
        is_schema = "properties" in call.arguments and "properties" not in declared
        if is_schema and not call.has_opener:
            raise MalformedError("this JSON is the tool's definition")
        call.check_supplied_brackets(self._reader)

    def read_arguments(self) -> None:
        self._has_arguments = True
        if self._cursor.sees("{"):
            for key in self._reader.read_outer_keys():
                self._call.read_argument(key, self._reader)
            self._call.check_supplied_brackets(self._reader)
            return
        for key, value in _as_object(self._reader.read_value()).items():
            self._call.add(key, value)

    def _read_members(self) -> None:
        call = self._call
        for key in self._reader.read_outer_keys():
            if key == "name" and not call.name:
                call.set_name(self._reader.read_value())
            elif key in ARGUMENT_KEYS:
                self.read_arguments()
            elif key == "function" and not call.name:
                self._read_members()
            elif key in ENVELOPE_KEYS and key not in call.declared_keys():
                self._reader.read_value()
            elif call.has_opener or self._has_arguments:
                self._other_members[key] = self._reader.read_value()
            else:
                raise MalformedError("this JSON is an answer, not a call")


def _as_object(arguments: Any) -> dict[str, Any]:
    """Models also write arguments as a string of JSON, and the lack of any as null."""
    if isinstance(arguments, str) and arguments:
        arguments = read_value(arguments)
    if arguments and not isinstance(arguments, dict):
        raise MalformedError("arguments must be an object")
    return arguments or {}
