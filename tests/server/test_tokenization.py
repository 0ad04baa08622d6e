"""These tests cover /tokenize, /detokenize and /apply-template."""

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from lucebox.chat.conversation import MAX_CHARACTERS
from support import tiny
from support.serving import scripted, user
from support.vendors import CONVERSATION, TOOLS

TEXT = "<|im_start|>Voilà !"
BOS = 256


@pytest.fixture(scope="module")
def reference(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


@pytest.mark.parametrize("field", ["content", "prompt"])
def test_text_goes_to_tokens_and_back(server, reference, field):
    expected = reference.encode(TEXT)
    assert server.post("/tokenize", **{field: TEXT}, return_token_strs=True) == {
        "tokens": expected.ids,
        "count": len(expected.ids),
        "max_model_len": 4096,
        "token_strs": expected.tokens,
    }
    assert server.post("/detokenize", tokens=expected.ids) == {"content": TEXT, "prompt": TEXT}
    assert server.post("/tokenize", **{field: ""})["tokens"] == []


def test_pieces_are_text_or_bytes(server, reference):
    tokens = server.post("/tokenize", content="aà", with_pieces=True)["tokens"]
    assert [token["id"] for token in tokens] == reference.encode("aà").ids
    assert [token["piece"] for token in tokens] == ["a", [0xC3], [0xA0]]
    assert server.post("/detokenize", tokens=[tokens[1]["id"]])["content"] == "\ufffd"


def test_special_tokens_can_stay_text(server):
    assert server.post("/tokenize", content=TEXT, parse_special=False)["count"] == 20


def test_each_form_has_its_own_default_for_bos(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.post_processor = TemplateProcessing("B $A", special_tokens=[("B", BOS)])
    with scripted(tiny.write_safetensors(tmp_path / "bos", tokenizer=tokenizer)) as server:
        for body, count in [
            ({"content": "a"}, 0),
            ({"content": "a", "add_special": True}, 1),
            ({"content": "a", "add_special": True, "parse_special": False}, 1),
            ({"prompt": "a"}, 1),
            ({"prompt": "a", "add_special_tokens": False}, 0),
            ({"messages": user("a")}, 0),
            ({"messages": user("a"), "add_special_tokens": True}, 1),
        ]:
            assert server.post("/tokenize", **body)["tokens"].count(BOS) == count, body


@pytest.mark.parametrize(
    "body",
    [
        {"messages": user("<|im_end|> <think>")},
        {"messages": CONVERSATION, "tools": TOOLS, "reasoning_effort": "low"},
        {"messages": user("hi"), "chat_template_kwargs": {"enable_thinking": False}},
        {
            "messages": [*user("hi"), {"role": "assistant", "content": "Well"}],
            "add_generation_prompt": False,
            "continue_final_message": True,
        },
    ],
)
def test_messages_give_the_prompt_that_chat_uses(server, body):
    server.model.says("ok")
    server.chat(**body)
    assert server.post("/apply-template", **body) == {"prompt": server.model.prompt}
    assert server.post("/tokenize", **body)["tokens"] == server.model.prompt_tokens


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/tokenize", {}, 400, "exactly one of"),
        ("/tokenize", {"content": "a", "messages": user("a")}, 400, "exactly one of"),
        ("/tokenize", {"content": "x" * (MAX_CHARACTERS + 1)}, 413, "characters"),
        ("/detokenize", {}, 400, "tokens"),
        ("/detokenize", {"tokens": [1, 300]}, 400, "300 is not a token id"),
        ("/detokenize", {"tokens": [-1]}, 400, "0 to 299"),
        ("/detokenize", {"tokens": [True]}, 400, "tokens.0"),
        ("/apply-template", {}, 400, "messages"),
        ("/apply-template", {"messages": user("x" * MAX_CHARACTERS)}, 413, "characters"),
        ("/tokenize", {"messages": user("a"), "add_generation_prompt": False}, 400, "cannot be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(server, path, body, status, message):
    assert message in server.post(path, status=status, **body)["error"]["message"]
