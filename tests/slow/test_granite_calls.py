"""A trained mixture of experts calls tools in Granite's format, through the daemon."""

import json

import pytest

from support.serving import daemon, user

pytestmark = pytest.mark.slow

WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The name of the city"}},
        "required": ["city"],
    },
}
QUESTION = "What is the weather in Boston right now?"
RESULT = '{"celsius": 17, "sky": "fog"}'
GREEDY = {"model": "m", "max_tokens": 80, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def granite():
    with daemon("ibm-granite/granite-3.1-1b-a400m-instruct") as server:
        yield server


def test_a_call_and_the_turn_after_its_result(granite):
    options = {"tools": [{"type": "function", "function": WEATHER}], **GREEDY}
    first = granite.openai.chat.completions.create(messages=user(QUESTION), **options)
    (choice,) = first.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    (call,) = choice.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Boston"}

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    messages = [*user(QUESTION), choice.message, result]
    second = granite.openai.chat.completions.create(messages=messages, **options)
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_a_required_call_is_streamed_to_a_messages_client(granite):
    tool = {"name": "get_weather", "input_schema": WEATHER["parameters"]}
    with granite.anthropic.messages.stream(
        messages=user(QUESTION),
        tools=[tool | {"eager_input_streaming": True}],
        tool_choice={"type": "any"},
        **GREEDY,
    ) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        (call,) = stream.get_final_message().content
    assert call.input == json.loads("".join(pieces)) == {"city": "Boston"}
    assert len(pieces) > 1
