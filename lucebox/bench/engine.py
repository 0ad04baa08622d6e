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
WARMUP_TOKENS = 8
STATE_VALUE_BYTES = 4  # Recurrent states are float32.

Steps = list[list[Row]]


@dataclass(frozen=True)
class EngineRates:
    """The field names are the keys of `lucebox bench --json`."""

    model: str
    weights: str
    device: str
    expert_cache_bytes: int
    kernels: str
    threads: int
    depth: int
    prefill: float  # tokens a second
    decode: float  # tokens a second
    decode_gb_per_s: float


class EngineBench:
    """Holds a model with `depth` random tokens in its KV cache, and the steps to time."""

    def __init__(self, settings: Settings, depth: int, prefill: int = PREFILL_TOKENS) -> None:
        length = depth + max(prefill, DECODE_TOKENS)
        if settings.max_ctx and settings.max_ctx < length:
            raise LuceboxError(f"a depth of {depth} needs a context of {length}")
        changes = {"max_ctx": length, "speculation": "off"}
        self.model = load_model(settings.model_copy(update=changes))
        self.depth = depth
        self._prefill_tokens = prefill
        self._rng = random.Random(0)
        self._tensors = {tensor.name: tensor for tensor in self.model.plan.tensors}
        self.sequence = Sequence(self._random_tokens(length), Sampling())
        self.sequence.pages.extend(range(pages_for(length)))
        for rows in self._steps(0, depth or WARMUP_TOKENS, self.model.plan.chunk):
            self.model.program.step(rows, [self.sequence])

    def prefill_steps(self) -> Steps:
        return list(self._steps(self.depth, self._prefill_tokens, self.model.plan.chunk))

    def decode_steps(self) -> Steps:
        return list(self._steps(self.depth, DECODE_TOKENS, 1))

    def measure(self, runs: int) -> EngineRates:
        """Returns the median rates of this many runs."""
        prefill = statistics.median(self._rate(self.prefill_steps()) for _ in range(runs))
        decode = statistics.median(self._rate(self.decode_steps()) for _ in range(runs))
        return EngineRates(
            model=self.model.checkpoint.name,
            weights=self.model.weight_types[0],
            device=self.model.plan.device,
            expert_cache_bytes=self.model.plan.expert_cache,
            kernels=self.model.device.kernels,
            threads=self.model.device.threads,
            depth=self.depth,
            prefill=round(prefill, 2),
            decode=round(decode, 2),
            decode_gb_per_s=round(decode * self.token_bytes / 1e9, 2),
        )

    @property
    def token_bytes(self) -> float:
        """Returns the bytes that are read to decode one token."""
        return sum(self.bytes_read(op) for op in self.model.program.graph.ops)

    def bytes_read(self, op: Op) -> float:
        mean_depth = self.depth + DECODE_TOKENS // 2
        return bytes_read(self.model, self._tensors, op, mean_depth)

    def multiply_adds(self, op: Op, rows: list[Row]) -> float:
        """Returns the multiply-adds by the op's matrices in a step of these rows."""
        if op.operands[0].selected:
            rows = [row for row in rows if row.output]
        weights = [self._tensors[name] for name in op.weights]
        per_row = sum(weight.rows * weight.columns for weight in weights if not weight.is_vector)
        return len(rows) * per_row * _active_fraction(self.model, op)

    def _rate(self, steps: Steps) -> float:
        started_at = time.perf_counter()
        for rows in steps:
            self.model.program.step(rows, [self.sequence])
        return sum(map(len, steps)) / (time.perf_counter() - started_at)

    def _steps(self, start: int, count: int, chunk: int) -> Iterator[list[Row]]:
        """Each call has other tokens, or a repeated run would find all its experts cached."""
        tokens = self._random_tokens(count)
        end = start + count
        for first in range(start, end, chunk):
            positions = range(first, min(first + chunk, end))
            rows = []
            for index, position in enumerate(positions):
                parent = index - 1 if index else NONE
                is_last = position == positions[-1]
                rows.append(Row(tokens[position - start], position, parent=parent, output=is_last))
            yield rows

    def _random_tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(self.model.config.vocab_size), k=count)


def bytes_read(model: Model, tensors: Mapping[str, Tensor], op: Op, depth: int) -> float:
    """Returns the bytes of weights, KV cache and state that an op reads for a token at `depth`."""
    graph = model.program.graph
    size = sum(tensors[name].nbytes for name in op.weights) * _active_fraction(model, op)
    if op.kind == lib.LB_ATTENTION:
        cache = graph.caches[op.cache]
        attended_tokens = min(depth, cache.window or depth)
        size += attended_tokens * cache.token_bytes(model.plan.limits.kv_types)
    if op.state != NONE:
        state = graph.states[op.state]
        size += STATE_VALUE_BYTES * state.rows * state.columns
    return size


def _active_fraction(model: Model, op: Op) -> float:
    """Returns the fraction of the op's weights that one token uses."""
    if op.kind == lib.LB_EXPERTS:
        return model.config.num_experts_per_tok / (model.config.num_experts or 1)
    if op.kind == lib.LB_EMBED:
        return 0  # One row of the table is too little to count.
    return 1
