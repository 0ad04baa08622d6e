"""Replays a real model's routing through the expert cache's rule, beside two other rules.

    python benchmarks/expert_cache.py [MODEL]

It needs no GPU. tests/cuda/test_expert_cache.py holds `LeastUsed` to the kernels, hit for hit.
"""

import argparse
import os
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from routing import CHUNK, Turn, record
from shapes import SHAPES

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.quantize import quantized
from lucebox.models import build_graph

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RESIDENT_SHARES = (0.25, 0.4, 0.6)
HALF_LIFE = 64  # tokens, as in engine_c/cuda/offload/placement.cu

Routes = NDArray[np.int16]  # [row][layer][choice]


class Shape(NamedTuple):
    layers: int
    experts: int  # in a layer
    top_k: int


class Cache(Protocol):
    def use(self, layer: int, choices: NDArray[np.int16]) -> int:
        """Brings in the experts that a step's rows choose, and returns how many were there."""


class LeastUsed:
    """The engine's rule: a miss replaces the expert with the lowest decayed count, in any layer."""

    def __init__(self, shape: Shape, slots: int) -> None:
        self._slots = slots
        self._counts = np.full(shape[:2], shape.top_k / shape.experts, np.float32)
        self._is_resident = np.zeros(shape[:2], bool)

    def use(self, layer: int, choices: NDArray[np.int16]) -> int:
        counts = self._counts[layer]
        uses = np.bincount(choices.ravel(), minlength=len(counts)).astype(np.float32)
        rows = len(choices)
        counts += np.float32(1 - 2 ** (-rows / HALF_LIFE)) * (uses / rows - counts)

        is_chosen = uses > 0
        hits = int(self._is_resident[layer, is_chosen].sum())
        self._is_resident[layer, is_chosen] = True
        evictable = np.where(self._is_resident, self._counts, np.inf)
        evictable[layer, is_chosen] = np.inf
        excess = max(0, self._is_resident.sum() - self._slots)
        self._is_resident.flat[np.argsort(evictable, axis=None, kind="stable")[:excess]] = False
        return hits


class Lru:
    """Each layer has an equal share, since a token's sweep would empty one list for all layers."""

    def __init__(self, shape: Shape, slots: int) -> None:
        self._slots = [(slots + layer) // shape.layers for layer in range(shape.layers)]
        self._resident: list[OrderedDict[int, None]] = [OrderedDict() for _ in self._slots]

    def use(self, layer: int, choices: NDArray[np.int16]) -> int:
        resident = self._resident[layer]
        chosen = choices.ravel().tolist()
        hits = len(resident.keys() & chosen)
        for expert in chosen:
            resident[expert] = None
            resident.move_to_end(expert)
        while len(resident) > self._slots[layer]:
            resident.popitem(last=False)
        return hits


class HitRates(NamedTuple):
    ours: float
    lru: float
    hindsight: float  # of the fixed choice that is best for this very traffic


def hit_rates(turns: list[Turn], resident_share: float) -> HitRates:
    """The caches start empty, and see the prefills too. Only decoding is counted."""
    decoded = np.concatenate([turn.decode for turn in turns])
    _, layers, top_k = decoded.shape
    shape = Shape(layers, int(decoded.max()) + 1, top_k)
    slots = round(resident_share * layers * shape.experts)
    uses = np.bincount((decoded + shape.experts * np.arange(layers)[:, None]).ravel())
    hits = (
        sum(_decoding_hits(LeastUsed(shape, slots), turns)),
        sum(_decoding_hits(Lru(shape, slots), turns)),
        int(np.sort(uses)[-slots:].sum()),
    )
    return HitRates(*(count / decoded.size for count in hits))


def step_hits(cache: Cache, routes: Routes) -> int:
    return sum(cache.use(layer, routes[:, layer]) for layer in range(routes.shape[1]))


def _decoding_hits(cache: Cache, turns: list[Turn]) -> Iterator[int]:
    for turn in turns:
        for start in range(0, len(turn.prefill), CHUNK):
            step_hits(cache, turn.prefill[start : start + CHUNK])
        for routes in turn.decode:
            yield step_hits(cache, routes[None])


def active_expert_bytes(shape: str) -> float:
    """Returns the bytes of the experts that one token uses, in the Q4_K_M mix."""
    config = SHAPES[shape]
    graph = build_graph(MetaCheckpoint.of(Path(shape), config)).graph
    stacks = graph.expert_stacks
    tensors = quantized(graph.tensors.values(), "q4_k")
    total = sum(tensor.nbytes for tensor in tensors if tensor.name in stacks)
    return float(total * config["num_experts_per_tok"] / config["num_experts"])


def print_table(traffic: dict[str, list[Turn]]) -> None:
    active_bytes = active_expert_bytes("35b-a3b")
    print(f"A token of the 35B-A3B uses {active_bytes / 1e6:.0f} MB of experts.\n")
    print("| Traffic | Resident | Ours | LRU | Hindsight | 35B-A3B, MB a token (derived) |")
    print("|---|---|---|---|---|---|")
    for name, turns in traffic.items():
        tokens = sum(len(turn.decode) for turn in turns)
        for share in RESIDENT_SHARES:
            rates = hit_rates(turns, share)
            cells = [f"{name}, {tokens} tokens", f"{share:.0%}", *(f"{r:.1%}" for r in rates)]
            cells.append(f"{(1 - rates.ours) * active_bytes / 1e6:.0f}")
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    os.environ["LUCEBOX_MODEL"] = parser.parse_args().model
    print_table(record())


if __name__ == "__main__":
    main()
