"""Tokens against llama.cpp on the same vocabularies, and Granite's against its tokenizer.json."""

import json
import random
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from lucebox.checkpoint.pre_tokenizers import PRE_TOKENIZERS
from lucebox.models import open_checkpoint
from support import tiny, vocabularies

pytestmark = pytest.mark.slow
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()
SAMPLES = [
    "Hello world, I'LL say it's 1234567 or 3.14; we'd  go\t\tnow.\n\n\nNext\r\n line  \n",
    "def tide(t):\n    return [x**2 for x in t if x != 0]  # ok\n\n\tprint(f'{x!r}')\n",
    "привет, мир! 潮汐と月 مرحبا بالعالم नमस्ते दुनिया สวัสดีครับ q\u0323\u0307 🌊👩‍🔬 ²³ Ⅷ",
    "getHTTPServer's camelCase DON'T a/b;\n//c .net _id $x  12 ３４ 안녕 ＡＢ！ “q” x ",
    "<|im_start|>user\nhi<|im_end|>\n<think> x </think><tool_call>{}</tool_call><|im_",
]


def load_peer(path):
    import llama_cpp

    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return lambda text, bos=False: peer.tokenize(text.encode(), add_bos=bos, special=True)


@cache
def train_tokenizer(is_byte_level):
    """Trains a vocabulary with merges across every word boundary, so that a wrong split shows."""
    texts = [sample[start:].replace("🌊", "") for sample in SAMPLES for start in range(7)]
    if is_byte_level:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = byte_level
        options = {"initial_alphabet": byte_level.alphabet()}
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
        newlines = tokenizers.Regex("\n+")
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(newlines, "isolated")
        options = {"special_tokens": ["<bos>", *vocabularies.BYTE_TOKENS]}
        texts = [text.replace(" ", "▁") for text in texts]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1100, max_token_length=8, **options)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer = tokenizers.Tokenizer(tokenizer.model)
    tokenizer.add_special_tokens(tiny.SPECIAL)
    tokenizer.add_tokens(tiny.ADDED)
    return tokenizer


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer(tmp_path, pre):
    def edit(writer):
        writer.add_tokenizer_model("gemma4" if pre == "gemma4" else "gpt2")
        writer.add_bos_token_id(0)

    trained = train_tokenizer(pre != "gemma4")
    path = tiny.write_gguf(tmp_path / "m.gguf", tokenizer=trained, pre=pre, edit=edit)
    ours = open_checkpoint(path).load_tokenizer()
    peer = load_peer(path)
    for text in (*SAMPLES, TEXT):
        tokens = ours.encode(text)
        assert tokens == peer(text), text[:99]
        assert ours.decode(tokens) == text
    assert ours.encode("", add_bos=True) == peer("", bos=True)


def random_texts(name, extra):
    rng = random.Random(0)
    parts = [*extra, *(text for text, _ in vocabularies.pairs_of(name)), *TEXT.split()[:99]]
    parts += [unit * count for unit in " \n-=*." for count in (1, 2, 3, 5, 17, 40)]
    return ["".join(rng.choices(parts, k=8)) for _ in range(1000)]


@pytest.mark.parametrize(
    ("name", "special"),
    [("llama-spm", ["<s>", "</s>", "<unk>"]), ("starcoder", []), ("deepseek-coder", [])],
)
def test_a_real_vocabulary_on_random_texts(name, special):
    ours = vocabularies.real_tokenizer(name)
    peer = load_peer(vocabularies.path_of(name))
    for text in random_texts(name, special * 5):
        assert ours.encode(text, add_bos=True) == peer(text, bos=True), text


def test_granites_gguf_gives_the_tokens_of_its_tokenizer_json(tmp_path):
    path = hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer.json")
    original = tokenizers.Tokenizer.from_file(path)
    path = tiny.write_gguf(tmp_path / "m.gguf", tokenizer=original, pre="refact")
    ours = open_checkpoint(path).load_tokenizer()
    for text in (*SAMPLES, TEXT, "<|start_of_role|>user<|end_of_role|>A:\n\n1.   2"):
        assert ours.encode(text) == original.encode(text).ids, text[:99]


def test_an_older_llama_3_file_is_recognised(capfd):
    path = hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json")  # It has Llama 3's.
    original = tokenizers.Tokenizer.from_file(path)
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    tokens = [original.id_to_token(token) for token in range(original.get_vocab_size())]
    capfd.readouterr()
    tokenizer = vocabularies.from_fields(
        model="gpt2", tokens=tokens, merges=merges, bos_token_id=128000
    )
    text = "I'LL pay 1234567 for f(x):\n\n  Cửa Việt"
    assert tokenizer.encode(text, add_bos=True) == [128000, *original.encode(text).ids]
    assert 128009 in tokenizer.stop_tokens
    assert not capfd.readouterr().err
