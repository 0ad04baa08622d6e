"""A model's output is parsed into reasoning, text and calls, in every call format."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.parser import OutputParser
from lucebox.chat.thinking import CHANNELS, THINK_TAGS, Phase
from lucebox.chat.tools import CALL_FORMATS, call_format_named
from support import parsing
from support.parsing import FORMATS_WITH_OPENER, events_of, fold, form_for

PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "deep": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
}
STOP = {"type": "object", "properties": {"name": {"type": "string"}, "lat": {"type": "number"}}}
TOOLS = {"tide": Tool("tide", parameters={"properties": PROPERTIES, "$defs": {"stop": STOP}})}
BREST = ToolCall("tide", {"port": "Brest", "days": 2})
CALL_TEXT = {
    "json": (
        '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest", "days": 2}}\n</tool_call>'
    ),
    "xml": "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",  # noqa: E501
    "gemma": '<|tool_call>call:tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>',
    "llama": '{"name": "tide", "parameters": {"port": "Brest", "days": 2}}',
    "lfm": "<|tool_call_start|>[tide(port='Brest', days=2)]<|tool_call_end|>",
    "laguna": "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",  # noqa: E501
    "glm": "<tool_call>tide<arg_key>port</arg_key><arg_value>Brest</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",  # noqa: E501
    "granite": '<|tool_call|>[{"name": "tide", "arguments": {"port": "Brest", "days": 2}}]',
    "mistral": '[TOOL_CALLS]tide[ARGS]{"port": "Brest", "days": 2}',
    "mistral-list": '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Brest", "days": 2}}]',
    "harmony": (
        "<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>"
        '{"port": "Brest", "days": 2}'
    ),
}

AWKWARD_STRINGS = ["2", "true", "null", " a\n\n", "\n", "", "it's", 'a "b" \\n \\']
AWKWARD_STRINGS += ["</tool_call>", "</think>", "{x: [1]},", "é🌊"]
STOPS = st.fixed_dictionaries({"name": st.just("1"), "lat": st.floats(-90, 90)})
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "port": st.sampled_from(AWKWARD_STRINGS) | st.text(max_size=5),
        "days": st.integers(),
        "deep": st.booleans(),
        "note": st.none() | st.just("7"),
        "stops": st.lists(STOPS, max_size=2),
    },
)


def parse(output, name=None, *, cut_short=False, **form):
    return parsing.parse(output, form_for(name, TOOLS, **form), cut_short=cut_short)


@pytest.mark.parametrize(
    ("output", "form", "expected"),
    [
        ("\n<think>\nhm é\n</think>\n\n  Yes\n", {}, ("hm é", "  Yes\n")),
        ("hm</think>Yes", {"phase": Phase.THINKING}, ("hm", "Yes")),
        ("<think>never closed </thi", {}, ("never closed </thi", "")),
        (" \nNo block <thin", {}, ("", " \nNo block <thin")),
        ("<think>a</think>b</think>c", {}, ("a", "bc")),
        ("\nYes", {"follows_thinking": True}, ("", "Yes")),
        ("<|channel>thought\nhm\n<channel|>Yes", {"markers": CHANNELS}, ("hm", "Yes")),
        ("<|channel><channel|>Yes", {"markers": CHANNELS}, ("", "Yes")),
        ("<think>END</think>a ENEND b", {"stop": ("END", "b")}, ("END", "a EN")),
        ("a<think>b", {"markers": None, "phase": Phase.REPLY}, ("", "a<think>b")),
        (b"\xf0\x9f\x8c\x8a \xff \xe2\x82", {}, ("", "🌊 \ufffd \ufffd")),
    ],
)
def test_reasoning_stops_and_utf8(output, form, expected):
    assert parse(output, **form) == (*expected, [])


@pytest.mark.parametrize("name", CALL_TEXT)
class TestEveryCallFormat:
    def test_the_documented_form(self, name):
        assert parse(CALL_TEXT[name], name) == ("", "", [BREST])
        assert call_format_named(name).write(BREST) == CALL_TEXT[name]

    def test_a_complete_call_survives_junk_and_a_length_stop(self, name):
        body = CALL_TEXT[name].removesuffix(call_format_named(name).closer)
        closer = CALL_TEXT[name][len(body) :]
        gap = "\n" if name == "glm" else " "  # On the same line, junk could be more of the value.
        assert parse(f"{body}{gap}}} junk{closer}", name).calls == [BREST]
        assert parse(body, name).calls == [BREST]
        assert parse(CALL_TEXT[name] + "\n", name, cut_short=True) == ("", "", [BREST])

    def test_without_tools_it_is_text(self, name):
        assert parse(CALL_TEXT[name]) == ("", CALL_TEXT[name], [])


@pytest.mark.parametrize("name", parsing.variants_slow(CALL_FORMATS))
class TestGeneratedOutput:
    @settings(max_examples=40)
    @given(ARGUMENTS)
    def test_arguments_round_trip_exactly(self, name, arguments):
        call = ToolCall("tide", arguments)
        assert parse(call_format_named(name).write(call), name) == ("", "", [call])

    @settings(max_examples=120)
    @given(st.data())
    def test_any_output_gives_the_same_events_however_it_is_cut(self, name, data):
        call_format = call_format_named(name)
        call = CALL_TEXT[name]
        pieces = [*call_format.markers, call, call[:25], call[25:]]
        pieces += ["<think>", "</think>", "<|channel>", "<channel|>"]
        pieces += ["\n", " ", "é", "<", "{", "word", "thought\n"]
        output = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=6)))
        reasoning, text, _ = parse(output, name, cut_short=data.draw(st.booleans()))
        assert len(reasoning) + len(text) <= len(output)


@pytest.mark.parametrize("name", FORMATS_WITH_OPENER)
class TestCallFormatsWithAnOpener:
    def test_text_around_several_calls(self, name):
        other = ToolCall("tide", {"port": "Cork"})
        output = f"Looking.\n\n{CALL_TEXT[name]}\n{call_format_named(name).write(other)}\n"
        assert parse(output, name) == ("", "Looking.", [BREST, other])

    def test_a_call_in_thinking_counts_unless_the_reply_has_its_own(self, name):
        markers = CHANNELS if name == "gemma" else THINK_TAGS
        thought = f"{markers.opening}hm {CALL_TEXT[name]}"
        assert parse(thought, name) == parse(thought + markers.closer, name) == ("hm", "", [BREST])
        final = ToolCall("tide", {"days": 3})
        output = thought + markers.closer + call_format_named(name).write(final)
        assert parse(output, name).calls == [final]

    def test_a_truncated_call_is_dropped(self, name):
        cut = CALL_TEXT[name].index("Brest") + 2
        assert parse("Now: " + CALL_TEXT[name][:cut], name, cut_short=True) == ("", "Now:", [])

    def test_prose_about_the_marker_is_kept(self, name):
        prose = f"Write {call_format_named(name).opener} then a call."
        assert parse(prose, name) == ("", prose, [])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("xml", "<tool_call>\n" + CALL_TEXT["xml"]),
        ("xml", CALL_TEXT["xml"].replace("</tool_call>", "<tool_call>")),
        ("xml", CALL_TEXT["xml"].replace("\n", "")),
        ("json", CALL_TEXT["json"].removeprefix("<tool_call>")),
        ("json", CALL_TEXT["json"].replace('"', "'")),
        ("json", CALL_TEXT["json"].replace("2", '"2"')),
        ("json", CALL_TEXT["json"].replace("2", "2.0")),
        (
            "json",
            r'<tool_call>[{"name": "tide", "arguments": "{\"port\": \"Brest\", \"days\": 2}"}]',
        ),
        ("llama", "<|python_tag|>" + CALL_TEXT["llama"]),
        ("llama", '<function=tide>{"port": "Brest", "days": 2}</function>'),
        ("gemma", '<|tool_call>call:tide{ "days": 2, port: "Brest" }<tool_call|>'),
        ("lfm", '<|tool_call_start|>[tide(port="Brest", days=2,)]<|tool_call_end|>'),
    ],
)
def test_common_deviations_from_the_format_still_parse(name, output):
    assert parse(output, name) == ("", "", [BREST])


def test_a_broken_call_loses_nothing():
    broken_then_whole = "<tool_call>{oops}</tool_call>\n" + CALL_TEXT["json"]
    assert parse(broken_then_whole, "json") == ("", "<tool_call>{oops}</tool_call>", [BREST])
    not_json = '<tool_call>{"name": "tide", "arguments": {"days": NaN}}'
    assert parse(not_json, "json").text.endswith("NaN}}")


def test_half_a_surrogate_pair_in_a_name_can_still_be_sent():
    assert parse(r'<tool_call>{"name": "t\ud800"}', "json").calls == [ToolCall("t\ufffd", {})]


def test_values_may_hold_their_own_delimiters():
    for name, port in [
        ("xml", "a\n</parameter>\nb"),
        ("laguna", "a</arg_value>b"),
        ("lfm", "a, b)]"),
    ]:
        call = ToolCall("tide", {"port": port, "days": 1})
        assert parse(call_format_named(name).write(call), name).calls == [call]
    unescaped = "<|tool_call_start|>[tide(port='L'Orient\nbay')]<|tool_call_end|>"
    assert parse(unescaped, "lfm").calls == [ToolCall("tide", {"port": "L'Orient\nbay"})]


@pytest.mark.parametrize("name", ["llama", "json"])
def test_json_that_is_not_a_call_is_an_answer(name):
    for answer in ('{"name": "Ada", "arguments": {}}', '{"name": "tide"}', "Hello {x}", '{"na'):
        assert parse(answer, name) == ("", answer, [])


def test_duplicates_always_go_and_bursts_only_if_asked():
    same = ToolCall("tide", {"days": 2, "port": "Brest"})
    later = ToolCall("tide", {"days": 3})
    other = ToolCall("wind", {})
    output = "".join(map(call_format_named("json").write, [BREST, later, same, other]))
    assert parse(output, "json").calls == [BREST, later, other]
    events = events_of(form_for("json", TOOLS), [output.encode()], collapse_bursts=True)
    assert fold(events).calls == [later, other]


def test_every_call_format_is_covered_here():
    assert set(CALL_TEXT) == set(CALL_FORMATS)


@pytest.mark.parametrize("name", FORMATS_WITH_OPENER)
def test_a_single_call_ends_the_reply_and_what_went_past_it_is_noted(name):
    for output in (CALL_TEXT[name], CALL_TEXT[name] * 2):
        parser = OutputParser(form_for(name, TOOLS), single_call=True)
        read = b""
        for byte in output.encode():
            if not parser.has_ended:
                parser.feed(bytes([byte]))
                read += bytes([byte])
        assert fold(parser.flush(cut_short=False)) == ("", "", [BREST])
        assert len(read) <= len(CALL_TEXT[name] + call_format_named(name).opener)
        assert parser.shows_all == (read.decode() == CALL_TEXT[name])
