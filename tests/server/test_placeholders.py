"""Clients fill fields that they do not use with placeholders, which must change nothing."""

import pytest

from support.serving import user
from support.vendors import CALL, TIDE, TOOLS

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
COMPLETIONS = "/v1/completions"
BODIES = {
    CHAT: {"messages": user("hi")},
    MESSAGES: {"messages": user("hi")},
    RESPONSES: {"input": "hi"},
    COMPLETIONS: {"prompt": "hi"},
}
ON_EVERY_ROUTE = [
    *("grammar", "ebnf", "regex", "json_schema", "structured_outputs", "stop_token_ids"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
]
ON_ONE_ROUTE = {
    CHAT: ["function_call", "continue_final_message"],
    MESSAGES: ["context_management"],
    RESPONSES: ["truncation", "include", "top_logprobs", "prompt_cache_options"],
    COMPLETIONS: ["response_format"],
}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "06:12"}


def prompt_for(server, path, **fields):
    server.model.says("Fine.")
    response = server.http.post(path, json=BODIES[path] | fields)
    assert response.status_code == 200, response.text
    assert '"Fine."' in response.text
    return server.model.prompt


@pytest.mark.parametrize("path", BODIES)
def test_a_blank_field_counts_as_absent(server, path):
    plain = prompt_for(server, path)
    for blank in ("", [], {}, False):
        fields = dict.fromkeys(ON_EVERY_ROUTE + ON_ONE_ROUTE[path], blank)
        assert prompt_for(server, path, n_predict="", **fields) == plain


def test_a_field_that_is_wrong_and_not_blank_is_refused(server):
    assert server.chat(status=400, stop_token_ids="x")["error"]["param"] == "stop_token_ids"


def test_the_zero_values_of_an_sdk_leave_a_call_as_it_is(server):
    def history(call, **fields):
        return [*user("hi"), {"role": "assistant", "tool_calls": [call], **fields}, RESULT]

    unused = {"custom": {"name": "", "input": ""}}
    filled = history(CALL | unused, function_call="", refusal=False, name=[])
    assert prompt_for(server, CHAT, messages=filled, tools=[TOOLS[0] | unused]) == prompt_for(
        server, CHAT, messages=history(CALL), tools=TOOLS
    )


def test_a_clients_own_bookkeeping_is_passed_over(server):
    item = {"role": "user", "content": "hi", "id": 7, "status": {"seen": True}}
    assert prompt_for(server, RESPONSES, input=[item]) == prompt_for(server, RESPONSES)
    block = {"type": "text", "text": "hi", "tool": "tide"}
    assert prompt_for(server, MESSAGES, messages=user([block])) == prompt_for(server, MESSAGES)


def test_an_empty_description_is_shown_alike_in_every_dialect(server):
    function = TIDE | {"description": ""}
    tool = {"name": "tide", "description": "", "input_schema": TIDE["parameters"]}
    expected = prompt_for(server, CHAT, tools=[{"function": function}])
    assert prompt_for(server, MESSAGES, tools=[tool]) == expected
    assert prompt_for(server, RESPONSES, tools=[{"type": "function", **function}]) == expected


def test_a_built_in_tool_yields_to_the_clients_own(server):
    own = {"name": "bash", "input_schema": TIDE["parameters"]}
    both = [{"type": "bash_20250124", "name": "bash"}, own]
    assert prompt_for(server, MESSAGES, tools=both) == prompt_for(server, MESSAGES, tools=[own])
