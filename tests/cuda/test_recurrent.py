"""A delta layer in one launch: its trees, its sequences and its commits give a chain's bits."""

from random import Random

import numpy as np
import pytest

from lucebox.engine import NONE, Activation, Graph, Knob, Limits, Program, Row, Tensor, Weights
from support.ops import given, normal
from support.stepping import (
    IS_EMULATED,
    IS_SLOW,
    chain,
    device_for,
    path_to,
    random_rows,
    sequence_of,
)

TOKENS = 80
LIMITS = Limits(256, 1, 128, 4, 3)


def delta_layers(key_dim, value_dim, taps=4, layers=1, heads=4, key_heads=2):
    graph = Graph()
    channels = 2 * key_heads * key_dim + heads * value_dim
    total = given(graph, np.zeros((TOKENS, heads * value_dim)), "zeros")
    for layer in range(layers):
        widths = {"qkv": channels, "a": heads, "b": heads, "z": heads * value_dim}
        qkv, a, b, z = (
            given(graph, normal(TOKENS, width, seed=4 * layer + i), f"{name} {layer}")
            for i, (name, width) in enumerate(widths.items())
        )
        weights = Tensor.from_array("taps", normal(taps * channels))
        qkv = graph.conv(graph.state(taps - 1, channels), qkv, weights, Activation.SILU)
        slopes = Tensor.from_array("slopes", np.full(heads, -0.1))
        state = graph.state(heads * key_dim, value_dim)
        h = graph.gated_delta_net(state, (qkv, a, b), [slopes, slopes], layer % 2 == 0)
        h = graph.rms_norm(h, Tensor.from_array("norm", normal(value_dim)), 1e-6)
        graph.mul_act(h, z, Activation.SILU)
        graph.add(total, h)
    return graph


def run(program, rows, slots=(0,)):
    sequences = [sequence_of([0] * 128, slot=slot) for slot in slots]
    return program.trace(rows, sequences, program.graph.ops[-1])[0]


def tree_of(parents, start, plain=1):
    """A row's token is its index."""
    rows = []
    for i, parent in enumerate(parents):
        position = start if parent == NONE else rows[parent].position + 1
        rows.append(Row(i, position, 0, parent, draft=i >= plain))
    return rows


def load(graph, gpu):
    device = device_for(gpu)
    return device, Program(graph, [Weights(device, graph.tensors.values())], LIMITS)


def fuse_nothing(device):
    device.tune(Knob.FUSION, device.candidates(Knob.FUSION)[-1])


@pytest.mark.parametrize(("key_dim", "value_dim", "taps"), [(12, 20, 4), (7, 5, 8)])
@pytest.mark.parametrize("start", [0, 2])
def test_the_deepest_forks_and_their_commit(gpu, key_dim, value_dim, taps, start):
    """A full binary tree of 63 drafts, beside one more root, saves a state at every level."""
    device, program = load(delta_layers(key_dim, value_dim, taps), gpu)
    prompt = [70, 71][:start]
    rows = tree_of([NONE, *((i - 1) // 2 for i in range(1, 63)), NONE], start, plain=0)
    run(program, chain([79] * 9))  # What an earlier sequence has left must not show.
    if prompt:
        run(program, chain(prompt))
    found = run(program, rows)
    program.commit(rows, [sequence_of([0] * 128)], 45)
    after_commit = run(program, chain([72], start + 6))

    fuse_nothing(device)
    for leaf in (63, 62, 45) if IS_SLOW else (63, 62, 31, 38, 45):
        path = path_to(rows, leaf)
        expected = run(program, chain([*prompt, *path, 72]))
        assert (found[path] == expected[start:-1]).all()
    assert after_commit.any() and (after_commit == expected[-1]).all()


def test_sequences_of_one_step_keep_apart(gpu):
    device, program = load(delta_layers(16, 32), gpu)
    first = list(range(19))
    second = list(range(30, 36))
    rows = chain(first[:18]) + chain(second[:2], sequence=1, first_row=18)
    run(program, rows, slots=(1, 0))
    rows = chain(first[18:], 18) + chain(second[2:], 2, sequence=1, first_row=1)
    found = run(program, rows, slots=(1, 0))
    # So long a step has a launch for the convolution, one for the rule and one for the gate.
    assert (found[:1] == run(program, chain([*first, *range(50)]))[18:19]).all()
    fuse_nothing(device)
    assert (found[1:] == run(program, chain(second))[2:]).all()


@pytest.mark.parametrize("seed", range(3 if IS_EMULATED else 50))
def test_a_random_step(gpu, seed):
    rng = Random(seed)
    key_heads = rng.randint(1, 2)
    shape = rng.choice([4, 7, 30, 64, 128]), rng.choice([4, 5, 20, 32, 96, 128])
    taps = rng.choice([4, 4, 4, 2, 8])
    graph = delta_layers(*shape, taps, 2, key_heads * rng.randint(1, 3), key_heads)
    pasts = [rng.choices(range(TOKENS), k=rng.randint(0, 5)) for _ in range(rng.randint(1, 3))]
    slots = rng.sample(range(LIMITS.slots), len(pasts))
    rows = random_rows(rng, [len(past) for past in pasts], rng.choice([3, 20, 60]), TOKENS)

    def step(program):
        for slot, past in zip(slots, pasts, strict=True):
            if past:
                run(program, chain(past), [slot])
        return run(program, rows, slots)

    device, program = load(graph, gpu)
    found = step(program)
    np.testing.assert_allclose(found, step(load(graph, "reference")[1]), rtol=1e-3, atol=1e-3)

    last = rows[-1]
    program.commit(rows, [sequence_of([0] * 128, slot=slot) for slot in slots], len(rows) - 1)
    after_commit = run(program, chain([0], last.position + 1), slots[-1:])
    fuse_nothing(device)
    path = path_to(rows, len(rows) - 1)
    expected = run(program, chain([*pasts[-1], *(rows[row].token for row in path), 0]))
    assert (np.concatenate([found[path], after_commit]) == expected[len(pasts[-1]) :]).all()


def test_a_commit_of_more_layers_than_one_launch_takes(gpu):
    _, program = load(delta_layers(4, 4, layers=57, heads=1, key_heads=1), gpu)
    rows = tree_of([NONE, 0, 0], 0)
    run(program, rows)
    program.commit(rows, [sequence_of([0] * 128)], 2)
    assert (run(program, chain([5], 2)) == run(program, chain([0, 2, 5]))[-1]).all()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (chain([0], outputs=[0]), ["delta_rule"]),
        (tree_of([NONE, 0, 0, 1], 0), ["delta_rule"]),
        (chain(range(70)), ["convolve", "delta_rule", "gate_heads"]),
    ],
    ids=["decoding", "verifying", "prefill"],
)
def test_the_launches_of_a_layer(gpu, rows, expected):
    graph = delta_layers(4, 20)
    layer = graph.ops[-5:-1]
    graph.sample(graph.select(graph.ops[-1].outputs[0]))
    _, program = load(graph, gpu)
    launches = program.profiled_step(rows, [sequence_of([0] * 128)])
    assert [launch.kernel for launch in launches if launch.op in layer] == expected
