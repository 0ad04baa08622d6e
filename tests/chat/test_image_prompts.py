"""Pictures reach the prompt where each template puts them, and none is lost."""

import re
from functools import cache
from itertools import groupby, product
from types import SimpleNamespace

import pytest

from lucebox.chat.attachments import Attachment
from lucebox.chat.cards import ModelCard
from lucebox.chat.conversation import Conversation, Message, Tool, ToolCall
from lucebox.chat.prompt import PromptBuilder
from lucebox.chat.templates.template import ChatTemplate, tool_dict
from lucebox.models import ARCHITECTURES, open_checkpoint
from lucebox.models.vision import Grid
from lucebox.pictures import Picture
from lucebox.runtime.images import ImageTokens
from lucebox.settings import Settings
from support import tiny, vendors, vision

QWEN = ("<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|>", "<|vision_end|>")
GEMMA = ("<|image|>", "<|image>", "<image|>")
SMOL = ("<image>", "<frame>", "<frame>")
# SmolVLM's first template reads every content as a list, and shows nothing of a string.
ONLY_PARTS = re.sub(
    r"{% if message.content is string %}.*?{% else %}", "{% if 1 %}", vision.TEMPLATE
)
# Each has a vocabulary, its marker with the two tokens around a picture, and a source of its own.
TEMPLATES = {
    "qwen3.5": ("qwen3.5", QWEN, None),
    "qwen3.6": ("qwen3.6", QWEN, None),
    "gemma-4": ("gemma-4", GEMMA, None),
    "gemma-4-2026-04": ("gemma-4-2026-04", GEMMA, None),
    "text only": ("qwen3", QWEN, None),
    "only parts": ("qwen3", SMOL, ONLY_PARTS.replace("<end_of_utterance>", "<|im_end|>")),
}
# A picture has as many tokens as it is wide, so these are spelled [1], [2] and [3].
PICTURES = [Attachment(Picture.from_file(vision.image_file(width, 1)), "") for width in (1, 2, 3)]
ONE, TWO, THREE = (attachment.mark for attachment in PICTURES)
TOOL = Tool(**vendors.TIDE)
CALLS = (ToolCall("tide", {"port": "Brest"}, "c1"), ToolCall("tide", {"port": "Cork"}, "c2"))


class Rig:
    def __init__(self, folder, name, identity="tower", **settings):
        vendor, (self.marker, self.before, self.after), source = TEMPLATES[name]
        (special, added), _ = vendors.ALL[vendor]
        self.source = source or vendors.template(vendor)
        controls = re.findall("<.*?>", self.marker + self.before + self.after)
        vendors.write_model(folder, vendor, self.source)
        tiny.byte_tokenizer([*special, *controls], added).save(str(folder / "tokenizer.json"))
        self.tokenizer = open_checkpoint(folder).load_tokenizer()
        tower = SimpleNamespace(
            marker=self.marker, layout=lambda size: [self.before, Grid(1, size.width), self.after]
        )
        self.builder = PromptBuilder(
            self.tokenizer,
            Settings(**settings),
            ModelCard(),
            ARCHITECTURES["llama"].chat,
            image_tokens=ImageTokens(tower, identity),
        )

    def prompt(self, *messages, tools=(), **fields):
        attachments = {attachment.mark: attachment for attachment in PICTURES}
        conversation = Conversation(messages, tuple(tools), attachments=attachments, **fields)
        return self.builder.build(conversation, thinking=True)

    def text(self, *messages, **fields):
        pieces = []
        for are_keys, run in groupby(
            self.prompt(*messages, **fields).tokens, lambda token: token < 0
        ):
            tokens = list(run)
            pieces.append(f"[{len(tokens)}]" if are_keys else self.tokenizer.decode(tokens))
        return re.sub(
            rf"{re.escape(self.before)}(\[\d]){re.escape(self.after)}", r"\1", "".join(pieces)
        )


@pytest.fixture(scope="module")
def rig_of(tmp_path_factory):
    return cache(lambda name: Rig(tmp_path_factory.mktemp("model"), name))


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.6", "gemma-4"])
def test_the_prompt_is_what_the_template_makes_of_the_parts(rig_of, name):
    rig = rig_of(name)
    image = {"type": "image"}
    before, after = ({"type": "text", "text": text} for text in ("Before\n", " after"))
    messages = [
        {"role": "user", "content": [image, before, image, after]},
        {"role": "assistant", "content": "", "tool_calls": [vendors.CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": [before, image, after]},
    ]
    template = ChatTemplate(rig.source, rig.tokenizer.named_tokens)
    expected = template.render(messages, [tool_dict(TOOL)], {"enable_thinking": True})
    for picture in ("[2]", "[1]", "[3]"):
        expected = expected.replace(rig.marker, picture, 1)
    assert expected == rig.text(
        Message("user", f"{TWO}\nBefore\n\n{ONE}\n after"),
        Message("assistant", calls=(ToolCall(**vendors.CALL["function"], id="c1"),)),
        Message("tool", f"Before\n\n{THREE}\n after", call_id="c1"),
        tools=[TOOL],
    )


def test_a_template_that_takes_only_parts_gets_them(rig_of):
    messages = (
        Message("system", "Rule"),
        Message("user", f"{ONE}\nWhat?"),
        Message("assistant", "It"),
    )
    assert rig_of("only parts").text(*messages, continues=True) == (
        "<|im_start|>System: Rule<|im_end|>\nUser:[1]What?<|im_end|>\nAssistant: It"
    )


def test_what_a_template_drops_moves_behind_the_last_result(rig_of):
    text = rig_of("gemma-4-2026-04").text(
        Message("user", "Go"),
        Message("assistant", calls=CALLS),
        Message("tool", f"Brest\n{ONE}", call_id="c1"),
        Message("tool", f"{TWO}\nCork", call_id="c2"),
        tools=[TOOL],
    )
    assert "Brest\n[image 1 is in the next user message]" in text
    assert "[image 2 is in the next user message]\nCork" in text
    assert text.endswith(
        "<tool_response|><|turn>user\nImage 1:[1]Image 2:[2]<turn|>\n<|turn>model\n"
    )


def test_a_picture_that_the_system_message_may_not_have_gets_a_user_turn(rig_of):
    text = rig_of("qwen3.5").text(Message("system", f"Logo:\n{ONE}"), Message("user", "Hi"))
    assert text.startswith(
        "<|im_start|>system\nLogo:\n[image 1 is in the next user message]<|im_end|>\n"
        "<|im_start|>user\nImage 1:[1]<|im_end|>\n<|im_start|>user\nHi"
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_message_shows_its_pictures_once_and_in_order(rig_of, name):
    history = [
        Message("system", "Rule"),
        Message("user", "Ask"),
        Message("assistant", "Plan", calls=CALLS),
        Message("tool", "High", call_id="c1"),
        Message("tool", "Low", call_id="c2"),
        Message("assistant", "Done"),
        Message("system", "Reminder"),
        Message("user", "Again"),
        Message("assistant", "Well"),
    ]
    for index, tools in product(range(len(history)), ([], [TOOL])):
        message = history[index]
        content = f"{THREE}\n{message.content}\n{ONE}\n{THREE}"
        messages = history.copy()
        messages[index] = Message(message.role, content, "", message.calls, message.call_id)
        text = rig_of(name).text(*messages, tools=tools, continues=True)
        assert re.findall(r"\[\d]", text) == ["[3]", "[1]", "[3]"], index
        assert all(message.content in text for message in history)
        assert not re.search(r"\d{20}", text)


@pytest.mark.parametrize("name", TEMPLATES)
def test_typed_markers_claim_no_picture(rig_of, name):
    rig = rig_of(name)
    typed = rig.marker + rig.before + ONE[30:]
    messages = [Message("user", f"{typed}\n{TWO}\n{typed}")]
    assert re.fullmatch(
        rf"(?s).*{re.escape(typed)}\n?\[2]\n?{re.escape(typed)}.*", rig.text(*messages)
    )
    control = rig.tokenizer.added_tokens[rig.before]
    assert rig.prompt(*messages).tokens.count(control) == 1 + (rig.before == rig.after)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma-4", "only parts"])
@pytest.mark.parametrize("content", [TWO, f"{TWO}\n More", f"And\n{TWO}", "\n".join([TWO] * 9)])
def test_a_new_turn_goes_on_from_the_token_history(rig_of, name, content):
    rig = rig_of(name)
    question = Message("user", f"{ONE}\nWhat?")
    reply = Message("assistant", "Noise")
    rendered = rig.prompt(question, Message("assistant", "Other"), Message("user", content))
    first = rig.prompt(question)
    rig.builder.remember(first, reply, rig.tokenizer.encode("Other"))
    second = rig.prompt(question, reply, Message("user", content))
    assert second.history_tokens[: len(first.tokens)] == first.tokens
    new_tokens = second.tokens[len(second.history_tokens) :]
    assert min(new_tokens) < 0 and rendered.tokens[-len(new_tokens) :] == new_tokens


def test_the_history_on_disk_is_of_one_picture_in_one_place_for_one_tower(tmp_path):
    def history_of(content, identity="tower"):
        rig = Rig(tmp_path / "model", "only parts", identity, kv_cache_dir=tmp_path / "cache")
        question = Message("user", content)
        reply = Message("assistant", "Noise")
        found = rig.prompt(question, reply, Message("user", "More")).history_tokens
        rig.builder.remember(rig.prompt(question), reply, [1, 2])
        return found

    assert not history_of(f"a{ONE}")
    assert min(history_of(f"a{ONE}")) < 0
    assert not history_of(f"a{ONE}", "another tower")
    assert not any(map(history_of, [f"a{TWO}", f"{ONE}a", "a", f"a{ONE[30:]}"]))
