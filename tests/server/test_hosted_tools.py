"""In every dialect a hosted or unknown tool is left out with a warning, and cannot be required."""

import pytest

from support.serving import user
from support.vendors import TIDE, TOOLS

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
OWN_TOOLS = {
    CHAT: TOOLS[0],
    MESSAGES: {"name": "tide", "input_schema": TIDE["parameters"]},
    RESPONSES: {"type": "function", **TIDE},
}
SEARCH = {"type": "web_search_preview"}


def post(server, path, **fields):
    server.model.says("ok")
    body = {"input": "hi"} if path == RESPONSES else {"messages": user("hi")}
    return server.http.post(path, json=body | {"max_tokens": 9} | fields)


@pytest.mark.parametrize("path", OWN_TOOLS)
@pytest.mark.parametrize(
    "tool",
    [
        SEARCH,
        {"type": "builtin_function", "function": {"name": "$web_search"}},
        {"type": "novel", "name": {}, "description": 1, "tools": ["a"], "custom": 1, "format": "x"},
    ],
)
def test_it_is_left_out_with_a_warning(server, path, tool):
    for others in ([], [OWN_TOOLS[path]]):
        assert post(server, path, tools=others).status_code == 200
        expected = server.model.prompt
        response = post(server, path, tools=[tool, *others])
        assert response.status_code == 200, response.text
        assert tool["type"] in response.headers["lucebox-warning"]
        assert server.model.prompt == expected


def test_a_tool_in_geminis_form_is_left_out_of_chat(server):
    assert (
        "googleSearch"
        in post(server, CHAT, tools=[{"googleSearch": {}}]).headers["lucebox-warning"]
    )
    assert post(server, CHAT, tools=[{"function": {}}]).status_code == 400


@pytest.mark.parametrize("path", OWN_TOOLS)
@pytest.mark.parametrize("tool", [{"type": 5}, {"type": ["a"]}, {"type": "custom", "name": {}}, 1])
def test_a_malformed_tool_is_still_refused(server, path, tool):
    assert post(server, path, tools=[tool]).status_code == 400


@pytest.mark.parametrize(
    ("path", "choice"),
    [
        (CHAT, SEARCH),
        (CHAT, "required"),
        (RESPONSES, SEARCH),
        (RESPONSES, "required"),
        (MESSAGES, {"type": "tool", "name": "search"}),
        (MESSAGES, {"type": "any"}),
    ],
)
def test_it_cannot_be_required(server, path, choice):
    response = post(server, path, tools=[SEARCH | {"name": "search"}], tool_choice=choice)
    assert response.status_code == 400
    assert "requires a web_search_preview tool" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SEARCH, *TOOLS]}},
    ],
)
def test_a_required_call_goes_to_the_other_tools(server, choice):
    server.model.says('<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>')
    message = server.chat(tools=[SEARCH, *TOOLS], tool_choice=choice)["choices"][0]["message"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["tide"]


def test_a_malformed_choice_is_not_taken_for_a_hosted_tool(server):
    response = post(server, CHAT, tools=TOOLS, tool_choice={"type": "allowed_tools"})
    assert response.status_code == 400
    assert "cannot be called" not in response.text
