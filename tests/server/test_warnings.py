"""What is accepted but not served draws a warning, in a header and in the log."""

import logging

import pytest

from lucebox.server.http import warnings
from support.serving import scripted, user
from support.vendors import TOOLS

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
ROUTES = [CHAT, MESSAGES, "/v1/completions", "/v1/responses"]
IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,SECRET"}}


def warning(server, path, **fields):
    inputs = {"/v1/completions": {"prompt": "hi"}, "/v1/responses": {"input": "hi"}}
    body = inputs.get(path, {"messages": user("hi")}) | {"max_tokens": 1} | fields
    server.model.says("a")
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.headers.get("lucebox-warning")


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_sampler_that_we_lack_warns_unless_it_is_neutral(server, path, stream):
    assert warning(server, path, stream=stream, mirostat=2, typical_p=0.5, min_tokens=0) == (
        "mirostat is not supported, and is ignored; typical_p is not supported, and is ignored"
    )
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "mirostat_tau": 5}
    neutral = {"mirostat": 0, "typical_p": 1.0, "dry_multiplier": 0.0, "repeat_last_n": 64, "n": 1}
    assert warning(server, path, stream=stream, **harmless, **neutral) is None


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"best_of": 3}, "best_of"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (CHAT, {"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "outputs.structural_tag"),
        (CHAT, {"messages": user([{"type": "input_audio"}])}, "audio content is replaced"),
        (CHAT, {"messages": [*user("a"), {"role": "assistant", "audio": {"id": "a"}}]}, "audio"),
        (CHAT, {"json_schema": {}}, "an empty JSON schema"),
        (CHAT, {"stop_token_ids": [128009]}, "ids that this model lacks"),
        (CHAT, {"tools": TOOLS, "function_call": "none"}, "function_call is ignored"),
        (MESSAGES, {"context_management": [{"type": "compaction"}]}, "'compaction'"),
        (MESSAGES, {"n": 2}, "n is not supported"),
        (MESSAGES, {"messages": user([{"type": "tool_result", "content": [IMAGE]}])}, "image"),
        (MESSAGES, {"messages": user([IMAGE | {"type": "document"}])}, "document content"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "web_search_2025"),
        (MESSAGES, {"tools": [{"type": "mcp_toolset", "mcp_server_name": "m"}]}, "mcp_toolset"),
        (MESSAGES, {"tools": [{"type": "computer_toolset_20260801"}]}, "screenshots"),
        (MESSAGES, {"mcp_servers": [{"name": "m"}]}, "mcp_servers"),
        (MESSAGES, {"thread": {"type": "create"}}, "thread"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_2"),
        (f"{MESSAGES}/count_tokens", {"messages": user([IMAGE])}, "image"),
    ],
)
def test_what_changes_the_meaning_is_named(server, path, fields, expected):
    assert expected in warning(server, path, **fields)


def test_what_is_served_draws_no_warning(server):
    text = {"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}
    keep_thinking = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    tools = [{"type": "bash_20250124", "name": "bash"}]
    assert not warning(
        server, MESSAGES, system=[text], context_management=keep_thinking, tools=tools
    )
    assert not warning(server, CHAT, n=2, logprobs=True, modalities=["text"])
    assert not warning(server, "/v1/completions", echo=True, n=2, best_of=2, logprobs=1)


def object_of(value):
    return {"type": "object", "properties": {"a": value}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("value", "keywords"),
    [
        ({"type": "string", "pattern": "(?=SECRET)"}, "pattern"),
        ({"type": "string", "format": "SECRET"}, "format"),
        ({"type": "array", "items": {}, "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "a+", "title": "A", "default": "a"}, None),
    ],
)
def test_a_relaxed_schema_warns_every_time(server, caplog, value, keywords):
    schema = object_of(value)
    expected = keywords and f"a schema is enforced without these keywords: {keywords}"
    reply_format = {"type": "json_schema", "schema": schema}
    tool = {"name": "f", "input_schema": schema, "strict": True}
    with caplog.at_level(logging.INFO):
        assert warning(server, CHAT, response_format=reply_format) == expected
        assert warning(server, CHAT, response_format=reply_format, stream=True) == expected
        assert warning(server, "/v1/completions", json_schema=schema) == expected
        assert warning(server, MESSAGES, tools=[tool]) == expected
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize("tool_format", ["xml", "gemma"])
def test_a_format_with_raw_strings_warns_of_their_limits(tiny_model, tool_format):
    schema = object_of({"type": "string", "maxLength": 3})
    with scripted(tiny_model, tool_format=tool_format) as server:
        tools = [{"name": "f", "input_schema": schema, "strict": True}]
        assert warning(server, MESSAGES, tools=tools).endswith("keywords: maxLength")


def test_the_header_is_safe_and_short_whatever_the_names(server):
    tools = [{"type": f"{index}\r\nx: é🌊\0\x7f" + "y" * 5000} for index in range(100)]
    header = warning(server, MESSAGES, tools=tools)
    assert header.startswith(r"the tool of type '0\r\nx: \xe9\U0001f30a\x00\x7fyyy")
    assert header.endswith("; 88 more warnings are left out")
    assert len(header) < 3000


def test_a_warning_is_logged_once_and_without_the_prompt(server, caplog):
    warnings._recently_logged.clear()
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            assert warning(server, MESSAGES, messages=user([{"text": "SECRET"}, IMAGE, IMAGE]))
    [logged] = caplog.messages
    assert logged.startswith("image content is replaced") and "SECRET" not in logged
