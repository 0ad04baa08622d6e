"""These tests drive OpenAI Responses through the official SDK."""

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from lucebox.loader.model import load_model
from lucebox.settings import load_settings
from support.serving import in_thread
from support.vendors import TIDE

PATH = "/v1/responses"
LOGPROBS = "message.output_text.logprobs"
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


def test_a_bad_field_of_an_item_is_named(server):
    for item, param in [
        ({"role": "robot"}, "input.0.role"),
        ({"role": "user", "content": [{"text": 5}]}, "input.0.content.0.text"),
        ({"type": "shell_call", "action": "ls"}, "input.0.action"),
        ({"type": 7}, "input.0.type"),
        ("hi", "input.0"),
    ]:
        assert server.post(PATH, status=400, input=[item])["error"]["param"] == param
    assert server.post(PATH, status=400, instructions="x")["error"]["param"] == "input"


def test_logprobs_are_chats_both_whole_and_streamed(tiny_model):
    settings = load_settings(model=str(tiny_model), quant="none", threads=1)
    with in_thread(load_model(settings), settings) as server:
        options = {"model": "m", "top_logprobs": 3}
        chat = server.chat(**options, logprobs=True, max_tokens=12)["choices"][0]
        options |= {"input": "hi", "max_output_tokens": 12}
        whole = server.openai.responses.create(**options, include=[LOGPROBS])
        events = server.stream(PATH, **options)
    expected = chat["logprobs"]["content"]
    assert len(expected) == 12 and len(expected[0]["top_logprobs"]) == 3
    assert whole.output[0].content[0].to_dict()["logprobs"] == expected
    assert whole.output_text == chat["message"]["content"] and whole.top_logprobs == 3
    deltas = [event for event in events if event["type"].endswith("text.delta")]
    (done,) = (event for event in events if event["type"].endswith("text.done"))
    assert [score for delta in deltas for score in delta["logprobs"]] == expected
    assert done["logprobs"] == expected
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)


def test_logprobs_leave_out_reasoning_and_calls(server):
    server.model.says(f"<think>hm</think>Voilà{CALLS}")
    _, message, *_ = server.post(PATH, **REQUEST, include=[LOGPROBS])["output"]
    scores = message["content"][0]["logprobs"]
    assert bytes(byte for score in scores for byte in score["bytes"]).decode() == "Voilà"
    server.model.says(CALLS)
    output = server.post(PATH, input="hi", tools=TOOLS, include=[LOGPROBS])["output"]
    assert "message" not in [item["type"] for item in output]


def test_prewarm_generates_nothing(server):
    server.model.says("abc")
    response = server.post(PATH, input="hi", prompt_cache_options={"prewarm": True})
    assert response["output"] == [] and response["usage"]["output_tokens"] == 0
