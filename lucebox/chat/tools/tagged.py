"""Calls whose values are bare text between tags: Qwen's XML, and Laguna's."""

import re
from collections.abc import Callable
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import Lark, literal
from lucebox.chat.markers import starts_with
from lucebox.chat.schema import Node
from lucebox.chat.tools.call_format import NAME, ToolCallFormat, Tools
from lucebox.chat.tools.values import to_json, typed_call


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _read_pairs(pair: re.Pattern[str], body: str, at: int) -> tuple[dict[str, str], str]:
    """The arguments from `at` on, and the text after them."""
    arguments = {}
    while match := pair.match(body, at):
        arguments[match[1].strip()], at = match[2], match.end()
    return arguments, body[at:].lstrip()


def _pairs_rule(tool: Tool, lark: Lark, before: Callable[[str], str], after: str) -> str:
    def value(node: Node) -> str:
        if choices := node.choices():
            return lark.any_of(literal(_bare(choice) + after) for choice in choices)
        if "string" in (node.types() or {"string"}):
            return lark.text_through(after)
        return f"{lark.json(node.standalone())} {literal(after)}"

    fields = Node(tool.parameters).fields()
    return lark.members(
        [(f"{literal(before(f.name))} {value(f.node)}", f.required) for f in fields]
    )


class XmlCallFormat(ToolCallFormat):
    """<tool_call><function=tide><parameter=days>2</parameter></function></tool_call>"""

    opener, closer = "<tool_call>", "</tool_call>"
    body_starts = ("<function=",)
    template_hints = ("<parameter=",)

    # A value may hold its own closing tag: only one that another tag follows is its end.
    PAIR = re.compile(
        r"\s*<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(<parameter=|</function>))", re.S
    )

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        calls = []
        while match := re.match(r"\s*<function=([^>\n]+)>", body):
            arguments, body = _read_pairs(self.PAIR, body, match.end())
            if not body.startswith("</function>"):
                raise ValueError("the function is not closed")
            calls.append(typed_call(match[1].strip(), arguments, tools, bare=True))
            body = body.removeprefix("</function>")
        return calls

    def write(self, call: ToolCall) -> str:
        pairs = (f"<parameter={k}>\n{_bare(v)}\n</parameter>\n" for k, v in call.arguments.items())
        return f"{self.opener}\n<function={call.name}>\n{''.join(pairs)}</function>\n{self.closer}"

    def rule(self, tool: Tool, lark: Lark) -> str:
        pairs = _pairs_rule(tool, lark, "<parameter={}>\n".format, "\n</parameter>\n")
        head, tail = f"\n<function={tool.name}>\n", f"</function>\n{self.closer}"
        return f"{literal(head)} {pairs} {literal(tail)}"


class LagunaCallFormat(ToolCallFormat):
    """<tool_call>tide <arg_key>days</arg_key> <arg_value>2</arg_value></tool_call>"""

    opener, closer = "<tool_call>", "</tool_call>"
    other_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    needs_closer = True
    template_hints = ("<arg_key>",)

    PAIR = re.compile(
        r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(<arg_key>|$))", re.S
    )
    LAST_PAIR = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*)</arg_value>", re.S)

    def is_body(self, start: str) -> bool | None:
        if not (match := re.match(rf"({NAME})\s*", start)):
            return False if start else None
        return starts_with(start[match.end() :], "<arg_key>", self.closer)

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        if not (match := re.match(NAME, body)):
            raise ValueError("a call needs a name")
        arguments, rest = _read_pairs(self.PAIR, body, match.end())
        if last := self.LAST_PAIR.match(rest):  # junk follows it
            arguments[last[1].strip()], rest = last[2], rest[last.end() :].lstrip()
        if rest.startswith("<arg_"):
            raise ValueError("an argument is not closed")
        return [typed_call(match[0], arguments, tools, bare=True)]

    def write(self, call: ToolCall) -> str:
        pairs = (
            f"<arg_key>{key}</arg_key>\n<arg_value>{_bare(value)}</arg_value>\n"
            for key, value in call.arguments.items()
        )
        return f"{self.opener}{call.name}\n{''.join(pairs)}{self.closer}"

    def rule(self, tool: Tool, lark: Lark) -> str:
        pairs = _pairs_rule(
            tool, lark, "<arg_key>{}</arg_key>\n<arg_value>".format, "</arg_value>\n"
        )
        head = f"{tool.name}\n"
        return f"{literal(head)} {pairs} {literal(self.closer)}"
