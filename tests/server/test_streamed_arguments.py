"""Which requests get their calls streamed, and how Chat and Messages write such calls."""

from types import SimpleNamespace

import pytest

from lucebox.chat.events import CallAbandoned, CallDelta, CallEvent, Finish, Text
from lucebox.runtime.request import RequestStats
from support.serving import scripted, user
from support.vendors import TIDE, TOOLS

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
TOOL = {"name": "tide", "input_schema": TIDE["parameters"]}
EVENTS = [
    CallDelta("tide", ""),
    CallDelta("tide", '{"port": "Br'),
    CallDelta("tide", "est"),
    CallEvent("tide", '{"port": "Brest"}'),
    CallDelta("tide", '{"port": "Co'),
    CallAbandoned(),
    CallEvent("tide", '{"port": "Oslo"}'),
    Text("Done."),
    Finish("calls", (1,), RequestStats()),
]


def feed_events(server, monkeypatch):
    """Makes every generation yield `EVENTS`. Returns a list that gathers the conversations."""
    conversations = []

    def prepare(conversation, choices=1):
        conversations.append(conversation)
        return SimpleNamespace(
            prompt_tokens=1,
            choice_count=1,
            warnings=[],
            stats=[],
            is_finished=True,
            start=lambda send: send(0, EVENTS),
            cancel=lambda: None,
        )

    monkeypatch.setattr(server.chat_engine, "prepare", prepare)
    return conversations


def test_chat_gives_each_call_an_index_and_names_it_once(server, monkeypatch):
    feed_events(server, monkeypatch)
    request = {"model": "m", "messages": user("hi"), "tools": TOOLS}
    with server.openai.chat.completions.stream(**request) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.content == "Done."
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
        ("tide", '{"port": "Brest"}'),
        ("tide", '{"port": "Co'),
        ("tide", '{"port": "Oslo"}'),
    ]
    assert server.stream(CHAT, **request)[3]["choices"][0]["delta"] == {
        "tool_calls": [{"index": 0, "function": {"arguments": "est"}}]
    }


def test_messages_gives_each_call_a_block(server, monkeypatch):
    feed_events(server, monkeypatch)
    request = {"model": "m", "max_tokens": 9, "messages": user("hi"), "tools": [TOOL]}
    with server.anthropic.messages.stream(**request) as stream:
        *calls, text = stream.get_final_message().content
    assert [call.input for call in calls] == [{"port": "Brest"}, {}, {"port": "Oslo"}]
    assert text.text == "Done."
    steps = [
        event.get("delta", {}).get("partial_json", event["type"].split("_")[-1])
        for event in server.stream(MESSAGES, **request)[1:-2]
    ]
    assert steps == [
        *("start", '{"port": "Br', "est", '"}', "stop"),
        *("start", '{"port": "Co', "stop"),
        *("start", '{"port": "Oslo"}', "stop"),
        *("start", "delta", "stop"),
    ]


@pytest.fixture(scope="module")
def streaming(tiny_model):
    with scripted(tiny_model, stream_tool_calls=True) as running:
        yield running


def streamed_tools(server, monkeypatch, path, betas="", **body):
    conversations = feed_events(server, monkeypatch)
    body = {"messages": user("hi"), "stream": True} | body
    server.http.post(path, json=body, headers={"anthropic-beta": betas})
    return [tool.streamed for tool in conversations[0].tools]


def test_who_gets_streamed_calls(server, streaming, monkeypatch):
    tools = [TOOL | {"eager_input_streaming": eager} for eager in (None, True, False)]
    beta = "a, fine-grained-tool-streaming-2025-05-14"
    assert streamed_tools(server, monkeypatch, MESSAGES, tools=tools) == [False, True, False]
    assert streamed_tools(server, monkeypatch, MESSAGES, beta, tools=tools) == [True, True, False]
    assert streamed_tools(streaming, monkeypatch, MESSAGES, tools=tools) == [True, True, False]
    assert not any(streamed_tools(streaming, monkeypatch, MESSAGES, tools=tools, stream=False))

    tools = [*TOOLS, {"type": "custom", "custom": {"name": "sql"}}]
    assert streamed_tools(server, monkeypatch, CHAT, beta, tools=tools) == [False, False]
    assert streamed_tools(streaming, monkeypatch, CHAT, tools=tools) == [True, False]
    assert streamed_tools(streaming, monkeypatch, CHAT, tools=tools, stream=False) == [False, False]
    assert streamed_tools(streaming, monkeypatch, CHAT, functions=[TIDE]) == [False]
