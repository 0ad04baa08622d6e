"""A token's logits depend on the tokens before it and on nothing else."""

import random
from dataclasses import replace

import numpy as np
import pytest

from lucebox.checkpoint.quantize import quantized
from lucebox.engine import NONE, CacheUnit, KvType, KvTypes, Program, Row, Weights
from lucebox.models import build_graph, open_checkpoint
from support import families, tiny
from support.stepping import (
    IS_SLOW,
    LIMITS,
    chain,
    device_for,
    logits_at,
    logits_of,
    sequence_of,
)

TOKENS = (tiny.PROMPT + tiny.PROMPT[::-1])[: 270 if IS_SLOW else None]
CHUNKS = [((1, 7, 100, 32, 12, 1), 1)] if IS_SLOW else [(1, 2), (7, 3), (32, 5), (100, 2)]
POSITIONS = range(0, len(TOKENS), 13)

# A new family, weight type or cache type joins by adding a row.
MODELS = [
    ("llama3", "none", "f16", "f16"),
    ("llama3", "q8_0", "q8_0", "q8_0"),
    ("smollm3", "q8_0", "f16", "f16"),
    ("odd", "none", "f16", "f16"),
    ("wide", "q4_k", "tq3_0", "q4_0"),
    *((family, "q8_0", "f16", "f16") for family in families.FAMILIES),
    ("qwen35", "none", "q4_0", "tq3_0"),
    ("gemma4", "none", "tq3_0", "tq3_0"),
    ("laguna", "none", "q4_0", "q8_0"),
]


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def network(request, tmp_path_factory):
    family, quant, *types = request.param
    folder = families.write(tmp_path_factory.mktemp(family), family, dtype="BF16")
    graph = build_graph(open_checkpoint(folder)).graph
    return (
        graph,
        quantized(graph.tensors.values(), quant),
        KvTypes(*(KvType[t.upper()] for t in types)),
    )


@pytest.fixture
def program(kernels, network):
    if kernels == "reference":
        pytest.skip("the reference is too slow, and has only one way to compute anything")
    graph, tensors, types = network

    def make(threads=2, rows=LIMITS.rows):
        limits = replace(LIMITS, rows=rows, outputs=min(rows, 64), kv_types=types)
        return Program(graph, [Weights(device_for(kernels, threads), tensors)], limits)

    return make


def test_chunk_size_threads_and_pages(program):
    wanted = logits_at(program(1), TOKENS, POSITIONS, chunk=600)
    assert np.isfinite(wanted).all() and wanted.std() > 0.1
    for chunk, threads in CHUNKS:
        rows = int(np.max(chunk))
        pages = random.Random(rows).sample(range(LIMITS.pages), 10)
        assert (logits_at(program(threads, rows), TOKENS, POSITIONS, chunk, pages) == wanted).all()


def test_batch_mates(program):
    prompts = [TOKENS[:300], TOKENS[100:170], TOKENS[200:500]]
    prompts = [prompt[: len(prompt) // 5] for prompt in prompts] if IS_SLOW else prompts
    engine, dice = program(), random.Random(0)
    wanted = [logits_at(engine, prompt, POSITIONS) for prompt in prompts]

    sequences = [sequence_of(p, pages=range(i, 30, 3), slot=i) for i, p in enumerate(prompts)]
    done, found = [0, 0, 0], [[], [], []]
    while any(count < len(prompt) for count, prompt in zip(done, prompts, strict=True)):
        rows = []
        for i, prompt in enumerate(prompts):
            tokens = prompt[done[i] : done[i] + dice.choice([1, 1, 2, 9, 60])]
            rows += chain(tokens, done[i], outputs=POSITIONS, sequence=i, first_row=len(rows))
            done[i] += len(tokens)
        owners = [row.sequence for row in rows if row.output]
        for owner, logits in zip(owners, logits_of(engine, rows, sequences), strict=True):
            found[owner].append(logits)
    for alone, together in zip(wanted, found, strict=True):
        assert (alone == together).all()


@pytest.mark.parametrize("length", [0, 253] if IS_SLOW else [0, 61, 253])
def test_draft_trees_and_their_commit(program, length):
    engine, dice, prefix = program(), random.Random(length), TOKENS[:length]
    sequence = sequence_of(prefix, pages=range(10, 20), slot=1)
    rows = chain(prefix)
    paths = {}
    for index in range(length, length + (7 if IS_SLOW else 14)):
        parent = dice.choice(list(paths)[-3:]) if index > length + 1 else length - 1
        paths[index] = [*paths.get(parent, prefix), dice.randrange(256)]
        position = len(paths[index]) - 1
        rows.append(Row(paths[index][-1], position, 0, parent if position else NONE, True, True))
    tree = logits_of(engine, rows, [sequence])

    last = max(paths, key=lambda index: len(paths[index]))
    engine.commit(rows, [sequence], last)
    after = len(paths[last])
    following = logits_of(engine, chain([5], after, outputs=[after]), [sequence])

    plain = sequence_of(prefix, pages=range(10))
    if prefix:
        logits_of(engine, chain(prefix), [plain])
    engine.copy(CacheUnit.SLOT, 2, 0)
    for found, path in zip([*tree, *following], [*paths.values(), [*paths[last], 5]], strict=True):
        engine.copy(CacheUnit.SLOT, 0, 2)
        rest = chain(path[length:], length, outputs=[len(path) - 1])
        assert (found == logits_of(engine, rest, [plain])).all()
