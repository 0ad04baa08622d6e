"""Logits against llama.cpp on the same GGUF files."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from support import convert, families, ggml, tiny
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
    assert_as_near_as_llama_cpp(gguf_of(size, quant), size, quant)


@pytest.mark.parametrize("type_name", [*ggml.LOW_BIT_TYPES, "NVFP4"])
def test_kl_divergence_of_one_type(gguf_of, tmp_path, type_name):
    """Only some matrices have the type, since the lowest would otherwise leave only noise."""

    def is_chosen(name):
        return name in {f"blk.{layer}.ffn_down.weight" for layer in range(5, 29, 3)}

    path = ggml.requantize(gguf_of("360M", "F16"), tmp_path / "m.gguf", type_name, is_chosen)
    assert_as_near_as_llama_cpp(path, "360M", type_name)


def assert_as_near_as_llama_cpp(path, size, quant):
    import llama_cpp

    tokens, exact = reference(size)
    model = load(path)
    peer = llama_cpp.Llama(str(path), n_ctx=512, logits_all=True, flash_attn=True, verbose=False)
    assert model.tokenizer.encode(TEXT) == peer.tokenize(TEXT.encode(), add_bos=False)
    peer.eval(tokens)
    ours = mean_kl(exact, logprobs(model, tokens))
    theirs = mean_kl(exact, log_softmax(peer.scores[: len(tokens)]))
    print(f"{size} {quant}: KL {ours:.4f}, llama.cpp {theirs:.4f}, ratio {ours / theirs:.2f}")
    assert ours <= 1.1 * theirs


def whole_yarn_ramp(family):
    """Returns the betas that put the ends of YaRN's ramp all but on the pairs 1 and 6.

    llama.cpp rounds them to whole pairs, which gpt-oss and lucebox do not.
    """
    config = families.config(family)
    rope = config["rope_parameters"]

    def rotations(pair):
        frequency = rope["rope_theta"] ** (-2 * pair / config["head_dim"])
        return rope["original_max_position_embeddings"] * frequency / (2 * np.pi)

    return {"yarn_beta_fast": rotations(1.0001), "yarn_beta_slow": rotations(5.9999)}


@pytest.mark.parametrize("family", convert.MODELS)
def test_each_family_from_the_same_file(tmp_path, family):
    import llama_cpp

    betas = whole_yarn_ramp(family) if family == "gptoss" else {}
    changes = {f"rope.scaling.{name}": value for name, value in betas.items()}
    path = convert.write_gguf(tmp_path / "m.gguf", family, changes=changes)
    peer = llama_cpp.Llama(str(path), n_ctx=512, logits_all=True, verbose=False, **betas)
    peer.eval(tiny.PROMPT)
    theirs = log_softmax(peer.scores[: len(tiny.PROMPT)])
    errors = np.abs(logprobs(load(path), tiny.PROMPT) - theirs).max(1)
    print(f"{family}: median {np.median(errors):.4f}, largest {errors.max():.4f}")
    # Rounding can tip a near tie between two experts.
    assert np.quantile(errors, 0.97) < 0.02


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
