"""Describes a forward pass as a list of ops. lucebox.h says what each op computes."""

from dataclasses import dataclass
from typing import NamedTuple

from lucebox.engine.native import lib
from lucebox.engine.tensor import Tensor, WeightType

KV_TYPE = WeightType.F16


@dataclass(frozen=True, eq=False)
class Value:
    """A row of floats for each row of a step or, once `selected`, for each output row."""

    width: int
    selected: bool = False


class Cache(NamedTuple):
    heads: int
    head_dim: int


@dataclass(frozen=True)
class Op:
    name: str
    kind: int
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    weights: tuple[str, ...] = ()
    flags: int = 0
    cache: int = lib.LB_NONE
    head_dim: int = 0
    scalar: float = 0.0


class Graph:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.caches: list[Cache] = []
        self.tensors: dict[str, Tensor] = {}  # in order of first use

    def embed(self, table: Tensor) -> Value:
        out = Value(table.columns)
        self.ops.append(Op(table.name, lib.LB_EMBED, (), (out,), self._use(table)))
        return out

    def rms_norm(self, x: Value, gains: Tensor, epsilon: float) -> Value:
        out, weights = Value(x.width, x.selected), self._use(gains)
        self.ops.append(Op(gains.name, lib.LB_RMS_NORM, (x,), (out,), weights, scalar=epsilon))
        return out

    def matmul(self, x: Value, *matrices: Tensor) -> tuple[Value, ...]:
        """Up to three products of one input, which is then quantised only once."""
        outs = tuple(Value(matrix.rows, x.selected) for matrix in matrices)
        self.ops.append(Op(matrices[0].name, lib.LB_MATMUL, (x,), outs, self._use(*matrices)))
        return outs

    def add_matmul(self, total: Value, x: Value, matrix: Tensor) -> None:
        weights = self._use(matrix)
        self.ops.append(Op(matrix.name, lib.LB_MATMUL, (x,), (total,), weights, lib.LB_ACCUMULATE))

    def gated(self, x: Value, gate: Tensor, up: Tensor) -> Value:
        out = Value(gate.rows, x.selected)
        self.ops.append(Op(gate.name, lib.LB_GATED, (x,), (out,), self._use(gate, up)))
        return out

    def angles(self, frequencies: Tensor) -> Value:
        out = Value(2 * frequencies.columns)
        self.ops.append(Op(frequencies.name, lib.LB_ANGLES, (), (out,), self._use(frequencies)))
        return out

    def rope(self, name: str, x: Value, angles: Value, head_dim: int, neighbours: bool) -> None:
        flags = lib.LB_NEIGHBOURS if neighbours else 0
        self.ops.append(Op(name, lib.LB_ROPE, (angles,), (x,), flags=flags, head_dim=head_dim))

    def attention(
        self, name: str, q: Value, k: Value, v: Value, head_dim: int, scale: float
    ) -> Value:
        cache, out = len(self.caches), Value(q.width)
        self.caches.append(Cache(k.width // head_dim, head_dim))
        self.ops.append(Op(f"{name}.store", lib.LB_STORE_KV, (k, v), cache=cache))
        self.ops.append(Op(name, lib.LB_ATTENTION, (q,), (out,), cache=cache, scalar=scale))
        return out

    def select(self, x: Value) -> Value:
        out = Value(x.width, selected=True)
        self.ops.append(Op("select", lib.LB_SELECT, (x,), (out,)))
        return out

    def sample(self, logits: Value) -> None:
        self.ops.append(Op("sample", lib.LB_SAMPLE, (logits,)))

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(2 * KV_TYPE.bytes_for(cache.heads * cache.head_dim) for cache in self.caches)

    def assign_buffers(self) -> dict[Value, int]:
        """Numbers the values. One takes over the buffer of a dead one of its shape."""
        last_use = {value: op for op in self.ops for value in op.inputs + op.outputs}
        buffers: dict[Value, int] = {}
        free: dict[tuple[int, bool], list[int]] = {}
        count = 0
        for op in self.ops:
            operands = dict.fromkeys(op.inputs + op.outputs)
            for value in (v for v in operands if v not in buffers):
                if spare := free.get((value.width, value.selected)):
                    buffers[value] = spare.pop()
                else:
                    buffers[value], count = count, count + 1
            for value in (v for v in operands if last_use[v] is op):
                free.setdefault((value.width, value.selected), []).append(buffers[value])
        return buffers

    def _use(self, *tensors: Tensor) -> tuple[str, ...]:
        for tensor in tensors:
            self.tensors[tensor.name] = (
                tensor.converted(WeightType.F32) if tensor.is_vector else tensor
            )
        return tuple(tensor.name for tensor in tensors)
