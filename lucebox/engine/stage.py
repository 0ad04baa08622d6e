"""Hands one device's ops to the engine, as an lb_program."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.engine.assignment import Assignment
from lucebox.engine.batch import NONE, NativeBatch, SampledTokens
from lucebox.engine.device import Weights
from lucebox.engine.graph import Graph
from lucebox.engine.memory import CacheUnit, ExpertStats, Limits, ProgramMemory
from lucebox.engine.native import Handle, checked, ffi, lib
from lucebox.engine.ops import Op, Value
from lucebox.errors import EngineError

MAX_LAUNCHES_PER_OP = 32


class KernelLaunch(NamedTuple):
    """One run of a kernel on a GPU."""

    op: Op
    kernel: str
    seconds: float


class Stage:
    """What one device runs of a program: whole passes, or some layers of the first.

    Batches name its own passes, which are counted from 0. Ops are those of the whole graph.
    """

    def __init__(self, whole: Graph, assignment: Assignment, weights: list[Weights]) -> None:
        self.device, limits, passes = assignment
        self.passes = list(passes.values())
        self.ops = [op for ops in self.passes for op in ops]
        self.output_widths = [_output_width(ops) for ops in self.passes]
        self._is_whole = self.ops == whole.ops
        self._graph = whole if self._is_whole else whole.with_passes(self.passes)
        self._buffers = _assign_buffers(self.ops)
        self._op_names = [ffi.new("char[]", op.name.encode()) for op in self.ops]
        self._max_outputs = limits.outputs

        self.weights = [group for group in weights if group.device is self.device]
        tensors: dict[str, Any] = {}
        for group in self.weights:
            tensors |= group.native_tensors
        fields = self._spec_fields(tensors, limits)
        spec = ffi.new("lb_program_spec *", fields)
        pointer = lib.lb_program_create(self.device.handle.pointer, spec)
        used = [self.device.handle, *(group.handle for group in self.weights)]
        self.handle = Handle("program", pointer, lib.lb_program_destroy, used)
        memory = lib.lb_program_memory(pointer)
        self.memory = ProgramMemory(*(getattr(memory, field) for field in ProgramMemory._fields))

    def submit(self, batch: NativeBatch, results: Any) -> None:
        checked(lib.lb_submit(self.handle.pointer, batch.pointer, results))

    def wait(self) -> None:
        checked(lib.lb_wait(self.handle.pointer))

    def run(self, batch: NativeBatch) -> None:
        """Runs its first pass alone, on whatever was last sent to it, and drops the results."""
        results = self._spare_results()
        self.submit(batch, results)
        self.wait()

    def trace(self, batch: NativeBatch, op: Op) -> list[NDArray[np.float32]]:
        index = self.ops.index(op)
        results = []
        for value in op.outputs:
            rows = batch.output_count if value.selected else len(batch.rows)
            out = np.empty((rows, value.width), np.float32)
            room = ffi.from_buffer("float[]", out)
            buffer = self._buffers[value]
            checked(lib.lb_trace(self.handle.pointer, batch.pointer, index, buffer, room, out.size))
            results.append(out)
        return results

    def time_ops(self, batch: NativeBatch) -> list[tuple[Op, float]]:
        ops = self.passes[0]
        seconds = ffi.new("double[]", len(ops))
        results = self._spare_results()
        checked(lib.lb_timed_step(self.handle.pointer, batch.pointer, results, seconds))
        return list(zip(ops, seconds, strict=True))

    def time_kernels(self, batch: NativeBatch) -> list[KernelLaunch]:
        size = ffi.new("int32_t *", MAX_LAUNCHES_PER_OP * len(self.ops))
        launches = ffi.new("lb_launch[]", size[0])
        results = self._spare_results()
        checked(lib.lb_profile_step(self.handle.pointer, batch.pointer, results, launches, size))
        return [
            KernelLaunch(self.ops[launch.op], ffi.string(launch.kernel).decode(), launch.seconds)
            for launch in launches[0 : size[0]]
        ]

    def send_noise(self) -> None:
        """Leaves the next stage varied rows to run on by itself."""
        outbox = ffi.buffer(lib.lb_program_outbox(self.handle.pointer), self.memory.hand_over)
        np.random.default_rng(0).standard_normal(out=np.frombuffer(outbox, "f4"), dtype=np.float32)

    def unit_layout(self, unit: CacheUnit) -> list[str]:
        """Names its KV caches and then its states in a unit, as the whole graph numbers them."""

        def in_order(indices: Iterable[int]) -> list[int]:
            by_use = list(dict.fromkeys(index for index in indices if index != NONE))
            return sorted(by_use) if self._is_whole else by_use

        caches = zip(in_order(op.cache for op in self.ops), self._graph.caches, strict=False)
        is_slot = unit == CacheUnit.SLOT
        pieces = [f"cache {index}" for index, cache in caches if bool(cache.window) == is_slot]
        if is_slot:
            pieces += [f"state {index}" for index in in_order(op.state for op in self.ops)]
        return pieces

    def unit_bytes(self, unit: CacheUnit) -> int:
        return self.memory.page if unit == CacheUnit.PAGE else self.memory.slot

    @property
    def expert_stats(self) -> ExpertStats:
        stats = lib.lb_expert_cache_stats(self.handle.pointer)
        return ExpertStats(*(getattr(stats, field) for field in ExpertStats._fields))

    def read_use_counts(self) -> NDArray[np.float32]:
        counts = np.empty(self.expert_stats.experts, np.float32)
        room = ffi.from_buffer("float[]", counts)
        checked(lib.lb_read_use_counts(self.handle.pointer, room, len(counts)))
        return counts

    def write_use_counts(self, counts: NDArray[np.float32]) -> None:
        values = ffi.from_buffer("float[]", counts)
        checked(lib.lb_write_use_counts(self.handle.pointer, values, len(counts)))

    def _spare_results(self) -> dict[str, Any]:
        """Returns room for the results of its first pass."""
        if self.passes[0][-1].kind == lib.LB_SAMPLE:
            return results_in(tokens=SampledTokens(self._max_outputs).native)
        if floats := self._max_outputs * self.output_widths[0]:
            return results_in(vectors=ffi.new("float[]", floats))
        return results_in()

    def _spec_fields(self, tensors: dict[str, Any], limits: Limits) -> dict[str, Any]:
        """Returns the fields of an lb_program_spec. They own its arrays."""
        graph = self._graph
        passes = [
            (len(ops), _input_width(ops), output_width)
            for ops, output_width in zip(self.passes, self.output_widths, strict=True)
        ]
        ops = [
            self._op_fields(op, name, tensors)
            for op, name in zip(graph.ops, self._op_names, strict=True)
        ]
        values = {index: value for value, index in self._buffers.items()}
        buffers = [(values[i].width, values[i].selected) for i in range(len(values))]
        key_type, value_type = limits.kv_types
        caches = [
            (*cache, key_type.code, (key_type if cache.latent_dim else value_type).code)
            for cache in graph.caches
        ]
        return {
            "passes": ffi.new("lb_pass_spec[]", passes),
            "ops": ffi.new("lb_op[]", ops),
            "buffers": ffi.new("lb_buffer_spec[]", buffers),
            "caches": ffi.new("lb_cache_spec[]", caches),
            "states": ffi.new("lb_state_spec[]", graph.states),
            "pass_count": len(passes),
            "op_count": len(ops),
            "buffer_count": len(buffers),
            "cache_count": len(caches),
            "state_count": len(graph.states),
            "max_rows": limits.rows,
            "max_outputs": limits.outputs,
            "context": limits.context,
            "pages": limits.pages,
            "slots": limits.slots,
            "expert_cache_bytes": limits.expert_cache,
        }

    def _op_fields(self, op: Op, name: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        for weight in op.weights:
            if weight not in tensors:
                raise EngineError(f"the weights on its device lack the tensor {weight}")
        return {
            "name": name,
            "kind": op.kind,
            "flags": op.flags,
            "in": self._operand_buffers(op.inputs),
            "out": self._operand_buffers(op.outputs),
            "weights": [tensors[weight] for weight in op.weights],
            "activation": op.activation,
            "cache": op.cache,
            "state": op.state,
            "head_dim": op.head_dim,
            "offset": op.offset,
            "period": op.period,
            "scalar": op.scalar,
        }

    def _operand_buffers(self, values: tuple[Value, ...]) -> list[int]:
        padding = [NONE] * (lib.LB_OPERANDS - len(values))
        return [self._buffers[value] for value in values] + padding


def results_in(tokens: Any = ffi.NULL, vectors: Any = ffi.NULL) -> dict[str, Any]:
    """Returns an lb_results. It names both fields, as cffi does not zero a struct argument."""
    return {"tokens": tokens, "vectors": vectors}


def _assign_buffers(ops: list[Op]) -> dict[Value, int]:
    """Gives each value a buffer, reusing that of a dead value of the same shape if it can."""
    last_use = {value: op for op in ops for value in op.operands}
    buffers: dict[Value, int] = {}
    free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    new_buffers = count()
    for op in ops:
        operands = dict.fromkeys(op.operands)
        for value in operands:
            if value not in buffers:
                reusable = free[value.width, value.selected]
                buffers[value] = reusable.pop() if reusable else next(new_buffers)
        for value in operands:
            if last_use[value] is op:
                free[value.width, value.selected].append(buffers[value])
    return buffers


def _input_width(ops: list[Op]) -> int:
    readers = (op for op in ops if op.kind == lib.LB_INPUT and op.outputs)
    return max((op.offset + op.outputs[0].width for op in readers), default=0)


def _output_width(ops: list[Op]) -> int:
    for op in ops:
        if op.kind == lib.LB_OUTPUT and op.inputs:
            return op.inputs[0].width
    return 0
