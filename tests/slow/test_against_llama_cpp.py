"""Logits and tokens against llama.cpp on the same GGUF files."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from lucebox.models import open_checkpoint
from support import convert, families, tiny
from support.stepping import load, log_softmax, logits_at

pytestmark = pytest.mark.slow
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()


def logprobs(model, tokens):
    return log_softmax(logits_at(model.program, tokens, range(len(tokens))))


def mean_kl(exact, approximate):
    return (np.exp(exact) * (exact - approximate)).sum(1).mean()


@cache
def reference(size):
    """Returns tokens and their logprobs in F32, which the quick suite holds to transformers."""
    model = load(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    tokens = model.tokenizer.encode(TEXT)[:512]
    return tokens, logprobs(model, tokens)


@pytest.mark.parametrize(
    ("size", "quant"),
    [("135M", quant) for quant in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "Q4_K_M")]
    + [("1.7B", quant) for quant in ("Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS")],
)
def test_kl_divergence_and_tokens(gguf_of, size, quant):
    import llama_cpp

    path = gguf_of(size, quant)
    tokens, exact = reference(size)
    model = load(path)
    peer = llama_cpp.Llama(str(path), n_ctx=512, logits_all=True, flash_attn=True, verbose=False)
    assert model.tokenizer.encode(TEXT) == peer.tokenize(TEXT.encode(), add_bos=False)
    peer.eval(tokens)
    ours = mean_kl(exact, logprobs(model, tokens))
    theirs = mean_kl(exact, log_softmax(peer.scores[: len(tokens)]))
    print(f"{size} {quant}: KL {ours:.4f}, llama.cpp {theirs:.4f}, ratio {ours / theirs:.2f}")
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("family", families.MODELS)
def test_each_family_from_the_same_file(tmp_path, family):
    import llama_cpp

    path = convert.write_gguf(tmp_path / "m.gguf", family)
    peer = llama_cpp.Llama(str(path), n_ctx=512, logits_all=True, verbose=False)
    peer.eval(tiny.PROMPT)
    theirs = log_softmax(peer.scores[: len(tiny.PROMPT)])
    errors = np.abs(logprobs(load(path), tiny.PROMPT) - theirs).max(1)
    print(f"{family}: median {np.median(errors):.4f}, largest {errors.max():.4f}")
    # Rounding can tip a near tie between two experts.
    assert np.quantile(errors, 0.97) < 0.02


SAMPLES = [
    "Hello world, I'LL say it's 1234567 or 3.14; we'd  go\t\tnow.\n\n\nNext\r\n line  \n",
    "def tide(t):\n    return [x**2 for x in t if x != 0]  # ok\n\n\tprint(f'{x!r}')\n",
    "привет, мир! 潮汐と月 مرحبا بالعالم नमस्ते दुनिया สวัสดีครับ q\u0323\u0307 🌊👩‍🔬 ²³ Ⅷ",
    "<|im_start|>user\nhi<|im_end|>\n<think> x </think><tool_call>{}</tool_call><|im_",
]


def train_tokenizer(pre):
    """Trains a vocabulary with merges across every word boundary, so that a wrong split shows."""
    texts = [sample[start:].replace("🌊", "") for sample in SAMPLES for start in range(7)]
    if pre == "gemma4":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
        newlines = tokenizers.Regex("\n+")
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(newlines, "isolated")
        options = {"special_tokens": ["<bos>", *(f"<0x{byte:02X}>" for byte in range(256))]}
        texts = [text.replace(" ", "▁") for text in texts]
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = byte_level
        options = {"initial_alphabet": byte_level.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1100, max_token_length=8, **options)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer = tokenizers.Tokenizer(tokenizer.model)
    tokenizer.add_special_tokens(tiny.SPECIAL)
    tokenizer.add_tokens(tiny.ADDED)
    return tokenizer


@pytest.mark.parametrize("pre", ["qwen2", "qwen35", "laguna", "gemma4", "llama-bpe", "smollm"])
def test_each_pre_tokenizer(tmp_path, pre):
    import llama_cpp

    def edit(writer):
        writer.add_tokenizer_model("gemma4" if pre == "gemma4" else "gpt2")
        writer.add_bos_token_id(0)

    path = tiny.write_gguf(tmp_path / "m.gguf", tokenizer=train_tokenizer(pre), pre=pre, edit=edit)
    ours = open_checkpoint(path).load_tokenizer()
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in (*SAMPLES, TEXT):
        tokens = ours.encode(text)
        assert tokens == peer.tokenize(text.encode(), add_bos=False, special=True), text[:99]
        assert b"".join(map(ours.token_bytes, tokens)).decode() == text
    bos = [0] if pre in ("gemma4", "llama-bpe") else []
    assert ours.encode("", add_bos=True) == bos


@pytest.mark.parametrize(("kv_type", "bound"), [("q8_0", 0.002), ("q4_0", 0.2), ("tq3_0", 1)])
@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_the_kl_divergence_of_each_kv_cache_type(size, kv_type, bound):
    tokens, exact = reference(size)

    def kl_with_keys(key_type):
        name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        model = load(name, cache_type_k=key_type, cache_type_v=kv_type)
        return mean_kl(exact, logprobs(model, tokens))

    keys_and_values = kl_with_keys(kv_type)
    values_only = kl_with_keys("q8_0")
    print(f"{size} {kv_type}: KL {keys_and_values:.4f}; with q8_0 keys {values_only:.4f}")
    assert 0 < values_only <= keys_and_values < bound
