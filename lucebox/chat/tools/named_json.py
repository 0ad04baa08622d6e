"""Call formats that write a tool's name, and then its arguments in JSON: Mistral's and harmony."""

from lucebox.chat import harmony
from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.grammar.lark import LarkBuilder, literal
from lucebox.chat.tools.argument_grammars import JsonGrammar
from lucebox.chat.tools.call_format import NAME, ToolCallFormat
from lucebox.chat.tools.cursor import Cursor
from lucebox.chat.tools.json_calls import CallObjectReader, MistralListCallFormat
from lucebox.chat.tools.partial_call import PartialCall, Tools
from lucebox.chat.tools.values import to_json

ARGS = "[ARGS]"
CALL_ID = "[CALL_ID]"
ID_PATTERN = "/[a-zA-Z0-9]{9}/"


class _NamedJsonCallFormat(ToolCallFormat):
    """The next opener ends a call, or else the end of the reply does."""

    after_name: str
    separator = ""

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}{call.name}{self.after_name}{to_json(call.arguments)}"

    def _read_arguments(self, cursor: Cursor, call: PartialCall) -> None:
        if cursor.at_end() or cursor.sees(self.opener):
            call.lacks_ending = True  # A model may write nothing at all for no arguments.
        else:
            CallObjectReader(cursor, call, self.opener).read_arguments()


class MistralCallFormat(_NamedJsonCallFormat):
    """[TOOL_CALLS]tide[ARGS]{"days": 2}, where [CALL_ID] and an id may follow the name.

    It also reads the older list, since a file's template may be newer than its model.
    """

    opener = MistralListCallFormat.opener
    after_name = ARGS
    other_markers = (ARGS, CALL_ID)
    body_is_markup = True

    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        return tuple(name + ARGS for name in tools)

    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        ahead = cursor.fork()
        name = ahead.take_word(NAME)
        if not name:
            return bool(ahead.peek("{"))
        if name in tools:
            return bool(ahead.sees("{", ARGS, CALL_ID))
        # Anywhere else, an unknown name may begin with what is left of a cut opener.
        follows_opener = cursor.text.endswith(self.opener, 0, cursor.position)
        return follows_opener and bool(ahead.sees(ARGS, CALL_ID))

    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        if cursor.sees("{"):
            MistralListCallFormat().read_body(cursor, call)
            return
        call.set_name(cursor.take_word(NAME))
        if cursor.skip(CALL_ID):
            cursor.take_word(NAME)  # Each dialect gives a call an id of its own kind.
        cursor.skip(ARGS)
        self._read_arguments(cursor, call)

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        call_id = f"({literal(CALL_ID)} {ID_PATTERN})?"
        arguments = JsonGrammar(lark).arguments(tool)
        return f"{literal(tool.name)} {call_id} {literal(ARGS)} {arguments}"


class HarmonyCallFormat(_NamedJsonCallFormat):
    """<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{}

    The framing brings every header that has a recipient into this form.
    """

    opener = harmony.BEFORE_NAME
    after_name = harmony.AFTER_NAME
    parallel = False  # The model ends its turn after a call, with <|call|>.

    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        return ()

    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        ahead = cursor.fork()
        return bool(ahead.take_word(NAME) and ahead.peek(self.after_name))

    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        name = cursor.take_word(NAME)
        trimmed = harmony.RUN_ON.sub("", name)
        call.set_name(trimmed if trimmed in call.tools and name not in call.tools else name)
        cursor.accept_here(self.after_name)
        self._read_arguments(cursor, call)

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        return f"{literal(tool.name + self.after_name)} {JsonGrammar(lark).arguments(tool)}"
