"""Token ids against the `tokenizers` package reading the original tokenizer.json."""

import gc
import random
import string

import psutil
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import example, given
from hypothesis import strategies as st

from lucebox import machine
from lucebox.models import open_checkpoint
from support import tiny

FRAGMENTS = [
    "Hello", " world", "I'LL", "it's", "1234567", " 3.14", "x = y[0];",
    "\n\n", "  ", "\t", "\r\n",
    "é", "e\u0301", "привет", "潮汐", "مرحبا", "🌊", "👩‍🔬",
    "<|im_end|>", "<|im_", "<think>", "<code>",
]  # fmt: skip
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=6), max_size=12).map("".join)


@pytest.fixture(
    scope="module",
    params=[("SmolLM2-135M-Instruct", "smollm"), ("SmolLM3-3B", "smaug-bpe")],
    ids=lambda p: p[1],
)
def original_and_ours(request, tmp_path_factory, smollm2):
    name, pre = request.param
    folder = tmp_path_factory.mktemp("vocabulary")
    original = tokenizers.Tokenizer.from_file(
        hf_hub_download(f"HuggingFaceTB/{name}", "tokenizer.json")
    )
    paths = (
        tiny.write_safetensors(folder, tokenizer=original),
        tiny.write_gguf(folder / "m.gguf", tokenizer=original, pre=pre),
    )
    return original, [open_checkpoint(path).load_tokenizer() for path in paths]


@given(text=TEXTS)
@example(text="".join(FRAGMENTS))
def test_ids_and_bytes(original_and_ours, text):
    original, ours = original_and_ours
    expected = original.encode(text).ids
    for tokenizer in ours:
        assert tokenizer.encode(text, add_bos=True) == expected
        data = b"".join(map(tokenizer.token_bytes, expected))
        assert data.decode(errors="replace") == original.decode(expected, skip_special_tokens=False)
        assert not set(tokenizer.encode_plain(text)) & set(tokenizer.added_tokens.values())


def test_llama_3_opens_with_bos_only_when_asked(tmp_path):
    path = tiny.write_gguf(
        tmp_path / "m.gguf", pre="llama-bpe", edit=lambda w: w.add_bos_token_id(257)
    )
    tokenizer = open_checkpoint(path).load_tokenizer()
    assert tokenizer.encode("a", add_bos=True) == [257, 97]
    assert tokenizer.encode("a") == [97]


@pytest.mark.parametrize("end_token", ["<|im_end|>", "<|eot_id|>", "<turn|>", "</assistant>"])
def test_any_familys_end_token_stops_though_the_file_does_not_declare_it(tmp_path, end_token):
    original = tiny.byte_tokenizer(special=[end_token, "<other>", "<declared>"])
    paths = (
        tiny.write_safetensors(tmp_path, tokenizer=original),
        tiny.write_gguf(tmp_path / "m.gguf", tokenizer=original),
    )
    expected = {original.token_to_id(end_token), original.token_to_id("<declared>")}
    for path in paths:
        assert open_checkpoint(path).load_tokenizer().stop_tokens == expected


def test_a_byte_order_mark_is_no_part_of_a_template_or_a_config(tmp_path):
    folder = tiny.write_safetensors(tmp_path)
    (folder / "chat_template.jinja").write_text("{{ messages }}", "utf-8-sig")
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    assert open_checkpoint(folder).load_tokenizer().templates == {"default": "{{ messages }}"}


def test_sentencepiece_style_tokens_become_bytes(tmp_path):
    vocabulary = {"▁hi": 0, "<0xC3>": 1, "<0xA9>": 2}
    original = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    folder = tiny.write_safetensors(tmp_path, tokenizer=original)
    tokenizer = open_checkpoint(folder).load_tokenizer()
    assert b"".join(map(tokenizer.token_bytes, [0, 1, 2, 299])).decode() == " hié"


def test_a_closed_tokenizer_leaves_none_of_its_words_in_memory(tiny_model):
    """A cache of these would take 8 MB."""
    rng = random.Random(0)
    text = " ".join("".join(rng.choices(string.ascii_lowercase, k=200)) for _ in range(1000))

    def resident_after(loads):
        for _ in range(loads):
            open_checkpoint(tiny_model).load_tokenizer().encode(text)
        gc.collect()
        machine.trim_heap()
        return psutil.Process().memory_info().rss

    before = resident_after(1)
    assert resident_after(5) - before < 15e6
