"""What a graph holds, and how that falls into passes. `Graph` adds a method for each op."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from lucebox.engine.native import lib
from lucebox.engine.ops import KvCacheSpec, Op, StateSpec, Value
from lucebox.engine.tensor import Tensor


class OpList:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.caches: list[KvCacheSpec] = []
        self.states: list[StateSpec] = []
        self.tensors: dict[str, Tensor] = {}  # in order of first use
        self.passes: list[range] = []  # the indices of each finished pass's ops
        self.layer_starts: list[int] = []  # the index of each layer's first op, in the first pass

    @property
    def uses_slots(self) -> bool:
        """This is true if each sequence needs a state slot of its own."""
        return bool(self.states) or any(cache.window for cache in self.caches)

    @property
    def expert_stacks(self) -> set[str]:
        """These name the tensors that can be offloaded."""
        names = (name for op in self.ops if op.kind == lib.LB_EXPERTS for name in op.weights)
        return {name for name in names if not self.tensors[name].is_vector}

    def kv_cache(self, cache: KvCacheSpec) -> int:
        self.caches.append(cache)
        return len(self.caches) - 1

    def state(self, rows: int, columns: int) -> int:
        self.states.append(StateSpec(rows, columns))
        return len(self.states) - 1

    def all_passes(self) -> list[range]:
        """Returns the finished passes, and then any further ops as a pass that returns nothing."""
        unfinished = range(self._pass_start, len(self.ops))
        return [*self.passes, unfinished] if unfinished else list(self.passes)

    def ops_by_pass(self) -> list[list[Op]]:
        return [self.ops[indices.start : indices.stop] for indices in self.all_passes()]

    def subgraph(self, pass_indices: Sequence[int]) -> Self:
        passes = self.ops_by_pass()
        part = self.with_passes(passes[index] for index in pass_indices)
        if pass_indices[0] == 0:
            part.layer_starts = list(self.layer_starts)
        return part

    def with_passes(self, passes: Iterable[list[Op]]) -> Self:
        """Returns a graph of these passes, with only the caches, states and tensors they use.

        Those are numbered in order of use, so that where a model is cut does not reorder them.
        """
        part = type(self)()
        ops: list[Op] = []
        for own_ops in passes:
            part.passes.append(range(len(ops), len(ops) + len(own_ops)))
            ops += own_ops

        caches = {lib.LB_NONE: lib.LB_NONE}  # from the old index to the new
        for index in dict.fromkeys(op.cache for op in ops if op.cache != lib.LB_NONE):
            caches[index] = part.kv_cache(self.caches[index])
        states = {lib.LB_NONE: lib.LB_NONE}
        for index in dict.fromkeys(op.state for op in ops if op.state != lib.LB_NONE):
            states[index] = part.state(*self.states[index])
        part.ops = [
            replace(op, cache=caches[op.cache], state=states[op.state]) if op.uses_cache else op
            for op in ops
        ]
        part.tensors = {name: self.tensors[name] for op in ops for name in op.weights}
        return part

    @property
    def _pass_start(self) -> int:
        """This is the index of the first op of the pass that is being described."""
        return self.passes[-1].stop if self.passes else 0

    def _end_pass(self) -> int:
        """Ends a pass with the newest op, which takes its result, and returns the pass's index."""
        if not self.ops[-1].inputs[0].selected:
            self._select_tail()
        self.passes.append(range(self._pass_start, len(self.ops)))
        return len(self.passes) - 1

    def _select_tail(self) -> None:
        """Makes the ops after the last that needs all rows compute only the output rows."""
        tail_start = len(self.ops)
        while tail_start > self._pass_start and not self.ops[tail_start - 1].needs_all_rows:
            tail_start -= 1
        tail = self.ops[tail_start:]
        del self.ops[tail_start:]

        computed = {value for op in self.ops for value in op.outputs}
        selected = {
            value: Value(value.width, selected=True) for op in tail for value in op.operands
        }
        for value in selected:
            if value in computed:
                self.ops.append(Op("select", lib.LB_SELECT, (value,), (selected[value],)))
        for op in tail:
            inputs = tuple(selected[value] for value in op.inputs)
            outputs = tuple(selected[value] for value in op.outputs)
            self.ops.append(replace(op, inputs=inputs, outputs=outputs))
