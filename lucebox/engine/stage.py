"""Hands a graph to the engine, as a program on one device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lucebox.engine.batch import NONE
from lucebox.engine.device import Device, Weights
from lucebox.engine.graph import Graph
from lucebox.engine.memory import CacheUnit, ExpertStats, Limits, ProgramMemory
from lucebox.engine.native import Handle, checked, ffi, lib
from lucebox.engine.ops import Op, Value
from lucebox.errors import EngineError


class Stage:
    """The passes of a program that run on one device. It owns their lb_program."""

    def __init__(
        self, graph: Graph, device: Device, weights: list[Weights], limits: Limits
    ) -> None:
        self.graph = graph
        self.device = device
        self.buffers = graph.assign_buffers()
        self.passes = graph.all_passes()
        self.output_widths = [_output_width(graph, ops) for ops in self.passes]
        self._op_names = [ffi.new("char[]", op.name.encode()) for op in graph.ops]

        tensors: dict[str, Any] = {}
        for group in weights:
            tensors |= group.native_tensors
        fields = self._spec_fields(tensors, limits)
        pointer = lib.lb_program_create(device.handle.pointer, ffi.new("lb_program_spec *", fields))
        used = [group.handle for group in weights]
        self.handle = Handle("program", pointer, lib.lb_program_destroy, used)
        memory = lib.lb_program_memory(pointer)
        self.memory = ProgramMemory(memory.working, memory.page, memory.slot, memory.expert_cache)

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

    def _spec_fields(self, tensors: dict[str, Any], limits: Limits) -> dict[str, Any]:
        """Returns the fields of an lb_program_spec. They own its arrays."""
        graph = self.graph
        passes = [
            (len(ops), _input_width(graph, ops), output_width)
            for ops, output_width in zip(self.passes, self.output_widths, strict=True)
        ]
        ops = [
            self._op_fields(op, name, tensors)
            for op, name in zip(graph.ops, self._op_names, strict=True)
        ]
        values = {index: value for value, index in self.buffers.items()}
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
        return [self.buffers[value] for value in values] + padding


def _input_width(graph: Graph, ops: range) -> int:
    for op in graph.ops[ops.start : ops.stop]:
        if op.kind == lib.LB_INPUT and op.outputs:
            return op.outputs[0].width
    return 0


def _output_width(graph: Graph, ops: range) -> int:
    for op in graph.ops[ops.start : ops.stop]:
        if op.kind == lib.LB_OUTPUT and op.inputs:
            return op.inputs[0].width
    return 0
