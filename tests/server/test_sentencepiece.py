"""The space that SentencePiece puts before a text never reaches a client, nor a grammar."""

import json
import shutil

import pytest

from support import tiny
from support.serving import CHAT, scripted, user

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module", params=[True, False], ids=["each part", "first part"])
def server(request, tmp_path_factory):
    config = tiny.BASE | {"vocab_size": 402, "eos_token_id": 2}
    folder = tiny.write_safetensors(tmp_path_factory.mktemp("sentencepiece"), config)
    (folder / "tokenizer.json").unlink()
    shutil.copy(tiny.DATA / "sentencepiece.model", folder / "tokenizer.model")
    (folder / "added_tokens.json").write_text(json.dumps({"[INST]": 400, "[/INST]": 401}))
    tokenizer_config = {"chat_template": TEMPLATE, "legacy": request.param}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    with scripted(folder, raw_frontier=True) as server:
        yield server


def content(reply):
    return reply["choices"][0]["message"]["content"]


def test_a_reply_loses_its_first_space_and_no_other(server):
    server.model.says("the 🌊 of  the Work</s>")
    reply = server.chat(logprobs=True)
    assert content(reply) == "the 🌊 of  the Work"
    scores = reply["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(score["bytes"]) for score in scores).decode() == " the 🌊 of  the Work"
    chunks = server.stream(CHAT, messages=user("hi"))
    streamed = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert streamed == content(reply)


def test_text_that_goes_on_from_the_prompt_keeps_its_space(server):
    server.model.says("the Work</s>")
    assert server.post("/v1/completions", prompt="of")["choices"][0]["text"] == " the Work"
    assert server.model.prompt == "<s> of"
    messages = [*user("hi"), {"role": "assistant", "content": "of"}]
    reply = server.post("/v1/messages", messages=messages, max_tokens=20, model="any")
    assert reply["content"][0]["text"] == " the Work"


def test_a_grammars_forced_text_gets_no_space(server):
    server.model.says("")
    schema = {"const": {"the work": "of the License"}}
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    assert json.loads(content(server.chat(response_format=response_format))) == schema["const"]
    assert content(server.chat(guided_regex=" the Work")) == " the Work"


def test_the_token_history_goes_on_from_the_replys_own_tokens(server):
    spelled = [*server.model.tokenizer.encode("t"), *server.model.tokenizer.encode_fragment("he")]
    server.model.says([*spelled, 2])
    reply = content(server.chat("first"))
    assert reply == "the"
    first_prompt = server.model.prompt_tokens
    server.chat(messages=[*user("first"), {"role": "assistant", "content": reply}, *user("or")])
    rest = server.model.tokenizer.encode("</s>[INST]or[/INST]")
    assert server.model.prompt_tokens == [*first_prompt, *spelled, *rest]


@pytest.mark.parametrize("text", ["the Work", "a </s> b"])
def test_text_goes_to_tokens_and_back(server, text):
    tokens = server.post("/tokenize", content=text)["tokens"]
    assert server.post("/detokenize", tokens=tokens)["content"] == text
    prompt = server.post("/apply-template", messages=user(text))["prompt"]
    assert prompt == f"<s>[INST]{text}[/INST]"
