"""Runs the output parser on text, without a model or a server."""

import json
from dataclasses import replace
from typing import NamedTuple

import pytest

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.events import CallAbandoned, CallDelta, CallEvent, Reasoning, Text
from lucebox.chat.output_form import OutputForm
from lucebox.chat.parser import OutputParser
from lucebox.chat.thinking import CHANNELS, THINK_TAGS, Phase
from lucebox.chat.tools import CALL_FORMATS, call_format_named

FORMATS_WITH_OPENER = [name for name in CALL_FORMATS if name != "llama"]
# The other formats take the grammar of their arguments from one of these.
ARGUMENT_GRAMMARS = ["json", "llama", "xml", "laguna", "gemma", "lfm"]
TAGGED_FORMATS = ["xml", "laguna", "glm"]
# These share their readers with `laguna`, `json` and `mistral`.
VARIANT_FORMATS = ["glm", "granite", "mistral-list", "harmony"]


def variants_slow(names):
    """Returns the parameters of a costly test, which takes the variants only in the slow suite."""
    slow = pytest.mark.slow
    return [pytest.param(name, marks=slow) if name in VARIANT_FORMATS else name for name in names]


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list[ToolCall]


def form_for(name, tools, **form):
    defaults = {
        "markers": CHANNELS if name == "gemma" else THINK_TAGS,
        "phase": Phase.UNDECIDED,
        "call_format": call_format_named(name) if name else None,
    }
    return OutputForm(tools=tools, **defaults | form)


def streamed(form):
    tools = {name: replace(tool, streamed=True) for name, tool in form.tools.items()}
    return replace(form, tools=tools)


def events_of(form, pieces, cut_short=False, **options):
    parser = OutputParser(form, **options)
    events = [event for piece in pieces for event in parser.feed(piece)]
    return events + parser.flush(cut_short=cut_short)


def fold(events):
    """Also checks the events' order, and that a call says all that its deltas said."""
    assert not any(isinstance(event, Reasoning) for event in events[_reply_start(events) :])
    calls = []
    sent = ""
    for event in events:
        if isinstance(event, CallDelta):
            sent += event.arguments
            continue
        assert not sent or isinstance(event, CallEvent | CallAbandoned)
        if isinstance(event, CallEvent):
            assert event.arguments.startswith(sent)
            calls.append(ToolCall(event.name, json.loads(event.arguments.encode())))
        sent = ""
    assert not sent
    return Parsed(_joined(events, Reasoning), _joined(events, Text), calls)


def parse(output, form, *, cut_short=False):
    """Parses the output, and checks that neither its pieces nor streaming change the calls."""
    data = output.encode() if isinstance(output, str) else output
    whole = fold(events_of(form, [data], cut_short))
    single_bytes = [bytes([byte]) for byte in data]
    assert fold(events_of(form, single_bytes, cut_short)) == whole
    if form.tools:
        assert fold(events_of(streamed(form), single_bytes, cut_short)) == whole
    middle = len(data) // 2
    assert fold(events_of(form, [data[:middle], data[middle:]], cut_short)) == whole
    return whole


def _reply_start(events):
    kinds = [isinstance(event, Reasoning) for event in events]
    return [*kinds, False].index(False)


def _joined(events, kind):
    return b"".join(event.text.encode() for event in events if isinstance(event, kind)).decode()


def _tool(name, **properties):
    return Tool(name, parameters={"type": "object", "properties": properties})


STRING = {"type": "string"}
AGENT_TOOLS = {
    "write": _tool("write", path=STRING, text=STRING, mode={"type": "integer"}),
    "run": _tool(
        "run",
        cmd=STRING,
        quiet={"type": "boolean"},
        env={"type": "object"},
        args={"type": "array", "items": STRING},
    ),
}


def run(cmd, **arguments):
    return ToolCall("run", {"cmd": cmd, **arguments})


def write(path, text, **arguments):
    return ToolCall("write", {"path": path, "text": text, **arguments})
