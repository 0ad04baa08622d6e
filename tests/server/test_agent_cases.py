"""Small inputs that break agents on other servers, each with a vendor's template."""

import json
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from support import vendors
from support.serving import scripted

CASES_FILE = vendors.FOLDER.parent / "agent-cases.json"
CASES = json.loads(CASES_FILE.read_text()) if CASES_FILE.exists() else []
CHAT = "/v1/chat/completions"
WITH_OUTPUT = [case for case in CASES if "model_output" in case]


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list


@pytest.fixture(scope="module")
def server_for(tmp_path_factory):
    servers = {}
    with ExitStack() as stack:

        def get(case):
            name = case["template"]
            if name not in servers:
                folder = vendors.write_model(tmp_path_factory.mktemp("vendor") / name, name)
                servers[name] = stack.enter_context(scripted(folder))
            server = servers[name]
            server.model.says(tokens_of(case.get("model_output", "Done."), server.model.tokenizer))
            return server

        yield get


def tokens_of(output, tokenizer):
    tokens = []
    for part in [output] if isinstance(output, str) else output:
        is_spelled = isinstance(part, dict)
        tokens += tokenizer.encode_plain(part["spelled"]) if is_spelled else tokenizer.encode(part)
    return tokens


def chat_reply(server, request, is_streamed):
    if is_streamed:
        events = server.stream(CHAT, **request)
        parts = [event["choices"][0]["delta"] for event in events]
    else:
        parts = [server.post(CHAT, **request)["choices"][0]["message"]]
    functions = [call["function"] for part in parts for call in part.get("tool_calls", [])]
    return Reply(
        "".join(part.get("reasoning_content", "") for part in parts),
        "".join(part.get("content") or "" for part in parts),
        [[function["name"], json.loads(function["arguments"])] for function in functions],
    )


def messages_reply(server, request):
    """The arguments are streamed, too."""
    functions = [tool["function"] for tool in request.get("tools", [])]
    tools = [
        {"name": each["name"], "input_schema": each["parameters"], "eager_input_streaming": True}
        for each in functions
    ]
    with server.anthropic.messages.stream(
        model="m",
        max_tokens=1000,
        messages=request["messages"],
        tools=tools,
        tool_choice={"type": "any" if "tool_choice" in request else "auto"},
        extra_body={"reasoning_effort": request.get("reasoning_effort")},
    ) as stream:
        blocks = stream.get_final_message().content
    return Reply(
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [[block.name, block.input] for block in blocks if block.type == "tool_use"],
    )


def responses_reply(server, request):
    effort = request.get("reasoning_effort")
    response = server.openai.responses.create(
        model="m",
        input=request["messages"],
        tools=[{"type": "function", **tool["function"]} for tool in request.get("tools", [])],
        tool_choice=request.get("tool_choice", "auto"),
        reasoning={"effort": effort, "summary": "auto"} if effort else None,
    )
    items = response.output
    return Reply(
        "".join(item.content[0].text for item in items if item.type == "reasoning"),
        response.output_text,
        [[item.name, json.loads(item.arguments)] for item in items if item.type == "function_call"],
    )


def check(reply, expected):
    for field in expected.keys() & set(Reply._fields):
        assert getattr(reply, field) == expected[field]


def case_id(case):
    return case["id"]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_a_case_gives_what_is_expected(server_for, case, is_streamed):
    server = server_for(case)
    request = json.dumps(case["request"])
    if "$EARLIER_ITEM" in request:
        earlier = server.post("/v1/responses", input="Go.")["output"][0]
        request = request.replace("$EARLIER_ITEM", earlier["id"])
    if case["path"] == CHAT:
        check(chat_reply(server, json.loads(request), is_streamed), case["expected"])
    elif is_streamed:
        last = server.stream(case["path"], **json.loads(request))[-1]
        assert last["type"] in ("message_stop", "response.completed")
    else:
        server.post(case["path"], **json.loads(request))
    for text in case["expected"].get("prompt_has", []):
        assert text in server.model.prompt


@pytest.mark.parametrize("reply_to", [messages_reply, responses_reply])
@pytest.mark.parametrize("case", WITH_OUTPUT, ids=case_id)
def test_an_output_reads_the_same_in_the_other_dialects(server_for, case, reply_to):
    check(reply_to(server_for(case), case["request"]), case["expected"])
