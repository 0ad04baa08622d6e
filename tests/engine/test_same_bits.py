"""A token's logits depend on the tokens before it and on nothing else."""

import random
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from lucebox.checkpoint.quantize import quantized
from lucebox.engine import NONE, CacheUnit, KvType, KvTypes, Program, Row, Weights, WeightType
from lucebox.models import build_graph, open_checkpoint
from support import families, ggml, tiny
from support.matrices import random_matrix
from support.stepping import (
    IS_SLOW,
    LIMITS,
    chain,
    device_for,
    is_gpu,
    logits_at,
    logits_of,
    sequence_of,
)

TOKENS = tiny.PROMPT + tiny.PROMPT[::-1]
CHUNKS = [(1, 2), (7, 3), (32, 5), (100, 2)]  # the rows in a step, and the threads
if IS_SLOW:
    TOKENS = TOKENS[:270]
    CHUNKS = [((1, 7, 100, 32, 12, 1), 1)]
POSITIONS = range(0, len(TOKENS), 13)

# A new family, weight type or cache type joins by adding a row.
MODELS = [
    ("llama3", "none", "f16", "f16"),
    ("llama3", "q8_0", "q8_0", "q8_0"),
    ("smollm3", "q8_0", "f16", "f16"),
    ("odd", "none", "f16", "f16"),
    ("odd", "none", "f32", "f32"),
    ("wide", "q4_k", "tq3_0", "q4_0"),
    ("wide", "assorted", "f16", "f16"),
    *((family, "q8_0", "f16", "f16") for family in families.FAMILIES),
    ("qwen35", "none", "q4_0", "tq3_0"),
    ("gemma4", "none", "tq3_0", "tq3_0"),
    ("laguna", "none", "q4_0", "q8_0"),
]


REAL_MODELS = [
    pytest.param(("smollm2", type_name, "f16", "f16"), marks=pytest.mark.slow)
    for type_name in ggml.LOW_BIT_TYPES
]


def assorted(tensors):
    """Gives the matrices random weights, each of the next type."""
    types = cycle(WeightType[name] for name in (*ggml.LOW_BIT_TYPES, "FP8_BLOCK"))
    return [t if t.is_vector else random_matrix(t.name, next(types), *t.shape)[0] for t in tensors]


def with_down_projections_in(type_name, tensors):
    """No other rows of SmolLM2-135M are whole super-blocks."""
    tensors = [ggml.quantized_tensor(t, type_name) if "down" in t.name else t for t in tensors]
    return quantized(tensors, "q8_0")


@pytest.fixture(scope="module", params=MODELS + REAL_MODELS, ids="-".join)
def quantized_model(request, tmp_path_factory):
    family, quant, *types = request.param
    if family == "smollm2":
        folder = request.getfixturevalue("smollm2")
    else:
        folder = families.write(tmp_path_factory.mktemp(family), family, dtype="BF16")
    graph = build_graph(open_checkpoint(folder)).graph
    if quant in ggml.LOW_BIT_TYPES:
        tensors = with_down_projections_in(quant, graph.tensors.values())
    elif quant == "assorted":
        tensors = assorted(graph.tensors.values())
    else:
        tensors = quantized(graph.tensors.values(), quant)
    return graph, tensors, KvTypes(*(KvType[t.upper()] for t in types))


@pytest.fixture
def make_program(kernels, quantized_model):
    if kernels == "reference":
        pytest.skip("the reference is too slow, and has only one way to compute anything")
    graph, tensors, types = quantized_model
    if is_gpu(kernels) and KvType.F32 in types:
        pytest.skip("only the CPU has an f32 cache")

    def make(threads=2, rows=LIMITS.rows):
        limits = replace(LIMITS, rows=rows, outputs=min(rows, 64), kv_types=types)
        return Program(graph, [Weights(device_for(kernels, threads), tensors)], limits)

    return make


def test_chunk_size_threads_and_pages(make_program):
    expected = logits_at(make_program(1), TOKENS, POSITIONS, chunk=600)
    assert np.isfinite(expected).all() and expected.std() > 0.1
    for chunk, threads in CHUNKS:
        rows = int(np.max(chunk))
        pages = random.Random(rows).sample(range(LIMITS.pages), 10)
        assert (
            logits_at(make_program(threads, rows), TOKENS, POSITIONS, chunk, pages) == expected
        ).all()


def test_batch_mates(make_program):
    prompts = [TOKENS[:300], TOKENS[100:170], TOKENS[200:500]]
    if IS_SLOW:
        prompts = [prompt[: len(prompt) // 5] for prompt in prompts]
    program = make_program()
    rng = random.Random(0)
    expected = [logits_at(program, prompt, POSITIONS) for prompt in prompts]

    sequences = [sequence_of(p, pages=range(i, 30, 3), slot=i) for i, p in enumerate(prompts)]
    done = [0, 0, 0]
    found = [[], [], []]
    while any(count < len(prompt) for count, prompt in zip(done, prompts, strict=True)):
        rows = []
        for i, prompt in enumerate(prompts):
            tokens = prompt[done[i] : done[i] + rng.choice([1, 1, 2, 9, 60])]
            rows += chain(tokens, done[i], outputs=POSITIONS, sequence=i, first_row=len(rows))
            done[i] += len(tokens)
        owners = [row.sequence for row in rows if row.output]
        for owner, logits in zip(owners, logits_of(program, rows, sequences), strict=True):
            found[owner].append(logits)
    for alone, together in zip(expected, found, strict=True):
        assert (alone == together).all()


@pytest.mark.parametrize("length", [0, 253] if IS_SLOW else [0, 61, 253])
def test_draft_trees_and_their_commit(make_program, length):
    program = make_program()
    rng = random.Random(length)
    prefix = TOKENS[:length]
    sequence = sequence_of(prefix, pages=range(10, 20), slot=1)
    rows = chain(prefix)
    paths = {}  # the tokens up to each draft row, by its index
    for index in range(length, length + (7 if IS_SLOW else 14)):
        parent = rng.choice(list(paths)[-3:]) if index > length + 1 else length - 1
        paths[index] = [*paths.get(parent, prefix), rng.randrange(256)]
        position = len(paths[index]) - 1
        parent = parent if position else NONE
        rows.append(Row(paths[index][-1], position, parent=parent, output=True, draft=True))
    tree = logits_of(program, rows, [sequence])

    last = max(paths, key=lambda index: len(paths[index]))
    program.commit(rows, [sequence], last)
    after = len(paths[last])
    following = logits_of(program, chain([5], after, outputs=[after]), [sequence])

    plain = sequence_of(prefix, pages=range(10))
    if prefix:
        logits_of(program, chain(prefix), [plain])
    program.copy(CacheUnit.SLOT, 2, 0)
    for found, path in zip([*tree, *following], [*paths.values(), [*paths[last], 5]], strict=True):
        program.copy(CacheUnit.SLOT, 0, 2)
        rest = chain(path[length:], length, outputs=[len(path) - 1])
        assert (found == logits_of(program, rest, [plain])).all()
