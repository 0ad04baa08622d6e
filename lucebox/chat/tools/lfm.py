"""LFM's call format is a Python list of function calls with keyword arguments."""

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.grammar.lark import LarkBuilder, literal
from lucebox.chat.tools.argument_grammars import KeywordGrammar
from lucebox.chat.tools.call_format import NAME, ListCallFormat
from lucebox.chat.tools.cursor import Cursor, MalformedError
from lucebox.chat.tools.literals import LiteralReader
from lucebox.chat.tools.partial_call import PartialCall, Tools


class _PythonReader(LiteralReader):
    is_python = True

    def _call_ends_here(self) -> bool:
        """The end of the list of calls also stands for a missing parenthesis."""
        ahead = self._cursor.fork()
        ends_list = self.depth == 1 and ahead.accept("]") and not ahead.sees(")", ",")
        return bool(ends_list) or super()._call_ends_here()


class LfmCallFormat(ListCallFormat):
    """<|tool_call_start|>[tide(port='Brest', days=2)]<|tool_call_end|>"""

    opener = "<|tool_call_start|>"
    closer = "<|tool_call_end|>"

    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        return ("[",)

    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        ahead = cursor.fork()
        return bool(ahead.take_word(NAME) and ahead.peek("("))

    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        call.set_name(cursor.take_word(NAME))
        reader = _PythonReader(cursor, self.closer)
        for _ in reader.read_items("(", ")"):
            key = cursor.take_word(NAME)
            if not key or not cursor.accept("="):
                raise MalformedError("an argument needs a name")
            call.read_argument(key, reader)
        call.check_supplied_brackets(reader)

    def write_body(self, call: ToolCall) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
        return f"{call.name}({arguments})"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        arguments = KeywordGrammar(lark).arguments(tool)
        return f'{literal(tool.name + "(")} {arguments} ")"'
