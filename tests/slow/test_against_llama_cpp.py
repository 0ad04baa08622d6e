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


@cache
def reference(size):
    """The original weights with F32 arithmetic, which the quick suite holds to transformers."""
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

    path, (tokens, exact) = gguf_of(size, quant), reference(size)
    model = load(path)
    peer = llama_cpp.Llama(str(path), n_ctx=512, logits_all=True, flash_attn=True, verbose=False)
    assert model.tokenizer.encode(TEXT) == peer.tokenize(TEXT.encode(), add_bos=False)
    peer.eval(tokens)
    ours, theirs = (
        (np.exp(exact) * (exact - found)).sum(1).mean()
        for found in (logprobs(model, tokens), log_softmax(peer.scores[:512]))
    )
    print(f"{size} {quant}: KL {ours:.4f}, llama.cpp {theirs:.4f}, ratio {ours / theirs:.2f}")
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_from_the_same_file(tmp_path, family):
    import llama_cpp

    path = convert.write_gguf(tmp_path / "m.gguf", family)
    peer = llama_cpp.Llama(str(path), n_ctx=512, logits_all=True, verbose=False)
    peer.eval(tiny.PROMPT)
    errors = np.abs(logprobs(load(path), tiny.PROMPT) - log_softmax(peer.scores[:300])).max(1)
    print(f"{family}: median {np.median(errors):.4f}, largest {errors.max():.4f}")
    # Rounding can tip a near tie between two experts.
    assert np.quantile(errors, 0.97) < 0.02


SAMPLES = [
    "Hello world, I'LL say it's 1234567 or 3.14; we'd  go\t\tnow.\n\n\nNext\r\n line  \n",
    "def tide(t):\n    return [x**2 for x in t if x != 0]  # ok\n\n\tprint(f'{x!r}')\n",
    "привет, мир! 潮汐と月 مرحبا بالعالم नमस्ते दुनिया สวัสดีครับ q\u0323\u0307 🌊👩‍🔬 ²³ Ⅷ",
    "<|im_start|>user\nhi<|im_end|>\n<think> x </think><tool_call>{}</tool_call><|im_",
]


def trained(pre):
    """With merges across every border, so that a wrong split shows."""
    is_gemma = pre == "gemma4"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=is_gemma))
    whole = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    lines = tokenizers.pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    tokenizer.pre_tokenizer = lines if is_gemma else whole
    reserved = ["<bos>", *(f"<0x{byte:02X}>" for byte in range(256))] * is_gemma
    options = {"special_tokens": reserved, "initial_alphabet": [] if is_gemma else whole.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1100, max_token_length=8, **options)
    text = [sample[cut:].replace("🌊", "") for sample in SAMPLES for cut in range(7)]
    tokenizer.train_from_iterator([s.replace(" ", "▁") if is_gemma else s for s in text], trainer)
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

    path = tiny.write_gguf(tmp_path / "m.gguf", tokenizer=trained(pre), pre=pre, edit=edit)
    ours, peer = (
        open_checkpoint(path).load_tokenizer(),
        llama_cpp.Llama(str(path), vocab_only=True, verbose=False),
    )
    for text in (*SAMPLES, TEXT):
        tokens = ours.encode(text)
        assert tokens == peer.tokenize(text.encode(), add_bos=False, special=True), text[:99]
        assert b"".join(map(ours.token_bytes, tokens)).decode() == text
    assert (ours.encode("", add_bos=True) == [0]) == (pre in ("gemma4", "llama-bpe"))


@pytest.mark.parametrize(("kind", "bound"), [("q8_0", 0.002), ("q4_0", 0.2), ("tq3_0", 1)])
@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_the_cost_of_each_cache_type(size, kind, bound):
    tokens, exact = reference(size)
    losses = []
    for keys, values in ((kind, kind), ("q8_0", kind)):
        model = load(
            f"HuggingFaceTB/SmolLM2-{size}-Instruct", cache_type_k=keys, cache_type_v=values
        )
        losses.append((np.exp(exact) * (exact - logprobs(model, tokens))).sum(1).mean())
    print(f"{size} {kind}: KL {losses[0]:.4f}; with q8_0 keys {losses[1]:.4f}")
    assert 0 < losses[1] <= losses[0] < bound
