"""Decides which of a program's devices runs which ops."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from lucebox.engine.batch import NONE
from lucebox.engine.device import Device, Weights
from lucebox.engine.graph import Graph
from lucebox.engine.memory import Limits
from lucebox.engine.ops import Op
from lucebox.engine.split import stage_ops
from lucebox.errors import EngineError


class Share(NamedTuple):
    """One device's part of a split. Its layers follow those of the share before it."""

    device: Device
    layers: int
    expert_cache: int = 0  # in place of that of the program's limits


class Assignment(NamedTuple):
    """What becomes one stage."""

    device: Device
    limits: Limits
    passes: dict[int, list[Op]]  # by their indices in the whole graph


def assign(
    graph: Graph, weights: list[Weights], limits: Limits, split: Sequence[Share]
) -> list[Assignment]:
    """Returns the stages of the first pass in order, and then any that only further passes need.

    A pass that is not split joins the last of the first pass's stages if its first weight is
    there, and otherwise goes to that weight's device.
    """
    if not graph.ops:
        raise EngineError("a program needs at least one op")
    first_pass, *further_passes = graph.ops_by_pass()
    if split:
        stages = _assign_layers(graph, limits, split)
    else:
        device = _device_for(first_pass, weights, weights[0].device)
        stages = [Assignment(device, limits, {0: first_pass})]

    last = stages[-1]
    open_stages = {last.device: last}
    for index, ops in enumerate(further_passes, 1):
        device = _device_for(ops, weights, last.device)
        if device not in open_stages:
            open_stages[device] = Assignment(device, limits, {})
            stages.append(open_stages[device])
        open_stages[device].passes[index] = ops
    _check_nothing_is_shared(stages)
    return stages


def _assign_layers(graph: Graph, limits: Limits, split: Sequence[Share]) -> list[Assignment]:
    bounds = list(accumulate((share.layers for share in split), initial=0))
    if bounds[-1] != len(graph.layer_starts):
        raise EngineError(
            f"the split has {bounds[-1]} layers, but the model has {len(graph.layer_starts)}"
        )
    return [
        Assignment(
            share.device,
            replace(limits, expert_cache=share.expert_cache),
            {0: stage_ops(graph, range(start, stop))},
        )
        for share, (start, stop) in zip(split, pairwise(bounds), strict=True)
    ]


def _device_for(ops: list[Op], weights: list[Weights], preferred: Device) -> Device:
    first_weight = next((op.weights[0] for op in ops if op.weights), None)
    holders = [group.device for group in weights if first_weight in group.native_tensors]
    return holders[0] if holders and preferred not in holders else preferred


def _check_nothing_is_shared(stages: list[Assignment]) -> None:
    cache_stages: dict[int, Assignment] = {}
    state_stages: dict[int, Assignment] = {}
    for stage in stages:
        for op in (op for ops in stage.passes.values() for op in ops):
            for owners, index in ((cache_stages, op.cache), (state_stages, op.state)):
                if index != NONE and owners.setdefault(index, stage) is not stage:
                    raise EngineError("passes on two devices cannot share a KV cache or a state")
