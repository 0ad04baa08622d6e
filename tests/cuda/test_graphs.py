"""When a step is captured as a CUDA graph, and when its graph is dropped."""

import numpy as np
import pytest
from emulator import counts_of

from lucebox.engine import GRAPH_BYTES, Graph, Knob, Limits, Program, Row, Tensor, Weights
from lucebox.errors import EngineError
from support.stepping import chain, device_for, free_bytes, sequence_of

RECENT_STEPS = 256
OLD_DRIVER = 12020
OLD_NODE_BYTES = 64 << 10
LIMITS = Limits(rows=200, outputs=1, context=256, pages=4)
SEQUENCES = [sequence_of([0] * 256)]


def successor_table(name, distance):
    """A token's embedding is highest at the token that is this much further."""
    return Tensor.from_array(name, np.roll(np.eye(32), distance, axis=1))


TARGET = successor_table("target", 1)
DRAFTER = successor_table("drafter", 2)


def program_of(device, launches=2):
    graph = Graph()
    x = graph.embed(TARGET)
    for _ in range(launches - 2):
        graph.softcap(x, 30)
    graph.sample(x)
    return Program(graph, [Weights(device, [TARGET])], LIMITS)


def how_it_runs(program, rows=1, pass_index=0):
    library = program.weights[0].device.library
    before = counts_of(library)
    program.step(chain([0] * rows, outputs=(rows - 1,)), SEQUENCES, pass_index)
    counts = counts_of(library).since(before)
    if counts.captures:
        return "captured"
    return "replayed" if counts.replays else "plain"


def next_token(program, token, pass_index=0):
    return program.step([Row(token, 0, output=True)], SEQUENCES, pass_index)[0].token


def pass_time(device):
    program = program_of(device)
    for _ in range(RECENT_STEPS):
        next_token(program, 0)
    program.weights[0].close()


@pytest.fixture
def with_drafter(gpu):
    device = device_for(gpu)
    graph = Graph()
    graph.sample(graph.embed(TARGET))
    graph.sample(graph.embed(DRAFTER))
    yield Program(graph, [Weights(device, [TARGET]), Weights(device, [DRAFTER])], LIMITS)
    device.close()


def test_a_small_step_is_captured_at_second_sight(dry_gpu):
    program = program_of(dry_gpu)
    assert [how_it_runs(program, rows) for rows in (1, 2, 1, 1, 2, 200, 200)] == [
        *("plain", "plain"),
        *("captured", "replayed", "captured"),
        *("plain", "plain"),
    ]


def test_a_shape_that_recurs_only_after_long_is_not_captured(dry_gpu):
    program = program_of(dry_gpu)
    how_it_runs(program, 7)
    pass_time(dry_gpu)
    assert [how_it_runs(program, 7) for _ in range(2)] == ["plain", "captured"]


def test_graphs_keep_to_their_memory_and_only_the_longest_idle_gives_way(dry_gpu, emulator):
    emulator("DRIVER", OLD_DRIVER)
    launches = int(GRAPH_BYTES / OLD_NODE_BYTES / 3.5)  # so that three graphs fit
    program = program_of(dry_gpu, launches)
    other = program_of(dry_gpu, launches)
    before = free_bytes(dry_gpu)
    rounds = [[how_it_runs(program, rows) for rows in (3, 1, 2, 4)] for _ in range(3)]
    assert rounds[1:] == [["captured"] * 3 + ["plain"], ["replayed"] * 3 + ["plain"]]
    assert GRAPH_BYTES * 0.75 < before - free_bytes(dry_gpu) <= GRAPH_BYTES

    pass_time(dry_gpu)
    assert [how_it_runs(other) for _ in range(2)] == ["plain", "captured"]
    assert [how_it_runs(program, rows) for rows in (1, 2, 3)] == ["replayed", "replayed", "plain"]
    assert before - free_bytes(dry_gpu) <= GRAPH_BYTES

    other.close()
    assert how_it_runs(program, 3) == "captured"


def test_a_later_driver_holds_many_more(dry_gpu):
    program = program_of(dry_gpu, 500)
    rounds = [{how_it_runs(program, rows) for rows in range(1, 24)} for _ in range(2)]
    assert rounds == [{"plain"}, {"captured"}]


@pytest.mark.parametrize(("variable", "value"), [("BYTES", 1), ("TAKEN", 10**12)])
def test_steps_run_plainly_while_there_is_no_memory(emulator, gpu, monkeypatch, variable, value):
    device = device_for(gpu)
    program = program_of(device)
    with monkeypatch.context() as shortage:
        shortage.setenv(f"EMULATED_GPU_{variable}", str(value))
        assert {how_it_runs(program) for _ in range(3)} == {"plain"}
        assert next_token(program, 4) == 5
    emulator("DRY_RUN", 1)
    assert [how_it_runs(program) for _ in range(RECENT_STEPS)].count("captured") == 1
    device.close()


def test_a_knob_that_changes_drops_the_graphs(dry_gpu):
    program = program_of(dry_gpu)
    how_it_runs(program)
    runs = []
    for candidate in (0, 0, 1, 1, 0):
        dry_gpu.tune(Knob.FUSION, candidate)
        runs.append(how_it_runs(program))
    assert runs == ["captured", "replayed", "captured", "replayed", "captured"]


def test_graphs_outlive_the_release_of_weights_that_they_do_not_read(emulator, with_drafter):
    for pass_index in (0, 0, 1, 1):
        how_it_runs(with_drafter, pass_index=pass_index)
    with_drafter.weights[1].unload()
    assert how_it_runs(with_drafter) == "replayed"
    with_drafter.weights[1].load()
    assert how_it_runs(with_drafter) == "replayed"


def test_a_graph_never_reads_weights_that_have_gone_or_moved(with_drafter):
    drafter = with_drafter.weights[1]
    assert [next_token(with_drafter, token, 1) for token in range(3)] == [2, 3, 4]
    drafter.unload()
    squatters = [Weights(drafter.device, [TARGET]) for _ in range(8)]  # One takes its address.
    drafter.load()
    assert [next_token(with_drafter, token, 1) for token in range(3)] == [2, 3, 4]

    drafter.unload()
    for _ in range(2):
        with pytest.raises(EngineError, match="the weights are not loaded"):
            next_token(with_drafter, 0, 1)
    assert next_token(with_drafter, 0) == 1
    drafter.load()
    assert next_token(with_drafter, 5, 1) == 7
    del squatters
