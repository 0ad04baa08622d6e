"""A graph made ready to run: validated by the engine, with all its memory reserved."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.engine.batch import NONE, Row, SampledToken, Sequence, native_batch
from lucebox.engine.device import Weights
from lucebox.engine.graph import Graph
from lucebox.engine.native import checked, ffi, lib, owned
from lucebox.engine.ops import KvTypes, Op, Value

MOST_LAUNCHES = 32  # of an op


@dataclass(frozen=True)
class Limits:
    rows: int  # in a step
    outputs: int  # in a step
    context: int  # positions in a sequence
    pages: int
    slots: int = 1
    kv_types: KvTypes = KvTypes()  # noqa: RUF009 (a tuple)


class CacheUnit(IntEnum):
    PAGE = lib.LB_PAGE
    SLOT = lib.LB_SLOT


class Launch(NamedTuple):
    """One run of a kernel on a GPU."""

    op: Op
    kernel: str
    seconds: float


class Program:
    """`number` is always that of one of the graph's passes."""

    def __init__(self, graph: Graph, weights: list[Weights], limits: Limits) -> None:
        types = [kind.code for kind in limits.kv_types]
        self._tensors = {name: h for group in weights for name, h in group.handles.items()}
        self.graph = graph
        self.weights = weights
        self.limits = limits
        self._buffers = graph.assign_buffers()
        self._names = [ffi.new("char[]", op.name.encode()) for op in graph.ops]
        shapes = {index: (value.width, value.selected) for value, index in self._buffers.items()}
        spec = {
            "ops": ffi.new("lb_op[]", list(map(self._native_op, graph.ops, self._names))),
            "buffers": ffi.new("lb_buffer_spec[]", [shapes[i] for i in range(len(shapes))]),
            "caches": ffi.new("lb_cache_spec[]", [(*cache, *types) for cache in graph.caches]),
            "states": ffi.new("lb_state_spec[]", graph.states),
            "op_count": len(graph.ops),
            "buffer_count": len(shapes),
            "cache_count": len(graph.caches),
            "state_count": len(graph.states),
            "max_rows": limits.rows,
            "max_outputs": limits.outputs,
            "context": limits.context,
            "pages": limits.pages,
            "slots": limits.slots,
        }
        created = lib.lb_program_create(
            weights[0].device.handle, ffi.new("lb_program_spec *", spec)
        )
        self._handle = owned(created, lib.lb_program_destroy)
        self._picks = ffi.new("lb_sampled_token[]", limits.outputs)

    def step(
        self, rows: list[Row], sequences: list[Sequence], number: int = 0
    ) -> list[SampledToken]:
        """Computes the rows, and returns a pick for each output row."""
        with native_batch(rows, sequences, number) as batch:
            checked(lib.lb_step(self._handle, batch, self._picks))
        return [
            SampledToken.from_native(self._picks[i]) for i in range(sum(row.output for row in rows))
        ]

    def timed_step(self, rows: list[Row], sequences: list[Sequence]) -> dict[Op, float]:
        """A step of the first pass. Returns the seconds that each op took."""
        ops = [self.graph.ops[index] for index in self.graph.passes[0]]
        seconds = ffi.new("double[]", len(ops))
        with native_batch(rows, sequences, 0) as batch:
            checked(lib.lb_timed_step(self._handle, batch, self._picks, seconds))
        return dict(zip(ops, seconds, strict=True))

    def profiled_step(self, rows: list[Row], sequences: list[Sequence]) -> list[Launch]:
        """A step of the first pass on a GPU, whose launches the device itself times."""
        count = ffi.new("int32_t *", MOST_LAUNCHES * len(self.graph.ops))
        launches = ffi.new("lb_launch[]", count[0])
        with native_batch(rows, sequences, 0) as batch:
            checked(lib.lb_profile_step(self._handle, batch, self._picks, launches, count))
        return [
            Launch(self.graph.ops[launch.op], ffi.string(launch.kernel).decode(), launch.seconds)
            for launch in launches[0 : count[0]]
        ]

    def resample(self, rows: list[Row], sequences: list[Sequence], row: int) -> SampledToken:
        """From the logits of the step just run, under the row's present mask and forced token."""
        with native_batch(rows, sequences, 0) as batch:
            checked(lib.lb_resample(self._handle, batch, row, self._picks))
        return SampledToken.from_native(self._picks[0])

    def commit(self, rows: list[Row], sequences: list[Sequence], last: int) -> None:
        """Keeps the drafts of the step just run that lead to the row `last`."""
        with native_batch(rows, sequences, 0) as batch:
            checked(lib.lb_commit(self._handle, batch, last))

    def unit_bytes(self, unit: CacheUnit) -> int:
        return int(lib.lb_unit_bytes(self._handle, unit))

    def copy(self, unit: CacheUnit, to: int, source: int) -> None:
        checked(lib.lb_copy(self._handle, unit, to, source, ffi.NULL, 0))

    def read(self, unit: CacheUnit, index: int) -> bytearray:
        data = bytearray(lib.lb_unit_bytes(self._handle, unit))
        checked(lib.lb_copy(self._handle, unit, NONE, index, ffi.from_buffer(data), len(data)))
        return data

    def write(self, unit: CacheUnit, index: int, data: bytes | memoryview) -> None:
        checked(lib.lb_copy(self._handle, unit, index, NONE, ffi.from_buffer(data), len(data)))

    def trace(
        self, rows: list[Row], sequences: list[Sequence], op: Op
    ) -> list[NDArray[np.float32]]:
        """Computes the rows as far as `op`, and returns that op's outputs."""
        index = self.graph.ops.index(op)
        number = sum(done.stop <= index for done in self.graph.passes)
        results = []
        for value in op.outputs:
            count = sum(row.output or not value.selected for row in rows)
            out = np.empty((count, value.width), np.float32)
            pointer, buffer = ffi.cast("float *", out.ctypes.data), self._buffers[value]
            with native_batch(rows, sequences, number) as batch:
                checked(lib.lb_trace(self._handle, batch, index, buffer, pointer, out.size))
            results.append(out)
        return results

    def _native_op(self, op: Op, name: Any) -> dict[str, Any]:
        def buffers(values: tuple[Value, ...]) -> list[int]:
            return [self._buffers[v] for v in values] + [NONE] * (lib.LB_OPERANDS - len(values))

        return {
            "name": name,
            "kind": op.kind,
            "flags": op.flags,
            "in": buffers(op.inputs),
            "out": buffers(op.outputs),
            "weights": [self._tensors[weight] for weight in op.weights],
            "activation": op.activation,
            "cache": op.cache,
            "state": op.state,
            "head_dim": op.head_dim,
            "scalar": op.scalar,
        }
