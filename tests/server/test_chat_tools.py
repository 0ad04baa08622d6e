"""Chat's custom tools, legacy functions and names, through the official SDK."""

import json

import pytest

from support.serving import user
from support.vendors import CALL, TIDE, TOOLS

PATH = "/v1/chat/completions"
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "SELECT .+"}}
SQL = {"type": "custom", "custom": {"name": "sql", "description": "Queries.", "format": GRAMMAR}}
NAMED_SQL = {"type": "custom", "custom": {"name": "sql"}}
QUERY = 'SELECT "é"\n'


def call(name, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


def test_a_custom_call_goes_out_and_comes_back(server):
    server.model.says(call("tide", port="Brest") + call("sql", input=QUERY))
    request = {"model": "m", "messages": user("hi"), "tools": [*TOOLS, SQL]}
    create = server.openai.chat.completions.create
    message = create(**request).choices[0].message
    tide, sql = message.tool_calls
    assert (tide.type, tide.function.arguments) == ("function", '{"port": "Brest"}')
    assert (sql.type, sql.custom.name, sql.custom.input) == ("custom", "sql", QUERY)
    assert "must match this regex grammar:\\nSELECT .+" in server.model.prompt

    (delta,) = server.stream(PATH, **request)[-2]["choices"][0]["delta"]["tool_calls"]
    assert delta.pop("id").startswith("call_")
    assert delta == {"index": 1, "type": "custom", "custom": {"name": "sql", "input": QUERY}}

    result = {"role": "tool", "tool_call_id": sql.id, "content": "1 row"}
    create(**request | {"messages": [*user("hi"), message, result]})
    assert call("sql", input=QUERY).replace("\n", "") in server.model.prompt
    assert "tool\n1 row" in server.model.prompt


@pytest.mark.parametrize(
    "choice",
    [
        NAMED_SQL,
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED_SQL]}},
    ],
)
def test_a_custom_tool_can_be_required(server, choice):
    server.model.says("No. " + call("sql", input="x"))
    message = server.chat(tools=[*TOOLS, SQL], tool_choice=choice)["choices"][0]["message"]
    assert message["content"] is None
    assert [each["custom"] for each in message["tool_calls"]] == [{"name": "sql", "input": "x"}]


def test_a_tool_without_its_definition_is_refused(server):
    error = server.chat(status=400, tools=[{"type": "custom"}])["error"]
    assert error["message"] == "tools.0: a custom tool needs the key 'custom'"


def test_legacy_functions_are_answered_in_their_own_form(server):
    server.model.says(call("tide", port="Brest") + call("tide", port="Cork"))
    request = {"model": "m", "messages": user("hi"), "functions": [TIDE]}
    whole = server.openai.chat.completions.create(**request)
    with server.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        function = choice.message.function_call
        assert (function.name, function.arguments) == ("tide", '{"port": "Brest"}')
        assert choice.finish_reason == "function_call"
        assert not choice.message.tool_calls

    said = whole.choices[0].message.model_dump()
    result = {"role": "function", "name": "tide", "content": "06:12"}
    reply = server.chat(
        messages=[*user("hi"), said, result], functions=[TIDE], function_call="none"
    )
    assert '"Brest"}}</tool_call><|im_end|>\n<|im_start|>tool\n06:12<' in server.model.prompt
    assert reply["choices"][0]["finish_reason"] == "stop"

    server.model.says("No. " + call("tide", port="X"))
    message = server.chat(functions=[TIDE], function_call={"name": "tide"})["choices"][0]["message"]
    assert (message["content"], message["function_call"]["name"]) == (None, "tide")


def test_names_and_refusals_reach_the_model(server):
    server.chat(
        messages=[
            {"role": "system", "name": "rules", "content": "a"},
            {"role": "user", "name": "planner", "content": "b"},
            {"role": "assistant", "name": "critic", "content": "<think>c</think>\nd"},
            {"role": "function", "name": "tide", "content": "e"},
            {"role": "assistant", "name": "critic", "content": "critic: f"},
            {"role": "assistant", "refusal": "g"},
        ],
        continue_final_message=False,
    )
    assert server.model.prompt.split("<|im_start|>")[1:-1] == [
        f"{turn}<|im_end|>\n"
        for turn in (
            "system\nrules: a",
            "user\nplanner: b",
            "assistant\n<think>c</think>critic: d",
            "user\nTool result:\ntide: e",
            "assistant\ncritic: f",
            "assistant\ng",
        )
    ]


def test_a_name_without_text_is_shown_when_the_speaker_changes(server):
    messages = [{"role": "user", "name": 7, "content": "hi"}]
    for name in ("planner", "planner", "critic"):
        messages.append({"role": "assistant", "name": name, "tool_calls": [CALL]})
        messages.append({"role": "tool", "tool_call_id": CALL["id"], "content": "06:12"})
    server.chat(messages=messages, tools=TOOLS)
    assert [server.model.prompt.count(label) for label in ("7: hi", "planner:", "critic:")] == [
        1,
        1,
        1,
    ]
