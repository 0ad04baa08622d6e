"""These tests drive Anthropic Messages through the official SDK."""

import anthropic
import pytest

from support.serving import user
from support.vendors import TIDE

PATH = "/v1/messages"
TOOLS = [{"name": "tide", "description": "Tides", "input_schema": TIDE["parameters"]}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
REQUEST = {
    "model": "claude-x",
    "max_tokens": 500,
    "messages": user("hi"),
    "tools": TOOLS,
    "thinking": {"type": "adaptive"},
}


def test_the_stream_helper_and_the_whole_response_agree(server):
    server.model.says(f"<think>hm</think>Voilà{CALL}")
    whole = server.anthropic.messages.create(**REQUEST)
    with server.anthropic.messages.stream(**REQUEST) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, tool_use = message.content
        assert thinking.thinking == "hm"
        assert text.text == "Voilà"
        assert (tool_use.name, tool_use.input) == ("tide", {"port": "Brest"})
        assert thinking.signature and message.stop_reason == "tool_use"
        assert message.usage.input_tokens == len(server.model.prompt_tokens)
        assert message.usage.output_tokens == len(server.model.script) + 1
    counted = server.anthropic.messages.count_tokens(
        **{k: v for k, v in REQUEST.items() if k != "max_tokens"}
    )
    assert counted.input_tokens == whole.usage.input_tokens


def test_the_order_of_a_stream(server):
    server.model.says(f"<think>a</think>b{CALL}")
    events = server.stream(PATH, **REQUEST)
    names = []
    for event in events:
        stage = event["type"].split("_")[-1]
        names.append((event.get("index"), event.get("delta", {}).get("type", stage)))
    assert names == [
        (None, "start"),
        *[(0, name) for name in ("start", "thinking_delta", "signature_delta", "stop")],
        *[(1, name) for name in ("start", "text_delta", "stop")],
        *[(2, name) for name in ("start", "input_json_delta", "stop")],
        (None, "delta"),
        (None, "stop"),
    ]
    assert events[0]["message"]["content"] == [] and events[8]["content_block"]["input"] == {}
    assert events[-2]["finish_details"]["thinking_tokens"] == 3


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, ("end_turn", None)),
        ({"max_tokens": 2}, ("max_tokens", None)),
        ({"stop_sequences": ["cd"]}, ("stop_sequence", "cd")),
        (
            {"max_tokens": 32000, "messages": user("x" * 4060)},
            ("model_context_window_exceeded", None),
        ),
    ],
)
def test_stop_reasons(server, body, expected):
    server.model.says("abcd" * 9)
    reply = server.post(PATH, **{"messages": user("hi")} | body)
    assert (reply["stop_reason"], reply["stop_sequence"]) == expected


def test_what_claude_code_sends(server):
    def text(content):
        return {"type": "text", "text": content, "cache_control": {"type": "ephemeral"}}

    def prompt_with(billing):
        image = {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
        }
        document = {
            "type": "document",
            "source": {"type": "text", "media_type": "text/plain", "data": "DOC"},
        }
        tool_output = [text("06:12"), image, {"type": "tool_reference", "tool_name": "wind"}]
        messages = [
            {"role": "user", "content": [text("ask"), document]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "hm", "signature": "anything"},
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "tool_use", "id": "t1", "name": "tide", "input": {"port": "Brest"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    text("also"),
                    {
                        "type": "tool_result",
                        "tool_use_id": "t1",
                        "content": tool_output,
                        "is_error": True,
                    },
                ],
            },
            {"role": "system", "content": "reminder"},
        ]
        body = REQUEST | {
            "messages": messages,
            "system": [text(f"x-anthropic-billing-header: cc={billing};"), text("rules")],
            "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
            "metadata": {"user_id": "u"},
            "context_management": {"edits": []},
        }
        headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "a,b"}
        assert server.http.post(f"{PATH}?beta=true", json=body, headers=headers).status_code == 200
        return server.model.prompt

    server.model.says("ok")
    prompt = prompt_with(1)
    assert prompt == prompt_with(2) and "web_search" not in prompt
    assert prompt.split("<|im_start|>")[2:-1] == [
        f"{turn}<|im_end|>\n"
        for turn in (
            "system\nrules",
            "user\nask\nDOC",
            f"assistant\n<think>hm</think>{CALL}",
            "tool\nError: 06:12\n[image omitted: this model reads only text]\n"
            "[the tool wind is available]",
            "user\nalso",
            "system\nreminder",
        )
    ]
    assert server.http.head("/").status_code == server.http.head("/api/hello").status_code == 200


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "tide"}])
def test_a_forced_call(server, choice):
    server.model.says('No. <tool_call>\n{"name": "tide", "arguments": {"port": "X"}}\n</tool_call>')
    reply = server.post(PATH, messages=user("hi"), tools=TOOLS, tool_choice=choice)
    assert [block["input"] for block in reply["content"]] == [{"port": "X"}]


def test_errors_have_anthropics_form(server):
    with pytest.raises(anthropic.BadRequestError) as caught:
        server.anthropic.messages.create(model="m", max_tokens=9, messages=user("x" * 5000))
    assert caught.value.body["error"] == {
        "type": "invalid_request_error",
        "message": "prompt is too long: 5021 tokens > 4095 maximum",
    }
    assert server.post(f"{PATH}/count_tokens", messages=user("x" * 5000)) == {"input_tokens": 5021}
    error = server.post(PATH, status=400, messages=[{"role": "user"}])["error"]
    assert error["message"].startswith("messages.0.content")
    server.model.says("", error=RuntimeError())
    assert server.stream(PATH, messages=user("hi"))[-1]["error"]["type"] == "api_error"
