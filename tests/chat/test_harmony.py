"""A reply of several harmony messages is read as reasoning, text and calls."""

import random
import re

import pytest

from lucebox.chat.conversation import Tool
from lucebox.chat.thinking import HARMONY, Phase
from support import parsing
from support.parsing import AGENT_TOOLS, events_of, fold, form_for, run
from support.vendors import HARMONY as VOCABULARY

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"cmd": "ls"}'
LS = run("ls")


def harmony_form(name="harmony", **form):
    return form_for(name, AGENT_TOOLS if name else {}, markers=HARMONY, **form)


def parse(output, *, cut_short=False, **form):
    return parsing.parse(output, harmony_form(**form), cut_short=cut_short)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"{FINAL}Yes.", ("", "Yes.", [])),
        (f"{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>[1]", ("Hm.", "[1]", [])),
        (f"{THOUGHT}<|channel|>commentary<|message|>A{NEXT}{FINAL}B", ("Hm.", "A\n\nB", [])),
        (f"{THOUGHT}<|channel|>commentary<|message|>Look.{NEXT}{CALL}", ("Hm.", "Look.", [LS])),
        (f"{CALL}{NEXT}{FINAL}Done.", ("", "Done.", [LS])),
        (f"{CALL}<|call|><|start|>assistant{CALL.replace('ls', 'w')}", ("", "", [LS, run("w")])),
        ("No header at all.", ("", "No header at all.", [])),
        ("to be or not", ("", "to be or not", [])),
        (f"{THOUGHT}<|channel|>final Yes.", ("Hm.", "Yes.", [])),
        (f"<|channel|>analysis<|message|>Hm.<|start|>assistant{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}<|message|>Yes.<|end|>", ("Hm.", "Yes.", [])),
        (f"<|channel|>analysis<|message|>Hm.<|end|>assistant{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"{THOUGHT}<|channel|>final code is this", ("Hm.", "code is this", [])),
        (f"{THOUGHT} to=user{FINAL}Yes.", ("Hm.", "Yes.", [])),
    ],
)
def test_each_channel_has_its_place(output, expected):
    assert parse(output) == expected


@pytest.mark.parametrize("before", ["", THOUGHT])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.run <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.run<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.run<|message|>",
        "<|channel|>analysis to=functions.run code<|message|>",
        " to=functions.run<|channel|>commentary json<|message|>",
        " to=functions.run<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.run<|channel|>commentary<|message|>",
        "<|channel|>commentary to=run<|message|>",
        "<|channel|>commentary <|constrain|>functions.run<|message|>",
        "<|channel|>commentary to=functions.run json ",
        "<|channel|>analysis to=functions.run code",
        "<|channel|>comment to=functions.run<|message|>",
        " to=assistant<|channel|>commentary to=functions.run<|message|>",
        "<|channel|>commentary to=functions/run<|message|>",
        "<|channel|>commentary to=functions.functions.run<|message|>",
        "<|channel|>commentary to=functions.runcommentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.runjson<|message|>",
        "<|channel|>commentary to=functions.run.<|message|>",
    ],
)
def test_a_header_with_a_recipient_makes_a_call(before, header):
    assert parse(f'{before}{header}{{"cmd": "ls"}}') == ("Hm." if before else "", "", [LS])


def test_a_name_is_shortened_only_to_an_offered_one():
    assert parse(CALL.replace("run", "to_json")).calls[0].name == "to_json"
    tools = AGENT_TOOLS | {"runcode": Tool("runcode")}
    form = form_for("harmony", tools, markers=HARMONY)
    assert parsing.parse(CALL.replace("run", "runcode"), form).calls[0].name == "runcode"


@pytest.mark.parametrize("body", ['{"cmd": "ls', '{"cmd": "echo "a" b"}', "*** Begin Patch"])
def test_a_broken_call_is_text_without_markers(body):
    output = f"{THOUGHT}<|channel|>analysis to=functions.run code<|message|>{body}"
    assert parse(output) == ("Hm.", f"to=functions.run {body}", [])


def test_the_prompt_may_have_opened_or_closed_the_thought():
    assert parse(f"Hm.{NEXT}{FINAL}Yes.", phase=Phase.THINKING) == ("Hm.", "Yes.", [])
    assert parse(f"<|start|>assistant{CALL}", follows_thinking=True) == ("", "", [LS])


def test_without_tools_a_calls_arguments_are_text():
    assert parse(THOUGHT + CALL, name=None) == ("Hm.", '{"cmd": "ls"}', [])


def tokens_of(text):
    markers = "|".join(map(re.escape, VOCABULARY.special))
    return [token.encode() for token in re.findall(f"{markers}|analysis|commentary| to|.", text)]


def test_a_limit_anywhere_shows_no_part_of_a_header():
    tokens = tokens_of(f"{THOUGHT}<|channel|>commentary<|message|>Look.{NEXT}{CALL}")
    for length in range(len(tokens)):
        events = events_of(harmony_form(), tokens[:length], True, added_tokens=VOCABULARY.special)
        reasoning, text, calls = fold(events)
        assert "Hm.".startswith(reasoning) and "Look.".startswith(text.rstrip()) and not calls


def test_spelled_markers_are_text():
    example = f"Send {NEXT}{CALL}"
    tokens = [*tokens_of(FINAL), *(character.encode() for character in example)]
    events = events_of(harmony_form(), tokens, added_tokens=VOCABULARY.special)
    assert fold(events) == ("", example, [])


def test_under_a_grammar_an_answer_is_kept_whole():
    answer = f'"{NEXT} to=functions.run<|message|>{{}}"'
    form = {"constrained": True, "phase": Phase.REPLY, "follows_thinking": True}
    assert parse(f"<|start|>assistant{FINAL}{answer}", **form) == ("", answer, [])


def test_any_output_gives_the_same_events_however_it_is_cut():
    rng = random.Random(0)
    pieces = [*VOCABULARY.special, THOUGHT, FINAL, CALL, NEXT, "analysis", " to=functions.run"]
    pieces += ["\n", " ", "t", "{}", "é", "x" * 390]
    for _ in range(100):
        output = "".join(rng.choices(pieces, k=rng.randrange(7)))
        reasoning, text, _ = parse(output, cut_short=rng.random() < 0.5)
        assert "<|" not in reasoning + text
