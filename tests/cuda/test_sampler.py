"""The sampler and the drafters' top-k on rows that several blocks share, against the CPU."""

import numpy as np
import pytest

from lucebox.engine import NONE, Graph, Limits, Row, Sampling, Tensor
from support.ops import given, normal
from support.stepping import IS_SLOW, chain, program_for, sequence_of

REAL_VOCABULARY = 248320  # Qwen3.6's
VOCABULARY = 8300  # three slices, of which the last is short
LIMITS = Limits(40, 40, 64, 1, 1)


def programs_for(logits, *devices, limits=LIMITS):
    """Every token has the same logits. They are a vector, as a GPU would round a table."""
    graph = Graph()
    values = graph.input(len(logits))
    graph.bias(values, Tensor.from_array("logits", logits))
    graph.sample(values)
    return [program_for(graph, kernels, limits=limits) for kernels in devices]


def sample(program, rows, sequence):
    zeros = np.zeros((len(rows), program.graph.ops[0].outputs[0].width), np.float32)
    return program.step(rows, [sequence], inputs=zeros)


def assert_as_on_the_cpu(gpu, logits, rows, sequence):
    limits = Limits(len(rows), len(rows), 64, 1, 1)
    programs = programs_for(logits, "reference", gpu, limits=limits)
    expected, found = (sample(program, rows, sequence) for program in programs)
    for one, other in zip(expected, found, strict=True):
        assert (other.token, other.was_forced) == (one.token, one.was_forced)
        assert list(dict(other.top)) == list(dict(one.top))
        assert dict(other.top) == pytest.approx(dict(one.top), abs=1e-4)
    return [each.token for each in found]


def outputs(count):
    return chain([0] * count, outputs=range(count))


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.95}, {"min_p": 0.001}], ids=str)
def test_a_real_vocabulary_without_top_k(gpu, settings):
    rows = outputs(1 if IS_SLOW else 3)
    sequence = sequence_of([0] * 3, Sampling(1.0, seed=3, **settings))
    assert NONE not in assert_as_on_the_cpu(gpu, 3 * normal(REAL_VOCABULARY), rows, sequence)


def awkward_logits():
    logits = 2 * normal(VOCABULARY)
    one_thread = logits.copy()
    one_thread[np.arange(VOCABULARY) % 256 < 60] += 20
    few_finite = np.full(VOCABULARY, -np.inf)
    few_finite[[5, 4000, VOCABULARY - 1]] = 1, 0.5, 1
    return {
        "ties": logits.round(),
        "all equal": np.zeros(VOCABULARY),
        "few threads hold the best": one_thread,
        "few finite": few_finite,
    }


@pytest.mark.parametrize("kind", ["ties"] if IS_SLOW else awkward_logits())
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 128, "top_p": 0.9},
        {"top_k": 129, "top_p": 0.9, "min_p": 0.05},
        {"top_p": 0.9, "logprobs": 20},
        {"min_p": 0.1},
    ],
    ids=str,
)
def test_awkward_logits(gpu, kind, settings):
    sequence = sequence_of([0] * 2, Sampling(1.5, seed=1, **settings))
    assert NONE not in assert_as_on_the_cpu(gpu, awkward_logits()[kind], outputs(2), sequence)


def test_adjustments_and_forced_ranks_reach_every_slice(gpu):
    logits = normal(VOCABULARY)
    best = np.argsort(-logits).tolist()
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.3, "frequency_penalty": 0.2}
    sequence = sequence_of(best[:3], Sampling(logit_bias={best[40]: 0.4}, **penalties))
    sequence.tokens.extend([best[3], best[4], best[3]])
    allowed = np.arange(8320) != best[5]
    sequence.mask = np.packbits(allowed, bitorder="little").tobytes()
    rows = [Row(best[3], 5, output=True)]
    for i, token in enumerate([best[6], best[7], best[40], best[8]]):
        rows.append(Row(token, 6 + i, parent=i, output=True, draft=True))
    for rank in (30, 31):
        rows.append(Row(0, 6, 0, 0, output=True, draft=True, forced=best[30], forced_rank=rank))
    tokens = assert_as_on_the_cpu(gpu, logits, rows, sequence)
    assert len(set(tokens)) > 3 and tokens[-2] != tokens[-1] == best[30]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_logit_in_the_last_slice_gives_no_token(gpu, bad):
    logits = normal(VOCABULARY)
    logits[-1] = bad
    (program,) = programs_for(logits, gpu)
    for settings in ({}, {"top_k": 5}, {"top_p": 0.5}):
        sequence = sequence_of([0], Sampling(1.0, **settings))
        assert sample(program, outputs(1), sequence)[0].token == NONE


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.99}], ids=str)
def test_a_draw_does_not_depend_on_the_number_of_blocks(gpu, emulator, settings):
    sequence = sequence_of([0] * 3, Sampling(2.0, seed=2, **settings))
    tokens = []
    for multiprocessors in (1, 82):
        emulator("SMS", multiprocessors)
        (program,) = programs_for(normal(VOCABULARY), gpu)
        tokens.append([each.token for each in sample(program, outputs(3), sequence)])
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("k", [1, 16, 256])
def test_top_k_merges_slices(gpu, k):
    values = np.stack([awkward_logits()[kind] for kind in ("ties", "few threads hold the best")])
    values = values.astype(np.float16).astype(np.float32)  # A GPU keeps these exactly in a table.
    graph = Graph()
    graph.top_k(given(graph, values), k)
    (found,) = program_for(graph, gpu).trace(chain([0, 1]), [sequence_of([0, 1])], graph.ops[-1])
    best = np.argsort(-values, kind="stable")[:, :k]
    assert (found == np.hstack([best, np.take_along_axis(values, best, 1)])).all()
