"""The first start's choice among a GPU's kernels. The times come from a clock of the tests' own."""

import json
import random

import pytest
from emulator import counts_of
from launch_counts import unread_program
from shapes import SHAPES, four_layers

from lucebox.engine import CacheUnit, Knob, SampledToken, tuning
from lucebox.engine.trial_steps import DEEP, TrialSteps
from lucebox.settings import Settings
from support import families
from support.stepping import chain, load, sequence_of

FIRST = {knob.name.lower(): 0 for knob in Knob}


class Bench:
    """Steps take `cost(knobs, rows)` seconds."""

    def __init__(self, device, monkeypatch):
        self.now = 0.0
        self.knobs = dict.fromkeys(Knob, 0)
        self.cost = lambda knobs, rows: 0.02
        self.runs = 0
        tune = device.tune
        run = TrialSteps.run

        def recording_tune(knob, candidate):
            tune(knob, candidate)
            self.knobs[knob] = candidate

        def timed_run(steps, kind, rows):
            run(steps, kind, rows)
            self.runs += 1
            self.now += self.cost(self.knobs, rows)

        monkeypatch.setattr(device, "tune", recording_tune)
        monkeypatch.setattr(TrialSteps, "run", timed_run)
        monkeypatch.setattr(tuning, "perf_counter", lambda: self.now)

    @property
    def chosen(self):
        return {knob.name.lower(): candidate for knob, candidate in self.knobs.items()}


@pytest.fixture
def bench(dry_gpu, monkeypatch):
    return Bench(dry_gpu, monkeypatch)


def program_on(gpu, shape="27b"):
    config = four_layers(SHAPES[shape]) | {"linear_num_value_heads": 16}
    return unread_program(gpu, config, Settings(quant="q4_k", max_ctx=2 * DEEP))


def test_each_knob_is_judged_on_its_own_kind_of_step(dry_gpu, bench):
    def cost(knobs, rows):
        is_deep = rows[0].position >= DEEP
        faster = {1: Knob.GEMV, 23: Knob.VERIFY, 512: Knob.PREFILL}[len(rows)]
        if is_deep:
            faster = Knob.ATTENTION
        helps = knobs[faster] == dry_gpu.candidates(faster)[-1]
        harms = sum(knobs[knob] > 0 for knob in Knob if knob != faster)
        return 0.02 * (0.97 if helps else 1) * 1.02**harms

    bench.cost = cost
    found = tuning.time_knobs(dry_gpu, program_on(dry_gpu))
    last = {knob.name.lower(): dry_gpu.candidates(knob)[-1] for knob in Knob}
    assert found.chosen == bench.chosen == last | {"fusion": 0}
    assert found.timings["gemv"][0] == {"decode at 64": 20}
    assert found.timings["gemv"][-1] == {"decode at 64": 19.4}


def test_small_steps_are_timed_as_replayed_graphs(dry_gpu, bench):
    counts = [counts_of(dry_gpu.library)]

    def cost(knobs, rows):
        counts.append(counts_of(dry_gpu.library))
        last = counts[-1].since(counts[-2])
        return 0.02 if last.replays and not last.captures else 0.05

    bench.cost = cost
    timings = tuning.time_knobs(dry_gpu, program_on(dry_gpu)).timings
    assert {turn["tree at 64"] for turn in timings["verify"]} == {20}


@pytest.mark.parametrize("disturbance", ["ramp", "spikes", "tiny gain"])
def test_the_first_candidate_stays_unless_another_clearly_wins(dry_gpu, bench, disturbance):
    rng = random.Random(0)
    bench.cost = {
        "ramp": lambda knobs, rows: 0.04 * 0.99**bench.runs,
        "spikes": lambda knobs, rows: 0.1 if rng.random() < 0.1 else 0.02,
        "tiny gain": lambda knobs, rows: 0.02 * 0.998 ** sum(map(bool, knobs.values())),
    }[disturbance]
    found = tuning.time_knobs(dry_gpu, program_on(dry_gpu))
    assert found.chosen == FIRST and set(found.timings) == set(FIRST)


def test_steps_that_take_too_long_end_it(dry_gpu, bench):
    bench.cost = lambda knobs, rows: 4.0 / (1 + knobs[Knob.FUSION])
    found = tuning.time_knobs(dry_gpu, program_on(dry_gpu))
    assert (bench.runs, found.timings) == (3, {})
    assert found.chosen == bench.chosen == FIRST


def test_the_choice_is_kept_for_the_shapes_and_made_again_if_damaged(dry_gpu, bench, tmp_path):
    bench.cost = lambda knobs, rows: 0.02 if knobs[Knob.VERIFY] == 1 else 0.03
    program = program_on(dry_gpu)

    def is_timed(program):
        dry_gpu.tune(Knob.VERIFY, 0)
        before = bench.runs
        tuning.tune(dry_gpu, program, tmp_path)
        assert bench.chosen == FIRST | {"verify": 1}
        return bench.runs > before

    assert is_timed(program) and not is_timed(program)
    (path,) = tmp_path.glob("tuning-*.json")
    good = json.loads(path.read_text())
    unfitting = [{"format": 0}, {"chosen": {}}, {"chosen": FIRST | {"gemv": 99}}]
    for text in ["[1", *(json.dumps(good | change) for change in unfitting)]:
        path.write_text(text)
        assert is_timed(program)
    assert is_timed(program_on(dry_gpu, "35b-a3b")) and not is_timed(program)


def test_kernels_that_give_other_bits_are_not_used(dry_gpu, bench, tmp_path, monkeypatch, capsys):
    plain = dry_gpu.candidates(Knob.FUSION)[-1]
    monkeypatch.setattr(
        TrialSteps, "conversation", lambda _: [SampledToken(7, -1 - bench.knobs[Knob.FUSION] / 1e6)]
    )
    program = program_on(dry_gpu)
    for _ in range(2):
        tuning.tune(dry_gpu, program, tmp_path)
        assert bench.chosen == FIRST | {"fusion": plain}
        assert "gave other bits than the plain ones" in capsys.readouterr().err


def test_a_first_load_tunes_and_leaves_no_trace(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "MIN_WEIGHT_BYTES", 0)
    monkeypatch.setattr(tuning, "MAX_SECONDS", float("inf"))
    monkeypatch.setattr(tuning, "TRIALS", {Knob.GEMV: tuning.TRIALS[Knob.GEMV]})
    monkeypatch.setattr(tuning, "ROUNDS", 1)
    monkeypatch.setattr(tuning, "WINS", 1)
    monkeypatch.setattr(tuning, "TURN_SECONDS", 0)
    model = load(families.write(tmp_path, "qwen35"), max_ctx=32)
    log = capsys.readouterr().err
    assert "Timing the kernels' variants" in log and "other bits" not in log
    program = model.program
    assert not any(program.read(CacheUnit.PAGE, 0)) and not any(program.read(CacheUnit.SLOT, 0))
    program.step(chain([1, 2], outputs=(1,)), [sequence_of([1, 2])])
    assert any(program.read(CacheUnit.PAGE, 0)) and any(program.read(CacheUnit.SLOT, 0))
    model.close()
