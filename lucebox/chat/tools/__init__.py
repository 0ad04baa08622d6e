"""The ways in which models write tool calls. Each syntax parses, writes and constrains its own."""

from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.gemma import GemmaSyntax
from lucebox.chat.tools.json_calls import JsonSyntax, LlamaSyntax
from lucebox.chat.tools.lfm import LfmSyntax
from lucebox.chat.tools.tagged import LagunaSyntax, XmlSyntax

# With the text that gives each away in a template; the first that matches is taken.
CALL_FORMATS: dict[str, tuple[ToolCallFormat, tuple[str, ...]]] = {
    "gemma": (GemmaSyntax(), ("<|tool_call>",)),
    "lfm": (LfmSyntax(), ("<|tool_call_start|>", "<|tool_list_start|>")),
    "laguna": (LagunaSyntax(), ("<arg_key>",)),
    "xml": (XmlSyntax(), ("<parameter=",)),
    "json": (JsonSyntax(), ("<tool_call>",)),
    "llama": (LlamaSyntax(), ("<|python_tag|>", "ipython")),
}


def format_of(template: str) -> str:
    matches = (
        name for name, (_, signs) in CALL_FORMATS.items() if any(s in template for s in signs)
    )
    return next(matches, "json")


def call_format_named(name: str) -> ToolCallFormat:
    return CALL_FORMATS[name][0]
