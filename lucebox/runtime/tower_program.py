"""A vision tower's graph, made ready to run in little memory.

Every buffer of a program has room for its largest step, and only attention needs a whole image at
once. So the passes without it, which have the widest rows, get a program with few rows.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lucebox.engine import (
    Device,
    Graph,
    ImageSpan,
    Limits,
    Program,
    Sampling,
    Sequence,
    Tensor,
    Weights,
    pages_for,
    program_memory,
    weights_memory,
)
from lucebox.engine.batch import Rows
from lucebox.models.vision import Grid, Vectors

FEW_ROWS = 128  # These are still enough for a matmul to be bound by arithmetic.

Slices = Generator[None, None, Vectors]


class _Part(NamedTuple):
    pass_indices: list[int]  # in the whole graph
    graph: Graph
    limits: Limits


class TowerProgram:
    def __init__(self, graph: Graph, weights: Weights, limits: Limits) -> None:
        """`limits` are those of the largest grid. Closing the weights frees this too."""
        self.limits = limits
        self.memory_bytes = weights.nbytes  # with the weights
        self._passes: dict[int, tuple[Program, int]] = {}
        for part in _parts(graph, limits):
            program = Program(part.graph, [weights], part.limits)
            self.memory_bytes += program.memory.total(part.limits)
            for own_index, index in enumerate(part.pass_indices):
                self._passes[index] = program, own_index

    @staticmethod
    def planned_bytes(device: Device, graph: Graph, tensors: list[Tensor], limits: Limits) -> int:
        """Returns the `memory_bytes` that it would have on such a device."""
        return weights_memory(device, tensors) + sum(
            program_memory(device, part.graph, tensors, part.limits).total(part.limits)
            for part in _parts(graph, limits)
        )

    def slices(self, pass_index: int, grid: Grid, inputs: Vectors) -> Slices:
        """Returns an engine task that does what a `RunPass` does."""
        program, own_index = self._passes[pass_index]
        if program.graph.caches:
            return _step(program, own_index, grid, inputs)
        return _steps_of_few_rows(program, own_index, inputs)

    def run(self, pass_index: int, grid: Grid, inputs: Vectors) -> Vectors:
        """This is a `RunPass` for a caller that has the device to itself."""
        slices = self.slices(pass_index, grid, inputs)
        while True:
            try:
                next(slices)
            except StopIteration as end:
                return np.asarray(end.value)


def _parts(graph: Graph, limits: Limits) -> Iterator[_Part]:
    passes = graph.ops_by_pass()
    attending = [index for index, ops in enumerate(passes) if any(op.uses_cache for op in ops)]
    if attending:
        yield _Part(attending, graph.subgraph(attending), limits)
    if others := [index for index in range(len(passes)) if index not in attending]:
        rows = min(FEW_ROWS, limits.rows)
        few = replace(limits, rows=rows, outputs=rows, context=rows, pages=pages_for(rows))
        yield _Part(others, graph.subgraph(others), few)


def _step(program: Program, pass_index: int, grid: Grid, inputs: Vectors) -> Slices:
    sequence = Sequence((), Sampling())
    sequence.pages.extend(range(pages_for(grid.cells)))
    sequence.images = (ImageSpan(0, *grid),)
    rows = Rows(grid.cells)
    rows.add_sequence([0] * grid.cells, 0)
    return program.forward_in_slices(rows, [sequence], pass_index, inputs)


def _steps_of_few_rows(program: Program, pass_index: int, inputs: Vectors) -> Slices:
    outputs = []
    for start in range(0, len(inputs), program.limits.rows):
        vectors = inputs[start : start + program.limits.rows]
        outputs.append((yield from _step(program, pass_index, Grid(1, len(vectors)), vectors)))
    return np.concatenate(outputs)
