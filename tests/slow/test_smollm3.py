"""Real thinking and real tool calls, from the default model."""

import json

import pytest

from support.serving import daemon, user

pytestmark = pytest.mark.slow


def function(name, description, **properties):
    schema = {
        "type": "object",
        "properties": {k: {"type": v} for k, v in properties.items()},
        "required": list(properties),
    }
    return {"name": name, "description": description, "parameters": schema}


WEATHER = function("get_weather", "Get the current weather in a city", city="string")
READ = function("read_file", "Read a file from disk", path="string")
TIMER = function("set_timer", "Start a countdown timer", minutes="integer")
PROBES = [
    (
        WEATHER,
        "What is the weather in Brest right now?",
        {"city": "Brest"},
        '{"celsius": 17, "sky": "fog"}',
        "17",
    ),
    (
        READ,
        "Read the file /etc/motd and tell me what it says.",
        {"path": "/etc/motd"},
        "Welcome aboard, sailor",
        "sailor",
    ),
    (
        TIMER,
        "Set a timer for 12 minutes.",
        {"minutes": 12},
        '{"started": true, "minutes": 12}',
        "12",
    ),
]
TOOLS = [{"type": "function", "function": probe[0]} for probe in PROBES]
GREEDY = {"model": "m", "extra_body": {"temperature": 0}}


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
    assert choice["message"]["reasoning_content"] and "Canberra" in choice["message"]["content"]


@pytest.mark.parametrize("situation", ["alone", "among others", "later in a chat"])
@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe[0]["name"])
def test_nine_probes(smol, probe, situation):
    tool, question, arguments, *_ = probe
    earlier = [*user("Hello!"), {"role": "assistant", "content": "Hello! How can I help?"}]
    (choice,) = smol.chat(
        messages=earlier * (situation == "later in a chat") + user(question),
        tools=[{"type": "function", "function": tool}] if situation == "alone" else TOOLS,
        temperature=0,
        max_tokens=120,
    )["choices"]
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    assert [(c["name"], json.loads(c["arguments"])) for c in calls] == [
        (tool["name"], arguments)
    ], choice


def test_a_call_its_result_and_the_answer_in_chat(smol):
    _, question, _, result, wanted = PROBES[0]
    ask = smol.openai.chat.completions.create
    call = ask(messages=user(question), tools=TOOLS, **GREEDY).choices[0].message
    history = [
        *user(question),
        call,
        {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": result},
    ]
    assert (
        wanted
        in ask(messages=history, tools=TOOLS, max_tokens=120, **GREEDY).choices[0].message.content
    )


def test_a_call_its_result_and_the_answer_in_messages(smol):
    tool, question, arguments, result, wanted = PROBES[1]
    tools = [
        {
            "name": tool["name"],
            "description": tool["description"],
            "input_schema": tool["parameters"],
        }
    ]

    def ask(messages):
        with smol.anthropic.messages.stream(
            messages=messages, tools=tools, max_tokens=120, **GREEDY
        ) as stream:
            return stream.get_final_message()

    first = ask(user(question))
    assert (first.stop_reason, first.content[-1].input) == ("tool_use", arguments)
    block = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": result}
    assert (
        wanted
        in ask([*user(question), {"role": "assistant", "content": first.content}, *user([block])])
        .content[0]
        .text
    )


def test_a_call_its_result_and_the_answer_in_responses(smol):
    tool, question, arguments, result, wanted = PROBES[2]
    options = {"tools": [{"type": "function", **tool}], "max_output_tokens": 120, **GREEDY}
    first = smol.openai.responses.create(input=question, **options)
    assert json.loads(first.output[-1].arguments) == arguments
    output = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": result}
    assert (
        wanted
        in smol.openai.responses.create(
            input=[output], previous_response_id=first.id, **options
        ).output_text
    )
