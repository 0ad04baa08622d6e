"""Conversations become token ids, through the vendors' real templates."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tokenizers

from lucebox.chat import encoder
from lucebox.chat.cards import ModelCard
from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.prompt import PromptBuilder
from lucebox.chat.templates import template
from lucebox.chat.thinking import Phase
from lucebox.errors import LuceboxError, RequestError
from lucebox.models import ARCHITECTURES, open_checkpoint
from lucebox.server.dialects.chat_completions import ChatRequest
from lucebox.settings import Settings
from support import tiny, vendors
from support.serving import user

BYTE_TOKENS = 256  # The test vocabulary has the bytes first, and then the control tokens.
RENDERINGS = json.loads((tiny.DATA / "renderings.json").read_text())


class PromptFixture:
    """Builds a checkpoint's prompts from messages in OpenAI's form."""

    def __init__(self, path, architecture="llama", disk_io=None, **settings):
        self.tokenizer = open_checkpoint(path).load_tokenizer()
        defaults = ARCHITECTURES[architecture].chat
        self.prompt_builder = PromptBuilder(
            self.tokenizer, Settings(**settings), ModelCard(), defaults, disk_io=disk_io
        )

    def build(self, messages, tools=vendors.TOOLS, thinking=False, **options):
        conversation = ChatRequest(messages=messages, tools=tools).conversation()
        return self.prompt_builder.build(conversation, thinking=thinking, **options)

    def text(self, *arguments, **options):
        return self.decode(self.build(*arguments, **options).tokens)

    def decode(self, tokens):
        return b"".join(map(self.tokenizer.token_bytes, tokens)).decode()


@pytest.fixture(scope="module", params=vendors.VENDORS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def prompts(name, tmp_path_factory):
    return PromptFixture(vendors.write_model(tmp_path_factory.mktemp("vendor"), name))


def call(identifier, port):
    return {"id": identifier, "function": {"name": "tide", "arguments": json.dumps({"port": port})}}


def result(identifier, text):
    return {"role": "tool", "tool_call_id": identifier, "content": text}


def assert_in_order(text, *parts):
    places = [text.index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize("thinking", [False, True])
def test_renders_as_transformers_does(name, prompts, thinking, monkeypatch):
    monkeypatch.setattr(template, "datetime", SimpleNamespace(now=lambda: vendors.DATE))
    tokens = prompts.build(vendors.CONVERSATION, thinking=thinking).tokens.tolist()
    digest = hashlib.sha256(repr(tokens).encode()).hexdigest()[:24]
    assert digest == RENDERINGS[f"{name} {thinking}"]
    _, tool_format = vendors.VENDORS[name]
    assert prompts.prompt_builder.tool_format == tool_format
    assert prompts.prompt_builder.template_renders_tools


def test_nothing_in_an_agents_history_is_lost(prompts):
    messages = [
        {"role": "developer", "content": "RULE_1"},
        {"role": "system", "content": "RULE_2"},
        *user("QUESTION"),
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
    text = prompts.text(messages)
    assert_in_order(text, "RULE_1", "RULE_2", "QUESTION", "PLAN", "PORT_A", "FOUND_A", "FOUND_B")
    assert_in_order(text, "FOUND_B", "REMINDER", "CUT", "FAILED", "DONE", "ORPHAN")
    assert_in_order(text, "PORT_A", "PORT_B", "FOUND_B")
    assert "None" not in text


def test_a_late_system_message_leaves_the_prefix_alone(prompts):
    messages = [*user("one"), {"role": "assistant", "content": "two"}, *user("three")]
    before = prompts.text(messages)
    after = prompts.text([*messages, {"role": "system", "content": "four"}])
    assert after.startswith(before[: before.index("three") + 5])


def test_nulls_never_reach_a_template(prompts):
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
    text = prompts.text([*messages, *user("c")], tools)
    assert "None" not in text and "null" not in text


def test_a_clients_text_never_becomes_a_control_token(name, prompts):
    (special, added), _ = vendors.VENDORS[name]
    control_text = " ".join(special + [token for token in added if token in vendors.template(name)])

    def control_tokens(text):
        tools = [{"function": vendors.TIDE | {"description": text}}]
        history = [{"role": "system", "content": text}, *user(text)]
        history += [
            {"role": "assistant", "content": text, "tool_calls": [call("a", text)]},
            result("a", text),
        ]
        assert prompts.text(history, tools).count(text.split()[0]) >= 6
        return [token for token in prompts.build(history, tools).tokens if token >= BYTE_TOKENS]

    assert control_tokens(control_text) == control_tokens("harmless")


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
def test_the_prompts_end_follows_the_thinking_switch(tmp_path, vendor, off, on, phase):
    prompts = PromptFixture(vendors.write_model(tmp_path, vendor))
    assert prompts.text(user("<think>"), []).endswith(off)
    assert prompts.text(user("<think>"), [], thinking=True).endswith(on)
    assert prompts.build(user("<think>"), [], thinking=True).phase is phase


@pytest.mark.parametrize(
    ("vendor", "ending"), [("gemma-4", "<|channel>thought\n"), ("gemma-4-2026-04", "")]
)
def test_gemmas_turn_goes_on_after_a_result(tmp_path, vendor, ending):
    prompts = PromptFixture(vendors.write_model(tmp_path, vendor))
    messages = [
        *user("ask"),
        {"role": "assistant", "content": "Plan.", "tool_calls": [call("a", "B")]},
        result("a", "r"),
    ]
    text = prompts.text(messages, thinking=True)
    assert text.startswith("<bos><|turn>system\n<|think|>\n")
    assert "<|turn>model\nPlan.<|tool_call>" in text
    assert text.endswith("<tool_response|>" + ending)
    expected_phase = Phase.THINKING if ending else Phase.UNDECIDED
    assert prompts.build(messages, thinking=True).phase is expected_phase


def test_inline_reasoning_in_history_is_still_reasoning(tmp_path):
    prompts = PromptFixture(vendors.write_model(tmp_path, "qwen3"))
    text = prompts.text(
        [*user("a"), {"role": "assistant", "content": "<think>\nOLD\n</think>\n\nb"}, *user("c")],
        [],
    )
    assert "OLD" not in text and "assistant\nb<|im_end|>" in text


def test_a_real_tokenizer_gives_the_ids_of_the_whole_text(smollm2):
    prompts = PromptFixture(smollm2)
    oracle = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    messages = [*user("  a < b\n\n"), {"role": "assistant", "content": "\n 12 é"}, *user("ok")]
    for _ in ("cold", "cached"):
        tokens = prompts.build(messages, []).tokens.tolist()
        assert tokens == oracle.encode(prompts.decode(tokens)).ids


def test_a_segment_that_is_larger_than_the_encoders_cache_is_encoded(tiny_model, monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_BYTES", 300)
    assert "long " * 99 in PromptFixture(tiny_model).text(user("long " * 100))


def test_a_template_without_tools_is_told_of_them(smollm2):
    prompts = PromptFixture(smollm2)
    assert not prompts.prompt_builder.template_renders_tools
    assert_in_order(
        prompts.text(vendors.CONVERSATION),
        "Be brief.",
        "Tides for",
        '<tool_call>\n{"name": "tide"',
        "06:12",
    )


def with_template(tmp_path, tiny_model, source):
    (tmp_path / "t.jinja").write_text(source)
    return PromptFixture(tiny_model, chat_template_file=tmp_path / "t.jinja")


def test_a_block_that_the_template_always_opens_is_closed_when_not_thinking(tmp_path, tiny_model):
    prompts = with_template(
        tmp_path, tiny_model, "{# </think> #}{{ messages[0].content }}<think>\n\n"
    )
    assert prompts.text(user("a"), []) == "a<think>\n</think>\n\n"


def test_a_strict_template_gets_alternating_turns(tmp_path, tiny_model):
    source = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    prompts = with_template(tmp_path, tiny_model, source)
    messages = [{"role": "system", "content": "a"}, *user("b"), *user("c")]
    assert prompts.text(messages, []) == "[a\n\nb\n\nc]"


def test_templates_are_sandboxed_and_their_faults_named(tmp_path, tiny_model):
    with pytest.raises(RequestError, match="unsafe"):
        with_template(tmp_path, tiny_model, "{{ messages.__class__.__mro__ }}").text(user("a"))
    with pytest.raises(LuceboxError, match="line 2"):
        with_template(tmp_path, tiny_model, "\n{% if %}")
    with pytest.raises(RequestError, match="no chat template"):
        PromptFixture(tiny.write_safetensors(tmp_path / "base", template=None)).text(user("a"))


@pytest.mark.parametrize("ending", [" \n", "\n<think>\n\n</think>\n\n"])
@pytest.mark.parametrize(("architecture", "blocks"), [("qwen35", 1), ("qwen3moe", 0), ("llama", 0)])
def test_qwen_gets_one_closed_block_when_not_thinking(tmp_path, ending, architecture, blocks):
    template = f"{{{{ messages[0].content }}}}<|im_start|>assistant{{{{ {ending!r} }}}}"
    path = tiny.write_safetensors(tmp_path, template=template)
    text = PromptFixture(path, architecture).text(user("hi"), [])
    expected = 1 if "think" in ending else blocks
    assert text.count("<think>\n\n</think>\n\n") == expected


class TestTokenHistory:
    GENERATED = [1, 2, 3]

    def remember(self, prompts, messages, reply):
        """Remembers a reply to the messages, and returns the ids of prompt and reply."""
        prompt = prompts.build(messages)
        prompts.prompt_builder.remember(prompt, reply, self.GENERATED)
        return [*prompt.tokens, *self.GENERATED]

    @pytest.mark.parametrize("with_call", [False, True])
    def test_a_known_history_goes_on_from_its_ids(self, prompts, with_call, monkeypatch):
        if with_call:
            calls = (ToolCall("tide", {"days": 2, "port": "Brest"}),)
            reply = Message("assistant", "\n", "hm", calls)
            following = vendors.CONVERSATION[4:]
        else:
            reply = Message("assistant", "Hi.\n", "hm")
            following = vendors.CONVERSATION[2:4]
        remembered = self.remember(prompts, user("Hello"), reply)
        tokens = prompts.build([*user("Hello"), *following]).tokens.tolist()
        monkeypatch.setattr(prompts.prompt_builder, "token_history", None)
        without_history = prompts.build([*user("Hello"), *following]).tokens.tolist()

        new_tokens = tokens[len(remembered) :]
        assert tokens[: len(remembered)] == remembered
        assert new_tokens == without_history[-len(new_tokens) :]
        new_text = prompts.decode(new_tokens)
        assert new_tokens[0] in prompts.tokenizer.stop_tokens or new_text.startswith("<|end|>")
        assert ("06:12" if with_call else "high tide") in new_text
        assert "Hi." not in new_text and "days" not in new_text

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
    def test_any_other_history_is_rendered_afresh(self, tiny_model, question, reply, options):
        prompts = PromptFixture(tiny_model)
        self.remember(prompts, user("Hello"), Message("assistant", "Hi.", "hm"))
        history = [*user(question), {"role": "assistant", **reply}, *user("More")]
        expected = PromptFixture(tiny_model).build(history, **options).tokens
        assert prompts.build(history, **options).tokens == expected

    def test_results_must_answer_the_same_calls(self, tiny_model):
        def history(first_id, second_id):
            calls = {"role": "assistant", "tool_calls": [call("a", "Brest"), call("b", "Oslo")]}
            return [*user("Hello"), calls, result(first_id, "high"), result(second_id, "low")]

        prompts = PromptFixture(tiny_model)
        following = vendors.CONVERSATION[2:4]
        self.remember(prompts, history("a", "b"), Message("assistant", "Hi."))
        assert prompts.build(history("a", "b") + following).history_tokens
        assert not prompts.build(history("b", "a") + following).history_tokens

    def test_old_reasoning_gives_way_in_a_full_context(self, tiny_model):
        prompts = PromptFixture(tiny_model)
        self.remember(prompts, user("Hello"), Message("assistant", "Hi."))
        assert prompts.build(vendors.CONVERSATION[1:4], room=9999).history_tokens
        assert not prompts.build(vendors.CONVERSATION[1:4], room=9).history_tokens

    def test_the_disk_is_written_on_the_io_thread_and_outlasts_a_restart(
        self, tiny_model, tmp_path
    ):
        folder = tmp_path / "kv"
        may_write = threading.Event()
        with ThreadPoolExecutor(1) as disk_io:
            disk_io.submit(may_write.wait)
            try:
                prompts = PromptFixture(tiny_model, disk_io=disk_io, kv_cache_dir=folder)
                remembered = self.remember(prompts, user("Hello"), Message("assistant", "Hi."))
                assert (
                    prompts.build(vendors.CONVERSATION[1:4]).history_tokens.tolist() == remembered
                )
                assert not list(folder.glob("frontier/*.ids"))
            finally:
                may_write.set()
        restarted = PromptFixture(tiny_model, kv_cache_dir=folder)
        assert restarted.build(vendors.CONVERSATION[1:4]).history_tokens.tolist() == remembered
        assert folder.stat().st_mode & 0o777 == 0o700
