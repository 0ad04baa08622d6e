"""/api/chat, through Ollama's own client and as other clients read it."""

import base64
import json
import threading

import ollama
import pytest

from lucebox.errors import EngineError
from lucebox.server.http import streaming
from lucebox.server.http.warnings import WARNING_HEADER
from support import vision
from support.ollama_lines import lines_of, warnings_of
from support.pictures import asking, data_url
from support.serving import CHAT as OPENAI_CHAT
from support.serving import scripted, user
from support.vendors import TOOLS

CHAT = "/api/chat"
PORT = {"type": "object", "properties": {"port": {"enum": ["Cork"]}}, "required": ["port"]}


def written_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_reply_streams_by_default_and_ends_with_its_counts(server, client):
    server.model.says("Fair wïnds.")
    *pieces, last = lines_of(server, CHAT, model="tiny:latest", messages=user("hi"))
    assert "".join(line["message"]["content"] for line in pieces) == "Fair wïnds."
    assert all(line["message"]["content"] and not line["done"] for line in pieces)
    assert (last["done"], last["done_reason"], last["model"]) == (True, "stop", "tiny:latest")
    assert last["prompt_eval_count"] == len(server.model.prompt_tokens)
    assert last["eval_count"] == len("Fair wïnds.".encode()) + 1
    assert last["total_duration"] > last["prompt_eval_duration"] + last["eval_duration"]
    whole = client.chat("tiny", user("hi"))
    assert (whole.message.content, whole.eval_count) == ("Fair wïnds.", last["eval_count"])


def test_a_slow_stream_is_kept_alive_by_whole_lines(server, client, monkeypatch):
    may_step = threading.Event()
    step = server.model.step
    monkeypatch.setattr(server.model, "step", lambda *batch: may_step.wait(60) and step(*batch))
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    server.model.says("ok")
    lines = client.chat("tiny", user("hi"), stream=True)
    first = next(lines)
    may_step.set()
    assert (first.message.role, first.message.content, first.done) == ("assistant", "", False)
    assert "".join(line.message.content for line in lines) == "ok"


def test_an_error_in_mid_stream_is_raised_by_the_client(tiny_model):
    with scripted(tiny_model) as server:
        server.model.says("", error=EngineError("the kernel failed"))
        with pytest.raises(ollama.ResponseError, match="the kernel failed") as failure:
            list(ollama.Client(server.url).chat("tiny", user("hi"), stream=True))
    assert failure.value.status_code == -1


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1.5, "seed": 7, "top_k": 30, "top_p": 0.9, "min_p": 0.01},
        {"temperature": 1, "seed": 0, "repeat_penalty": 1.3, "presence_penalty": 1},
    ],
)
def test_the_tokens_are_those_of_chat_completions(fleet, options):
    shared = {"model": "beta", "messages": user("hi"), "logprobs": True, "top_logprobs": 2}
    (choice,) = fleet.chat(**shared, **options, max_tokens=12)["choices"]
    reply = fleet.post(CHAT, **shared, stream=False, options=options | {"num_predict": 12})
    assert reply["message"]["content"] == choice["message"]["content"]
    assert reply["logprobs"] == choice["logprobs"]["content"]
    lines = fleet.ollama.chat(**shared, stream=True, options=options | {"num_predict": 12})
    streamed = [score.logprob for line in lines for score in line.logprobs or []]
    assert streamed == [score["logprob"] for score in reply["logprobs"]]


def test_ollamas_conventions_for_sampling(fleet):
    def reply(**options):
        options = {"temperature": 5, "seed": 1, "num_predict": 24, "ignore_eos": True} | options
        return fleet.ollama.chat("alpha", user("hi"), options=options).message.content

    assert reply(seed=-1) != reply(seed=-1)
    assert reply(repeat_penalty=0) == reply() != reply(repeat_penalty=50, temperature=0)
    assert reply(temperature=0, repeat_penalty=50, repeat_last_n=0) == reply(temperature=0)


@pytest.mark.parametrize(
    ("options", "content", "reason"),
    [
        ({"num_predict": 3}, "one", "length"),
        ({"num_predict": -1}, "one two", "stop"),
        ({"num_predict": -2}, "one two", "stop"),
        ({"num_predict": 0}, "one two", "stop"),
        ({"stop": [" t"]}, "one", "stop"),
        ({"num_ctx": 2.0, "num_predict": None, "stop": None}, "one two", "stop"),
    ],
)
def test_limits_and_stops(server, client, options, content, reason):
    server.model.says("one two")
    reply = client.chat("tiny", user("a long question"), options=options)
    assert (reply.message.content, reply.done_reason) == (content, reason)
    assert "a long question" in server.model.prompt


@pytest.mark.parametrize("think", [True, "low", "max"])
def test_thinking_is_sent_apart_and_comes_back(server, client, think):
    server.model.says("<think>Hm.</think>Yes.")
    message = client.chat("tiny", user("hi"), think=think).message
    assert (message.thinking, message.content) == ("Hm.", "Yes.")
    lines = list(client.chat("tiny", [*user("hi"), message, *user("so?")], think=True, stream=True))
    assert "".join(line.message.thinking or "" for line in lines) == "Hm."
    assert "<think>Hm.</think>Yes." in server.model.prompt


def test_without_think_the_servers_default_decides(tiny_model, server, client):
    server.model.says("Yes.")
    assert client.chat("tiny", user("hi")).message.thinking is None
    assert server.model.prompt.endswith("<think></think>")
    with scripted(tiny_model, reasoning_default="low") as thinker:
        thinker.model.says("<think>Hm.</think>Yes.")
        other = ollama.Client(thinker.url)
        assert other.chat("tiny", user("hi")).message.thinking == "Hm."
        assert other.chat("tiny", user("hi"), think=False).message.thinking is None


def test_a_thinking_message_belongs_to_the_reply_after_it(server, client):
    turn = [{"role": "thinking", "content": "Hm."}, {"role": "Assistant", "content": "Yes."}]
    client.chat("tiny", [*user("hi"), *turn, *user("so?")])
    assert "assistant\n<think>Hm.</think>Yes." in server.model.prompt


def test_a_last_assistant_message_is_continued(server, client):
    server.model.says(" tide.")
    reply = client.chat("tiny", [*user("hi"), {"role": "assistant", "content": "High"}])
    assert reply.message.content == " tide." and server.model.prompt.endswith("High")


def test_calls_go_out_whole_and_come_back(server, client):
    def tide(port: str, days: int = 1):
        """Tells the tides."""

    server.model.says(written_call("tide", port="Brest") + written_call("tide", days=1 << 70))
    message = client.chat("tiny", user("hi"), tools=[tide]).message
    arguments = [{"port": "Brest"}, {"days": 1 << 70}]
    assert [call.function.arguments for call in message.tool_calls] == arguments
    assert "Tells the tides." in server.model.prompt

    *pieces, last = lines_of(server, CHAT, messages=user("hi"), tools=TOOLS)
    calls = [call for line in pieces for call in line["message"]["tool_calls"]]
    assert [call["function"]["index"] for call in calls] == [0, 1]
    assert len({call["id"] for call in calls}) == 2 and last["done_reason"] == "stop"

    results = [{"role": "tool", "content": text} for text in ("high", "low")]
    client.chat("tiny", [*user("hi"), message, *results], tools=[tide])
    assert '{"port": "Brest"}' in server.model.prompt and "tool\nhigh" in server.model.prompt


@pytest.mark.parametrize(
    ("ids", "labels", "order"),
    [
        (["a", "b", "c"], [{"tool_call_id": each} for each in "cab"], "120"),
        ([None] * 3, [{"tool_name": name} for name in ("wind", "tide", "tide")], "102"),
        ([None] * 3, [{"name": "wind"}, {}, {}], "102"),
        ([None] * 3, [{}, {}, {}], "012"),
        (["a"] * 3, [{"tool_call_id": "a"}] * 3, "012"),
        ([None] * 3, [{"tool_call_id": "x", "tool_name": "wind"}, {}, {}], "102"),
    ],
)
def test_results_are_matched_by_id_or_name_or_order(server, ids, labels, order):
    names = ["tide", "wind", "tide"]
    calls = [{"id": i, "function": {"name": name}} for i, name in zip(ids, names, strict=True)]
    results = [{"role": "tool", "content": f"#{n}", **label} for n, label in enumerate(labels)]
    messages = [*user("hi"), {"role": "assistant", "tool_calls": calls}, *results]
    server.post(CHAT, messages=messages, tools=TOOLS, stream=False)
    assert "".join(part[0] for part in server.model.prompt.split("#")[1:]) == order


def test_a_tool_as_go_writes_it(server):
    parameters = {"type": "object", "required": None, "properties": None, "$defs": None}
    tools = [{"type": "", "function": {"name": "now", "parameters": parameters}}]
    server.model.says(written_call("now"))
    (call,) = server.post(CHAT, messages=user("hi"), tools=tools, stream=False)["message"][
        "tool_calls"
    ]
    assert call["function"]["arguments"] == {} and "null" not in server.model.prompt


@pytest.mark.parametrize(
    ("form", "content"),
    [
        ("json", '{"port": "BrestCork"}'),
        ({}, '{"port": "BrestCork"}'),
        (PORT, '{"port": "Cork"}'),
        ("", 'No: {"port": "BrestCork"}'),
    ],
)
def test_formats(server, client, form, content):
    server.model.says('No: {"port": "BrestCork"}')
    assert client.chat("tiny", user("hi"), format=form).message.content == content


def test_images_give_the_tokens_of_chat_completions(fleet):
    file = vision.image_file(40, 10, 1)
    shared = {"model": "seer", "logprobs": True}
    messages = asking(OPENAI_CHAT, file, "What?")
    (choice,) = fleet.chat(**shared, messages=messages, temperature=0, max_tokens=4)["choices"]
    expected = [score["logprob"] for score in choice["logprobs"]["content"]]
    shared["options"] = {"temperature": 0, "num_predict": 4}
    chat = fleet.ollama.chat(**shared, messages=[user("What?")[0] | {"images": [file]}])
    generated = fleet.ollama.generate(**shared, prompt="What?", images=[file])
    for reply in (chat, generated):
        assert [score.logprob for score in reply.logprobs] == expected

    messages = [{"role": "user", "images": [data_url(file), base64.b64encode(b"text").decode()]}]
    error = fleet.post(CHAT, 400, model="seer", messages=messages)["error"]
    assert error.startswith("messages.0.images.1: ")


def test_a_model_without_vision_gets_a_placeholder(server):
    messages = [{"role": "user", "content": "What?", "images": ["AAAA"]}]
    assert "image content is replaced" in warnings_of(server, CHAT, messages=messages)
    assert "[image omitted: this model reads only text]\nWhat?" in server.model.prompt


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"options": {"mirostat": 2}}, "options: mirostat is not supported"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "options: repeat_last_n"),
        ({"temperature": 0.2}, "temperature is ignored outside options"),
        ({"truncate": True}, "truncate is not supported"),
        ({"system": "Be brief."}, "system is ignored"),
        ({"top_logprobs": 2}, "top_logprobs is ignored"),
    ],
)
def test_what_is_not_served_draws_a_warning(server, fields, warning):
    assert warning in warnings_of(server, CHAT, messages=user("hi"), **fields)


def test_think_draws_a_warning_from_a_model_that_cannot(fleet):
    body = {"model": "seer", "messages": user("hi"), "options": {"num_predict": 1}}
    assert "does not think" in warnings_of(fleet, CHAT, **body, think=True)
    assert not warnings_of(fleet, CHAT, **body, think=False)


def test_neutral_and_load_time_options_and_nulls_draw_none(server):
    options = {"num_ctx": 2048, "num_gpu": 99, "num_thread": 4, "use_mmap": True, "num_keep": 4}
    options |= {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1, "tfs_z": 1, "repeat_last_n": 64}
    nulls = dict.fromkeys(["tools", "think", "format", "keep_alive", "stream", "temperature"])
    messages = [{"role": "user", "content": "hi", "images": None, "tool_calls": None}]
    response = server.http.post(CHAT, json={"messages": messages, "options": options, **nulls})
    assert response.status_code == 200 and WARNING_HEADER not in response.headers


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"keep_alive": "soon"}, "keep_alive: Input should be seconds"),
        ({"think": "hard"}, "think: Input should be 'low'"),
        ({"format": "yaml"}, "format: Input should be 'json'"),
        ({"options": {"temperature": -1}}, "options.temperature: "),
        ({"messages": [{"role": "usr"}]}, "messages.0.role: "),
        ({"messages": [{"role": "thinking"}]}, "messages: there is only thinking"),
        ({"messages": user("x" * 100_000)}, "a prompt of "),
    ],
)
def test_bad_input_names_its_cause(server, fields, start):
    assert server.post(CHAT, 400, **{"messages": user("hi")} | fields)["error"].startswith(start)


def test_unicodes_line_breaks_do_not_end_a_line(server, client):
    text = "a\u2028b\u2029c\x85d"
    server.model.says(text)
    pieces = client.chat("tiny", user("hi"), stream=True)
    assert "".join(piece.message.content for piece in pieces) == text
    events = server.http.post("/v1/completions", json={"prompt": "hi", "stream": True})
    assert events.text.isascii() and r"\u2028" in events.text
