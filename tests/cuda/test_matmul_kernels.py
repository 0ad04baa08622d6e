"""Tests the matmul kernels' grids and rings, and the ops that they take over."""

import zlib

import numpy as np
import pytest

from lucebox.engine import Activation, Graph, Knob, Tensor, WeightType
from support.matrices import random_matrix
from support.ops import assert_matmul, exact_inputs, given, normal
from support.stepping import IS_SLOW, chain, program_for, sequence_of

WIDTH = 256


def last_outputs(program, count):
    tokens = list(range(count))
    return np.hstack(program.trace(chain(tokens), [sequence_of(tokens)], program.graph.ops[-1]))


def matrix(name, rows=WIDTH, columns=WIDTH, kind=WeightType.Q4_K):
    return random_matrix(name, kind, rows, columns, seed=zlib.crc32(name.encode()))[0]


def norm(graph, x):
    return graph.rms_norm(x, Tensor.from_array("norm", normal(x.width)), 1e-6)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "F16"])
@pytest.mark.parametrize("tiles", [1, 5])
def test_blocks_of_several_panels_with_every_candidate(gpu, kind, tiles):
    """The ring runs on from panel to panel, and a panel may span two matrices."""
    first, first_weights = random_matrix("first", WeightType[kind], 200, tiles * 256)
    second, second_weights = random_matrix("second", WeightType[kind], 620 // tiles, tiles * 256, 1)
    x = exact_inputs(70, tiles * 256)
    graph = Graph()
    graph.matmul(given(graph, x), first, second)
    program = program_for(graph, gpu)
    device = program.weights[0].device
    whole = last_outputs(program, 70)
    assert_matmul(whole, x, np.vstack([first_weights, second_weights]))
    for knob, rows in ((Knob.GEMV, 2), (Knob.VERIFY, 23), (Knob.PREFILL, 33)):
        for candidate in device.candidates(knob)[-1 if IS_SLOW else 0 :]:
            device.tune(knob, candidate)
            assert (last_outputs(program, rows) == whole[:rows]).all(), (knob, candidate)


@pytest.mark.parametrize("ptx", [75, 90])
def test_the_shared_memory_of_an_h100_with_its_own_kernels_and_a_turings(gpu, emulator, ptx):
    emulator("SHARED", 227 << 10)
    emulator("PTX", ptx)
    long, weights = random_matrix("long", WeightType.Q4_K, 80, 9 * 256)
    x = exact_inputs(33, 9 * 256)
    graph = Graph()
    graph.matmul(given(graph, x), long)
    program = program_for(graph, gpu)
    for rows in (1, 17, 33):
        assert_matmul(last_outputs(program, rows), x[:rows], weights)


def test_a_row_that_is_too_long_for_the_gemv_kernels_shared_memory(gpu):
    long, weights = random_matrix("long", WeightType.Q8_0, 3, 170 * 256)
    x = exact_inputs(2, 170 * 256)
    graph = Graph()
    graph.matmul(given(graph, x), long)
    assert_matmul(last_outputs(program_for(graph, gpu), 2), x, weights)


def mlp(graph, x, up=WeightType.Q4_K):
    hidden = graph.glu(norm(graph, x), matrix("gate", 512), matrix("up", 512, kind=up))
    graph.add_matmul(x, hidden, matrix("down", columns=512))


def mlp_of_two_types(graph, x):
    mlp(graph, x, up=WeightType.F16)


def result_in_the_buffer_that_the_norm_reads(graph, x):
    graph.matmul(norm(graph, x), matrix("square"))


def sum_into_the_input(graph, x):
    graph.add(x, graph.matmul(x, matrix("square"))[0])


def sum_into_the_normalized_input(graph, x):
    h = norm(graph, x)
    graph.add(h, graph.matmul(h, matrix("square"))[0])


def summand_that_is_needed_again(graph, x):
    (y,) = graph.matmul(norm(graph, x), matrix("square"))
    graph.add(x, y)
    graph.concat(x, y)


def sibling_whose_buffer_is_in_use_meanwhile(graph, x):
    first = graph.matmul(x, matrix("first", 32))[0]
    kept = graph.concat(first, first)
    graph.concat(kept, graph.matmul(x, matrix("second", 32))[0])


def input_that_changes_between_two_matmuls(graph, x):
    first = graph.matmul(x, matrix("first", 32))[0]
    graph.softcap(x, 0.5)
    graph.concat(first, graph.matmul(x, matrix("second", 48))[0])


def gate_that_the_norm_makes(graph, x):
    h = norm(graph, graph.slice(x, 0, 1))
    (y,) = graph.matmul(h, matrix("column", columns=1, kind=WeightType.F32))
    graph.mul_act(y, h, Activation.SIGMOID)


def gated_shared_expert(graph, x):
    h = norm(graph, x)
    (logits,) = graph.matmul(h, matrix("router", 8, kind=WeightType.F32))
    graph.bias(logits, Tensor.from_array("biases", normal(8)))
    (shared,) = graph.matmul(graph.glu(h, matrix("gate"), matrix("up")), matrix("down"))
    (gate,) = graph.matmul(h, matrix("shared gate", 1, kind=WeightType.F32))
    graph.mul_act(shared, gate, Activation.SIGMOID)
    graph.add(x, shared)
    graph.concat(x, logits)


@pytest.mark.parametrize(
    "describe",
    [
        mlp,
        mlp_of_two_types,
        result_in_the_buffer_that_the_norm_reads,
        sum_into_the_input,
        sum_into_the_normalized_input,
        summand_that_is_needed_again,
        sibling_whose_buffer_is_in_use_meanwhile,
        input_that_changes_between_two_matmuls,
        gate_that_the_norm_makes,
        gated_shared_expert,
    ],
)
def test_fusion_changes_no_bit(gpu, describe):
    graph = Graph()
    describe(graph, given(graph, normal(33, WIDTH)))
    program = program_for(graph, gpu)
    fused = {rows: last_outputs(program, rows) for rows in (1, 2, 9, 33)}
    device = program.weights[0].device
    device.tune(Knob.FUSION, device.candidates(Knob.FUSION)[-1])
    plain = last_outputs(program, 33)
    assert np.isfinite(plain).all()
    for rows, found in fused.items():
        assert (found == plain[:rows]).all(), rows
