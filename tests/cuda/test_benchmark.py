"""The GPU benchmark: its count of launches, and its stopwatch and profile on a narrow model."""

import json
import math

import gpu as benchmark
import pytest
from launch_counts import DEPTH, unread_program
from random_weights import random_model
from shapes import SHAPES, narrow
from step_profile import profile_of
from stopwatch import ACCEPTED, WARM_STEPS, Stopwatch

from lucebox.engine import Row
from lucebox.settings import Settings
from support.stepping import device_for, sequence_of


@pytest.fixture
def watch(gpu):
    settings = Settings(quant="q4_k", max_ctx=Stopwatch.context_for(192, 64, 1), chunk=64)
    config = narrow(SHAPES["27b"]) | {"head_dim": 32}
    model = random_model(config, device_for(gpu), settings)
    made = Stopwatch(model, settings, steps=1)
    made.model = model
    yield made
    made.close()


def test_trees_are_verified_at_a_depth_that_was_never_computed(watch):
    program = watch.model.program
    submit = program.submit
    commit = program.commit
    steps = []
    commits = []

    def recording_submit(rows, *rest):
        steps.append(rows)
        return submit(rows, *rest)

    def recording_commit(rows, sequences, last):
        commits.append(rows[last])
        commit(rows, sequences, last)

    program.submit = recording_submit
    program.commit = recording_commit
    assert watch.verify(192, 23) > 0
    assert [len(rows) for rows in steps] == [1] + [23] * (WARM_STEPS + 1)
    assert (steps[0][0].position, commits[0].position) == (192, 193 + ACCEPTED)


def test_every_launch_is_timed_and_named(watch):
    launches = watch.launches(64, 1)
    profile = profile_of(watch.model, launches, rows=1, outputs=1, depth=64)
    ops = watch.model.program.graph.ops
    order = [ops.index(launch.op) for launch in launches]
    assert (order[0], order[-1]) == (0, len(ops) - 1)
    assert all(math.isfinite(launch.seconds) and launch.seconds >= 0 for launch in launches)
    kernels = profile["kernels"]
    names = [launch.kernel for launch in launches]
    assert (names.count("delta_rule"), names.count("attend")) == (3, 1)
    assert kernels["attention/attend"]["launches"] == 1
    assert sum(kernel["share"] for kernel in kernels.values()) == pytest.approx(1, abs=0.02)
    assert 0 < profile["products_ms"] < profile["ms"] and json.dumps(profile)


def test_the_count_is_that_of_the_back_ends_own_profile(dry_gpu, capsys):
    benchmark.main(["--count", "--layers", "4", "--shape", "35b-a3b"])
    counts = json.loads(capsys.readouterr().out)
    config = SHAPES["35b-a3b"] | {"num_hidden_layers": 4}
    program = unread_program(dry_gpu, config, Settings(quant="q4_k"))
    launches = program.profiled_step([Row(0, DEPTH, output=True)], [sequence_of([0] * 2 * DEPTH)])
    assert counts["35b-a3b"]["decode"] == len(launches)


def test_a_decoding_step_keeps_to_its_launches(dry_gpu, capsys):
    benchmark.main(["--count"])
    counts = json.loads(capsys.readouterr().out)
    assert counts["27b"]["decode"] <= 450 and counts["35b-a3b"]["decode"] <= 500
    assert all(launches > 0 for steps in counts.values() for launches in steps.values())
