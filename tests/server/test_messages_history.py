"""The tools that Anthropic defines, and the blocks that its server leaves in a history."""

import json
from typing import get_args

import jsonschema
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command

from lucebox.server.dialects.messages.client_tools import client_tool
from lucebox.server.dialects.messages.history import SUMMARY_HEADING
from support.serving import user

PATH = "/v1/messages"


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def text(content):
    return {"type": "text", "text": content}


def turns(server, messages, **fields):
    server.model.says("ok")
    server.anthropic.beta.messages.create(model="m", max_tokens=9, messages=messages, **fields)
    parts = server.model.prompt.split("<|im_start|>")[1:-1]
    return [part.removesuffix("<|im_end|>\n") for part in parts]


def offered(turn):
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(turn.split("\n")[-1])}


@pytest.mark.parametrize(
    ("tool_type", "name", "arguments"),
    [
        ("bash_20241022", "bash", {"command": "ls"}),
        ("bash_20990101", "bash", {"restart": True}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "/a"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "insert", "path": "/a", "insert_line": 0, "insert_text": "b"},
        ),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
    ],
)
def test_a_tool_that_the_client_runs_is_shown_and_called(server, tool_type, name, arguments):
    tools = [{"type": tool_type, "name": name}]
    shown = offered(turns(server, user("hi"), tools=tools)[0])[name]
    jsonschema.validate(arguments, shown["parameters"] | {"additionalProperties": False})
    server.model.says(
        f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
    )
    (block,) = server.post(PATH, messages=user("hi"), tools=tools)["content"]
    assert (block["type"], block["name"], block["input"]) == ("tool_use", name, arguments)


def test_the_commands_follow_the_sdk_and_the_version():
    def properties(tool_type):
        return client_tool(tool_type).parameters["properties"]

    commands = get_args(get_args(BetaMemoryTool20250818Command)[0])
    memory = properties("memory_20250818")
    assert set(memory) == {name for command in commands for name in command.model_fields}
    assert set(memory["command"]["enum"]) == {
        get_args(command.model_fields["command"].annotation)[0] for command in commands
    }
    assert "undo_edit" not in properties("text_editor_20250429")["command"]["enum"]
    assert "insert_text" not in properties("text_editor_20250429")


def test_the_last_compaction_replaces_what_came_before(server):
    def compaction(summary):
        return {"type": "compaction", "content": summary}

    messages = [
        *user("old"),
        assistant(compaction("first"), text("older")),
        assistant(text("gone"), compaction("second"), text("kept")),
        *user("next"),
        assistant(compaction(None), text("failed")),
        *user("last"),
    ]
    assert turns(server, messages, system="rules") == [
        "system\nrules",
        f"user\n{SUMMARY_HEADING}\nsecond",
        "assistant\nkept",
        "user\nnext",
        "assistant\nfailed",
        "user\nlast",
    ]
    paused = [*user("old"), assistant(compaction("all"))]
    assert turns(server, paused) == [f"user\n{SUMMARY_HEADING}\nall"]


PAGE = {"type": "document", "title": "T", "source": {"type": "text", "data": "06:12"}}
HIT = {"type": "web_search_result", "title": "T", "url": "u", "encrypted_content": "x"}
RUN = {"stdout": "06:12", "stderr": "", "return_code": 0, "content": []}


@pytest.mark.parametrize(
    ("kind", "content", "expected"),
    [
        ("mcp", [text("06:12")], "06:12"),
        ("web_search", [HIT], "title: T\nurl: u"),
        (
            "web_search",
            {"type": "web_search_tool_result_error", "error_code": "x"},
            "error_code: x",
        ),
        (
            "web_fetch",
            {"type": "web_fetch_result", "url": "u", "content": PAGE},
            "url: u\ntitle: T\n06:12",
        ),
        (
            "bash_code_execution",
            {"type": "bash_code_execution_result", **RUN},
            "stdout: 06:12\nreturn_code: 0",
        ),
        ("advisor", {"type": "advisor_result", "text": "Wait."}, "Wait."),
    ],
)
def test_what_anthropic_ran_becomes_a_call_and_its_result(server, kind, content, expected):
    use = "mcp_tool_use" if kind == "mcp" else "server_tool_use"
    reply = assistant(
        text("Looking."),
        {"type": use, "id": "s1", "name": kind, "input": {"q": 1}},
        {"type": f"{kind}_tool_result", "tool_use_id": "s1", "content": content},
        text("Found."),
    )
    assert turns(server, [*user("hi"), reply, *user("so?")])[1:-1] == [
        f'assistant\nLooking.<tool_call>{{"name": "{kind}", "arguments": {{"q": 1}}}}</tool_call>',
        f"tool\n{expected}",
        "assistant\nFound.",
    ]


def test_system_messages_change_the_tools_and_may_expire(server):
    def tool(name):
        return {"name": name, "input_schema": {"type": "object"}, "input_examples": [{"a": 1}]}

    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("wind")}},
    ]
    messages = [
        *user("a"),
        {"role": "system", "content": "past", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}},
        *user("b"),
        {"role": "system", "content": changes},
        {"role": "system", "content": "present", "clear_at": "next_user_message"},
    ]
    listing, *rest = turns(server, messages, tools=[tool("tide")])
    assert list(offered(listing)) == ["wind"]
    assert offered(listing)["wind"]["description"] == 'Example input: {"a": 1}'
    assert rest == [
        "user\na",
        "user\nb",
        "system\n[the tool tide is no longer available]\n[the tool wind is available]",
        "system\npresent",
    ]
