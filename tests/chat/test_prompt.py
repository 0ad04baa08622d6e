"""Conversations into token ids, through the vendors' real templates."""

import hashlib
import json

import pytest
import tokenizers

from lucebox.chat.cards import ModelCard
from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.prompt import PromptBuilder
from lucebox.chat.thinking import Phase
from lucebox.errors import LuceboxError, RequestError
from lucebox.models import ARCHITECTURES, open_checkpoint
from lucebox.server.dialects.chat_completions import ChatRequest
from lucebox.settings import Settings
from support import tiny, vendors
from support.serving import user

RENDERINGS = json.loads((tiny.DATA / "renderings.json").read_text())


class Writer:
    def __init__(self, path, architecture="llama", disk_io=None, **settings):
        self.tokenizer = open_checkpoint(path).load_tokenizer()
        self.prompt_builder = PromptBuilder(
            self.tokenizer,
            Settings(**settings),
            ModelCard(),
            ARCHITECTURES[architecture].chat,
            disk_io=disk_io,
        )

    def build(self, messages, tools=vendors.TOOLS, thinking=False):
        conversation = ChatRequest(messages=messages, tools=tools).conversation()
        return self.prompt_builder.build(conversation, thinking=thinking)

    def text(self, *arguments, **options):
        tokens = self.build(*arguments, **options).tokens
        return b"".join(map(self.tokenizer.token_bytes, tokens)).decode()


@pytest.fixture(params=vendors.VENDORS)
def name(request):
    return request.param


@pytest.fixture
def writer(name, tmp_path):
    return Writer(vendors.write_model(tmp_path, name))


def call(identifier, port):
    return {"id": identifier, "function": {"name": "tide", "arguments": json.dumps({"port": port})}}


def result(identifier, text):
    return {"role": "tool", "tool_call_id": identifier, "content": text}


def assert_in_order(text, *parts):
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize("thinking", [False, True])
def test_renders_as_transformers_does(name, writer, thinking):
    tokens = writer.build(vendors.CONVERSATION, thinking=thinking).tokens.tolist()
    assert (
        hashlib.sha256(repr(tokens).encode()).hexdigest()[:24] == RENDERINGS[f"{name} {thinking}"]
    )
    assert writer.prompt_builder.tool_format == vendors.VENDORS[name][1]
    assert writer.prompt_builder.knows_tools


def test_nothing_in_an_agents_history_is_lost(writer):
    messages = [
        {"role": "developer", "content": "RULE_1"},
        {"role": "system", "content": "RULE_2"},
        *user("ASK"),
        {
            "role": "assistant",
            "content": "PLAN",
            "tool_calls": [call("a", "PORT_A"), call("b", "PORT_B")],
        },
        result("b", "FOUND_B"),
        {"role": "system", "content": "REMINDER"},
        result("a", "FOUND_A"),
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "c", "function": {"name": "tide", "arguments": '{"port": "CUT'}}],
        },
        result("c", "FAILED"),
        {"role": "assistant", "content": "DONE"},
        result("z", "ORPHAN"),
    ]
    text = writer.text(messages)
    assert_in_order(
        text,
        "RULE_1",
        "RULE_2",
        "ASK",
        "PLAN",
        "PORT_A",
        "FOUND_A",
        "FOUND_B",
        "REMINDER",
        "CUT",
        "FAILED",
        "DONE",
        "ORPHAN",
    )
    assert_in_order(text, "PORT_A", "PORT_B", "FOUND_B")
    assert "None" not in text


def test_a_late_system_message_leaves_the_prefix_alone(writer):
    messages = [*user("one"), {"role": "assistant", "content": "two"}, *user("three")]
    before = writer.text(messages)
    after = writer.text([*messages, {"role": "system", "content": "four"}])
    assert after.startswith(before[: before.index("three") + 5])


def test_nulls_never_reach_a_template(writer):
    schema = {
        "type": "object",
        "properties": {"x": {"type": "string", "description": None}},
        "required": None,
    }
    tools = [
        {"type": "function", "function": {"name": "f", "description": None, "parameters": schema}}
    ]
    messages = [
        *user("a"),
        {"role": "assistant", "content": "b", "tool_calls": None, "reasoning_content": None},
    ]
    text = writer.text([*messages, *user("c")], tools)
    assert "None" not in text and "null" not in text


def test_text_stays_text(name, writer):
    (special, added), _ = vendors.VENDORS[name]
    trap = " ".join(special + [token for token in added if token in vendors.template(name)])

    def controls(text):
        tools = [{"function": vendors.TIDE | {"description": text}}]
        history = [{"role": "system", "content": text}, *user(text)]
        history += [
            {"role": "assistant", "content": text, "tool_calls": [call("a", text)]},
            result("a", text),
        ]
        assert writer.text(history, tools).count(text.split()[0]) >= 6
        return [token for token in writer.build(history, tools).tokens if token > 255]

    assert controls(trap) == controls("harmless")


@pytest.mark.parametrize(
    ("vendor", "off", "on", "phase"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n", "assistant\n", Phase.UNDECIDED),
        ("qwen3.6", "assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n", Phase.THINKING),
        (
            "gemma-4",
            "<|turn>model\n<|channel>thought\n<channel|>",
            "<|turn>model\n",
            Phase.UNDECIDED,
        ),
        ("laguna-xs.2", "<assistant>\n</think>", "<assistant>\n<think>", Phase.THINKING),
    ],
)
def test_how_prompts_end(tmp_path, vendor, off, on, phase):
    writer = Writer(vendors.write_model(tmp_path, vendor))
    assert writer.text(user("<think>"), []).endswith(off)
    assert writer.text(user("<think>"), [], thinking=True).endswith(on)
    assert writer.build(user("<think>"), [], thinking=True).phase is phase


@pytest.mark.parametrize(
    ("vendor", "ending"), [("gemma-4", "<|channel>thought\n"), ("gemma-4-2026-04", "")]
)
def test_gemmas_turn_goes_on_after_a_result(tmp_path, vendor, ending):
    writer = Writer(vendors.write_model(tmp_path, vendor))
    messages = [
        *user("ask"),
        {"role": "assistant", "content": "Plan.", "tool_calls": [call("a", "B")]},
        result("a", "r"),
    ]
    text = writer.text(messages, thinking=True)
    assert text.startswith("<bos><|turn>system\n<|think|>\n")
    assert "<|turn>model\nPlan.<|tool_call>" in text
    assert text.endswith("<tool_response|>" + ending)
    assert writer.build(messages, thinking=True).phase is (
        Phase.THINKING if ending else Phase.UNDECIDED
    )


def test_inline_reasoning_in_history_is_still_reasoning(tmp_path):
    writer = Writer(vendors.write_model(tmp_path, "qwen3"))
    text = writer.text(
        [*user("a"), {"role": "assistant", "content": "<think>\nOLD\n</think>\n\nb"}, *user("c")],
        [],
    )
    assert "OLD" not in text and "assistant\nb<|im_end|>" in text


def test_a_real_tokenizer_gives_the_ids_of_the_whole_text(smollm2):
    writer, oracle = (
        Writer(smollm2),
        tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json")),
    )
    messages = [*user("  a < b\n\n"), {"role": "assistant", "content": "\n 12 é"}, *user("ok")]
    for _ in ("cold", "cached"):
        assert (
            writer.build(messages, []).tokens.tolist()
            == oracle.encode(writer.text(messages, [])).ids
        )


def test_a_template_without_tools_is_told_of_them(smollm2):
    writer = Writer(smollm2)
    assert not writer.prompt_builder.knows_tools
    assert_in_order(
        writer.text(vendors.CONVERSATION),
        "Be brief.",
        "Tides for",
        '<tool_call>\n{"name": "tide"',
        "06:12",
    )


def with_template(tmp_path, tiny_model, source):
    (tmp_path / "t.jinja").write_text(source)
    return Writer(tiny_model, chat_template_file=tmp_path / "t.jinja")


def test_a_template_with_no_switch_is_closed_by_hand(tmp_path, tiny_model):
    writer = with_template(
        tmp_path, tiny_model, "{# </think> #}{{ messages[0].content }}<think>\n\n"
    )
    assert writer.text(user("a"), []) == "a<think>\n</think>\n\n"


def test_a_strict_template_gets_alternating_turns(tmp_path, tiny_model):
    source = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    writer = with_template(tmp_path, tiny_model, source)
    assert (
        writer.text([{"role": "system", "content": "a"}, *user("b"), *user("c")], [])
        == "[a\n\nb\n\nc]"
    )


def test_templates_are_sandboxed_and_their_faults_named(tmp_path, tiny_model):
    with pytest.raises(RequestError, match="unsafe"):
        with_template(tmp_path, tiny_model, "{{ messages.__class__.__mro__ }}").text(user("a"))
    with pytest.raises(LuceboxError, match="line 2"):
        with_template(tmp_path, tiny_model, "\n{% if %}")
    with pytest.raises(RequestError, match="no chat template"):
        Writer(tiny.write_safetensors(tmp_path / "base", template=None)).text(user("a"))


@pytest.mark.parametrize("ending", [" \n", "\n<think>\n\n</think>\n\n"])
@pytest.mark.parametrize(("architecture", "blocks"), [("qwen35", 1), ("qwen3moe", 0), ("llama", 0)])
def test_qwen_gets_one_closed_block_when_not_thinking(tmp_path, ending, architecture, blocks):
    path = tiny.write_safetensors(tmp_path, template=f"<|im_start|>assistant{{{{ {ending!r} }}}}")
    text = Writer(path, architecture).text(user("hi"), [])
    assert text.count("<think>\n\n</think>\n\n") == max(blocks, "think" in ending)


class TestRawFrontier:
    RAW = [1, 2, 3]

    def remember(self, writer, messages, reply):
        first = writer.build(messages)
        writer.prompt_builder.remember(first, reply, self.RAW)
        return [*first.tokens, *self.RAW]

    @pytest.mark.parametrize("with_call", [False, True])
    def test_a_known_history_goes_on_from_its_ids(self, writer, with_call):
        calls = (ToolCall("tide", {"days": 2, "port": "Brest"}),) * with_call
        text = "" if with_call else "Hi."
        raw = self.remember(writer, user("Hello"), Message("assistant", f"{text}\n", "hm", calls))
        following = vendors.CONVERSATION[4:] if with_call else vendors.CONVERSATION[2:4]
        tokens = writer.build([*user("Hello"), *following]).tokens.tolist()
        writer.prompt_builder.token_history = None
        plain = writer.build([*user("Hello"), *following]).tokens.tolist()

        rest = tokens[len(raw) :]
        assert tokens[: len(raw)] == raw and rest == plain[-len(rest) :]
        assert rest[0] in writer.tokenizer.stop_tokens
        said = b"".join(map(writer.tokenizer.token_bytes, rest)).decode()
        assert (
            ("06:12" if with_call else "high tide") in said
            and "Hi." not in said
            and "days" not in said
        )

    @pytest.mark.parametrize(
        ("question", "reply", "options"),
        [
            ("Hello ", {"content": "Hi."}, {}),
            ("Hello", {"content": "Hi!"}, {}),
            ("Hello", {"content": "Hi.", "reasoning_content": "other"}, {}),
            ("Hello", {"content": "Hi."}, {"tools": []}),
            ("Hello", {"content": "Hi."}, {"thinking": True}),
        ],
    )
    def test_any_other_history_uses_none_of_them(self, tiny_model, question, reply, options):
        writer = Writer(tiny_model)
        self.remember(writer, user("Hello"), Message("assistant", "Hi.", "hm"))
        history = [*user(question), {"role": "assistant", **reply}, *user("More")]
        assert (
            writer.build(history, **options).tokens
            == Writer(tiny_model).build(history, **options).tokens
        )

    def test_results_must_answer_the_same_calls(self, tiny_model):
        def history(*ids):
            calls = {"role": "assistant", "tool_calls": [call("a", "Brest"), call("b", "Oslo")]}
            return [*user("Hello"), calls, *map(result, ids, ("high", "low"))]

        writer, later = Writer(tiny_model), vendors.CONVERSATION[2:4]
        self.remember(writer, history("a", "b"), Message("assistant", "Hi."))
        assert [
            bool(writer.build(history(*ids) + later).history_tokens) for ids in ("ab", "ba")
        ] == [
            True,
            False,
        ]

    def test_old_reasoning_gives_way_in_a_full_context(self, tiny_model):
        writer = Writer(tiny_model)
        self.remember(writer, user("Hello"), Message("assistant", "Hi."))
        conversation = ChatRequest(
            messages=vendors.CONVERSATION[1:4], tools=vendors.TOOLS
        ).conversation()
        found = [
            writer.prompt_builder.build(conversation, thinking=False, room=room)
            for room in (9999, 9)
        ]
        assert [bool(prompt.history_tokens) for prompt in found] == [True, False]
