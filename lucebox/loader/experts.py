"""Chooses the experts that lie in RAM."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from lucebox.engine import Graph, MetaDevice, Tensor, Weights
from lucebox.engine.native import lib
from lucebox.loader.plan import MemoryPlan
from lucebox.models.drafters import PREFIX

# Pinned experts cannot be swapped out, so this much RAM stays for the process and the system.
RAM_RESERVE = 2_000_000_000


def expert_layers(graph: Graph) -> list[tuple[str, ...]]:
    """Returns the stacks of each layer that may be offloaded, in order.

    The model's own MTP head is among them, so that its experts earn their room by use. A draft
    model's file is not: it stays resident, or is unloaded whole.
    """
    stacks = {name for name in graph.expert_stacks if not name.startswith(PREFIX)}
    ops = [op for op in graph.ops if op.kind == lib.LB_EXPERTS and op.weights[0] in stacks]
    return list(dict.fromkeys(tuple(name for name in op.weights if name in stacks) for op in ops))


def resident_expert_layers(plan: MemoryPlan) -> int:
    """Counts the layers on GPUs whose experts are not offloaded."""
    resident = {tensor.name for tensor in plan.tensors if not tensor.is_offloaded}
    layers = (stacks for part in plan.parts if part.on_gpu for stacks in expert_layers(part.graph))
    return sum(1 for stacks in layers if stacks[0] in resident)


def experts_within(graph: Graph, tensors: list[Tensor], ram: int) -> set[str]:
    """Returns the stacks of as many layers as `ram` holds, from the last layer backwards."""
    names: set[str] = set()
    left = ram - RAM_RESERVE
    for stacks, size in reversed(_layer_bytes(graph, tensors).items()):
        left -= size
        if left < 0:
            break
        names.update(stacks)
    return names


def ram_for_all(graph: Graph, tensors: list[Tensor]) -> int:
    """Returns the free RAM with which every layer's experts are offloaded."""
    return RAM_RESERVE + sum(_layer_bytes(graph, tensors).values())


def offloaded(tensors: Iterable[Tensor], names: set[str]) -> list[Tensor]:
    """Returns the tensors with just the named ones offloaded."""
    return [replace(tensor, is_offloaded=tensor.name in names) for tensor in tensors]


def _layer_bytes(graph: Graph, tensors: list[Tensor]) -> dict[tuple[str, ...], int]:
    """Experts lie in RAM in the GPU's layout, whose padding may add several percent."""
    by_name = {tensor.name: tensor for tensor in tensors}
    sizes = {}
    with closing(MetaDevice("cuda")) as meta:
        for stacks in expert_layers(graph):
            layer = offloaded([by_name[name] for name in stacks], set(stacks))
            sizes[stacks] = Weights(meta, layer).offloaded_bytes
    return sizes
