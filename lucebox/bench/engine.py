"""Times the engine alone, with no HTTP and no text."""

import random
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lucebox.engine import NONE, Row, Sampling, Sequence, Tensor, pages_for
from lucebox.engine.native import lib
from lucebox.engine.ops import Op
from lucebox.errors import LuceboxError
from lucebox.loader.model import Model, load_model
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


class Bench:
    """A model with `depth` random tokens in its cache, and the steps to time from there."""

    def __init__(self, settings: Settings, depth: int) -> None:
        length = depth + PREFILL_TOKENS
        if settings.max_ctx and settings.max_ctx < length:
            raise LuceboxError(f"a depth of {depth} needs a context of {length}")
        changes = {"max_ctx": length, "speculation": "off"}
        self.model = load_model(settings.model_copy(update=changes))
        self.depth = depth
        self._tokens = random.Random(0).choices(range(self.model.config.vocab_size), k=length)
        self._tensors = {tensor.name: tensor for tensor in self.model.plan.tensors}
        self.sequence = Sequence(self._tokens, Sampling())
        self.sequence.pages.extend(range(pages_for(length)))
        self.prefill = list(self._steps(depth, PREFILL_TOKENS, settings.chunk))
        self.decode = list(self._steps(depth, DECODE_TOKENS, 1))
        for rows in self._steps(0, depth or 8, settings.chunk):
            self.model.program.step(rows, [self.sequence])

    def rate(self, steps: list[list[Row]]) -> float:
        began = time.perf_counter()
        for rows in steps:
            self.model.program.step(rows, [self.sequence])
        return sum(map(len, steps)) / (time.perf_counter() - began)

    @property
    def token_bytes(self) -> float:
        return sum(map(self.bytes_read, self.model.program.graph.ops))

    def bytes_read(self, op: Op) -> float:
        return bytes_read(self.model, self._tensors, op, self.depth + DECODE_TOKENS // 2)

    def products(self, op: Op, rows: list[Row]) -> float:
        """Multiplications by the op's matrices, in a step of these rows."""
        matrices = [t for name in op.weights if not (t := self._tensors[name]).is_vector]
        count = sum(row.output or not op.operands[0].selected for row in rows)
        return count * sum(t.rows * t.columns for t in matrices) * _share_used(self.model, op)

    def _steps(self, start: int, count: int, chunk: int) -> Iterator[list[Row]]:
        for first in range(start, start + count, chunk):
            positions = range(first, min(first + chunk, start + count))
            yield [
                Row(self._tokens[p], p, parent=i - 1 if i else NONE, output=p == positions[-1])
                for i, p in enumerate(positions)
            ]


def bytes_read(model: Model, tensors: Mapping[str, Tensor], op: Op, depth: int) -> float:
    """What an op reads to decode one token at this depth: its weights, cache and state."""
    graph = model.program.graph
    size = sum(tensors[name].nbytes for name in op.weights) * _share_used(model, op)
    if op.kind == lib.LB_ATTENTION:
        cache, types = graph.caches[op.cache], model.plan.limits.kv_types
        size += min(depth, cache.window or depth) * cache.token_bytes(types)
    if op.state != NONE:
        size += 4 * graph.states[op.state].rows * graph.states[op.state].columns
    return size


def _share_used(model: Model, op: Op) -> float:
    if op.kind == lib.LB_EXPERTS:
        return model.config.num_experts_per_tok / (model.config.num_experts or 1)
    return 0 if op.kind == lib.LB_EMBED else 1


def measure(bench: Bench, runs: int) -> Rates:
    """Medians of `runs`."""
    model = bench.model
    prefill = statistics.median(bench.rate(bench.prefill) for _ in range(runs))
    decode = statistics.median(bench.rate(bench.decode) for _ in range(runs))
    return Rates(
        model=model.checkpoint.name,
        weights=model.weight_types[0],
        kernels=model.device.kernels,
        threads=model.device.threads,
        depth=bench.depth,
        prefill=round(prefill, 2),
        decode=round(decode, 2),
        decode_gb_per_s=round(decode * bench.token_bytes / 1e9, 2),
    )
