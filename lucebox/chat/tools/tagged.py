"""Call formats whose values are unquoted text between tags: Qwen's XML, and Laguna's."""

import re
from dataclasses import dataclass
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import LarkBuilder, literal
from lucebox.chat.markers import starts_with
from lucebox.chat.tools.argument_grammars import TaggedGrammar
from lucebox.chat.tools.call_format import NAME_PATTERN, ToolCallFormat, Tools
from lucebox.chat.tools.values import to_unquoted, typed_call


@dataclass(frozen=True)
class _ArgumentTags:
    """These are the tags around one argument of a call."""

    before_key: str
    before_value: str
    after_value: str
    pattern: re.Pattern[str]  # This captures a key and a value, and is lenient about whitespace.

    def read(self, text: str) -> tuple[dict[str, str], str]:
        """Returns the arguments at the start of the text, and the text after them."""
        arguments = {}
        position = 0
        while match := self.pattern.match(text, position):
            arguments[match[1].strip()] = match[2]
            position = match.end()
        return arguments, text[position:].lstrip()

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

    opener = "<tool_call>"
    closer = "</tool_call>"
    body_starts = ("<function=",)

    # A value may hold its own closing tag: only one that another tag follows is its end.
    ARGUMENT = re.compile(
        r"\s*<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(<parameter=|</function>))", re.S
    )
    TAGS = _ArgumentTags("<parameter=", ">\n", "\n</parameter>\n", ARGUMENT)

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        calls = []
        while function := re.match(r"\s*<function=([^>\n]+)>", body):
            arguments, body = self.TAGS.read(body[function.end() :])
            if not body.startswith("</function>"):
                raise ValueError("the function is not closed")
            calls.append(typed_call(function[1].strip(), arguments, tools, unquoted=True))
            body = body.removeprefix("</function>")
        return calls

    def write(self, call: ToolCall) -> str:
        arguments = self.TAGS.write(call.arguments)
        return f"{self.opener}\n<function={call.name}>\n{arguments}</function>\n{self.closer}"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        head = literal(f"\n<function={tool.name}>\n")
        tail = literal(f"</function>\n{self.closer}")
        return f"{head} {self.TAGS.grammar(tool, lark)} {tail}"


class LagunaCallFormat(ToolCallFormat):
    """<tool_call>tide <arg_key>days</arg_key> <arg_value>2</arg_value></tool_call>"""

    opener = "<tool_call>"
    closer = "</tool_call>"
    other_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    needs_closer = True

    ARGUMENT = re.compile(
        r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(<arg_key>|$))", re.S
    )
    ARGUMENT_BEFORE_JUNK = re.compile(
        r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*)</arg_value>", re.S
    )
    TAGS = _ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", ARGUMENT)

    def starts_body(self, text: str) -> bool | None:
        if not text:
            return None
        name = re.match(rf"{NAME_PATTERN}\s*", text)
        if not name:
            return False
        return starts_with(text[name.end() :], "<arg_key>", self.closer)

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        name = re.match(NAME_PATTERN, body)
        if not name:
            raise ValueError("a call needs a name")
        arguments, rest = self.TAGS.read(body[name.end() :])
        if last := self.ARGUMENT_BEFORE_JUNK.match(rest):
            arguments[last[1].strip()] = last[2]
            rest = rest[last.end() :].lstrip()
        if rest.startswith("<arg_"):
            raise ValueError("an argument is not closed")
        return [typed_call(name[0], arguments, tools, unquoted=True)]

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}{call.name}\n{self.TAGS.write(call.arguments)}{self.closer}"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        head = literal(f"{tool.name}\n")
        return f"{head} {self.TAGS.grammar(tool, lark)} {literal(self.closer)}"
