"""Real templates stay within the meter's bounds on the histories of long agent sessions."""

import pytest

from lucebox.chat.conversation import MAX_TOOLS, Message, Tool, ToolCall
from support import prompts, vendors

pytestmark = pytest.mark.slow

TURNS = 1000


@pytest.mark.parametrize("name", vendors.ALL)
def test_thousands_of_messages(name):
    messages = [Message("system", "RULE"), Message("user", "ASK")]
    for turn in range(TURNS):
        call = ToolCall("tide", {"port": "Brest"}, f"call_{turn}")
        messages += [
            Message("assistant", "PLAN", calls=(call,)),
            Message("tool", f"HIGH_{turn}", call_id=call.id),
        ]
    assert f"HIGH_{TURNS - 1}" in prompts.of_vendor(name).text(messages, [Tool(**vendors.TIDE)])


@pytest.mark.parametrize("name", vendors.ALL)
def test_the_most_tools_and_a_large_call(name):
    parameters = vendors.TIDE["parameters"]
    tools = [Tool(f"tool_{index}", "Words. " * 100, parameters) for index in range(MAX_TOOLS)]
    call = ToolCall("tool_0", {"rows": [[0, {}]] * 20_000, "port": "BREST"}, "call_1")
    messages = [
        Message("user", "ASK"),
        Message("assistant", calls=(call,)),
        Message("tool", "HIGH", call_id=call.id),
    ]
    assert "BREST" in prompts.of_vendor(name).text(messages, tools)
