"""Times the engine alone, with no HTTP and no text."""

import random
import statistics
import time
from dataclasses import dataclass

from lucebox.engine import NONE, Row, Sampling, Sequence
from lucebox.engine.native import lib
from lucebox.errors import LuceboxError
from lucebox.runtime.footprint import pages_for
from lucebox.runtime.model import Model, load_model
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
    model = load_model(settings.model_copy(update={"max_ctx": length, "speculation": "off"}))
    tokens = random.Random(0).choices(range(model.config.vocab_size), k=length)
    sequence = Sequence(tokens, Sampling())
    sequence.pages.extend(range(pages_for(length)))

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


def _bytes_read(model: Model, depth: int) -> float:
    """For one token: its memory, and the weights that it meets."""
    graph, plan = model.program.graph, model.plan
    sizes, config = {tensor.name: tensor.nbytes for tensor in plan.tensors}, model.config
    shares = {
        lib.LB_EMBED: 0,
        lib.LB_EXPERTS: config.num_experts_per_tok / (config.num_experts or 1),
    }
    weights = sum(sizes[name] * shares.get(op.kind, 1) for op in graph.ops for name in op.weights)
    caches = sum(
        min(depth, c.window or depth) * c.token_bytes(plan.limits.kv_types) for c in graph.caches
    )
    return weights + caches + sum(4 * state.rows * state.columns for state in graph.states)
