"""A call's arguments reach a client that asks for them while the model is still writing."""

import json

import pytest

from lucebox.chat.tools import CALL_FORMATS
from support import parsing
from support.parsing import AGENT_TOOLS, run, write
from support.serving import scripted, user

TEXT = 'print("é🌊")\n\tpass \\ </tool_call>\n' * 8
NOTE = write("a.py", TEXT, mode=644)
SCHEMAS = {name: tool.parameters for name, tool in AGENT_TOOLS.items()}
MESSAGES = {
    "messages": user("hi"),
    "tools": [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()],
    "model": "m",
    "max_tokens": 2000,
}
FUNCTIONS = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
CHAT = {
    "messages": user("hi"),
    "tools": [{"type": "function", "function": function} for function in FUNCTIONS],
}
BETA = {"anthropic-beta": "fine-grained-tool-streaming-2025-05-14"}


def written(*calls):
    return "\n".join(map(CALL_FORMATS["json"].write, calls))


def stream_message(server, **changes):
    with server.anthropic.messages.stream(**MESSAGES | changes) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        return pieces, stream.get_final_message()


@pytest.fixture(scope="module")
def streaming_server(tiny_model):
    with scripted(tiny_model, stream_tool_calls=True) as server:
        yield server


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_nearly_all_of_a_long_value_is_sent_before_the_call_ends(name):
    text = "a line of text, with 'quotes'\n" * 20
    data = CALL_FORMATS[name].write(write("a.txt", text)).encode()
    form = parsing.streamed(parsing.form_for(name, AGENT_TOOLS))
    tokens = [bytes([byte]) for byte in data[: data.rindex(b"quotes")]]
    *deltas, _ = parsing.events_of(form, tokens, cut_short=True)
    sent = json.loads("".join(delta.arguments for delta in deltas) + '"}')
    assert text.startswith(sent["text"])
    assert len(sent["text"]) > len(text) - 20


def test_calls_are_whole_unless_the_client_asks(server):
    server.model.says(f"Writing.\n{written(NOTE)}")
    pieces, whole = stream_message(server)
    assert len(pieces) == 1
    pieces, message = stream_message(server, extra_headers=BETA)
    assert len(pieces) > 50
    assert json.loads("".join(pieces)) == NOTE.arguments
    assert message.stop_reason == whole.stop_reason == "tool_use"
    assert [message.content[0].text, message.content[1].input] == ["Writing.", NOTE.arguments]


def test_a_duplicate_is_never_begun(server):
    server.model.says(written(run("ls"), run("ls"), run("ls -l")))
    _, message = stream_message(server, extra_headers=BETA)
    assert [block.input for block in message.content] == [{"cmd": "ls"}, {"cmd": "ls -l"}]


@pytest.mark.parametrize(
    ("output", "max_tokens"),
    [(written(NOTE), 150), (written(run("ls"), run("echo x")).replace(" x", ' "x" y'), 2000)],
)
def test_a_call_that_breaks_off_is_never_valid_json(server, output, max_tokens):
    server.model.says(output)
    pieces, message = stream_message(server, extra_headers=BETA, max_tokens=max_tokens)
    assert message.stop_reason == "max_tokens"
    assert not pieces[-1].endswith("}")


def test_the_setting_streams_in_chat_with_the_same_scores(streaming_server):
    streaming_server.model.says(f"Writing.\n{written(NOTE, run('ls'))}")
    request = CHAT | {"model": "m", "logprobs": True}
    whole = streaming_server.openai.chat.completions.create(**request).choices[0]
    with streaming_server.openai.chat.completions.stream(**request) as stream:
        deltas = [event for event in stream if event.type.endswith("arguments.delta")]
        choice = stream.get_final_completion().choices[0]
    assert len(deltas) > 50
    arguments = [json.loads(call.function.arguments) for call in choice.message.tool_calls]
    assert arguments == [NOTE.arguments, {"cmd": "ls"}]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Writing.")
    assert choice.logprobs == whole.logprobs


def test_the_setting_streams_in_responses(streaming_server):
    streaming_server.model.says(written(NOTE))
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    events = streaming_server.stream("/v1/responses", input="hi", tools=tools)
    pieces = [event["delta"] for event in events if event["type"].endswith("arguments.delta")]
    (item,) = events[-1]["response"]["output"]
    assert len(pieces) > 50
    assert "".join(pieces) == item["arguments"]
    assert json.loads(item["arguments"]) == NOTE.arguments


def test_text_around_a_streamed_call_comes_back_as_it_was_written(tiny_model):
    reply = f"<think>Hm.</think>Listing.\n{written(run('ls'))}\nWait."
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    with scripted(tiny_model, stream_tool_calls=True, raw_frontier=True) as server:
        server.model.says(reply)
        response = server.stream("/v1/responses", input="hi", tools=tools)[-1]["response"]
        _, call, _ = response["output"]
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "a"}
        server.post("/v1/responses", input=[*user("hi"), *response["output"], result], tools=tools)
        assert reply in server.model.prompt  # Only the token history has the thought.

        reply = reply.replace("Wait", "Hold on")
        server.model.says(reply)
        _, message = stream_message(server)
        blocks = [block for block in message.content if block.type != "thinking"]
        result = {"type": "tool_result", "tool_use_id": blocks[1].id, "content": "a"}
        said = {"role": "assistant", "content": blocks}
        stream_message(server, messages=[*user("hi"), said, *user([result])])
        assert reply in server.model.prompt
