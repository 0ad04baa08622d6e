"""A graph made ready to run: validated by the engine, with all its memory reserved."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lucebox.engine.batch import NONE, Pick, Row, Sequence, native_batch
from lucebox.engine.device import Weights
from lucebox.engine.graph import Graph, Op, Value
from lucebox.engine.native import checked, ffi, lib, owned


@dataclass(frozen=True)
class Limits:
    rows: int  # in a step
    outputs: int  # in a step
    context: int  # positions in a sequence
    pages: int


class Program:
    def __init__(self, graph: Graph, weights: Weights, limits: Limits) -> None:
        self.graph = graph
        self.weights = weights
        self.limits = limits
        self._buffers = graph.assign_buffers()
        self._names = [ffi.new("char[]", op.name.encode()) for op in graph.ops]
        shapes = {index: (value.width, value.selected) for value, index in self._buffers.items()}
        spec = {
            "ops": ffi.new("lb_op[]", list(map(self._native_op, graph.ops, self._names))),
            "buffers": ffi.new("lb_buffer_spec[]", [shapes[i] for i in range(len(shapes))]),
            "caches": ffi.new("lb_cache_spec[]", graph.caches),
            "op_count": len(graph.ops),
            "buffer_count": len(shapes),
            "cache_count": len(graph.caches),
            "max_rows": limits.rows,
            "max_outputs": limits.outputs,
            "context": limits.context,
            "pages": limits.pages,
        }
        created = lib.lb_program_create(weights.device.handle, ffi.new("lb_program_spec *", spec))
        self._handle = owned(created, lib.lb_program_destroy)
        self._picks = ffi.new("lb_pick[]", limits.outputs)

    def step(self, rows: list[Row], sequences: list[Sequence]) -> list[Pick]:
        """Computes the rows, and returns a pick for each output row."""
        with native_batch(rows, sequences) as batch:
            checked(lib.lb_step(self._handle, batch, self._picks))
        return [Pick.from_native(self._picks[i]) for i in range(sum(row.output for row in rows))]

    def commit(self, rows: list[Row], sequences: list[Sequence], last: int) -> None:
        """Keeps the drafts of the step just run that lead to the row `last`."""
        with native_batch(rows, sequences) as batch:
            checked(lib.lb_commit(self._handle, batch, last))

    def trace(
        self, rows: list[Row], sequences: list[Sequence], op: Op
    ) -> list[NDArray[np.float32]]:
        """Computes the rows as far as `op`, and returns that op's outputs."""
        index = self.graph.ops.index(op)
        results = []
        for value in op.outputs:
            count = sum(row.output or not value.selected for row in rows)
            out = np.empty((count, value.width), np.float32)
            pointer, buffer = ffi.cast("float *", out.ctypes.data), self._buffers[value]
            with native_batch(rows, sequences) as batch:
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
            "weights": [self.weights.handles[weight] for weight in op.weights],
            "cache": op.cache,
            "head_dim": op.head_dim,
            "scalar": op.scalar,
        }
