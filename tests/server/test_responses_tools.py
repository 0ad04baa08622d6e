"""These tests cover the built-in tools that a client runs, added tools, and streamed calls."""

import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from lucebox.chat.events import CallAbandoned, CallDelta, CallEvent, Text
from lucebox.engine import Sampling
from lucebox.server.dialects.responses import ResponsesRequest
from lucebox.server.dialects.responses.writer import ResponsesWriter, new_response
from support.serving import scripted, user

PATH = "/v1/responses"
BUILTINS = [
    {"type": "apply_patch"},
    {"type": "shell"},
    {"type": "local_shell"},
    {"type": "tool_search", "execution": "client"},
]
TIDE = {"type": "function", "name": "tide", "description": "TIDE_TABLES"}
SEA = {"type": "namespace", "name": "sea", "description": "OCEANS", "tools": [TIDE]}
UPDATE = {"path": "a.py", "diff": "@@\n-a\n+b\n"}


def call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {json.dumps(arguments)}}}</tool_call>'


def only_item(server, name, arguments, **fields):
    """Returns the item of one call, which must be the same whole and streamed."""
    server.model.says(call(name, arguments))
    request = {"input": "hi", "tools": BUILTINS} | fields
    (whole,) = server.post(PATH, **request)["output"]
    for event in server.stream(PATH, **request):
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    with server.openai.responses.stream(model="m", **request) as stream:
        (streamed,) = (event.item for event in stream if event.type.endswith("item.done"))
    assert streamed.to_dict() | {"id": whole["id"], "call_id": whole["call_id"]} == whole
    assert whole["status"] == "completed"
    return whole


@pytest.mark.parametrize(
    ("name", "arguments", "fields", "output", "result"),
    [
        (
            "apply_patch",
            {"operation": "update_file", **UPDATE},
            {"operation": {"type": "update_file", **UPDATE}},
            {"type": "apply_patch_call_output", "status": "failed", "output": "No match."},
            "The patch failed.\nNo match.",
        ),
        (
            "apply_patch",
            {"operation": "delete_file", "path": "a.py"},
            {"operation": {"type": "delete_file", "path": "a.py"}},
            {"type": "apply_patch_call_output", "status": "completed"},
            "The patch was applied.",
        ),
        (
            "shell",
            {"commands": ["ls", "sleep 9"], "timeout_ms": 5},
            {"action": {"commands": ["ls", "sleep 9"], "timeout_ms": 5}},
            {
                "type": "shell_call_output",
                "output": [
                    {"stdout": "a", "stderr": "b", "outcome": {"type": "exit", "exit_code": 2}},
                    {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}},
                ],
            },
            "a\n[stderr]\nb\n[exit code 2]\n[timed out]",
        ),
        (
            "local_shell",
            {"command": ["ls", "-l"]},
            {"action": {"type": "exec", "command": ["ls", "-l"], "env": {}}},
            {"type": "local_shell_call_output", "output": "total 0"},
            "total 0",
        ),
        (
            "tool_search",
            {"query": "tides"},
            {"arguments": {"query": "tides"}, "execution": "client"},
            {"type": "tool_search_output", "tools": [SEA]},
            "These tools are now available: sea__tide",
        ),
    ],
)
def test_a_builtin_tool_through_two_turns(server, name, arguments, fields, output, result):
    item = only_item(server, name, arguments)
    assert item["type"] == f"{name}_call" and fields.items() <= item.items()
    assert f'"name": "{name}"' in server.model.prompt
    for sent in (item, {"id": item["id"]}):
        server.post(PATH, input=[*user("hi"), sent, output | {"call_id": item["call_id"]}])
        assert result in server.model.prompt.partition(call(name, arguments))[2]


@pytest.mark.parametrize(
    ("name", "arguments", "action"),
    [
        ("shell", {"commands": "ls -l"}, {"commands": ["ls -l"]}),
        ("shell", {"command": "[ -f a ]", "timeout_ms": None}, {"commands": ["[ -f a ]"]}),
        ("shell", {"action": {"commands": ["ls"]}}, {"commands": ["ls"]}),
        ("apply_patch", {"type": "create_file", **UPDATE}, {"type": "create_file", **UPDATE}),
        (
            "apply_patch",
            {"operation": {"type": "delete_file", "path": "a", "diff": ""}},
            {"type": "delete_file", "path": "a"},
        ),
    ],
)
def test_arguments_with_one_reading_are_taken(server, name, arguments, action):
    item = only_item(server, name, arguments)
    assert item.get("action", item.get("operation")) == action


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("shell", {}),
        ("shell", {"commands": []}),
        ("shell", {"command": ["rm", "a"]}),
        ("shell", {"commands": '["ls", "pwd'}),
        ("shell", {"commands": ["rm -r build"], "cwd": "/tmp"}),
        ("shell", {"commands": ["ls"], "timeout_ms": 10**30}),
        ("local_shell", {"command": "ls | wc"}),
        ("apply_patch", {"operation": "create_file", "path": "a"}),
        ("apply_patch", UPDATE),
    ],
)
def test_arguments_that_do_not_fit_stay_a_function_call(server, name, arguments):
    item = only_item(server, name, arguments)
    assert (item["type"], item["name"]) == ("function_call", name)
    assert json.loads(item["arguments"]) == arguments


def test_deep_arguments_of_a_search_give_no_5xx(server):
    server.model.says(call("tool_search", {"a": json.loads("[" * 300 + "]" * 300)}))
    assert server.http.post(PATH, json={"input": "hi", "tools": BUILTINS}).status_code == 200


def test_a_shells_commands_are_streamed(server):
    server.model.says(call("shell", {"commands": ["ls", "pwd"]}))
    _, _, added, *events, _, _ = server.stream(PATH, input="hi", tools=BUILTINS)
    assert added["item"]["action"] == {"commands": []}
    assert [
        (e["type"].rpartition(".")[2], e["command_index"], e.get("delta", e.get("command")))
        for e in events
    ] == [
        *[("added", 0, ""), ("delta", 0, "ls"), ("done", 0, "ls")],
        *[("added", 1, ""), ("delta", 1, "pwd"), ("done", 1, "pwd")],
    ]


def test_a_shells_skills_are_described(server):
    server.model.says("ok")
    skill = {"name": "tides", "description": "TIDE_TABLES", "path": "/skills/tides"}
    shell = {"type": "shell", "environment": {"type": "local", "skills": [skill]}}
    assert server.post(PATH, input="hi", tools=[shell])["tools"] == [shell]
    assert "tides, in /skills/tides: TIDE_TABLES" in server.model.prompt


def test_tool_choice_takes_builtin_tools(server):
    allowed = [{"type": "shell"}, {"type": "web_search"}]
    for choice in (allowed[0], {"type": "allowed_tools", "mode": "required", "tools": allowed}):
        wanted = call("shell", {"commands": ["ls"]}).replace(">{", ">\n{").replace("}<", "}\n<")
        server.model.says("No. " + wanted)
        (item,) = server.post(PATH, input="hi", tools=BUILTINS, tool_choice=choice)["output"]
        assert item["action"] == {"commands": ["ls"]}
    for choice in allowed:
        error = server.post(PATH, status=400, input="hi", tools=[TIDE], tool_choice=choice)["error"]
        assert choice["type"] in error["message"]


@pytest.mark.parametrize("item_type", ["additional_tools", "tool_search_output"])
def test_tools_from_an_item_can_be_called_from_then_on(server, item_type):
    server.model.says(call("sea__tide", {}))
    first = server.post(PATH, input=[{"type": item_type, "tools": [SEA]}, *user("hi")])
    second = server.post(PATH, input="again", previous_response_id=first["id"])
    assert "TIDE_TABLES" in server.model.prompt and "OCEANS" in server.model.prompt
    for (item,) in (first["output"], second["output"]):
        assert (item["namespace"], item["name"]) == ("sea", "tide")


def test_only_functions_are_streamed():
    body = ResponsesRequest(input="hi", tools=[SEA, {"type": "custom", "name": "log"}, *BUILTINS])
    tools = body.conversation(body.input_items(), streams_calls=True).tools
    assert [tool.name for tool in tools if tool.streamed] == ["sea__tide"]


def test_the_writer_streams_calls_and_abandons_them():
    body = ResponsesRequest(input="hi", tools=[SEA])
    response = new_response("m", Sampling(), body)
    writer = ResponsesWriter(response, None, body.client_tools([]), shows_reasoning=False)
    script = [
        CallDelta("sea__tide", ""),
        CallDelta("sea__tide", '{"port": "Br'),
        CallEvent("sea__tide", '{"port": "Brest"}'),
        Text("And"),
        CallDelta("sea__tide", '{"po'),
        CallAbandoned(),
    ]
    events = [json.loads(json.dumps(frame)) for step in script for frame in writer.write(0, step)]
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [
        (event["output_index"], event.get("delta", event.get("arguments")))
        for event in events
        if "function_call_arguments" in event["type"]
    ] == [(0, '{"port": "Br'), (0, 'est"}'), (0, '{"port": "Brest"}'), (2, '{"po')]
    done = [event["item"] for event in events if event["type"].endswith("item.done")]
    assert [item["status"] for item in done] == ["completed", "completed", "incomplete"]
    assert done == response["output"] and done[2]["namespace"] == "sea"


def test_a_server_that_streams_calls(tiny_model):
    text = call("sea__tide", {"port": "Brest"}) + "And" + call("shell", {"commands": ["ls"]})
    request = {"model": "m", "input": "hi", "tools": [SEA, *BUILTINS]}
    with scripted(tiny_model, stream_tool_calls=True) as server:
        server.model.says(text)
        with server.openai.responses.stream(**request, top_logprobs=1) as stream:
            deltas = [event.delta for event in stream if event.type.endswith("arguments.delta")]
            tide, message, shell = stream.get_final_response().output
        assert len(deltas) > 1 and "".join(deltas) == tide.arguments == '{"port": "Brest"}'
        assert [score.token for score in message.content[0].logprobs] == list("And")
        assert shell.action.commands == ["ls"]

        events = server.stream(PATH, **request, max_output_tokens=48)
        response = events[-1]["response"]
        assert [item["status"] for item in response["output"]] == ["incomplete"]
        assert not any(event["type"].endswith("arguments.done") for event in events)
        server.post(PATH, input="again", previous_response_id=response["id"])
        assert "sea__tide" not in server.model.prompt


def test_an_abandoned_call_is_in_the_history_only_if_it_was_answered(server):
    server.model.says("ok")
    cut = {"type": "function_call", "name": "tide", "call_id": "c", "status": "incomplete"}
    server.post(PATH, input=[*user("hi"), cut])
    assert "tide" not in server.model.prompt
    server.post(PATH, input=[*user("hi"), cut, {"type": "function_call_output", "call_id": "c"}])
    assert "tide" in server.model.prompt
