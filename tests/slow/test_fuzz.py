"""Fuzzes all that our own parsers read, from a fixed seed. FUZZ_SEED chooses another."""

import json
import os
import random
from contextlib import closing, suppress
from dataclasses import fields, replace
from itertools import pairwise

import pytest

from lucebox.chat.conversation import Conversation, Message, Tool, ToolCall
from lucebox.chat.engine import ChatEngine
from lucebox.chat.output_form import OutputForm
from lucebox.chat.thinking import CHANNELS, THINK_TAGS, Phase
from lucebox.chat.tools import CALL_FORMATS, call_format_named
from lucebox.engine import Value
from lucebox.errors import EngineError, LuceboxError
from lucebox.loader.instance import ModelInstance
from lucebox.models import build_graph, open_checkpoint
from lucebox.server.dialects.ollama.context import pack_context
from lucebox.settings import load_settings
from support import families, serving, tiny
from support.parsing import events_of, fold, streamed
from support.stepping import chain, load, program_for, sequence_of
from support.vendors import CALL, TOOLS

pytestmark = pytest.mark.slow

JUNK = [None, True, 0, 1, -1, 3, 0.5, 1 << 20, 1 << 31, 1 << 63, 1e308, "", "x", [], [0], [[]], {}]
# These are small lengths, GGUF's type codes, the digits 0 and 9, and extreme values.
JUNK_BYTES = [0, 1, 6, 8, 9, 48, 57, 127, 255]
FRAGMENTS = [
    *"{}[]()<>,:='\"\\\n é",
    *("1e999", "9" * 5000, "\\ud800", "NaN", "None", "null", "1j", "b'x'", "{1}", "(1,)", "..."),
    *("[" * 400, "-" * 3000, "\0", "{1: 2}", "1" + "0" * 400, "<think>", "</think>", "<channel|>"),
]


@pytest.fixture
def rng():
    return random.Random(os.getenv("FUZZ_SEED", "0"))


def damaged(value, rng):
    """Returns a copy of a JSON value in which one part is replaced with junk, or is missing."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.05:
        return rng.choice(JUNK)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = damaged(value[key], rng)
    if rng.random() < 0.1:
        del copy[key]
    return copy


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_any_output_parses_the_same_however_it_is_chunked(name, rng):
    call_format = call_format_named(name)
    markers = CHANNELS if name == "gemma" else THINK_TAGS
    call = call_format.write(ToolCall("tide", {"port": "Brest", "days": 2, "via": [{"lat": 1.5}]}))
    via = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"enum": [1, "a"]}]}}
    schema = {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}, "via": via}}
    for _ in range(2000):
        text = rng.choice(["", markers.opening]) + call * rng.randint(1, 2)
        for _ in range(rng.randrange(4)):
            position = rng.randrange(len(text) + 1)
            fragment = rng.choice([*FRAGMENTS, *call_format.markers, call])
            overwritten = rng.choice([0, 0, 1, 5])
            text = text[:position] + fragment + text[position + overwritten :]
        parameters = {"type": "object"} | schema
        damaged_schema = damaged(schema, rng)
        if isinstance(damaged_schema, dict) and rng.random() < 0.5:
            parameters = damaged_schema
        tools = {"tide": Tool("tide", parameters=parameters)}
        form = OutputForm((), markers, Phase.UNDECIDED, call_format=call_format, tools=tools)
        data = text.encode()
        cut_short = rng.random() < 0.3
        cuts = sorted(rng.choices(range(len(data) + 1), k=20))
        pieces = [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]
        whole = fold(events_of(form, [data], cut_short))
        assert fold(events_of(form, pieces, cut_short)) == whole, text
        assert fold(events_of(streamed(form), pieces, cut_short)).calls == whole.calls, text


OLLAMA_FIELDS = {
    "model": "tiny",
    "stream": True,
    "keep_alive": "5m",
    "think": "low",
    "logprobs": True,
    "top_logprobs": 2,
    "options": {"num_predict": 4, "seed": -1, "stop": ["x"], "repeat_penalty": 1.1, "top_k": 4},
}
OLLAMA_BODIES = {
    "/api/chat": {
        "tools": TOOLS,
        "messages": [
            {"role": "user", "content": "hi", "images": ["AAAA"]},
            {"role": "assistant", "thinking": "Hm.", "tool_calls": [CALL, CALL]},
            {"role": "tool", "content": "high", "tool_name": "tide", "tool_call_id": "c1"},
        ],
    },
    "/api/generate": {
        "prompt": "hi",
        "suffix": "",
        "system": "Be brief.",
        "template": "",
        "raw": False,
        "format": {"type": "object", "properties": {"port": {"type": "string"}}},
        "context": pack_context([Message("user", "one"), Message("assistant", "two")]),
    },
}


@pytest.mark.parametrize("path", OLLAMA_BODIES)
def test_a_damaged_request_to_ollamas_routes(tiny_model, path, rng):
    statuses = set()
    with serving.daemon(tiny_model, "--threads", 1, "--default-max-tokens", 4) as server:
        for _ in range(1000):
            response = server.http.post(
                path, json=damaged(OLLAMA_FIELDS | OLLAMA_BODIES[path], rng)
            )
            serving.check(path, "post", response, map(json.loads, response.content.splitlines()))
            statuses.add(response.status_code)
        assert statuses - {404} == {200, 400} and "Traceback" not in server.log()


def can_step(path):
    """Returns whether the model loads and steps. Any refusal must be a `LuceboxError`."""
    with suppress(LuceboxError):
        instance = ModelInstance(load(path, max_ctx=64, threads=1), load_settings())
        with closing(instance):
            instance.model.program.step(chain([1, 2], outputs=[1]), [sequence_of([1, 2])])
            ChatEngine(instance).prepare(Conversation((Message("user", "hi"),)))
        return True
    return False


@pytest.mark.parametrize(
    ("family", "name"),
    [(family, "config.json") for family in ("llama3", "smollm3", *families.FAMILIES)]
    + [("llama", "tokenizer.json"), ("llama", "tokenizer_config.json")],
)
def test_a_damaged_json_file_of_a_checkpoint(tmp_path, family, name, rng):
    file = families.write(tmp_path, family) / name
    original = json.loads(file.read_text())
    if name == "tokenizer_config.json":  # It has only the template, which survives no damage.
        original["eos_token"] = {"content": "<|im_end|>"}
    outcomes = set()
    for _ in range(250):
        file.write_text(json.dumps(damaged(original, rng)))
        outcomes.add(can_step(tmp_path))
    assert outcomes == {True, False}


@pytest.mark.parametrize("file_format", ["gguf", "safetensors"])
def test_a_damaged_header(tmp_path, file_format, rng):
    if file_format == "gguf":
        model = tiny.write_gguf(tmp_path / "m.gguf", kind="Q8_0")
        file = model
        header_end = b"blk.1.ffn_down"
    else:
        model = tiny.write_safetensors(tmp_path / "m")
        file = model / "model.safetensors"
        header_end = b"}}"
    original = file.read_bytes()
    header_bytes = original.index(header_end)
    outcomes = set()
    for _ in range(2000):
        data = bytearray(original)
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(header_bytes)] = rng.choice(JUNK_BYTES)
        file.write_bytes(data)
        outcomes.add(can_step(model))
    assert outcomes == {True, False}


def mutate(ops, rng):
    """Swaps two ops, gives one a wrong output, or copies a field from one to another."""
    index = rng.randrange(len(ops))
    other = rng.randrange(len(ops))
    op = ops[index]
    field = rng.choice(fields(op)).name
    match rng.randrange(4):
        case 0:
            ops[index] = ops[other]
            ops[other] = op
        case 1:
            stray = rng.choice([Value(7), Value(64, True), Value(1 << 16)])
            ops[index] = replace(op, outputs=(*op.outputs[1:], stray))
        case _:
            ops[index] = replace(op, **{field: getattr(ops[other], field)})


@pytest.mark.parametrize("family", ["llama", "qwen35moe", "gemma4moe", "laguna"])
def test_a_program_with_ops_spliced_and_swapped(tmp_path, family, rng):
    """Set LUCEBOX_ENGINE_LIBRARY to a build with sanitizers to check what validation accepts."""
    graph = build_graph(open_checkpoint(families.write(tmp_path, family))).graph
    original = list(graph.ops)
    attempts = 1500
    accepted = 0
    for _ in range(attempts):
        graph.ops = list(original)
        for _ in range(rng.randint(1, 3)):
            mutate(graph.ops, rng)
        with suppress(EngineError):
            program = program_for(graph, threads=1)
            program.step(chain([1, 2, 3], outputs=[2]), [sequence_of([1, 2, 3])])
            accepted += 1
    assert 0 < accepted < attempts
