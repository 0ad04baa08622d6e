"""The call format comes from the template's own calls, and a template that has none is reported."""

import os

import pytest

from lucebox.chat.conversation import Message, Tool, ToolCall
from lucebox.chat.output_form import OutputForm
from lucebox.chat.thinking import Phase
from lucebox.server.introspection.banner import banner
from support import parsing, prompts, serving, vendors

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>{% endfor %}"
)
TOOL_LIST = "{{ tools | default([]) | tojson }}"
NO_FORMAT = "no call format matches this chat template"


def writing(call):
    """Returns a template that writes each call `f` in this way."""
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return TOOL_LIST + TURNS.replace("CALLS", calls)


def asking_for(instruction):
    """Returns a template that writes no calls, and gives an instruction with its tools."""
    return TOOL_LIST + "{% raw %}" + instruction + "{% endraw %}" + TURNS.replace("CALLS", "")


def outcome(prompter, capsys):
    """Returns the format if it can read the calls. A warning must have come if it cannot."""
    builder = prompter.builder
    assert (NO_FORMAT in capsys.readouterr().err) == (not builder.tool_calls_readable)
    return builder.tool_format if builder.tool_calls_readable else None


@pytest.mark.parametrize("name", vendors.ALL)
def test_each_vendors_format_is_found_or_reported(name):
    _, expected = vendors.ALL[name]
    builder = prompts.of_vendor(name).builder
    assert (builder.tool_format, builder.tool_calls_readable) == (
        expected or "json",
        bool(expected),
    )


@pytest.mark.parametrize("name", vendors.VENDORS)
def test_each_vendors_template_writes_calls_that_are_read_back(name):
    prompter = prompts.of_vendor(name)
    builder = prompter.builder
    tool = Tool(**vendors.TIDE)
    call = ToolCall("tide", {"port": 'Brest <b>é</b> "west"\nquay', "days": 2})
    question = Message("user", "QUESTION")
    history = [question, Message("assistant", calls=(call,)), Message("tool", "RESULT")]
    tokens = prompter.tokens(history, [tool])
    pieces = list(map(prompter.tokenizer.token_bytes, tokens))

    # The reply starts where the prompt that asked for it ended, and stops at an end token.
    asked = prompter.tokens([question], [tool])
    start = len(os.path.commonprefix([asked.tolist(), tokens.tolist()]))  # noqa: RUF071
    ends = {
        *prompter.tokenizer.stop_tokens,
        prompter.tokenizer.added_tokens.get("<|tool_response>"),
    }
    end = next(index for index in range(start, len(tokens)) if tokens[index] in ends)
    prompt = b"".join(pieces[:start]).decode()
    phase = builder.markers.phase_after(prompt) if builder.markers else Phase.REPLY
    form = OutputForm(
        (), builder.markers, phase, call_format=builder.call_format, tools={"tide": tool}
    )
    _, text, calls = parsing.parse(b"".join(pieces[start:end]), form)
    assert (text, calls) == ("", [call])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (writing("<tool_call>{{ f | tojson }}</tool_call>{# <arg_key> <parameter= #}"), "json"),
        (writing("{{ '<tool' ~ '_call>' }}{{ f | tojson(indent=2) }}</tool_call>"), "json"),
        (writing("<function={{ f.name }}>{{ f.arguments | tojson }}</function>"), "llama"),
        (
            writing("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
            "mistral",
        ),
        (writing('[TOOL_CALLS][{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}]'), "mistral-list"),
        (writing("<tool_calls>{{ f | tojson }}</tool_calls>"), None),
        (writing("<|function_call|>{{ f | tojson }}"), None),
        (writing("<all><tool_call>{{ f | tojson }}</tool_call></all>"), None),
        (writing("<tool_call>{{ f.name }} {{ f.arguments | tojson }}</tool_call>"), None),
        (writing("```json\n{{ f | tojson }}\n```{# <tool_call> #}"), None),
        (asking_for('<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>'), "json"),
        (asking_for("<tool_call><function=f><parameter=p>"), "xml"),
        (asking_for('Respond with {"name": function name, "parameters": dictionary}'), "llama"),
        (asking_for("Respond with <|tool_call|> and a JSON list"), "granite"),
        (asking_for(""), None),
        (TURNS.replace("CALLS", ""), "json"),
    ],
)
def test_only_what_a_template_renders_counts(source, expected, tiny_model, tmp_path, capsys):
    assert outcome(prompts.of_source(source, tiny_model, tmp_path), capsys) == expected


def test_a_similar_format_stays_in_use_though_it_is_reported(tiny_model, tmp_path, capsys):
    source = writing(
        "<seed:tool_call><function={{ f.name }}>{% for key, value in f.arguments.items() %}"
        "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></seed:tool_call>"
    )
    prompter = prompts.of_source(source, tiny_model, tmp_path)
    assert (prompter.builder.tool_format, outcome(prompter, capsys)) == ("xml", None)


@pytest.mark.parametrize(
    ("name", "tool_format", "warning"),
    [
        ("qwen3.5", "xml", ""),
        ("qwen3.5", "gemma", "leave the setting out, or use xml"),
        ("qwen3", "laguna", "leave the setting out, or use json"),
        ("lfm2", "json", "leave the setting out, or use lfm"),
        ("r1-distill-qwen", "xml", NO_FORMAT),
    ],
)
def test_a_named_format_is_used_and_checked(name, tool_format, warning, tmp_path, capsys):
    builder = prompts.Prompter(vendors.write_model(tmp_path, name), tool_format=tool_format).builder
    printed = capsys.readouterr().err
    assert (builder.tool_format, builder.tool_calls_readable) == (tool_format, not warning)
    assert warning in printed if warning else not printed


@pytest.mark.parametrize("tool_format", ["auto", "xml"])
def test_a_model_that_lucebox_tells_the_format_draws_no_warning(smollm2, tool_format, capsys):
    assert prompts.Prompter(smollm2, tool_format=tool_format).builder.tool_calls_readable
    assert not capsys.readouterr().err


def test_props_and_the_banner_say_whether_calls_can_be_read(server, tmp_path):
    assert server.get("/props")["model"]["tool_calls_readable"] is True
    assert "do not match" not in banner(server.chat_engine, server.url)
    with serving.scripted(vendors.write_model(tmp_path, "r1-distill-qwen")) as foreign:
        model = foreign.get("/props")["model"]
        assert (model["tool_format"], model["tool_calls_readable"]) == ("json", False)
        assert "do not match the template" in banner(foreign.chat_engine, foreign.url)
        foreign.model.says('<tool_call>{"name": "tide", "arguments": {"port": "a"}}</tool_call>')
        assert foreign.chat(tools=vendors.TOOLS)["choices"][0]["finish_reason"] == "tool_calls"
