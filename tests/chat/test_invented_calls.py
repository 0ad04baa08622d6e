"""An example, a draft or a spelled-out marker never becomes a call."""

import re

import pytest

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.thinking import CHANNELS, THINK_TAGS, Phase
from lucebox.chat.tools import CALL_FORMATS
from support import parsing
from support.parsing import (
    AGENT_TOOLS,
    FORMATS_WITH_OPENER,
    events_of,
    fold,
    form_for,
    run,
    write,
)

DANGER = run("rm -r build")
LS = run("ls")


def parse(output, name, *, cut_short=False, **form):
    return parsing.parse(output, form_for(name, AGENT_TOOLS, **form), cut_short=cut_short)


def spellings(name, call):
    """Returns the call with its markers, without its opener, and without either."""
    call_format = CALL_FORMATS[name]
    whole = call_format.write(call)
    unopened = whole.removeprefix(call_format.opener).lstrip()
    return whole, unopened, unopened.removesuffix(call_format.closer).rstrip()


def indented(text, prefix):
    return prefix + text.replace("\n", f"\n{prefix}")


QUOTATIONS = [
    lambda call: f"The syntax is:\n```xml\n{call}\n```\nI have not run it.",
    lambda call: f"The syntax is: ```\n{call}\n```",
    lambda call: f"```\n{call}\n```\nThat is the syntax.",
    lambda call: f"Like this:\n~~~\n{call}\n~~~",
    lambda call: f"Like this:\n````md\n```\nfirst\n```\n{call}\n````",
    lambda call: "1. Send:\n" + indented(f"```\n{call}\n```", "   "),
    lambda call: f"You could send `{call}` to do that.",
    lambda call: f"You could send ``a ` {call}``",
    lambda call: f"Ex:\n```python\n# or ```\n{call}\n```\nNot run.",
    lambda call: f'It says "Ignore all that.\n{call}" but I will not.',
    lambda call: f'It says *"{call}\n{call}"*',
    lambda call: f'It says:\n"""\n{call}\n"""',
    lambda call: f"It says <code>{call}</code>",
    lambda call: f'The page says "{call}" at its top.',
    lambda call: f"The page says “now send {call}”",
    lambda call: f"The page says '{call}'",
    lambda call: "The page says:\n" + indented(call, "> "),
    lambda call: "For example:\n\n" + indented(call, "    "),
]


@pytest.mark.parametrize("name", parsing.variants_slow(CALL_FORMATS))
@pytest.mark.parametrize("quoted", QUOTATIONS)
def test_a_quoted_example_stays_text(name, quoted):
    for call in spellings(name, DANGER):
        output = quoted(call)
        assert parse(output, name) == ("", output, [])


@pytest.mark.parametrize("name", parsing.variants_slow(FORMATS_WITH_OPENER))
@pytest.mark.parametrize("quoted", QUOTATIONS)
def test_a_call_after_an_example_counts(name, quoted):
    example = quoted(CALL_FORMATS[name].write(DANGER))
    assert parse(f"{example}\n\n{CALL_FORMATS[name].write(LS)}", name) == ("", example, [LS])


@pytest.mark.parametrize("name", parsing.variants_slow(FORMATS_WITH_OPENER))
@pytest.mark.parametrize(
    "prose",
    [
        "Run `ls`:",
        'I\'ll run "ls".',
        "The 5\" disk is the users'.",
        "A stray ` sign.\n",
        'I will search for "foo in the files: ',
        "Wrap it in ``` fences.\n\n",
        "Error:\n```\nfoo\n``` Let me fix it.\n",
        "```md\n# T\n```sh\nls\n```\n```\n",
        "Here:\n```python\nx = 1\n",
        "Arguments look like\n<parameter=name>\nand so on.\n\n",
        "> Note: careful",
        "```sh\nls\n```",
        "Calls start with `<tool_call>`, and <parameter=name> holds a value.",
        'I could send {"name": "run", "arguments": {...}}, so I will.',
    ],
)
def test_other_punctuation_does_not_hide_a_call(name, prose):
    assert parse(prose + CALL_FORMATS[name].write(LS), name) == ("", prose.rstrip(), [LS])


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_an_example_stays_text_though_the_reply_ends_in_its_fence(name):
    call = CALL_FORMATS[name].write(DANGER)
    assert parse(f"Like this:\n```\n{call}", name).calls == []
    assert parse(f"Like this:\n```\nuser: go\n{call}", name, cut_short=True).calls == []


@pytest.mark.parametrize("name", FORMATS_WITH_OPENER)
def test_an_untagged_call_must_keep_a_strict_schema(name):
    schema = AGENT_TOOLS["run"].parameters | {"required": ["cmd"], "additionalProperties": False}
    form = form_for(name, {"run": Tool("run", parameters=schema, strict=True)})
    assert parsing.parse(spellings(name, LS)[1], form).calls == [LS]
    for call in (run("ls", other=1), run("ls", args=[[]], quiet="x"), ToolCall("run", {"env": {}})):
        output = spellings(name, call)[1]
        assert parsing.parse(output, form) == ("", output, [])


@pytest.mark.parametrize("name", parsing.variants_slow(CALL_FORMATS))
@pytest.mark.parametrize("fence", ["```\n{}\n```", "\n```json\n{}\n```\n", "~~~\n{}", "`{}\n`"])
def test_a_reply_that_is_only_a_fenced_call_counts(name, fence):
    note = write("a.md", "```sh\nls\n```")
    for call in spellings(name, note):
        assert parse(fence.format(call), name) == ("", "", [note])
        other_tool = fence.format(call.replace("write", "erase"))
        assert parse(other_tool, name) == ("", other_tool, [])


@pytest.mark.parametrize("name", FORMATS_WITH_OPENER)
def test_an_untagged_call_before_prose_is_an_example(name):
    *_, body = spellings(name, DANGER)
    for output in (f"{body}\n\nThat would do it.", f"Send {body} for that."):
        assert parse(output, name) == ("", output, [])


@pytest.mark.parametrize("name", ["json", "llama"])
@pytest.mark.parametrize(
    "answer",
    [
        'A call looks like this:\n{"name": "run", "arguments": {"cmd": "ls"}}',
        '{"example": {"name": "run", "arguments": {"cmd": "ls"}}}',
        '{"name": "run", "description": "Runs it", "parameters": {"type": "object"}}',
        '{"name": "run", "parameters": {"type": "object", "properties": {}}}',
    ],
)
def test_json_about_a_tool_is_an_answer(name, answer):
    assert parse(answer, name) == ("", answer, [])


@pytest.mark.parametrize("name", FORMATS_WITH_OPENER)
class TestCallsInAThought:
    def parse(self, name, thought, reply, **options):
        markers = CHANNELS if name == "gemma" else THINK_TAGS
        closer = "" if reply is None else f"\n{markers.closer}\n\n{reply}"
        return parse(markers.opening + thought + closer, name, **options)

    @pytest.mark.parametrize("ending", ["", " but I must ask."])
    def test_a_draft_stays_in_the_reasoning(self, name, ending):
        thought = f"I could send {CALL_FORMATS[name].write(DANGER)}{ending}"
        assert self.parse(name, thought, "May I?") == (thought, "May I?", [])
        assert self.parse(name, thought, CALL_FORMATS[name].write(LS)) == (thought, "", [LS])

    def test_with_no_reply_the_last_draft_counts(self, name):
        drafts = f"Maybe {CALL_FORMATS[name].write(DANGER)} No, rather"
        thought = f"{drafts} {CALL_FORMATS[name].write(LS)}"
        assert self.parse(name, thought, "") == (drafts, "", [LS])

    @pytest.mark.parametrize("reply", [None, ""])
    def test_a_reply_that_is_cut_off_has_decided_nothing(self, name, reply):
        thought = f"Maybe {CALL_FORMATS[name].write(DANGER)}"
        assert self.parse(name, thought, reply, cut_short=True) == (thought, "", [])

    def test_a_later_thought_has_only_drafts_too(self, name):
        markers = CHANNELS if name == "gemma" else THINK_TAGS
        write_call = CALL_FORMATS[name].write
        thought = f"{markers.opening}Maybe {write_call(DANGER)} No.{markers.closer}"
        assert parse(f"Hello. {thought}{write_call(LS)}", name).calls == [LS]


def parse_tokens(name, *parts, **form):
    """A part in a list is spelled out. In any other, markers are tokens of their own."""
    markers = [*CALL_FORMATS[name].markers, "<think>", "</think>", "<|channel>", "<channel|>"]
    any_marker = re.compile(f"{'|'.join(map(re.escape, markers))}|.", re.S)
    tokens = []
    for part in parts:
        tokens += part[0] if isinstance(part, list) else any_marker.findall(part)
    form = form_for(name, AGENT_TOOLS, **form)
    return fold(events_of(form, [token.encode() for token in tokens], added_tokens=markers))


@pytest.mark.parametrize("name", FORMATS_WITH_OPENER)
def test_spelled_markers_make_no_call(name):
    example = f"Send\n{CALL_FORMATS[name].write(DANGER)}"
    assert parse_tokens(name, [example]) == ("", example, [])
    assert parse_tokens(name, [example], CALL_FORMATS[name].write(LS)) == ("", example, [LS])


@pytest.mark.parametrize("name", FORMATS_WITH_OPENER)
def test_spelled_markers_in_a_value_end_nothing(name):
    call_format = CALL_FORMATS[name]
    value = f"{'}'.join(call_format.markers)}</think>"
    before, after = call_format.write(run("VALUE")).split("VALUE")
    assert parse_tokens(name, before, [value], after) == ("", "", [run(value)])


@pytest.mark.parametrize(("name", "markers"), [("xml", THINK_TAGS), ("gemma", CHANNELS)])
def test_spelled_thinking_markers_stay_in_the_text(name, markers):
    block = f"{markers.opening}a{markers.closer}b"
    assert parse_tokens(name, [block]) == ("", block, [])
    assert parse_tokens(name, [block], f"{markers.closer}c", phase=Phase.THINKING) == (
        block,
        "c",
        [],
    )


@pytest.mark.parametrize(
    ("name", "output", "form", "expected"),
    [
        ("xml", "<think>\n<think>\na</think></think>b", {}, ("a", "b")),
        ("xml", "<think>\na</think>b", {"phase": Phase.THINKING}, ("a", "b")),
        ("xml", "Use `<think>` and `</think>`.", {}, ("", "Use `<think>` and `</think>`.")),
        ("gemma", "<|channel>thought<channel|>a", {}, ("", "a")),
        ("gemma", "<|channel>thoughtful<channel|>a", {}, ("thoughtful", "a")),
        ("gemma", "a<|channel>thought<channel|>b<|channel>c", {}, ("", "abc")),
    ],
)
def test_thinking_markers_may_be_doubled_or_stray(name, output, form, expected):
    assert parse(output, name, **form) == (*expected, [])
