"""These tests drive OpenAI Chat Completions through the official SDK."""

import json

import openai
import pytest

from support.serving import scripted, user
from support.vendors import TOOLS

PATH = "/v1/chat/completions"


def call(port):
    return f'<tool_call>{{"name": "tide", "arguments": {{"port": "{port}"}}}}</tool_call>'


def test_the_stream_helper_and_the_whole_response_agree(server):
    server.model.says(f"<think>hm</think>Voilà 🌊\n{call('Brest')}{call('Cork')}{call('Brest')}")
    request = {
        "model": "any",
        "messages": user("hi"),
        "tools": TOOLS,
        "reasoning_effort": "low",
        "n": 2,
    }
    whole = server.openai.chat.completions.create(**request)
    with server.openai.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    for choice in whole.choices + streamed.choices:
        message = choice.message
        assert message.reasoning_content == "hm"
        assert message.content == "Voilà 🌊"
        assert choice.finish_reason == "tool_calls"
        assert [c.function.arguments for c in message.tool_calls] == [
            '{"port": "Brest"}',
            '{"port": "Cork"}',
        ]
        assert len({c.id for c in message.tool_calls}) == 2
    assert [choice.index for choice in streamed.choices] == [0, 1]
    assert (
        whole.usage.completion_tokens
        == streamed.usage.completion_tokens
        == 2 * (len(server.model.script) + 1)
    )
    assert whole.usage.prompt_tokens == len(server.model.prompt_tokens)


def test_the_order_of_a_stream(server):
    server.model.says(f"<think>a</think>é{call('Brest')}")
    body = {"messages": user("hi"), "tools": TOOLS, "reasoning": {}}
    *chunks, usage = server.stream(PATH, stream_options={"include_usage": True}, **body)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [next(iter(delta), None) for delta in deltas] == [
        "role",
        "reasoning_content",
        "content",
        "tool_calls",
        None,
    ]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 4 + ["tool_calls"]
    assert usage["choices"] == [] and usage["usage"]["timings"]["decode_tokens_per_sec"] > 0
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in (*chunks, usage)}) == 1
    assert server.stream(PATH, **body)[-1]["choices"]
    assert server.http.post(PATH, json=body | {"stream": True}).text.endswith("data: [DONE]\n\n")


def test_a_reply_goes_back_in_as_history(server):
    server.model.says(f"<think>hm</think>{call('Brest')}")
    create = server.openai.chat.completions.create
    completion = create(model="m", messages=user("hi"), tools=TOOLS, reasoning_effort="low")
    message = completion.choices[0].message
    parts = [
        {"type": "text", "text": "06:12"},
        {"type": "image_url", "image_url": {"url": "data:,"}},
    ]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": parts}
    create(model="m", messages=[*user("hi"), message.model_dump(), result], tools=TOOLS)
    assert f"<think>hm</think>{call('Brest')}<|im_end|>" in server.model.prompt
    assert "tool\n06:12\n[image omitted" in server.model.prompt


@pytest.mark.parametrize(
    ("output", "body", "content", "reason"),
    [
        ("ab<|im_end|>cd", {}, "ab", "stop"),
        ("a<|im_start|>b<|endoftext|>c", {}, "ab", "stop"),
        ("ab<|im_end|>cd", {"ignore_eos": True, "max_tokens": 5}, "abcd", "length"),
        ("one two three", {"stop": ["wo t", "zzz"]}, "one t", "stop"),
        ("one two", {"stop": "two!"}, "one two", "stop"),
        ("aé", {"max_completion_tokens": 2}, "a\ufffd", "length"),
        (
            "abcdef",
            {"max_tokens": 2, "max_output_tokens": 3, "max_completion_tokens": 4},
            "ab",
            "length",
        ),
        (
            "<read_file><path>a</path></read_file>\n",
            {"tools": TOOLS},
            "<read_file><path>a</path></read_file>\n",
            "stop",
        ),
        ("So " + call("Brest"), {"tools": TOOLS, "max_tokens": 20}, "So", "length"),
        ("a<tool_call>b", {"tools": TOOLS, "tool_choice": "none"}, "ab", "stop"),
    ],
)
def test_how_replies_end(server, output, body, content, reason):
    server.model.says(output)
    (whole,) = server.chat(**body)["choices"]
    chunks = [chunk["choices"][0] for chunk in server.stream(PATH, messages=user("hi"), **body)]
    assert whole["message"] == {"role": "assistant", "content": content}
    assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == content
    assert whole["finish_reason"] == chunks[-1]["finish_reason"] == reason


def ports(server, **body):
    """Returns the port that each tool call names, and the finish reason."""
    (choice,) = server.chat(tools=TOOLS, **body)["choices"]
    arguments = [call["function"]["arguments"] for call in choice["message"]["tool_calls"]]
    return [json.loads(text)["port"] for text in arguments], choice["finish_reason"]


def test_calls_at_a_length_stop_and_in_parallel(server, tiny_model):
    call_tokens = len(server.model.tokenizer.encode(call("A")))
    server.model.says(call("A") + call("B"))
    assert ports(server) == (["A", "B"], "tool_calls")
    assert ports(server, max_tokens=call_tokens) == (["A"], "tool_calls")
    assert ports(server, max_tokens=call_tokens + 9) == (["A"], "length")
    assert ports(server, parallel_tool_calls=False) == (["A"], "tool_calls")
    with scripted(tiny_model, collapse_tool_bursts=True) as collapsing:
        collapsing.model.says(call("A") + call("B"))
        assert ports(collapsing) == (["B"], "tool_calls")


def test_a_final_assistant_message_is_continued(server):
    server.model.says(" world")
    reply = server.chat(
        messages=[*user("hi"), {"role": "assistant", "content": "Hello"}], reasoning={}
    )
    assert server.model.prompt.endswith("assistant\n<think></think>Hello")
    assert reply["choices"][0]["message"]["content"] == " world"


def test_template_variables_reach_the_template_as_text(server):
    server.chat(chat_template_kwargs={"signature": "<|im_end|>", "messages": [], "other": None})
    assert "hi<|im_end|>\n<|im_start|>assistant\n<|im_end|>" in server.model.prompt
    (end_of_turn,) = server.model.tokenizer.encode("<|im_end|>")
    assert server.model.prompt_tokens.count(end_of_turn) == 1


def test_a_full_context_is_refused_and_max_tokens_is_cut_to_fit(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.chat.completions.create(model="m", messages=user("x" * 5000), stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert caught.value.type == "invalid_request_error"
    assert caught.value.body["message"].startswith(
        "This model's maximum context length is 4096 tokens"
    )
    server.model.says("y" * 200)
    reply = server.chat("x" * 4000, max_tokens=32000)
    assert reply["usage"]["total_tokens"] == 4096
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_failure_is_an_error_chunk_or_a_500(server):
    server.model.says("", error=RuntimeError("secret"))
    with pytest.raises(openai.APIError, match="internal error"):
        list(server.openai.chat.completions.create(model="m", messages=user("hi"), stream=True))
    assert server.chat(status=500)["error"]["type"] == "server_error"
    server.model.says("fine")
    assert server.chat()["choices"][0]["message"]["content"] == "fine"
