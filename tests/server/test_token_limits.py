"""Every route takes -1 for no limit, 0 for a prefill alone, and stop tokens of the client's."""

import pytest

from lucebox.loader.model import load_model
from lucebox.settings import load_settings
from support import families, tiny
from support.serving import in_thread, scripted, user
from support.vendors import TIDE, TOOLS

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
COMPLETIONS = "/v1/completions"
ROUTES = [CHAT, MESSAGES, RESPONSES, COMPLETIONS]
THINKING = {"thinking": {"type": "enabled"}}


def body_for(path, text="hi"):
    return {RESPONSES: {"input": text}, COMPLETIONS: {"prompt": text}}.get(
        path, {"messages": user(text)}
    )


def outcome(path, reply):
    """Returns a reply's text, and whether a limit ended it."""
    if path == MESSAGES:
        text = "".join(block.get("text", "") for block in reply["content"])
        return text, reply["stop_reason"] == "max_tokens"
    if path == RESPONSES:
        text = "".join(item["content"][0]["text"] for item in reply["output"])
        return text, reply["status"] == "incomplete"
    (choice,) = reply["choices"]
    text = choice["text"] if path == COMPLETIONS else choice["message"]["content"]
    return text, choice["finish_reason"] == "length"


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    "name", ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"]
)
def test_every_name_of_the_limit(server, path, name):
    server.model.says("abc")
    for limit, expected in {-1: ("abc", False), 0: ("", True), 2: ("ab", True)}.items():
        assert outcome(path, server.post(path, **body_for(path), **{name: limit})) == expected


def test_no_limit_under_one_name_leaves_that_under_another(server):
    server.model.says("abc")
    assert outcome(CHAT, server.chat(max_tokens=-1, n_predict=1)) == ("a", True)
    assert outcome(CHAT, server.chat(n_predict=-2)) == ("abc", False)


@pytest.fixture(scope="module")
def caching(tiny_model, tmp_path_factory):
    """Its template says at the very start whether thinking is on, as SmolLM3's does."""
    path = tmp_path_factory.mktemp("template") / "chat.jinja"
    path.write_text("{{ enable_thinking }}" + tiny.TEMPLATE)
    with scripted(tiny_model, prefix_cache_budget=None, chat_template_file=path) as running:
        yield running


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thinking", [{}, THINKING])
def test_a_limit_of_0_warms_the_cache(caching, path, stream, thinking):
    tools = {
        CHAT: TOOLS,
        MESSAGES: [{"name": "tide", "input_schema": TIDE["parameters"]}],
        RESPONSES: [{"type": "function", **TIDE}],
    }
    body = body_for(path, f"{path} {stream} {thinking} " * 9) | thinking
    body["tools"] = tools.get(path)
    caching.model.says("abc")
    if stream:
        caching.stream(path, max_tokens=0, **body)
    else:
        assert outcome(path, caching.post(path, max_tokens=0, **body)) == ("", True)
    warmed = caching.model.prompt_tokens
    assert len(caching.model.last.tokens) == len(warmed) + 1  # The prefill's token is dropped.

    usage = caching.post(path, max_tokens=100, **body)["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
    assert caching.model.prompt_tokens == warmed
    assert cached == len(warmed) - 1


def test_a_recurrent_model_resumes_before_the_placeholder_of_a_warming_request(tmp_path):
    settings = load_settings(model=str(families.write(tmp_path, "qwen35")), threads=1)
    system = "Answer briefly. " * 20
    with in_thread(load_model(settings), settings) as server:
        create = server.anthropic.messages.create
        warm = create(model="m", system=system, messages=user("warmup"), max_tokens=0)
        real = create(model="m", system=system, messages=user("Tides?"), max_tokens=1)
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    assert real.usage.cache_read_input_tokens > len(system)


@pytest.mark.parametrize("path", ROUTES)
def test_a_stop_token_ends_the_reply_and_is_left_out(server, path):
    server.model.says("abcd")
    stop = server.model.tokenizer.encode("c")
    for fields in ({}, {"ignore_eos": True}, {"guided_regex": "[a-d]+"}):
        reply = server.post(path, **body_for(path), stop_token_ids=stop, **fields)
        assert outcome(path, reply) == ("ab", False)
    of_another_model = server.post(path, **body_for(path), stop_token_ids=[-1, 1 << 40, *stop])
    assert outcome(path, of_another_model) == ("ab", False)


@pytest.mark.parametrize("stop", ["c", "<|im_end|>"])
def test_a_stop_token_ends_a_thought_too(server, stop):
    server.model.says(f"<think>ab{stop}d</think>e")
    reply = server.chat(stop_token_ids=server.model.tokenizer.encode(stop), **THINKING)
    (choice,) = reply["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("ab", "")
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 4)
