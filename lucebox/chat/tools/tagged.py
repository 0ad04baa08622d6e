"""Call formats whose values are unquoted text between tags: Qwen's XML, Laguna's and GLM's."""

import re
from dataclasses import dataclass
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.grammar.lark import LarkBuilder, literal
from lucebox.chat.tools.argument_grammars import TaggedGrammar
from lucebox.chat.tools.call_format import NAME, ToolCallFormat
from lucebox.chat.tools.cursor import Cursor, starts_with_piece
from lucebox.chat.tools.partial_call import PartialCall, Tools
from lucebox.chat.tools.tag_reader import TagReader
from lucebox.chat.tools.tag_syntax import TagSyntax
from lucebox.chat.tools.values import to_unquoted

OPENER = "<tool_call>"
CLOSER = "</tool_call>"
FUNCTION = "<function="
FUNCTION_CLOSER = "</function>"
AROUND_NAME = " \"'"
IN_TAG = re.compile(r"[^<>\n]*")


@dataclass(frozen=True)
class _ArgumentLayout:
    """This is the text around one argument of a well-formed call."""

    before_key: str
    before_value: str
    after_value: str

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            self.before_key + key + self.before_value + to_unquoted(value) + self.after_value
            for key, value in arguments.items()
        )

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        grammar = TaggedGrammar(lark, self.before_key, self.before_value, self.after_value)
        return grammar.arguments(tool)


class XmlCallFormat(ToolCallFormat):
    """<tool_call><function=tide><parameter=days>2</parameter></function></tool_call>"""

    opener = OPENER
    closer = CLOSER
    argument_tags = ("<parameter=", "</parameter>")
    body_closers = ("</parameter>", FUNCTION_CLOSER)
    body_is_markup = True

    LAYOUT = _ArgumentLayout("<parameter=", ">\n", "\n</parameter>\n")

    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        return (FUNCTION,)

    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        return bool(cursor.sees(FUNCTION))

    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        while cursor.skip(FUNCTION):
            call.set_name(cursor.take(IN_TAG).strip(AROUND_NAME))
            cursor.expect(">")
        TagReader(cursor, _XmlSyntax(), call).read_arguments()

    def write(self, call: ToolCall) -> str:
        arguments = self.LAYOUT.write(call.arguments)
        return f"{self.opener}\n<function={call.name}>\n{arguments}</function>\n{self.closer}"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        head = literal(f"\n<function={tool.name}>\n")
        tail = literal(f"</function>\n{self.closer}")
        return f"{head} {self.LAYOUT.grammar(tool, lark)} {tail}"


class LagunaCallFormat(ToolCallFormat):
    """<tool_call>tide <arg_key>days</arg_key> <arg_value>2</arg_value></tool_call>"""

    opener = OPENER
    closer = CLOSER
    other_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    argument_tags = ("<arg_key>", "</arg_value>")
    body_closers = ("</arg_value>",)
    body_is_markup = True

    AFTER_NAME = "\n"
    LAYOUT = _ArgumentLayout("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")

    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        return tuple(f"{name}{gap}<arg_key>" for name in tools for gap in ("", "\n"))

    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        ahead = cursor.fork()
        name = ahead.take_word(NAME)
        if name in tools and (ahead.peek("\n") or ahead.sees(CLOSER, "</arg_value>")):
            return True
        return bool(name and ahead.sees("<arg_key>"))

    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        call.set_name(cursor.take_word(NAME))
        TagReader(cursor, _LagunaSyntax(has_lines=bool(self.AFTER_NAME)), call).read_arguments()

    def write(self, call: ToolCall) -> str:
        arguments = self.LAYOUT.write(call.arguments)
        return f"{self.opener}{call.name}{self.AFTER_NAME}{arguments}{self.closer}"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        head = literal(tool.name + self.AFTER_NAME)
        return f"{head} {self.LAYOUT.grammar(tool, lark)} {literal(self.closer)}"


class GlmCallFormat(LagunaCallFormat):
    """GLM-4.7 has Laguna's tags, and writes no newlines between them."""

    separator = ""

    AFTER_NAME = ""
    LAYOUT = _ArgumentLayout("<arg_key>", "</arg_key><arg_value>", "</arg_value>")


class _XmlSyntax(TagSyntax):
    key_opener = "<parameter="
    value_closer = "</parameter>"
    call_openers = (OPENER, FUNCTION)
    call_closers = (FUNCTION_CLOSER, CLOSER)
    lookalikes = ("<parameter>", "<parameter ")
    pads_values = True

    def read_key(self, cursor: Cursor) -> str:
        if not cursor.skip(self.key_opener):
            return ""
        key = cursor.take(IN_TAG).strip(AROUND_NAME)
        return key if cursor.accept_here(">") else ""


class _LagunaSyntax(TagSyntax):
    key_opener = "<arg_key>"
    value_opener = "<arg_value>"
    value_closer = "</arg_value>"
    call_openers = (OPENER,)
    call_closers = (CLOSER,)
    pads_values = False

    def __init__(self, *, has_lines: bool) -> None:
        self.has_lines = has_lines

    def read_key(self, cursor: Cursor) -> str:
        """Any one of the three tags before a value may be missing."""
        has_opener = cursor.skip(self.key_opener)
        key = cursor.take_word(IN_TAG).strip()
        has_closer = cursor.skip("</arg_key>")
        if cursor.accept("<arg_value>"):
            while cursor.accept_here("<arg_value>", "\n<arg_value>"):
                pass
            return key if has_opener or has_closer else ""
        if not has_opener or not has_closer or cursor.peek(" "):
            return ""
        cursor.accept_here("\n")
        value = cursor.fork()
        value.seek(self.value_closer, CLOSER)
        is_cut = starts_with_piece(value.between(cursor.position, value.position), "<arg_value>")
        return "" if is_cut else key
