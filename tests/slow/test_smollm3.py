"""Tests thinking and tool calls with a trained model, SmolLM3-3B."""

import json
from typing import NamedTuple

import pytest

from support.serving import daemon, user

pytestmark = pytest.mark.slow


class ToolCase(NamedTuple):
    tool: dict
    question: str
    arguments: dict
    result: str
    expected_in_answer: str


def function(name, description, **parameter_types):
    schema = {
        "type": "object",
        "properties": {key: {"type": json_type} for key, json_type in parameter_types.items()},
        "required": list(parameter_types),
    }
    return {"name": name, "description": description, "parameters": schema}


WEATHER = ToolCase(
    function("get_weather", "Get the current weather in a city", city="string"),
    question="What is the weather in Brest right now?",
    arguments={"city": "Brest"},
    result='{"celsius": 17, "sky": "fog"}',
    expected_in_answer="17",
)
READ = ToolCase(
    function("read_file", "Read a file from disk", path="string"),
    question="Read the file /etc/motd and tell me what it says.",
    arguments={"path": "/etc/motd"},
    result="Welcome aboard, sailor",
    expected_in_answer="sailor",
)
TIMER = ToolCase(
    function("set_timer", "Start a countdown timer", minutes="integer"),
    question="Set a timer for 12 minutes.",
    arguments={"minutes": 12},
    result='{"started": true, "minutes": 12}',
    expected_in_answer="12",
)
CASES = [WEATHER, READ, TIMER]
TOOLS = [{"type": "function", "function": case.tool} for case in CASES]
GREEDY = {"model": "m", "extra_body": {"temperature": 0}}
MAX_TOKENS = 120


@pytest.fixture(scope="module")
def smol():
    with daemon("HuggingFaceTB/SmolLM3-3B") as server:
        yield server


def test_a_small_budget_closes_hard_and_still_answers(smol):
    thinking = {"type": "enabled", "budget_tokens": 24}
    (choice,) = smol.chat(
        "What is the capital of Australia?", max_tokens=96, thinking=thinking, temperature=0
    )["choices"]
    assert choice["finish_details"]["close_kind"] == "hard"
    assert choice["message"]["reasoning_content"]
    assert "Canberra" in choice["message"]["content"]


@pytest.mark.parametrize("situation", ["alone", "among others", "later in a chat"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.tool["name"])
def test_the_right_tool_is_called(smol, case, situation):
    messages = user(case.question)
    if situation == "later in a chat":
        greeting = {"role": "assistant", "content": "Hello! How can I help?"}
        messages = [*user("Hello!"), greeting, *messages]
    tools = [{"type": "function", "function": case.tool}] if situation == "alone" else TOOLS
    response = smol.chat(messages=messages, tools=tools, temperature=0, max_tokens=MAX_TOKENS)
    (choice,) = response["choices"]
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    assert [call["name"] for call in calls] == [case.tool["name"]], choice
    assert json.loads(calls[0]["arguments"]) == case.arguments


def test_a_tool_round_trip_in_chat_completions(smol):
    case = WEATHER
    create = smol.openai.chat.completions.create
    call = create(messages=user(case.question), tools=TOOLS, **GREEDY).choices[0].message
    result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": case.result}
    history = [*user(case.question), call, result]
    answer = create(messages=history, tools=TOOLS, max_tokens=MAX_TOKENS, **GREEDY)
    assert case.expected_in_answer in answer.choices[0].message.content


def test_a_tool_round_trip_in_messages(smol):
    case = READ
    tool = {
        "name": case.tool["name"],
        "description": case.tool["description"],
        "input_schema": case.tool["parameters"],
    }

    def ask(messages):
        with smol.anthropic.messages.stream(
            messages=messages, tools=[tool], max_tokens=MAX_TOKENS, **GREEDY
        ) as stream:
            return stream.get_final_message()

    first = ask(user(case.question))
    assert (first.stop_reason, first.content[-1].input) == ("tool_use", case.arguments)
    call = {"role": "assistant", "content": first.content}
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": case.result}
    answer = ask([*user(case.question), call, *user([result])])
    assert case.expected_in_answer in answer.content[0].text


def test_a_tool_round_trip_in_responses(smol):
    case = TIMER
    tools = [{"type": "function", **case.tool}]
    options = {"tools": tools, "max_output_tokens": MAX_TOKENS, **GREEDY}
    first = smol.openai.responses.create(input=case.question, **options)
    call = first.output[-1]
    assert json.loads(call.arguments) == case.arguments
    result = {"type": "function_call_output", "call_id": call.call_id, "output": case.result}
    answer = smol.openai.responses.create(input=[result], previous_response_id=first.id, **options)
    assert case.expected_in_answer in answer.output_text


def test_a_written_file_is_streamed_and_equals_the_whole_call(smol):
    tool = function("write_file", "Write a file to disk", path="string", text="string")
    question = "Use the tool to write hello.py, with a Python function that prints 1 to 5."

    def ask(is_eager):
        tools = [{"name": tool["name"], "input_schema": tool["parameters"]}]
        tools[0] |= {"description": tool["description"], "eager_input_streaming": is_eager}
        with smol.anthropic.messages.stream(
            messages=user(question), tools=tools, max_tokens=MAX_TOKENS, **GREEDY
        ) as stream:
            pieces = [event.partial_json for event in stream if event.type == "input_json"]
            return pieces, stream.get_final_message()

    (whole,), _ = ask(is_eager=False)
    pieces, message = ask(is_eager=True)
    assert (message.stop_reason, message.content[-1].input["path"]) == ("tool_use", "hello.py")
    assert "".join(pieces) == whole
    assert len(pieces) > 10
