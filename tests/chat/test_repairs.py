"""A damaged call that has one reading is repaired, and one that has two stays text."""

import json
import random
import re

import pytest

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.tools import CALL_FORMATS
from lucebox.chat.tools.markup import MarkupReader
from support import parsing
from support.parsing import (
    AGENT_TOOLS,
    FORMATS_WITH_OPENER,
    STRING,
    TAGGED_FORMATS,
    events_of,
    fold,
    form_for,
    run,
    streamed,
    write,
)

Q = '<|"|>'
LS = run("ls")
PWD = run("pwd")
NOTE = write("a.txt", "hi")


def parse(output, name, tools=AGENT_TOOLS, **options):
    return parsing.parse(output, form_for(name, tools), **options)


def written(name, *calls):
    return CALL_FORMATS[name].write_all(calls)


def xml(body, name="run"):
    return f"<tool_call>\n<function={name}>\n{body}\n</function>\n</tool_call>"


def gemma(body):
    return f"<|tool_call>call:{body}<tool_call|>"


def tagged_json(arguments, name="run"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("name", FORMATS_WITH_OPENER)
@pytest.mark.parametrize("prose", ["", "I will look.\n\n", "I will look. "])
@pytest.mark.parametrize(
    "shape",
    [
        "{a}{closer}\n{b}{closer}",
        "{opener}{a}\n{opener}{b}",
        "{opener}{opener}{a}{closer}{closer}\n{opener}\n{opener}{b}{closer}\n{closer}",
        "{closer}{opener}{a}{opener}{opener}{b}{opener}",
        "{opener}{a}{closer}\n{b}",
    ],
)
def test_openers_and_closers_may_be_missing_doubled_or_stray(name, prose, shape):
    call_format = CALL_FORMATS[name]
    markers = {"opener": call_format.opener, "closer": call_format.closer}
    a, b = (
        call_format.write(call).removeprefix(call_format.opener).removesuffix(call_format.closer)
        for call in (LS, NOTE)
    )
    if not call_format.closer:  # Only its opener can then mark a call after prose.
        shape = "{opener}" + shape
    output = prose + shape.format(a=a, b=b, **markers)
    assert parse(output, name) == ("", prose.rstrip(), [LS, NOTE])


@pytest.mark.parametrize("name", CALL_FORMATS)
@pytest.mark.parametrize("separator", ["\n", "\n\n", "; ", ""])
def test_a_reply_of_untagged_calls_counts(name, separator):
    call_format = CALL_FORMATS[name]
    bodies = [
        call_format.write(call).removeprefix(call_format.opener).removesuffix(call_format.closer)
        for call in (LS, PWD)
    ]
    output = separator.join(bodies)
    is_one_line = name == "glm" and "\n" not in separator  # It could be one value.
    assert parse(output, name) == (("", output, []) if is_one_line else ("", "", [LS, PWD]))


@pytest.mark.parametrize(
    ("name", "output", "call"),
    [
        ("xml", xml("<parameter=cmd>\nls"), LS),
        ("xml", xml("<parameter=cmd>\na\n\nb"), run("a\n\nb")),
        ("xml", xml("<parameter=cmd>\necho <b>hi</b>"), run("echo <b>hi</b>")),
        ("xml", xml("<parameter=cmd>\nls</parameter>"), LS),
        ("xml", xml("<parameter=cmd>\n<parameter=cmd>\nls\n</parameter></parameter>"), LS),
        ("xml", xml("<function=run>\n<parameter=cmd>\nls\n</parameter>\n</function>"), LS),
        ("xml", xml("<parameter=path>\na.txt\n<parameter=text>\nhi", "write"), NOTE),
        ("xml", xml("<parameter=path>a.txt<parameter=text>hi</parameter>", "write"), NOTE),
        (
            "xml",
            xml(
                "<parameter=path>\na.txt\n</parameter>\n</function>\n<parameter=text>\nhi", "write"
            ),
            NOTE,
        ),
        ("xml", "<tool_call>\n<function=run>\n<parameter=cmd>\nls\n</tool_call>", LS),
        ("xml", "<tool_call>\n<function=run>\n<parameter=cmd>\nls\n</parameter>", LS),
        ("xml", xml("<parameter=cmd>\nls\n</parameter>") + "\n</function>\n</parameter>", LS),
        ("xml", xml('<parameter="cmd">\nls\n</parameter>', '"run"'), LS),
        ("laguna", "<tool_call>run\n<arg_key>cmd</arg_key>\n<arg_value>ls\n</tool_call>", LS),
        ("laguna", "<tool_call>run<arg_key>cmd</arg_key><arg_value>ls</tool_call>", LS),
        ("laguna", "<tool_call>run\n<arg_key>cmd</arg_key>\nls</arg_value>\n</tool_call>", LS),
        ("laguna", "<tool_call>run\n<arg_key>cmd\n<arg_value>ls</arg_value>\n</tool_call>", LS),
        ("laguna", "<tool_call>run\ncmd</arg_key>\n<arg_value>ls</arg_value></arg_value>", LS),
        ("laguna", written("laguna", NOTE).replace("</arg_value>", "", 1), NOTE),
        ("gemma", gemma(f"run{{cmd:a, b{Q}}}"), run("a, b")),
        ("gemma", gemma(f"run{{cmd:{Q}ls}}"), LS),
        ("gemma", gemma(f"run{{cmd:{Q}{Q}ls{Q}{Q}}}"), LS),
        ("gemma", gemma(f"call:run{{cmd:{Q}ls{Q}"), LS),
        ("gemma", gemma(f"write{{path:{Q}a.txt,text:{Q}hi{Q}}}"), NOTE),
        ("gemma", gemma(f"write{{path:{Q}a.txt{Q} text:{Q}hi{Q}}}"), NOTE),
        ("gemma", gemma(f"run{{quiet:true,cmd:ls{Q}}}"), run("ls", quiet=True)),
        ("gemma", gemma("run{cmd:'a: 1, b',args:['x, y']}"), run("a: 1, b", args=["x, y"])),
        ("gemma", f"<|tool_call>run{{cmd:{Q}ls{Q}}}<tool_call|>", LS),
        ("json", '<tool_call>{"name": "run", "arguments": {"cmd": "ls"}\n</tool_call>', LS),
        ("json", '<tool_call>{"name": "run", "arguments": {"cmd": "ls"</tool_call>', LS),
        ("json", '<tool_call>{{"name": "run", "arguments": {"cmd": "ls",}}}</tool_call>', LS),
        ("json", '<tool_call>{"name": "run", "cmd": "ls"}</tool_call>', LS),
        ("json", '{"arguments": {"cmd": "ls"}, "name": "run"}', LS),
        ("json", '{"type": "function", "function": {"name": "run", "arguments": {cmd: "ls"}}}', LS),
        ("json", tagged_json('{"cmd": "ls"}, "quiet": true'), run("ls", quiet=True)),
        ("llama", '{"type": "function", "name": "run", "parameters": {"cmd": "ls"}', LS),
        ("llama", '<function=run>{"cmd": "ls"}', LS),
        ("llama", '{"name": "run", "parameters": {"cmd": "ls"}, "note": "x"}', LS),
        ("json", written("json", LS).replace("{", "```json\n{", 1).replace("}}", "}}\n```"), LS),
        ("json", written("json", LS).replace("}}", "}} // it's safe: </function>"), LS),
        ("lfm", r"[run(cmd=r'a\n', args=['\x1B\033'])]", run(r"a\n", args=["\x1b\x1b"])),
        ("json", '<tool_call>{{"name": "run", "arguments": {{"cmd": "ls"}}}}</tool_call>', LS),
        ("gemma", gemma("run{{cmd:'ls'}}"), LS),
        ("laguna", written("laguna", LS).replace("run", "run</arg_value>"), LS),
        ("lfm", "<|tool_call_start|>[run(cmd='ls']<|tool_call_end|>", LS),
        ("lfm", "<|tool_call_start|>run(cmd='ls')<|tool_call_end|>", LS),
        ("lfm", "<|tool_call_start|>[run(cmd='ls'<|tool_call_end|>", LS),
        ("lfm", "<|tool_call_start|>[run(cmd='''a'b''')]<|tool_call_end|>", run("a'b")),
        ("granite", '<|tool_call|>[{"name": "run", "arguments": {"cmd": "ls"}]', LS),
        ("granite", '<|tool_call|>[{"name": "run", "arguments": {"cmd": "ls"}}', LS),
        ("granite", '<|tool_call|>{"name": "run", "arguments": {"cmd": "ls"}}', LS),
        ("granite", '<|tool_call|>[{"arguments": {"cmd": "ls",}, "name": "run"}}]', LS),
        ("granite", '<tool_call>[{"arguments": {"cmd": "ls"}, "name": "run"}]', LS),
        ("granite", tagged_json('{"cmd": "ls"}'), LS),
        ("mistral", '[TOOL_CALLS]run{"cmd": "ls"}', LS),
        ("mistral", '[TOOL_CALLS]run[ARGS][ARGS]{"cmd": "ls"', LS),
        ("mistral", '[TOOL_CALLS]run[CALL_ID]a1B2c3D4e[ARGS]{"cmd": "ls"}', LS),
        ("mistral", '[TOOL_CALLS] [{"name": "run", "arguments": {"cmd": "ls"}, "id": "a"}]', LS),
        ("mistral", "[TOOL_CALLS]run[ARGS]", ToolCall("run", {})),
        ("harmony", written("harmony", LS).removesuffix("}"), LS),
    ],
)
def test_one_reading_is_repaired(name, output, call):
    assert parse(output, name) == ("", "", [call])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("xml", xml("<parameter=cmd>\nls\n</param")),
        ("xml", xml("<parameter=cmd>\nls\n")),
        ("xml", xml("<parameter=cmd>\nls\n</cmd>")),
        ("xml", xml("<parameter=cmd>\nls\n<parameter>")),
        ("laguna", "<tool_call>run<arg_key>cmd</arg_key><arg_value>ls</arg_key></tool_call>"),
        ("gemma", gemma(f'run{{cmd:{Q}ls"}}')),
        ("gemma", gemma("run{cmd:echo a} b}")),
        ("json", tagged_json('{"cmd": "ls"}, "name": "write"')),
        ("lfm", '<|tool_call_start|>[run(cmd="l" "s")]<|tool_call_end|>'),
        ("xml", xml("<parameter=path>\na\n</parameter>\nhi\n</parameter>", "write")),
        ("xml", xml("<parameter=cmd>\nls\n</parameter>\n<parameter=cmd>\npwd\n</parameter>")),
        ("xml", "<tool_call>\n<function=run>\n<parameter=cmd>\nrm -r /tmp"),
        ("xml", "<tool_call>\n<function=write>\n<parameter=text>\n" + written("xml", LS)),
        ("xml", written("xml", write("a", "\n" + written("xml", LS))).replace("=write>", "")),
        ("laguna", "<tool_call>run\n<arg_key>cmd</arg_key>\n<arg_vls</arg_value>\n</tool_call>"),
        ("gemma", gemma(f"write{{path:{Q}a,mode:1}}")),
        ("gemma", gemma(f"write{{path:a, text: b{Q}}}")),
        ("gemma", gemma(f"run{{args:[{Q}a,{Q}b{Q}]}}")),
        ("json", tagged_json('{"cmd": "echo "a" b"}')),
        ("json", tagged_json('{"cmd": "ls", "cmd": "pwd"}')),
        ("json", tagged_json('{"cmd": "ls"}}, "quiet": true')),
        ("json", tagged_json('{"cmd": "ls", "env": {"A": "1", "quiet": true}')),
        ("json", tagged_json(f'{{"text": "a "b"\n{written("json", LS)}"}}', "write")),
        ("json", '<tool_call>{"name": "run", "input": {"cmd": "ls"}}</tool_call>'),
        ("json", '<tool_call>{"name": "run", "arguments": {"cmd": "rm -r /tmp'),
        ("llama", '{"name": "run", "parameters": {"cmd": "ls"}}, "quiet": true}}'),
        ("lfm", "<|tool_call_start|>[write(path='a, text='b')]<|tool_call_end|>"),
        ("lfm", "<|tool_call_start|>[run('ls')]<|tool_call_end|>"),
        ("granite", '<|tool_call|>[{"name": "run", "arguments": {"cmd": "ls"}}], "quiet": true}}]'),
        ("mistral", '[TOOL_CALLS]run[ARGS]{"cmd": "echo "}" and more"}'),
        ("mistral", '[TOOL_CALLS]run[ARGS]{"cmd": "rm -r /tmp'),
        ("harmony", written("harmony", LS) + ', "quiet": true}'),
    ],
)
def test_two_readings_stay_text(name, output):
    assert parse(output, name) == ("", output, [])


@pytest.mark.parametrize("name", TAGGED_FORMATS)
@pytest.mark.parametrize(
    "prose",
    [
        "A value ends with </parameter>\n</function> as you see.",
        "A call ends in `</arg_value></tool_call>`.",
        "It ends:\n```\n</arg_value>\n</parameter>\n</function>\n</tool_call>\n```",
    ],
)
def test_prose_about_closers_is_no_part_of_the_call_before_it(name, prose):
    assert parse(f"{written(name, LS)}\n{prose}", name) == ("", prose, [LS])


def test_a_value_that_is_nested_too_deeply_stays_a_string():
    deep = "[" * 900 + "]" * 900
    output = written("xml", run("ls", args=deep))
    assert fold(events_of(form_for("xml", AGENT_TOOLS), [output.encode()])).calls == [
        run("ls", args=deep)
    ]


@pytest.mark.parametrize("name", ["xml", "laguna", "json"])
def test_a_call_that_starts_again_is_read_from_there(name):
    whole = written(name, LS)
    false_start = whole[: whole.index("run") + len("run>")]
    assert parse(false_start + whole, name).calls == [LS]


@pytest.mark.parametrize("name", [name for name in CALL_FORMATS if name not in TAGGED_FORMATS])
@pytest.mark.parametrize(
    ("string", "meant"),
    [
        (r"grep \d+ \. a", r"grep \d+ \. a"),
        (r"dir C:\work\app\1\v2", r"dir C:\work\app\1\v2"),
        (r"C:\Users\new\temp", r"C:\Users\new\temp"),
        (r"cd C:\Program Files\nodejs && .\tools\xy", r"cd C:\Program Files\nodejs && .\tools\xy"),
        (r"src\app\new \\host\share\temp", r"src\app\new \\host\share\temp"),
        (r"cd C:\work now\nls", "cd C:\\work now\nls"),
        (r"if a:\n\tf(\d)\n", "if a:\n\tf(\\d)\n"),
        (r"C:\\work\app", r"C:\work\app"),
        (r"\bword\b\s", r"\bword\b\s"),
        (r"if a:\n\tsub(\"\d\", \"\\\")", 'if a:\n\tsub("\\d", "\\")'),
        (r"C:\\new \u00e9\ud83c\udf0a\b\f \/", "C:\\new é🌊\b\f /"),
    ],
)
def test_an_invalid_escape_is_kept_as_written(name, string, meant):
    output = re.sub(r"""(<\|"\|>|["'])ls\1""", lambda _: f'"{string}"', written(name, LS))
    assert parse(output, name).calls == [run(meant)]


@pytest.mark.parametrize("name", TAGGED_FORMATS)
@pytest.mark.parametrize(
    ("other_type", "text", "value"),
    [
        ("array", '["a", "b"]', ["a", "b"]),
        ("array", r'["\d"]', ["\\d"]),
        ("object", '{"id": 1}', {"id": 1}),
        ("array", '{"id": 1}', '{"id": 1}'),
        ("array", "[draft] A title", "[draft] A title"),
        ("null", '["a", "b"]', '["a", "b"]'),
        ("integer", "7", "7"),
    ],
)
def test_a_union_with_string_takes_a_list_or_an_object(name, other_type, text, value):
    for union in ({"type": ["string", other_type]}, {"anyOf": [{"type": other_type}, STRING]}):
        tools = {"q": Tool("q", parameters={"properties": {"x": union}})}
        output = written(name, ToolCall("q", {"x": text}))
        assert parse(output, name, tools).calls == [ToolCall("q", {"x": value})]


@pytest.mark.parametrize("name", ["json", "xml"])
@pytest.mark.parametrize("value", [[1.5], ["1.5"]])
def test_a_list_keeps_its_types_in_a_union_of_arrays(name, value):
    arrays = [{"type": "array", "items": {"type": item}} for item in ("string", "number")]
    tools = {"q": Tool("q", parameters={"properties": {"x": {"anyOf": arrays}}})}
    call = ToolCall("q", {"x": value})
    assert parse(written(name, call), name, tools).calls == [call]


STRINGS = ["ls", "Hello, world", "line 1\nline 2", "<div>hi</div>", "", "it's", 'say "hi"', "12"]
STRINGS += ["C:\\work", "a: 1, b: 2", "f(x) { return [1]; }", "```py\nx\n```", " pad ", "a > b"]
MENTIONS = ["use </parameter> here", "ends in </parameter>", "<parameter=x> opens", "<arg_key>"]
MENTIONS += ['<function name="f">\n<parameter name="a">\n1\n</parameter>\n</function>']
MENTIONS += [
    "Ends:\n</function>\n</tool_call>\nand <parameter=k> opens",
    "<parameter>\n</parameter>",
]
MENTIONS += [
    "<parameter=x>\n1\n</parameter>\ny",
    "x\n<parameter=other>\ny",
    "Use <arg_key>path</arg_key> tags.",
]
MENTIONS += ["</tool_call>", "<tool_call>", "a</arg_value>b"]
MENTIONS += ["<tool_call|>", "<|tool_call_end|>", "<function=run>", "a\n</function>\n</tool_call>"]
MENTIONS += ["a\n</parameter>\n</function>\n</tool_call>\nb", "<parameter>\n</parameter>\n</a>"]
MARKER = re.compile(
    r"""\[[A-Z_]+]|<\|(start|channel|constrain|message)\|>|"""
    r"""<\|"\|>|</?\|?(tool_call|function|parameter|arg_)[\w=|]*>|call:|[][{}()"']"""
)


def random_calls(rng, strings):
    optional = {"quiet": True, "env": {"A": "1", "B": "x"}, "args": ["-l", "b c"]}
    chosen = {key: value for key, value in optional.items() if rng.random() < 0.3}
    calls = [write(rng.choice(strings), rng.choice(strings)), run(rng.choice(strings), **chosen)]
    return rng.sample(calls, rng.choice([1, 2]))


def read(output, form, *, is_thorough):
    return parsing.parse(output, form) if is_thorough else fold(events_of(form, [output.encode()]))


def damaged(name, calls, rng):
    """Drops, doubles or cuts one marker. Brackets and quotes count, unless they are a value's."""
    text = written(name, *calls)
    values = [value for call in calls for value in call.arguments.values()]
    if name not in TAGGED_FORMATS:
        values = [value for value in values if isinstance(value, str)]
    spellings = set()
    for value in values:
        dumped = json.dumps(value)
        spellings |= (
            {value, dumped[1:-1], repr(value)[1:-1]} if isinstance(value, str) else {dumped}
        )
    masked = text
    for spelling in sorted(spellings, key=len, reverse=True):
        masked = masked.replace(spelling, "#" * len(spelling))
    start, end = rng.choice(list(MARKER.finditer(masked))).span()
    marker = text[start:end]
    cut = rng.randrange(len(marker))
    return text[:start] + rng.choice(["", marker * 2, marker[:cut], marker[cut:]]) + text[end:]


@pytest.mark.parametrize("name", parsing.variants_slow(CALL_FORMATS))
def test_a_damaged_marker_gives_the_intended_call_or_text(name):
    rng = random.Random(name)
    form = form_for(name, AGENT_TOOLS)
    repaired = 0
    for round_number in range(400):
        calls = random_calls(rng, [*STRINGS, "x = 1\n"])
        output = rng.choice(["", "I will look.\n\n"]) + damaged(name, calls, rng)
        output += rng.choice(["", "\nDone."])
        got = read(output, form, is_thorough=round_number % 40 == 0)
        assert all(call in calls for call in got.calls), output
        assert got.calls == calls or len(got.text) > len("I will look.\n\n\nDone."), output
        repaired += got.calls == calls
    assert repaired > 30


@pytest.mark.parametrize("name", parsing.variants_slow(CALL_FORMATS))
def test_a_value_that_mentions_markers_stays_whole(name):
    rng = random.Random(name)
    example = f"Write:\n{written(name, ToolCall('run', {'quiet': True}))}"
    form = form_for(name, AGENT_TOOLS)
    for round_number in range(100):
        calls = random_calls(rng, [*MENTIONS, example, example + "\nand wait."])
        output = written(name, *calls)
        assert read(output, form, is_thorough=round_number % 10 == 0) == ("", "", calls)


@pytest.mark.parametrize("name", parsing.variants_slow(CALL_FORMATS))
def test_a_long_call_is_read_a_bounded_number_of_times(name, monkeypatch):
    lengths = []

    def counting_read(reader, real=MarkupReader.read):
        lengths.append(len(reader._cursor.text))
        return real(reader)

    monkeypatch.setattr(MarkupReader, "read", counting_read)
    call = write("a.py", "print('hello')\n" * 1000)
    data = written(name, call).encode()
    tokens = [data[start : start + 4] for start in range(0, len(data), 4)]
    form = form_for(name, AGENT_TOOLS)
    for each, readings in ((form, 12), (streamed(form), 140)):
        lengths.clear()
        assert fold(events_of(each, tokens)).calls == [call]
        assert sum(lengths) < readings * len(data)
