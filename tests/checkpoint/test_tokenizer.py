"""Token ids against the `tokenizers` package reading the original tokenizer.json."""

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import example, given
from hypothesis import strategies as st

from lucebox.models import open_checkpoint
from support import tiny

PIECES = [
    *(
        "Hello",
        " world",
        "I'LL",
        "it's",
        "1234567",
        " 3.14",
        "\n\n",
        "  ",
        "\t",
        "\r\n",
        "x = y[0];",
    ),
    *(
        "é",
        "e\u0301",
        "привет",
        "潮汐",
        "مرحبا",
        "🌊",
        "👩‍🔬",
        "<|im_end|>",
        "<|im_",
        "<think>",
        "<code>",
    ),
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=6), max_size=12).map("".join)


@pytest.fixture(
    scope="module",
    params=[("SmolLM2-135M-Instruct", "smollm"), ("SmolLM3-3B", "smaug-bpe")],
    ids=lambda p: p[1],
)
def original_and_ours(request, tmp_path_factory, smollm2):
    (name, pre), folder = request.param, tmp_path_factory.mktemp("vocabulary")
    original = tokenizers.Tokenizer.from_file(
        hf_hub_download(f"HuggingFaceTB/{name}", "tokenizer.json")
    )
    paths = (
        tiny.write_safetensors(folder, tokenizer=original),
        tiny.write_gguf(folder / "m.gguf", tokenizer=original, pre=pre),
    )
    return original, [open_checkpoint(path).load_tokenizer() for path in paths]


@given(text=TEXTS)
@example(text="".join(PIECES))
def test_ids_and_bytes(original_and_ours, text):
    original, ours = original_and_ours
    wanted = original.encode(text).ids
    for tokenizer in ours:
        assert tokenizer.encode(text, add_bos=True) == wanted
        data = b"".join(map(tokenizer.token_bytes, wanted))
        assert data.decode(errors="replace") == original.decode(wanted, skip_special_tokens=False)
        assert not set(tokenizer.encode_plain(text)) & set(tokenizer.added_tokens.values())


def test_llama_3_opens_with_bos_only_when_asked(tmp_path):
    path = tiny.write_gguf(
        tmp_path / "m.gguf", pre="llama-bpe", edit=lambda w: w.add_bos_token_id(257)
    )
    tokenizer = open_checkpoint(path).load_tokenizer()
    assert (tokenizer.encode("a", add_bos=True), tokenizer.encode("a")) == ([257, 97], [97])


def test_turn_ends_that_the_file_does_not_declare_still_stop(tmp_path):
    assert open_checkpoint(tiny.write_gguf(tmp_path / "m.gguf")).load_tokenizer().stop_tokens == {
        256,
        258,
    }


def test_sentencepiece_style_tokens_become_bytes(tmp_path):
    vocabulary = {"▁hi": 0, "<0xC3>": 1, "<0xA9>": 2}
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer = open_checkpoint(tiny.write_safetensors(tmp_path, tokenizer=pieces)).load_tokenizer()
    assert b"".join(map(tokenizer.token_bytes, [0, 1, 2, 299])).decode() == " hié"
