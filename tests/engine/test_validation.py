"""The engine refuses what it cannot run safely, and stays usable."""

import gc
import os
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from lucebox.engine import (
    NONE,
    CacheUnit,
    Cpu,
    Graph,
    Program,
    Row,
    Sampling,
    Tensor,
    Value,
    Weights,
    WeightType,
)
from lucebox.engine.native import lib
from lucebox.errors import EngineError
from lucebox.models import build_graph, open_checkpoint
from support import families
from support.ops import graph_of_rare_ops
from support.stepping import LIMITS, chain, program_for, sequence_of


@pytest.fixture
def graph(tiny_model):
    return build_graph(open_checkpoint(tiny_model)).graph


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "1 to 700 rows"),
        (chain([1] * 701), "1 to 700 rows"),
        ([Row(300, 0)], "outside the vocabulary"),
        ([Row(-1, 0)], "outside the vocabulary"),
        ([Row(1, 0, output=True, forced=300)], "outside the vocabulary"),
        ([Row(1, 1024)], "outside the context"),
        ([Row(1, 128)], "has no page"),
        ([Row(1, 0, sequence=1)], "sequence 1"),
        ([Row(1, 0, parent=0)], "its parent"),
        ([Row(1, 0), Row(1, 2, parent=0)], "does not follow"),
        ([Row(1, 0), Row(1, 0)], "chain"),
        ([Row(1, 0, draft=True), Row(1, 1, parent=0)], "chain"),
        ([Row(1, 0, draft=True)] * 65, "at most 64 drafts"),
        (chain([1] * 65, outputs=range(65)), "at most 64 outputs"),
    ],
)
def test_bad_rows(graph, rows, message):
    program = program_for(graph)
    sequence = sequence_of([1] * 100)
    with pytest.raises(EngineError, match=message):
        program.step(rows, [sequence])
    assert program.step([Row(1, 0, output=True)], [sequence])[0].token != NONE


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (sequence_of([1], pages=[40]), "no page 40"),
        (sequence_of([1], slot=3), "no slot 3"),
        (sequence_of([1], Sampling(temperature=np.nan)), "temperature"),
        (sequence_of([1], Sampling(top_k=-1)), "top_k"),
        (sequence_of([1], Sampling(logprobs=21)), "logprobs"),
        (sequence_of([1], Sampling(logit_bias={300: 1.0})), "biased token 300"),
        (sequence_of([999], Sampling(presence_penalty=1)), "history token 999"),
        (sequence_of([], Sampling(presence_penalty=1), [0]), "penalties need"),
    ],
)
def test_bad_sequences(graph, sequence, message):
    with pytest.raises(EngineError, match=message):
        program_for(graph).step([Row(1, 0, output=True)], [sequence])


def test_a_bad_op_is_named():
    graph = Graph()
    x = graph.embed(Tensor.from_array("table", np.ones((4, 8))))
    graph.matmul(x, Tensor.from_array("narrow", np.ones((4, 6))))
    with pytest.raises(EngineError, match=r"op 1 \(narrow\): buffer 0 is 8 wide, not 6"):
        program_for(graph)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("SLICE", {"offset": 17}, "cannot take 16 values from 17 of 32"),
        ("SLICE", {"offset": -1}, "cannot take 16 values from -1"),
        ("SLICE", {"head_dim": 0}, "64 values are not heads of 0"),
        ("CONCAT", {"head_dim": 32}, "64 values are not 3 heads"),
        ("POSITION_SCALE", {"period": 0}, "its period must be above 0"),
        ("ROPE_ANGLES", {"offset": -1}, "cannot be offset by -1"),
        ("HEAD_MATMUL", {"head_dim": 16}, "a multiple of 32, not 16"),
        ("HEAD_MATMUL", {"head_dim": 64}, "is 64 wide, not 32"),
        ("ATTENTION", {"weights": ("base",)}, "it takes 2 sinks, not 128"),
        ("ATTENTION", {"weights": ("stack",)}, "weight 0 must be a vector"),
        ("DYNAMIC_CONV", {"weights": ("sinks",)}, "it takes 1 to 8 taps"),
        ("EXPERTS", {"weights": ("gate", "up", "down", "base")}, "it takes 512 biases, not 128"),
        ("EXPERTS", {"scalar": -1}, "its limit must be above 0"),
        ("TOP_K", {"outputs": (Value(10, True),)}, "cannot take the best 5 of 4"),
        ("PAIR_SCORES", {"weights": ("table", "successors")}, "tables have different shapes"),
    ],
)
def test_bad_operands_of_the_rare_ops(kind, change, message):
    graph = graph_of_rare_ops()
    index = [op.kind for op in graph.ops].index(getattr(lib, f"LB_{kind}"))
    graph.ops[index] = replace(graph.ops[index], **change)
    with pytest.raises(EngineError, match=message):
        program_for(graph)


@pytest.mark.parametrize(
    ("latent_dim", "message"),
    [(0, "takes keys and values"), (64, "fit a head of 48, not 64"), (16, "a multiple of 32")],
)
def test_bad_latent_caches(latent_dim, message):
    graph = graph_of_rare_ops()
    graph.caches[0] = graph.caches[0]._replace(latent_dim=latent_dim)
    with pytest.raises(EngineError, match=message):
        program_for(graph)


@pytest.mark.parametrize("family", ["llama", "qwen35moe", "gemma4moe", None])
def test_a_damaged_program_is_refused_or_runs_safely(tmp_path, family):
    """The sanitizers judge what is accepted."""
    graph = graph_of_rare_ops()
    run = Program.forward
    if family:
        graph = build_graph(open_checkpoint(families.write(tmp_path, family))).graph
        run = Program.step
    rng = random.Random(0)
    ops = list(graph.ops)
    refused = 0
    values = [value for op in ops for value in op.outputs] + [Value(7), Value(64, True)]
    changes = {
        "kind": lambda: rng.randrange(-1, lib.LB_OP_COUNT + 1),
        "flags": lambda: 1 << rng.randrange(7),
        "activation": lambda: rng.randrange(-1, 9),
        "state": lambda: rng.randrange(-2, 8),
        "cache": lambda: rng.randrange(-2, 4),
        "head_dim": lambda: rng.choice([-16, 0, 2, 16, 32, 1 << 30]),
        "offset": lambda: rng.choice([-1, 1, 16, (1 << 31) - 1]),
        "inputs": lambda: tuple(rng.sample(values, rng.randrange(3))),
        "outputs": lambda: tuple(rng.sample(values, rng.randrange(3))),
        "weights": lambda: tuple(rng.sample(sorted(graph.tensors), rng.randrange(4))),
    }
    for _ in range(300):
        index = rng.randrange(len(ops))
        field = rng.choice(list(changes))
        graph.ops = [
            *ops[:index],
            replace(ops[index], **{field: changes[field]()}),
            *ops[index + 1 :],
        ]
        try:
            run(program_for(graph), chain([1, 2, 3], outputs=[2]), [sequence_of([1, 2, 3])])
        except EngineError:
            refused += 1
    assert 150 < refused < 300


def test_bad_limits_devices_and_tensors(graph):
    with pytest.raises(EngineError, match="the context must be"):
        program_for(graph, limits=replace(LIMITS, context=0))
    with pytest.raises(EngineError, match="the number of slots must be 1 to 1024"):
        program_for(graph, limits=replace(LIMITS, slots=1025))
    with pytest.raises(EngineError, match="no kernel set 'sse'"):
        Cpu(1, "sse")
    with pytest.raises(EngineError, match="not whole Q4_K blocks"):
        Weights(Cpu(1), [Tensor("t", WeightType.Q4_K, (1, 100), bytes)])
    with pytest.raises(EngineError, match="do not fit"):
        Weights(Cpu(1), [Tensor("t", WeightType.F32, (2, 2), lambda _: bytes(24))])


def test_a_device_stays_open_for_its_program_after_its_handle_is_collected(graph):
    program = program_for(graph)
    program.weights[0].device.handle = None
    gc.collect()
    assert len(program.step([Row(1, 0, output=True)], [sequence_of([1])])) == 1


def test_bad_passes_resamples_and_copies(graph):
    program = program_for(graph)
    batch = [Row(1, 0)], [sequence_of([1])]
    with pytest.raises(EngineError, match="no pass 1"):
        program.step(*batch, 1)
    with pytest.raises(EngineError, match="row 0 is no output"):
        program.resample(*batch, 0)
    with pytest.raises(EngineError, match="cannot copy unit 0 to 40"):
        program.copy(CacheUnit.PAGE, 40, 0)
    with pytest.raises(EngineError, match="bytes, not 3"):
        program.write(CacheUnit.PAGE, 0, b"abc")


def test_importing_the_engine_does_not_load_its_library(tmp_path):
    environment = os.environ | {"LUCEBOX_ENGINE_LIBRARY": str(tmp_path / "missing.so")}
    result = subprocess.run([sys.executable, "-c", "import lucebox.engine"], env=environment)
    assert result.returncode == 0
