"""The formats in which models write tool calls. Each one parses, writes and constrains its own."""

from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.gemma import GemmaCallFormat
from lucebox.chat.tools.json_calls import JsonCallFormat, LlamaCallFormat
from lucebox.chat.tools.lfm import LfmCallFormat
from lucebox.chat.tools.tagged import LagunaCallFormat, XmlCallFormat

# The order matters to detection: `laguna` and `xml` templates also contain the opener of `json`.
CALL_FORMATS: dict[str, ToolCallFormat] = {
    "gemma": GemmaCallFormat(),
    "lfm": LfmCallFormat(),
    "laguna": LagunaCallFormat(),
    "xml": XmlCallFormat(),
    "json": JsonCallFormat(),
    "llama": LlamaCallFormat(),
}
DEFAULT_CALL_FORMAT = "json"


def detect_call_format(template_source: str) -> str:
    """Returns the name of the format that a chat template writes its calls in."""
    for name, call_format in CALL_FORMATS.items():
        if any(hint in template_source for hint in call_format.template_hints):
            return name
    return DEFAULT_CALL_FORMAT


def call_format_named(name: str) -> ToolCallFormat:
    return CALL_FORMATS[name]
