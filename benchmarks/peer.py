"""Times one prefill and one decode of llama.cpp, through llama-cpp-python, and prints JSON.

    python benchmarks/peer.py MODEL.gguf --depth 4096 --threads 2

versus.py runs this in a process of its own, which need not have lucebox installed.
"""

import argparse
import json
import random
import time

import llama_cpp

# These four equal their namesakes in probes.py, so that both engines do the same work.
PREFILL_TOKENS = 512
DECODE_TOKENS = 32
SHORT_PROMPT_TOKENS = 8
TOKEN_IDS = range(100, 30_000)


def random_tokens(count: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=count)


def tokens_per_second(llama: llama_cpp.Llama, depth: int, steps: int, batch_size: int) -> float:
    """Evaluates `steps` batches of random tokens, after the first `depth` of the KV cache."""
    batches = [random_tokens(batch_size) for _ in range(steps)]
    # `eval` starts by removing from the KV cache whatever lies past `n_tokens`.
    llama.n_tokens = depth
    started_at = time.perf_counter()
    for batch in batches:
        llama.eval(batch)
    return steps * batch_size / (time.perf_counter() - started_at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=0, help="tokens already in the KV cache")
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()

    llama = llama_cpp.Llama(
        model_path=args.model,
        n_ctx=args.depth + 2 * PREFILL_TOKENS,
        n_batch=PREFILL_TOKENS,
        n_gpu_layers=0,
        n_threads=args.threads,
        n_threads_batch=args.threads,
        flash_attn=True,
        verbose=False,
    )
    # This fills the KV cache, and also faults in the mapped weights before anything is timed.
    llama.eval(random_tokens(max(args.depth, SHORT_PROMPT_TOKENS)))
    prefill = tokens_per_second(llama, args.depth, steps=1, batch_size=PREFILL_TOKENS)
    decode = tokens_per_second(llama, args.depth, steps=DECODE_TOKENS, batch_size=1)
    print(json.dumps({"prefill": prefill, "decode": decode}))


if __name__ == "__main__":
    main()
