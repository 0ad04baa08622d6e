from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from lucebox.engine import Cpu, Tensor, Weights, WeightType
from lucebox.progress import Cancelled, Progress, Tracker, task


@pytest.fixture
def tracker():
    tracker = Tracker()
    with tracker.tracking():
        yield tracker


def test_the_innermost_task_shows_unless_it_is_quiet(tracker, capsys):
    with task("outer", "Outer", 200, done=20) as advance:
        advance(30)
        with task("inner", "Inner"):
            assert tracker.current == Progress("inner", "Inner")
        with task("part", "Part", 5, quiet=True):
            assert str(tracker.current) == "Outer: 25%"
    assert tracker.current is None
    assert capsys.readouterr().err == "Outer...\nInner...\n"


def test_cancelling_stops_the_work_at_its_next_report(tracker):
    with task("work", "Work", 2) as advance:
        tracker.cancel()
        with pytest.raises(Cancelled):
            advance(1)


def test_weights_report_their_bytes_silently_and_only_to_their_own_load(tracker, capsys):
    seen = []

    def read(rows):
        seen.append(tracker.current and replace(tracker.current))
        return bytes(len(rows) * 32 * 4)

    weights = Weights(Cpu(1), [Tensor(name, WeightType.F32, (16, 32), read) for name in "ab"])
    assert [(p.stage, p.done, p.total) for p in seen] == [
        ("reading", 0, 4096),
        ("reading", 2048, 4096),
    ]

    seen.clear()
    weights.unload()
    with ThreadPoolExecutor(1) as engine_thread:
        engine_thread.submit(weights.load).result()
    assert seen == [None, None] and not capsys.readouterr().err
