"""The formats in which models write tool calls. Each one parses, writes and constrains its own."""

from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.gemma import GemmaCallFormat
from lucebox.chat.tools.json_calls import (
    GraniteCallFormat,
    JsonCallFormat,
    LlamaCallFormat,
    MistralListCallFormat,
)
from lucebox.chat.tools.lfm import LfmCallFormat
from lucebox.chat.tools.named_json import HarmonyCallFormat, MistralCallFormat
from lucebox.chat.tools.tagged import GlmCallFormat, LagunaCallFormat, XmlCallFormat

CALL_FORMATS: dict[str, ToolCallFormat] = {
    "gemma": GemmaCallFormat(),
    "lfm": LfmCallFormat(),
    "laguna": LagunaCallFormat(),
    "glm": GlmCallFormat(),
    "xml": XmlCallFormat(),
    "json": JsonCallFormat(),
    "llama": LlamaCallFormat(),
    "granite": GraniteCallFormat(),
    "mistral-list": MistralListCallFormat(),
    "mistral": MistralCallFormat(),
    "harmony": HarmonyCallFormat(),
}
DEFAULT_CALL_FORMAT = "json"


def call_format_named(name: str) -> ToolCallFormat:
    return CALL_FORMATS[name]
