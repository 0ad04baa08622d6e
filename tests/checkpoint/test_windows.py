"""A long text gets the tokens that the library gives for the whole of it."""

import random

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import models, normalizers, trainers

from lucebox.checkpoint import windows
from lucebox.checkpoint.windows import encode_in_windows

PIECES = [
    *(
        "The tide came in. ",
        "def f(x):\n",
        "吾輩は猫である。",
        "🌊",
        "e\u0301",
        "'ll",
        "<|im_end|>",
    ),
    *(" ", "\n", "\r\n", "\t", "-", "=", "a", "ab", "0", "12", "1234567", "QUJD+/"),
]


def mixed_text(rng, length):
    text = ""
    while len(text) < length:
        text += rng.choice(PIECES) * rng.choice([1, 1, 1, 2, 7, 60, 60, 1500])
    return text


def sentencepiece_style():
    """It has no pre-tokenizer and puts a space before any text, so no cut is harmless."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    rng = random.Random(0)
    corpus = ["".join(rng.choices(PIECES, k=3)) * rng.randint(1, 4) for _ in range(2000)]
    trainer = trainers.BpeTrainer(vocab_size=600, max_token_length=16, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


@pytest.fixture(scope="module", params=["SmolLM2-135M-Instruct", "SmolLM3-3B", "sentencepiece"])
def encode(request, smollm2):
    if request.param == "sentencepiece":
        tokenizer = sentencepiece_style()
    else:
        path = hf_hub_download(f"HuggingFaceTB/{request.param}", "tokenizer.json")
        tokenizer = tokenizers.Tokenizer.from_file(path)
    return lambda text: tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


@pytest.mark.parametrize("seed", range(3))
def test_windows_join_into_the_whole_texts_tokens(encode, monkeypatch, seed):
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 4096)
    text = mixed_text(random.Random(seed), 80_000)
    pieces = list(encode_in_windows(encode, text))
    assert len(pieces) > 15
    assert [token for piece in pieces for token in piece] == encode(text)


@pytest.mark.parametrize("unit", [" ", "\n", "-", "7", "猫"])
def test_a_run_of_one_character_is_cut_too(encode, monkeypatch, unit):
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 4096)
    pieces = list(encode_in_windows(encode, unit * 20_000))
    assert len(pieces) > 2
    assert [token for piece in pieces for token in piece] == encode(unit * 20_000)


def test_a_run_without_tokens_is_read_in_bounded_windows(smollm2):
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    lengths = []

    def encode(text):
        lengths.append(len(text))
        return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    text = "One" + "\x04" * 900_000 + " word" * 100
    tokens = [token for piece in encode_in_windows(encode, text) for token in piece]
    assert max(lengths) == windows.MAX_WINDOW_CHARACTERS + 1
    assert tokens == encode(text)
