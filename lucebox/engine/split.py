"""A program whose drafter runs on another device."""

from dataclasses import replace

from lucebox.engine.batch import NONE, Row, SampledToken, Sequence
from lucebox.engine.device import Weights
from lucebox.engine.graph import Graph
from lucebox.engine.program import CacheUnit, Limits, Program


def only_pass(graph: Graph, number: int) -> Graph:
    """It must share no cache or state with the others."""
    part, ops = Graph(), [graph.ops[index] for index in graph.passes[number]]
    caches = {i: part.kv_cache(graph.caches[i]) for i in sorted({op.cache for op in ops} - {NONE})}
    states = {i: part.state(*graph.states[i]) for i in sorted({op.state for op in ops} - {NONE})}
    part.ops = [
        replace(op, cache=caches.get(op.cache, NONE), state=states.get(op.state, NONE))
        for op in ops
    ]
    part.tensors = {name: graph.tensors[name] for op in ops for name in op.weights}
    part.passes = [range(len(ops))]
    return part


class SplitProgram(Program):
    """The first pass with the first weights, and the second with the second. A page or a slot has
    a half on each device, so the prefix cache keeps both without knowing."""

    def __init__(self, graph: Graph, weights: list[Weights], limits: Limits) -> None:
        super().__init__(only_pass(graph, 0), weights[:1], limits)
        self._second = Program(only_pass(graph, 1), weights[1:], limits)
        self.graph, self.weights = graph, weights

    def step(
        self, rows: list[Row], sequences: list[Sequence], number: int = 0
    ) -> list[SampledToken]:
        return self._second.step(rows, sequences) if number else super().step(rows, sequences)

    def unit_bytes(self, unit: CacheUnit) -> int:
        return super().unit_bytes(unit) + self._second.unit_bytes(unit)

    def copy(self, unit: CacheUnit, to: int, source: int) -> None:
        super().copy(unit, to, source)
        self._second.copy(unit, to, source)

    def read(self, unit: CacheUnit, index: int) -> bytearray:
        return super().read(unit, index) + self._second.read(unit, index)

    def write(self, unit: CacheUnit, index: int, data: bytes | memoryview) -> None:
        seam = super().unit_bytes(unit)
        super().write(unit, index, data[:seam])
        self._second.write(unit, index, data[seam:])
