"""Cuts a graph's first pass between its layers, so that several devices can share it."""

from collections.abc import Callable, Hashable, Iterable
from itertools import accumulate
from typing import TypeVar

from lucebox.engine.batch import NONE
from lucebox.engine.graph import Graph
from lucebox.engine.native import lib
from lucebox.engine.ops import Op, Value
from lucebox.errors import EngineError

T = TypeVar("T", bound=Hashable)


def cuts(graph: Graph) -> list[int]:
    """Returns the layers at which a stage may start.

    A KV cache or a state lies with all the ops that use it. Further passes run in the last stage,
    so what they share with the first must lie there. Only the first stage takes input vectors.
    """
    if not graph.layer_starts:
        return []
    spans = _spans(graph.ops, _immovables).values()
    return [
        layer
        for layer, start in enumerate(graph.layer_starts)
        if layer and not any(first < start <= last for first, last in spans)
    ]


def part_of(graph: Graph, layers: range) -> Graph:
    """Returns what the device with these layers runs, with only the tensors that it needs.

    The first part has what precedes the layers. The last has what follows them, and all further
    passes.
    """
    count = len(graph.layer_starts)
    if layers == range(count):
        return graph
    further_passes = graph.ops_by_pass()[1:] if layers.stop == count else []
    return graph.with_passes([stage_ops(graph, layers), *further_passes])


def stage_ops(graph: Graph, layers: range) -> list[Op]:
    """Returns the first pass's ops for these layers, between those that hand its values over."""
    _check_layers(graph, layers)
    ops = graph.ops_by_pass()[0]
    bounds = [0, *graph.layer_starts[1:], len(ops)]
    start = bounds[layers.start]
    stop = bounds[layers.stop]
    own = ops[start:stop]

    # RoPE's angles follow from the positions, which every stage has.
    angles = {op.outputs[0]: op for op in ops if op.kind == lib.LB_ROPE_ANGLES}
    for op in ops:
        if op.kind != lib.LB_ROPE_ANGLES:
            for value in op.outputs:
                angles.pop(value, None)
    spans = _spans(ops, lambda op: op.operands)
    used = {value for op in own for value in op.operands}
    recomputed = [op for value, op in angles.items() if value in used and spans[value][0] < start]

    def crossing(cut: int) -> Iterable[tuple[Value, int]]:
        """Yields the values that are live at a cut, each with the width of those before it."""
        values = [
            v for v, (first, last) in spans.items() if first < cut <= last and v not in angles
        ]
        return zip(values, accumulate((value.width for value in values), initial=0), strict=False)

    receives = [Op("receive", lib.LB_RECEIVE, (), (v,), offset=at) for v, at in crossing(start)]
    sends = [Op("send", lib.LB_SEND, (v,), offset=at) for v, at in crossing(stop)]
    return [*receives, *recomputed, *own, *sends]


def _check_layers(graph: Graph, layers: range) -> None:
    count = len(graph.layer_starts)
    if not 0 <= layers.start < layers.stop <= count:
        raise EngineError(
            f"a device needs at least one of the model's {count} layers, "
            f"and cannot have {len(layers)} from layer {layers.start} on"
        )
    allowed = cuts(graph)
    for cut in (layers.start, layers.stop):
        if cut not in (0, *allowed, count):
            others = f"only after {', '.join(map(str, allowed))}" if allowed else "nowhere else"
            raise EngineError(
                f"the model cannot be cut after {cut} layers, since ops on both sides would use "
                f"one KV cache or state, or an image's embeddings: it can be cut {others}"
            )


def _immovables(op: Op) -> Iterable[Hashable]:
    """Yields what an op uses that cannot be handed over."""
    if op.cache != NONE:
        yield "cache", op.cache
    if op.state != NONE:
        yield "state", op.state
    if op.kind == lib.LB_INPUT:
        yield "input vectors"
    yield from (value for value in op.operands if value.selected)


def _spans(ops: list[Op], used_by: Callable[[Op], Iterable[T]]) -> dict[T, tuple[int, int]]:
    """Returns the indices of the first and the last op that uses each thing, in order of use."""
    firsts: dict[T, int] = {}
    lasts: dict[T, int] = {}
    for index, op in enumerate(ops):
        for thing in used_by(op):
            firsts.setdefault(thing, index)
            lasts[thing] = index
    return {thing: (first, lasts[thing]) for thing, first in firsts.items()}
