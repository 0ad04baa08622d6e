"""These requests have the shapes that Claude Code 2.1, Codex 0.177 and OpenCode 1.19 send.

Each must render so that the next turn's prompt begins with this one's.
"""

import json

from lucebox.server.introspection.models import CODEX_INSTRUCTIONS

SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"line": {"type": "string"}},
    "additionalProperties": False,
}
CALL = '<tool_call>{"name": "%s", "arguments": {"line": "ls"}}</tool_call>'


def text(content, part_type="text", **fields):
    return {"type": part_type, "text": content, **fields}


def test_claude_code(server):
    def turn(billing_id, messages):
        events = server.stream(
            "/v1/messages",
            system=[
                text(f"x-anthropic-billing-header: {billing_id};"),
                text("Be useful.", **cached),
            ],
            messages=messages,
            tools=[
                {"name": "Shell", "input_schema": SCHEMA},
                {"name": "Later", "input_schema": {"type": "object"}, "defer_loading": True},
            ],
            metadata={"user_id": json.dumps({"device": billing_id})},
            max_tokens=32000,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        )
        return events, server.model.prompt

    cached = {"cache_control": {"type": "ephemeral"}}
    question = {"role": "user", "content": [text("A reminder."), text("List the files.")]}
    server.model.says("<think>Hm.</think>" + CALL % "Shell")
    # A late system message is blocks while it is the last one, and a string afterwards.
    events, first = turn(1, [question, {"role": "system", "content": [text("Linux.", **cached)]}])
    thought, call = (e["content_block"] for e in events if "content_block" in e)
    reply = [thought | {"thinking": "Hm."}, call | {"input": {"line": "ls"}}]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "a", "is_error": False}
    history = [question, {"role": "system", "content": "Linux."}]
    history += [{"role": "assistant", "content": reply}, {"role": "user", "content": [result]}]
    _, second = turn(2, history)
    assert second.startswith(first) and "Linux." in first


def test_codex(server):
    def turn(items):
        member = {"type": "function", "name": "run", "strict": False, "parameters": SCHEMA}
        events = server.stream(
            "/v1/responses",
            input=items,
            tools=[{"type": "namespace", "name": "sh", "tools": [member]}, {"type": "web_search"}],
            reasoning={"summary": "auto"},
            store=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key="thread",
            client_metadata={"turn": str(len(items))},
        )
        return [e["item"] for e in events if e["type"].endswith("item.done")], server.model.prompt

    # There is no `instructions`: the catalogue's come back as a developer message.
    opening = [
        ("developer", CODEX_INSTRUCTIONS),
        ("developer", "Only read."),
        ("user", "List them."),
    ]
    items = [
        {"type": "message", "id": f"msg_{i}", "role": role, "content": [text(line, "input_text")]}
        for i, (role, line) in enumerate(opening)
    ]
    server.model.says("<think>Hm.</think>" + CALL % "sh__run")
    (thought, call), first = turn(items)
    assert (call["namespace"], call["name"]) == ("sh", "run")
    result = {"type": "function_call_output", "id": "o", "call_id": call["call_id"], "output": "a"}
    _, second = turn([*items, thought | {"encrypted_content": None}, call, result])
    assert second.startswith(first + "<think>Hm.</think>")


def test_opencode(server):
    def turn(*messages, **fields):
        messages = [{"role": "system", "content": "Be useful."}, *messages]
        fields |= {"max_tokens": 32000, "stream_options": {"include_usage": True}}
        chunks = server.stream("/v1/chat/completions", messages=messages, **fields)
        return [c["choices"][0]["delta"] for c in chunks[:-1]], server.model.prompt

    question = {"role": "user", "content": "List the files."}
    server.model.says("Files")
    deltas, _ = turn({"role": "user", "content": "Name this chat:\n"}, question)
    assert "".join(delta.get("content", "") for delta in deltas) == "Files"

    tools = [{"type": "function", "function": {"name": "sh", "parameters": SCHEMA}}]
    server.model.says(CALL % "sh")
    deltas, first = turn(question, tools=tools, tool_choice="auto")
    (call,) = next(delta["tool_calls"] for delta in deltas if "tool_calls" in delta)
    call["function"]["arguments"] = '{"line":"ls"}'  # OpenCode rewrites them without spaces.
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "a\n"}
    _, second = turn(question, reply, result, tools=tools, tool_choice="auto")
    assert second.startswith(first.removesuffix("<think></think>") + CALL % "sh")
