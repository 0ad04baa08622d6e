"""These tests drive OpenAI Responses through the official SDK."""

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from lucebox.chat.conversation import Message
from lucebox.errors import RequestError
from lucebox.server.dialects.responses import store
from support.vendors import TIDE

PATH = "/v1/responses"
TOOLS = [
    {"type": "function", "strict": False, **TIDE},
    {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: P"},
    },
    {
        "type": "namespace",
        "name": "sea",
        "description": "d",
        "tools": [{"type": "function", "name": "wind"}, {"type": "custom", "name": "log"}],
    },
    {"type": "web_search"},
]


def call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


CALLS = "".join(
    [
        call("tide", '{"port": "Brest"}'),
        call("apply_patch", '{"input": "*** Begin\\n"}'),
        call("sea__wind", "{}"),
        call("sea__log", '{"input": "x"}'),
    ]
)
REQUEST = {
    "model": "m",
    "input": "hi",
    "tools": TOOLS,
    "reasoning": {"effort": "low", "summary": "auto"},
}


def test_the_stream_helper_and_the_whole_response_agree(server):
    server.model.says(f"<think>hm</think>Voilà{CALLS}")
    whole = server.openai.responses.create(**REQUEST)
    with server.openai.responses.stream(**REQUEST) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert response.status == "completed"
        assert reasoning.content[0].text == "hm"
        assert response.output_text == "Voilà"
        assert [
            (c.type, c.namespace, c.name, getattr(c, "input", None) or c.arguments) for c in calls
        ] == [
            ("function_call", None, "tide", '{"port": "Brest"}'),
            ("custom_tool_call", None, "apply_patch", "*** Begin\n"),
            ("function_call", "sea", "wind", "{}"),
            ("custom_tool_call", "sea", "log", "x"),
        ]
        assert response.usage.output_tokens_details.reasoning_tokens == 4
    assert "start: P" in server.model.prompt and "web_search" not in server.model.prompt


def test_the_order_of_a_stream_and_the_sdks_own_types(server):
    server.model.says(
        "<think>a</think>b" + call("tide", "{}") + call("apply_patch", '{"patch": "p"}')
    )
    events = server.stream(PATH, **REQUEST)
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *item(
            "content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"
        ),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == final["output"]
    assert final["id"] == events[0]["response"]["id"] and final["output"][-1]["input"] == "p"


def test_reasoning_is_withheld_unless_asked_for(server):
    server.model.says("<think>hm</think>ok")
    reply = server.post(PATH, input="hi", reasoning={"effort": "low"})
    assert [item["type"] for item in reply["output"]] == ["message"]
    assert reply["finish_details"]["thinking_tokens"] == 4


def test_history_by_items_and_by_id_gives_one_prompt(server):
    server.model.says(f"<think>hm</think>Voilà{CALLS}")
    first = server.post(PATH, instructions="old", **REQUEST)
    del first["output"][0]["summary"]  # Codex sends it back without one.
    results = [
        {
            "type": f"{item['type']}_output",
            "call_id": item["call_id"],
            "output": [{"type": "input_text", "text": item["name"]}],
        }
        for item in first["output"][2:]
    ]
    results.append({"role": "developer", "content": "note"})
    server.post(
        PATH,
        **REQUEST | {"input": results, "previous_response_id": first["id"], "instructions": "new"},
    )
    by_id = server.model.prompt
    items = [
        {"role": "user", "content": "hi"},
        *first["output"],
        {"type": "web_search_call"},
        *results,
    ]
    server.post(
        PATH, **REQUEST | {"input": items, "instructions": "new", "store": False, "include": ["x"]}
    )
    assert server.model.prompt == by_id
    assert f"<think>hm</think>Voilà{CALLS}<|im_end|>" in by_id
    assert "system\nnew" in by_id
    assert "old" not in by_id


def test_the_store_is_bounded_and_optional(server, monkeypatch):
    monkeypatch.setattr(store, "MAX_RESPONSES", 2)
    server.model.says("ok")
    oldest, _, newest = (server.post(PATH, input="hi")["id"] for _ in range(3))
    unstored = server.post(PATH, input="hi", store=False)["id"]
    for gone in (oldest, unstored):
        error = server.post(PATH, status=400, input="hi", previous_response_id=gone)["error"]
        assert error["code"] == "previous_response_not_found"
    assert (
        server.post(PATH, input="hi", previous_response_id=newest)["previous_response_id"] == newest
    )


def test_the_store_evicts_the_least_recently_used_history_by_size(monkeypatch):
    history = (Message("user", "x" * 100),)
    monkeypatch.setattr(store, "MAX_CHARACTERS", 2 * history[0].characters)
    responses = store.ResponseStore()
    responses.put("first", history)
    responses.put("second", history)
    responses.get("first")
    responses.put("third", history)
    assert responses.get("first") == responses.get("third") == history
    with pytest.raises(RequestError, match="not found"):
        responses.get("second")


def test_a_stream_ends_as_incomplete_or_as_failed(server):
    server.model.says("abcdef")
    last = server.stream(PATH, input="hi", max_output_tokens=3)[-1]
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )

    assert (
        server.stream(PATH, input="x" * 5000)[-1]["response"]["error"]["code"]
        == "context_length_exceeded"
    )
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
        server.openai.responses.create(model="m", input="x" * 5000)

    server.model.says("", error=RuntimeError())
    assert server.stream(PATH, input="hi")[-1]["type"] == "response.failed"


def test_references_give_the_prompt_that_the_items_give(server):
    server.model.says(f"<think>hm</think>Voilà{CALLS}")
    question = {"id": "msg_mine", "role": "user", "content": "hi"}
    items = [question, *server.post(PATH, **REQUEST | {"input": [question]})["output"]]
    server.post(PATH, input=items)
    by_items = server.model.prompt
    for form in ({"type": "item_reference"}, {}):
        server.post(PATH, input=[form | {"id": item["id"]} for item in items])
        assert server.model.prompt == by_items
        error = server.post(PATH, status=400, input=[form | {"id": "msg_gone"}])["error"]
        assert "'msg_gone' not found" in error["message"]
