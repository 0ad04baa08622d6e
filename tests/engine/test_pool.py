"""Counts how the thread pool hands out work. A pool that waits for a held worker hangs."""

from itertools import groupby

import pytest

from support.pool import build_probe, run_probe


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return build_probe(tmp_path_factory.mktemp("pool"))


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 64])
def test_every_task_runs_once_in_loops_of_every_length(probe, threads):
    run_counts, owners = run_probe([probe], "every-length", threads, 1000)
    assert run_counts == list(range(1000, 0, -1))
    assert max(owners) < threads


def test_a_loop_does_not_wait_for_workers_that_took_no_task(probe):
    assert run_probe([probe], "late", 16, 500) == ([1] * 500, [0] * 500)


@pytest.mark.parametrize(("threads", "tasks"), [(2, 64), (16, 64), (16, 1024)])
def test_a_stalled_worker_keeps_only_a_quarter_of_its_share(probe, threads, tasks):
    run_counts, owners = run_probe([probe], "stalled", threads, tasks)
    assert run_counts == [1] * tasks
    assert owners.count(threads - 1) == tasks // threads // 4


def test_equal_workers_each_stream_through_one_run_of_tasks(probe):
    _, owners = run_probe([probe], "in-step", 16, 1600)
    assert [(owner, len(list(run))) for owner, run in groupby(owners)] == [
        (owner, 100) for owner in range(16)
    ]
