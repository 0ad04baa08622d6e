"""Splits programs by hand, and takes them through all that a program offers."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lucebox.engine import (
    CacheUnit,
    Chain,
    Graph,
    KvCacheSpec,
    Limits,
    Program,
    Row,
    Sampling,
    Share,
    Tensor,
    Weights,
    part_of,
)
from lucebox.models import build_graph, open_checkpoint
from support import families
from support.stepping import chain, sequence_of

LIMITS = Limits(rows=32, outputs=16, context=128, pages=6, slots=3, micro_batch=4)
SAMPLING = Sampling(temperature=0.7, presence_penalty=0.5, logprobs=2, seed=1)
TOKENS = random.Random(0).choices(range(256), k=128)
WIDTH = 32
RNG = np.random.default_rng(0)
TABLE = Tensor.from_array("table", RNG.standard_normal((256, WIDTH)))
MATRIX = RNG.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5


def family_graph(folder, family):
    return build_graph(open_checkpoint(families.write(folder, family))).graph


def small_graph(end=Graph.sample, overlay=False, window=0, non_causal=False):
    """Has three layers, and a value that only the first and the last use."""
    graph = Graph()
    x = graph.embed(TABLE)
    if overlay:
        graph.overlay_input(x)
    (early,) = graph.matmul(x, Tensor.from_array("early", MATRIX))
    for layer in range(3):
        graph.start_layer()
        (h,) = graph.matmul(x, Tensor.from_array(f"layer {layer}", np.roll(MATRIX, layer)))
        cache = graph.kv_cache(KvCacheSpec(1, WIDTH, window))
        graph.store_kv(cache, h, x)
        graph.add(x, graph.attention(cache, h, 0.2, non_causal))
    graph.add(x, early)
    end(graph, graph.matmul(x, TABLE)[0])
    return graph


def split_program(graph, devices, cuts, limits=LIMITS, offloading=()):
    """Each device gets only its part's tensors. Those in `offloading` keep no expert resident."""
    bounds = [0, *cuts, len(graph.layer_starts)]
    weights = []
    split = []
    for device, (start, stop) in zip(devices, pairwise(bounds), strict=True):
        part = part_of(graph, range(start, stop))
        stacks = part.expert_stacks if device in offloading else ()
        tensors = [replace(t, is_offloaded=t.name in stacks) for t in part.tensors.values()]
        weights.append(Weights(device, tensors))
        split.append(Share(device, stop - start, limits.expert_cache))
    return Program(graph, weights, limits, split)


def mixed_step():
    """Returns a prompt, a prompt with a tree of drafts, and a prompt, each with output rows."""
    rows = chain(TOKENS[:9], outputs=[0, 5, 8])
    rows += chain(TOKENS[10:14], outputs=[3], sequence=1, first_row=len(rows))
    root = len(rows) - 1
    for token, parent in [(7, root), (8, root), (9, root + 2), (10, root + 3)]:
        rows.append(Row(token, rows[parent].position + 1, 1, parent, output=True, draft=True))
    return rows + chain(TOKENS[20:26], outputs=[5], sequence=2, first_row=len(rows))


def conversation(program):
    """Returns all tokens of a mixed step, a resample, and decoding after a commit and a move."""
    prompts = TOKENS[:9], TOKENS[10:14], TOKENS[20:26]
    sequences = [sequence_of(p, SAMPLING, [i], slot=i) for i, p in enumerate(prompts)]
    rows = mixed_step()
    sampled = program.step(rows, sequences)
    sequences[0].mask = bytes([0b10]) + bytes(63)
    sampled.append(program.resample(rows, sequences, 5))
    assert sampled[-1].token == 1 and sampled[-1].top == sampled[1].top
    program.commit(rows, sequences, 16)

    program.write(CacheUnit.PAGE, 4, program.read(CacheUnit.PAGE, 1))
    program.copy(CacheUnit.SLOT, 0, 1)
    moved = sequence_of([], replace(SAMPLING, presence_penalty=0), [4])
    rows = [Row(3, 7, output=True)]
    return sampled + program.submit(rows, [moved], chain=Chain(2, 0, 1)).wait()
