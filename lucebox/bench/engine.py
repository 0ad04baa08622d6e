"""Times the engine alone, with no HTTP and no text."""

import random
import statistics
import time
from dataclasses import dataclass

from lucebox.engine import NONE, Row, Sampling, Sequence
from lucebox.errors import LuceboxError
from lucebox.models.blocks import EMBEDDING, HEAD
from lucebox.runtime.model import Model, load_model
from lucebox.runtime.pages import PagePool
from lucebox.settings import Settings

PREFILL_TOKENS = 512
DECODE_TOKENS = 32


@dataclass(frozen=True)
class Rates:
    model: str
    weights: str
    kernels: str
    threads: int
    depth: int
    prefill: float  # tokens a second
    decode: float
    decode_gb_per_s: float


def measure(settings: Settings, depth: int, runs: int) -> Rates:
    """Medians of `runs`, each starting from `depth` tokens in the cache."""
    length = depth + PREFILL_TOKENS
    if settings.max_ctx and settings.max_ctx < length:
        raise LuceboxError(f"a depth of {depth} needs a context of {length}")
    model = load_model(settings.model_copy(update={"max_ctx": length}))
    tokens = random.Random(0).choices(range(model.config.vocab_size), k=length)
    sequence = Sequence(tokens, Sampling())
    PagePool(model.plan.limits.pages).cover(sequence)

    def rate(start: int, count: int, chunk: int) -> float:
        began = time.perf_counter()
        for first in range(start, start + count, chunk):
            positions = range(first, min(first + chunk, start + count))
            rows = [
                Row(tokens[p], p, parent=i - 1 if i else NONE, output=p == positions[-1])
                for i, p in enumerate(positions)
            ]
            model.program.step(rows, [sequence])
        return count / (time.perf_counter() - began)

    rate(0, depth or 8, settings.chunk)
    prefill = statistics.median(rate(depth, PREFILL_TOKENS, settings.chunk) for _ in range(runs))
    decode = statistics.median(rate(depth, DECODE_TOKENS, 1) for _ in range(runs))
    return Rates(
        model=model.checkpoint.name,
        weights=model.weight_types[0],
        kernels=model.device.kernels,
        threads=model.device.threads,
        depth=depth,
        prefill=round(prefill, 2),
        decode=round(decode, 2),
        decode_gb_per_s=round(decode * _bytes_read(model, depth + DECODE_TOKENS // 2) / 1e9, 2),
    )


def _bytes_read(model: Model, depth: int) -> int:
    """For one token: the cache so far and every weight, less embeddings that are not the head."""
    sizes = {tensor.name: tensor.nbytes for tensor in model.plan.tensors}
    unread = sizes[EMBEDDING] if HEAD in sizes else 0
    return sum(sizes.values()) - unread + depth * model.program.graph.kv_bytes_per_token
