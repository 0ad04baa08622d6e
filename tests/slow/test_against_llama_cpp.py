from functools import cache
from pathlib import Path

import numpy as np
import pytest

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
