"""Long runs of seeded damage to what our own parsers read. FUZZ_SEED picks another run."""

import json
import os
import random
from contextlib import closing, suppress
from dataclasses import fields, replace

import pytest

from lucebox.chat.conversation import Conversation, Message, Tool, ToolCall
from lucebox.chat.engine import ChatEngine
from lucebox.chat.events import Reasoning, Text
from lucebox.chat.parser import OutputForm, OutputParser
from lucebox.chat.thinking import CHANNELS, THINK_TAGS, Phase
from lucebox.chat.tools import CALL_FORMATS, call_format_named
from lucebox.chat.tools.scanner import deduplicate
from lucebox.chat.tools.values import to_json
from lucebox.engine import Value
from lucebox.errors import EngineError, LuceboxError
from lucebox.loader.instance import ModelInstance
from lucebox.models import build_graph, open_checkpoint
from lucebox.settings import load_settings
from support import families, tiny
from support.stepping import chain, load, program_for, sequence_of

pytestmark = pytest.mark.slow

JUNK = [None, True, 0, 1, -1, 3, 0.5, 1 << 20, 1 << 31, 1 << 63, 1e308, "", "x", [], [0], [[]], {}]
SCRAPS = [
    *"{}[]()<>,:='\"\\\n é",
    *("1e999", "9" * 5000, "\\ud800", "NaN", "None", "null", "1j", "b'x'", "{1}", "(1,)", "..."),
    *("[" * 400, "-" * 3000, "\0", "{1: 2}", "1" + "0" * 400, "<think>", "</think>", "<channel|>"),
]


@pytest.fixture
def dice():
    return random.Random(os.getenv("FUZZ_SEED", "0"))


def damaged(value, dice):
    if not value or not isinstance(value, dict | list) or dice.random() < 0.05:
        return dice.choice(JUNK)
    copy = value.copy()
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = damaged(value[key], dice)
    if dice.random() < 0.1:
        del copy[key]
    return copy


def parsed(form, pieces, cut_short):
    parser = OutputParser(form)
    events = [event for piece in pieces for event in parser.feed(piece)]
    events += parser.flush(cut_short=cut_short)
    texts = ["".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Text)]
    calls = deduplicate(parser.calls, collapse_bursts=False)
    return [text.encode() for text in texts], [
        (call.name.encode(), json.loads(to_json(call.arguments))) for call in calls
    ]


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_any_output_parses_to_what_can_be_sent_however_it_is_cut(name, dice):
    call_format, markers = call_format_named(name), CHANNELS if name == "gemma" else THINK_TAGS
    call = call_format.write(ToolCall("tide", {"port": "Brest", "days": 2, "via": [{"lat": 1.5}]}))
    via = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"enum": [1, "a"]}]}}
    schema = {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}, "via": via}}
    for _ in range(6000):
        text = dice.choice(["", markers.opening]) + call * dice.randint(1, 2)
        for _ in range(dice.randrange(4)):
            at, scrap = (
                dice.randrange(len(text) + 1),
                dice.choice([*SCRAPS, *call_format.markers, call]),
            )
            text = text[:at] + scrap + text[at + dice.choice([0, 0, 1, 5]) :]
        tools = {"tide": Tool("tide", parameters={"type": "object"} | schema)}
        if isinstance(odd := damaged(schema, dice), dict) and dice.random() < 0.5:
            tools = {"tide": Tool("tide", parameters=odd)}
        form = OutputForm((), markers, Phase.UNDECIDED, call_format=call_format, tools=tools)
        data, cut_short = text.encode(), dice.random() < 0.3
        cuts = sorted(dice.choices(range(len(data) + 1), k=20))
        pieces = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parsed(form, pieces, cut_short) == parsed(form, [data], cut_short), text


def starts(path):
    """Whether it gets as far as a step. Any refusal must be one of ours."""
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
def test_a_damaged_json_file_of_a_checkpoint(tmp_path, family, name, dice):
    file = families.write(tmp_path, family) / name
    sound, outcomes = json.loads(file.read_text()), set()
    for _ in range(250):
        file.write_text(json.dumps(damaged(sound, dice)))
        outcomes.add(starts(tmp_path))
    assert outcomes == {True, False}


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_damaged_header(tmp_path, kind, dice):
    model = file = tiny.write_gguf(tmp_path / "m.gguf", kind="Q8_0")
    if kind == "safetensors":
        file = (model := tiny.write_safetensors(tmp_path / "m")) / "model.safetensors"
    sound, outcomes = file.read_bytes(), set()
    header = sound.index(b"blk.1.ffn_down" if kind == "gguf" else b"}}")
    for _ in range(2000):
        data = bytearray(sound)
        for _ in range(dice.randint(1, 2)):
            data[dice.randrange(header)] = dice.choice([0, 1, 6, 8, 9, 48, 57, 127, 255])
        file.write_bytes(data)
        outcomes.add(starts(model))
    assert outcomes == {True, False}


@pytest.mark.parametrize("family", ["llama", "qwen35moe", "gemma4moe", "laguna"])
def test_a_program_with_ops_spliced_and_swapped(tmp_path, family, dice):
    """With LUCEBOX_ENGINE_LIBRARY, a build with sanitizers judges what is accepted."""
    graph = build_graph(open_checkpoint(families.write(tmp_path, family))).graph
    sound, accepted = list(graph.ops), 0
    odd = [Value(7), Value(64, True), Value(1 << 16)]
    for _ in range(1500):
        graph.ops = ops = list(sound)
        for _ in range(dice.randint(1, 3)):
            at, other = dice.randrange(len(ops)), dice.randrange(len(ops))
            field = dice.choice(fields(ops[at])).name
            match dice.randrange(4):
                case 0:
                    ops[at], ops[other] = ops[other], ops[at]
                case 1:
                    ops[at] = replace(ops[at], outputs=(*ops[at].outputs[1:], dice.choice(odd)))
                case _:
                    ops[at] = replace(ops[at], **{field: getattr(ops[other], field)})
        with suppress(EngineError):
            program = program_for(graph, threads=1)
            program.step(chain([1, 2, 3], outputs=[2]), [sequence_of([1, 2, 3])])
            accepted += 1
    assert 0 < accepted < 1500
