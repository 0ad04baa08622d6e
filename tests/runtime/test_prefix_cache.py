import os
import random
import shutil

import pytest

from lucebox.runtime.cache import disk_store as disk
from lucebox.runtime.request import TokenConstraint
from support import families, tiny
from support.scheduling import MARK, PLAIN
from support.serving import wait_until

TEXT = tiny.PROMPT


@pytest.fixture(scope="module", params=["llama", "qwen35", "gemma4"])
def path(request, tmp_path_factory):
    """With pages alone, with states, and with windows."""
    return families.write(tmp_path_factory.mktemp("model"), request.param)


def cached(job):
    return job.stats.cached_tokens


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"limits": {"pages": 9, "slots": 3}},
        {"prefix_cache_budget": "300kB", "cache_type_v": "f16", "chunk": 200},
    ],
    ids=["ample", "scarce", "small budget"],
)
def test_any_traffic_gives_the_same_bits_and_leaks_nothing(bench, path, options):
    dice, cold, warm = random.Random(0), bench(path, **PLAIN), bench(path, **options)
    known, hits = [TEXT[:200]], 0
    for _ in range(25):
        prompts = []
        for _ in range(dice.randint(1, 4)):
            earlier = dice.choice(known[-6:])
            cut = dice.choice([len(earlier), len(earlier), dice.randrange(len(earlier)), 64, 128])
            prompts.append(
                [*earlier[:cut][:350], MARK, *dice.sample(TEXT, dice.choice([0, 2, 70]))]
            )
        jobs = [warm.job(prompt, 1 + len(prompt) % 20) for prompt in prompts]
        assert warm.run(*jobs) == cold.run(*(cold.job(p, 1 + len(p) % 20) for p in prompts))
        known += [job.sequence.tokens.tolist() for job in jobs]
        hits += sum(map(cached, jobs))
    assert hits > 500


def test_a_next_turn_computes_only_what_is_new(bench, path):
    on = bench(path, speculation="off")
    first = on.ask([*TEXT[:150], MARK, 1, 2], 9).sequence.tokens.tolist()
    assert cached(on.ask([*first, 5, 6])) == len(first) - 1
    # With the reply rendered otherwise, from its turn's mark; states cannot go back further.
    assert cached(on.ask([*first[:151], 7, 8])) == 151
    assert on.rows == 153 + 8 + (3 + 3) + (2 + 3)


def test_a_place_where_prompts_part_gets_a_snapshot(bench, path):
    on, system = bench(path), [*TEXT[:200], MARK]
    found = [cached(on.ask([*system, 9, i, *TEXT[:50]])) for i in range(3)]
    assert found[0] == 0 and found[2] >= len(system)


def test_equal_prompts_at_once_are_computed_once(bench, path):
    on = bench(path, speculation="off")
    jobs = [on.job(TEXT, 2) for _ in range(4)]
    results = on.run(*jobs)
    assert results == results[:1] * 4 and min(map(cached, jobs[1:])) >= 256
    assert on.rows < 1.5 * len(TEXT)


def test_a_cancelled_request_keeps_its_prefill(bench, path):
    on = bench(path)
    job, step = on.job(TEXT, 5), on.model.program.step
    on.model.program.step = lambda *a: setattr(job, "cancelled", job.computed > 100) or step(*a)
    on.scheduler.submit([job])
    wait_until(lambda: job.cancelled and not job.sequence.pages)
    assert cached(on.ask(TEXT)) == job.computed == 192


def test_side_requests_do_not_evict_the_conversation(bench, path):
    sizes = bench(path).model.plan.footprint
    on = bench(path, prefix_cache_budget=sizes.sequence(1100) + 2 * sizes.slot, limits={"slots": 5})
    dice, talk = random.Random(0), TEXT * 2
    for turn in range(6):
        job = on.ask([*talk, MARK, turn])
        assert cached(job) == (len(talk) - 1 if turn else 0)
        talk = job.sequence.tokens.tolist()
        for _ in range(10):
            on.ask(dice.sample(TEXT, 100))
        assert len(on.memory.tree.nodes) <= on.memory.capacity
    for _ in range(90):
        on.ask(dice.sample(TEXT, 100), 1)
    assert cached(on.ask(talk)) < 300  # one that is left does age out


def test_a_side_request_takes_no_snapshot_at_the_conversations_cost(bench, path):
    on = bench(path, limits={"slots": 2})
    talk = on.ask([*TEXT, MARK, 1]).sequence.tokens
    on.ask([9, MARK, 9, 9])
    assert cached(on.ask([*talk, 2])) >= len(TEXT)


def test_what_failed_or_was_scored_is_not_reused(bench):
    on = bench()
    job = on.job(TEXT[:40], 9)
    job.listener.steer = lambda: TokenConstraint(mask=bytes(40))
    on.run(job)
    assert cached(on.ask(TEXT[:40])) == 0
    assert len(on.run(on.job(TEXT[:40], 1, score_prompt=True))[0][0]) == 39


class TestOnDisk:
    @pytest.fixture
    def restart(self, bench, path, tmp_path):
        def ask(prompt=(*TEXT, MARK, 3), source=path, **options):
            on = bench(source, kv_cache_dir=tmp_path / "kv", **options)
            job = on.ask(list(prompt))
            on.scheduler.close()
            return job

        return ask

    def test_it_survives_a_restart_and_is_private(self, restart, tmp_path):
        first, second = restart(), restart()
        assert first.listener.picks == second.listener.picks and cached(second) >= 256
        assert cached(restart([*first.sequence.tokens, 1])) == len(first.sequence.tokens) - 1
        assert {p.stat().st_mode & 0o077 for p in (tmp_path / "kv", *tmp_path.glob("kv/*.*"))} == {
            0
        }

    def test_other_weights_kernels_or_types_miss(self, restart, path, tmp_path):
        restart()
        assert not cached(restart(quant="q8_0")) and not cached(restart(kernels="reference"))
        assert not cached(restart(source=shutil.copytree(path, tmp_path / "copy")))

    def test_it_holds_more_than_the_memory_does(self, restart):
        restart(prefix_cache_budget=1000)
        assert cached(restart(prefix_cache_budget=1000)) >= 256

    def test_a_job_that_waits_reads_nothing_meanwhile(self, restart, bench, path, tmp_path):
        restart(), restart(TEXT[::-1])
        on = bench(path, kv_cache_dir=tmp_path / "kv", limits={"pages": 6})
        on.run(on.job([1] * 100, 200), on.job([*TEXT, MARK, 3], 2), on.job(TEXT[::-1], 2))
        assert on.scheduler.archive.hits == 2

    def test_a_damaged_file_is_only_a_miss(self, restart, tmp_path):
        wanted, dice = restart().listener.picks, random.Random(0)
        for damage in (
            lambda d: d[:-1],
            lambda d: d[:99] + bytes([d[99] ^ 1]) + d[100:],
            lambda _: b"",
        ):
            for file in dice.sample(sorted(tmp_path.glob("kv/*.*")), 3):
                file.write_bytes(damage(file.read_bytes().ljust(100)))
            assert restart().listener.picks == wanted

    def test_the_budget_holds_and_spares_other_files(self, restart, tmp_path):
        restart()
        size = sum(file.stat().st_size for file in tmp_path.glob("kv/*.*"))
        (tmp_path / "kv/notes.txt").write_text("")
        for other in (TEXT[::-1], TEXT[1:]):
            restart(other, kv_cache_budget=size * 3 // 2)
        assert sum(file.stat().st_size for file in tmp_path.glob("kv/*.*")) <= size * 3 // 2
        assert cached(restart(TEXT[1:])) >= 256 and (tmp_path / "kv/notes.txt").exists()

    def test_a_full_disk_is_only_a_miss(self, restart, tmp_path, monkeypatch):
        def full(path, *rest, real=os.open, **options):
            return (
                real("/dev/full", os.O_WRONLY)
                if "/kv/" in str(path)
                else real(path, *rest, **options)
            )

        with monkeypatch.context() as patch:
            patch.setattr(disk.os, "open", full)
            wanted = restart().listener.picks
        again = restart()
        assert (again.listener.picks, cached(again)) == (wanted, 0)
