"""What a split does on GPUs that differ, beside a CPU, and when one of them fails."""

from dataclasses import replace

import pytest
from emulator import counts_of

from lucebox.engine import Cpu, DeviceFailedError, Gpu, Knob, KvTypes, Row, part_of, tuning
from lucebox.engine.pipeline import Pipeline
from lucebox.engine.selfcheck import self_check
from lucebox.errors import EngineError, OutOfMemoryError
from lucebox.settings import read_environment
from support.splitting import (
    LIMITS,
    SAMPLING,
    TOKENS,
    WIDTH,
    conversation,
    family_graph,
    small_graph,
    split_program,
)
from support.stepping import chain, sequence_of

TURING = 2
MICRO_ROWS = 5  # A hand-over is told from other copies by its size.
MICRO_BATCHES = 4
FLOWING = replace(LIMITS, micro_batch=MICRO_ROWS)
PROMPT = chain(TOKENS[: MICRO_BATCHES * MICRO_ROWS], outputs=[19]), [sequence_of(TOKENS, SAMPLING)]


@pytest.fixture
def open_devices(emulator, monkeypatch):
    """Returns a function that opens GPUs by their indices, and CPUs for "cpu"."""
    opened = []

    def open_all(*names):
        library = read_environment().cuda_library
        opened.extend(Cpu(1) if name == "cpu" else Gpu(1, name, library) for name in names)
        return opened[-len(names) :]

    monkeypatch.setenv("EMULATED_GPUS", "86,86,75")
    yield open_all
    for device in opened:
        device.close()


@pytest.fixture
def hand_overs(emulator, tmp_path):
    """Returns a function that lists the copies of so many rows, as in "done 0 out"."""
    journal = tmp_path / "journal"
    emulator("JOURNAL", journal)

    def since_last_time(rows=MICRO_ROWS):
        entries = [line.rsplit(maxsplit=1) for line in journal.read_text().splitlines()]
        journal.write_text("")
        return [entry for entry, size in entries if int(size) % (rows * WIDTH * 4) == 0]

    return since_last_time


def test_each_gpu_has_its_own_kind_and_memory(open_devices, emulator):
    emulator("BYTES", "200000000,300000000")
    gpus = open_devices(0, 1, TURING)
    assert [gpu.kernels for gpu in gpus] == ["sm_86", "sm_86", "sm_75"]
    assert [round(gpu.free_bytes / 1e8) for gpu in gpus] == [2, 3, 3]
    with pytest.raises(DeviceFailedError, match="invalid device ordinal"):
        open_devices(3)


def test_decoding_is_one_graph_on_each_gpu_and_is_queued_without_a_wait(open_devices, hand_overs):
    graph = small_graph()
    gpus = open_devices(0, 1)
    split = split_program(graph, gpus, [1])
    whole = split_program(graph, gpus[:1], [])
    sequences = [sequence_of(TOKENS, SAMPLING)]
    for position in range(4):
        rows = [Row(TOKENS[position], position, output=True)]
        expected = whole.step(rows, sequences)
        hand_overs()
        before = counts_of(gpus[0].library)
        pending = split.submit(rows, sequences)
        assert not [entry for entry in hand_overs(1) if entry.startswith("done")]
        assert counts_of(gpus[0].library).since(before).replays == (2 if position else 0)
        assert pending.wait() == expected
        assert counts_of(gpus[0].library).since(before).bytes_to_host >= 2 * WIDTH * 4  # two values


def test_a_gpu_starts_on_a_micro_batch_before_the_one_ahead_has_sent_the_next(
    open_devices, hand_overs
):
    """The emulator works only when it must, so this order shows what each copy waits for."""
    program = split_program(small_graph(), open_devices(0, 1), [1], FLOWING)
    hand_overs()
    pending = program.submit(*PROMPT)
    two_values = ["0 out", "0 out", "1 in", "1 in"]
    assert hand_overs() == [f"queued {copy}" for copy in two_values] * MICRO_BATCHES
    pending.wait()
    assert hand_overs() == [f"done {copy}" for copy in two_values] * MICRO_BATCHES


def test_both_gpus_have_work_queued_while_a_cpu_between_them_computes(open_devices, hand_overs):
    program = split_program(small_graph(), open_devices(0, "cpu", 1), [1, 2], FLOWING)
    hand_overs()
    program.step(*PROMPT)
    events = hand_overs()[::2]  # of the first of two values
    # The CPU starts on a micro-batch once it has arrived.
    starts = [index for index, event in enumerate(events) if event == "done 0 out"]
    assert len(starts) == MICRO_BATCHES
    for micro_batch, start in enumerate(starts):
        assert events[:start].count("queued 0 out") >= min(micro_batch + 2, MICRO_BATCHES)
        assert events[:start].count("queued 1 in") == micro_batch


@pytest.mark.parametrize("names", [(0, "cpu"), ("cpu", 0), (TURING, 0)], ids=str)
def test_unlike_devices_give_the_same_bits_in_any_batch(open_devices, names):
    graph = small_graph()
    devices = open_devices(*names)
    flowing = split_program(graph, devices, [2])
    whole = split_program(graph, devices, [2], replace(LIMITS, micro_batch=0))
    assert conversation(flowing) == conversation(whole)
    rows, sequences = PROMPT
    for row in rows:
        one_by_one = whole.step([Row(row.token, row.position, output=True)], sequences)
    assert flowing.step(rows, sequences) == one_by_one


def test_offloaded_experts_come_over_once_a_step(open_devices, tmp_path, hand_overs):
    graph = family_graph(tmp_path, "qwen35moe")
    gpus = open_devices(0, 1, 0)
    expected = split_program(graph, gpus[:1], []).step(*PROMPT)
    program = split_program(graph, gpus, [1, 2], FLOWING, offloading=gpus[2:])
    hand_overs()
    assert program.step(*PROMPT) == expected
    stats = program.expert_stats
    assert stats.capacity < stats.hits + stats.misses <= stats.experts
    assert hand_overs().count("done 0 out") == MICRO_BATCHES  # The other stages still overlap.


@pytest.mark.parametrize("names", [(0, 1), ("cpu", 0)], ids=str)
def test_a_refusal_in_a_later_stage_leaves_the_program_usable(open_devices, names):
    program = split_program(small_graph(), open_devices(*names), [1])
    expected = program.step(*PROMPT)
    program.weights[1].unload()
    with pytest.raises(EngineError, match="the weights are not loaded"):
        program.step(*PROMPT)
    program.weights[1].load()
    assert program.step(*PROMPT) == expected


@pytest.mark.parametrize("failing", [0, 1])
def test_the_gpu_that_fails_is_named_and_nothing_stays_pending(
    open_devices, emulator, tmp_path, failing
):
    gpus = open_devices(0, 1)
    program = split_program(small_graph(), gpus, [1])
    pending = program.submit(*PROMPT)
    (tmp_path / "fault").write_text(str(failing))
    emulator("FAULT", tmp_path / "fault")
    for attempt in (pending.wait, lambda: program.step(*PROMPT), gpus[failing].require_healthy):
        with pytest.raises(DeviceFailedError, match=f"has failed: .*, on cuda:{failing}$"):
            attempt()
    gpus[1 - failing].require_healthy()


def test_a_hand_over_that_cannot_be_pinned_is_explained(open_devices, emulator, monkeypatch):
    def once_all_is_pinned(*arguments):
        emulator("PINNED", 0)
        return Pipeline(*arguments)

    monkeypatch.setattr("lucebox.engine.program.Pipeline", once_all_is_pinned)
    with pytest.raises(OutOfMemoryError, match="would not pin 8192 bytes"):
        split_program(small_graph(), open_devices("cpu", 0), [1])


def test_each_gpu_is_checked_tuned_and_profiled_on_its_own_part(
    open_devices, tmp_path, monkeypatch
):
    graph = small_graph()
    gpus = open_devices(0, TURING)
    program = split_program(graph, gpus, [1])
    expected = program.step(*PROMPT)
    monkeypatch.setattr(tuning, "MIN_WEIGHT_BYTES", 0)
    monkeypatch.setattr(tuning, "MAX_SECONDS", float("inf"))
    monkeypatch.setattr(tuning, "TRIALS", {Knob.GEMV: tuning.TRIALS[Knob.GEMV]})
    monkeypatch.setattr(tuning, "ROUNDS", 1)
    monkeypatch.setattr(tuning, "TURN_SECONDS", 0)
    for gpu in gpus:
        tuning.tune(gpu, program, tmp_path)
    findings = [path.read_text() for path in tmp_path.glob("tuning-*.json")]
    assert len(findings) == 2 and all('"is_sound": true' in finding for finding in findings)
    assert program.step(*PROMPT) == expected

    launches = program.profiled_step(*PROMPT)
    assert [launch.kernel for launch in launches].count("hand_over") == 4
    assert {launch.op.name for launch in launches} >= {"early", "layer 2"}

    part = part_of(graph, range(1))
    self_check(gpus[0], part, part.tensors.values(), KvTypes(), tmp_path)
    (verdict,) = tmp_path.glob("check-*.json")
    assert '"problem": ""' in verdict.read_text()
