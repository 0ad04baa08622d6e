"""What an input item says reaches the model, or the response has a warning that it does not."""

import random

import pytest

from lucebox.server.dialects.responses.history import ITEM_TYPES
from lucebox.server.http.warnings import WARNING_HEADER
from support.serving import user

PATH = "/v1/responses"
SCREENSHOT = "data:image/png;base64,PIXELS"
CIPHERTEXT = "gAAAAABoPIXELS"


def agent_message(part):
    return {"type": "agent_message", "author": "/lead", "recipient": "/child", "content": [part]}


def send(server, *items, **fields):
    """Returns the response's warnings."""
    server.model.says("ok")
    response = server.http.post(PATH, json={"input": [*user("hi"), *items], **fields})
    assert response.status_code == 200, response.text
    return response.headers.get(WARNING_HEADER, "")


SERVED = [
    (agent_message({"type": "input_text", "text": "TASK"}), ["/lead", "/child", "TASK"]),
    (agent_message({"type": "encrypted_content", "encrypted_content": "TASK"}), ["TASK"]),
    ({"type": "current_time_reminder", "current_time": "NOON"}, ["NOON"]),
    (
        {
            "type": "mcp_call",
            "id": "mcp_1",
            "server_label": "sea",
            "name": "tide",
            "arguments": '{"port": "Brest"}',
            "output": "HIGH",
        },
        ['"sea__tide", "arguments": {"port": "Brest"}', "HIGH"],
    ),
    (
        {"type": "mcp_call", "name": "tide", "error": {"code": 500, "message": "DOWN"}},
        ["Error:", "DOWN"],
    ),
    (
        {"type": "web_search_call", "action": {"query": "QUERY"}, "results": [{"snippet": "HIT"}]},
        ["web_search", "QUERY", "HIT"],
    ),
    (
        {"type": "file_search_call", "queries": ["QUERY"], "results": [{"text": "HIT"}]},
        ["file_search", "QUERY", "HIT"],
    ),
    (
        {"type": "code_interpreter_call", "code": "6 * 7", "outputs": [{"logs": "42"}]},
        ["6 * 7", "42"],
    ),
    ({"type": "computer_call", "call_id": "c", "action": {"type": "click", "x": 17}}, ['"x": 17']),
    ({"type": "program_output", "call_id": "c", "result": "RESULT"}, ["RESULT"]),
]
WARNED = [
    ({"type": "computer_call_output", "output": {"image_url": SCREENSHOT}}, "computer_call_output"),
    ({"type": "image_generation_call", "result": "PIXELS"}, "image_generation_call"),
    ({"role": "user", "content": [{"type": "input_image", "image_url": SCREENSHOT}]}, "image"),
    ({"type": "function_call_output", "output": [{"type": "input_file"}]}, "file"),
    (agent_message({"type": "encrypted_content", "encrypted_content": CIPHERTEXT}), "encrypted"),
    ({"type": "compaction", "encrypted_content": CIPHERTEXT}, "compaction"),
    ({"type": "reasoning", "summary": [], "encrypted_content": CIPHERTEXT}, "reasoning"),
    ({"type": "additional_tools", "tools": [{"type": "file_search"}]}, "file_search"),
    ({"type": "mcp_approval_response", "approve": True}, "mcp_approval_response"),
    ({"type": "novelty", "role": "robot", "output": {"a": 1}}, "novelty"),
]


@pytest.mark.parametrize(("item", "texts"), SERVED)
def test_an_item_reaches_the_model(server, item, texts):
    assert not send(server, item)
    for text in texts:
        assert text in server.model.prompt


@pytest.mark.parametrize(("item", "name"), WARNED)
def test_what_an_item_loses_is_warned_of(server, item, name):
    assert name in send(server, item)
    assert "PIXELS" not in server.model.prompt


def test_a_stored_item_reads_as_it_did_when_it_was_sent(server):
    server.model.says("")
    first = server.post(PATH, input=[item for item, _ in SERVED + WARNED] + user("hi"))
    prompt = server.model.prompt
    server.post(PATH, previous_response_id=first["id"])
    assert server.model.prompt == prompt


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"conversation": "conv_1"}, "conversation"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "computer_use_preview", "environment": "mac"}]}, "computer_use"),
        ({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "shell"),
        ({"tools": [{"type": "custom", "name": "shell"}, {"type": "shell"}]}, "has its name"),
        ({"tools": [{"type": "custom", "name": "a", "format": {"definition": "b"}}]}, "grammar"),
    ],
)
def test_an_unserved_field_is_warned_of(server, fields, name):
    assert name in send(server, **fields)
    assert name in send(server, **fields, stream=True)


def test_harmless_fields_draw_no_warning(server):
    thought = {"type": "reasoning", "summary": [], "encrypted_content": None}
    fields = {
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn": "1"},
        "service_tier": "auto",
        "user": "me",
        "text": {"verbosity": "low"},
        "truncation": "disabled",
        "conversation": None,
    }
    assert not send(server, thought, **fields)


@pytest.mark.parametrize("item_type", sorted(ITEM_TYPES.keys() - {"message", "item_reference"}))
def test_an_item_needs_only_its_type_and_junk_never_gives_a_5xx(server, item_type):
    send(server, {"type": item_type})
    rng = random.Random(item_type)
    junk = [None, 1, "", "a", [], [1], [{}], [{"type": "shell"}], {}, {"type": []}]
    names = ["id", "status", "content", "output", "arguments", "action", "operation", "tools"]
    for name in names:
        item = {"type": item_type, name: rng.choice(junk)}
        assert server.http.post(PATH, json={"input": [item]}).status_code in (200, 400)
