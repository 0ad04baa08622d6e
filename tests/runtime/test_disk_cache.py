import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lucebox.errors import RequestError
from lucebox.runtime.cache import disk_cache
from lucebox.runtime.cache import disk_store as disk
from support import families, tiny
from support.scheduling import TURN
from support.serving import wait_until

TEXT = tiny.PROMPT


@pytest.fixture(scope="module", params=families.CACHE_KINDS)
def path(request, tmp_path_factory):
    return families.write(tmp_path_factory.mktemp("model"), request.param)


def cached(request):
    return request.stats.cached_tokens


@pytest.fixture
def restart(rig, path, tmp_path):
    def ask(prompt=(*TEXT, TURN, 3), source=path, **options):
        on = rig(source, kv_cache_dir=tmp_path / "kv", **options)
        request = on.ask(list(prompt))
        on.close()
        return request

    return ask


@pytest.mark.parametrize("path", families.CACHE_KINDS + families.OTHER_CACHES, indirect=True)
def test_it_survives_a_restart_and_is_private(restart, tmp_path):
    first = restart()
    second = restart()
    assert first.sink.tokens == second.sink.tokens and cached(second) >= 256
    assert cached(restart([*first.sequence.tokens, 1])) == len(first.sequence.tokens) - 1
    assert {p.stat().st_mode & 0o077 for p in (tmp_path / "kv", *tmp_path.glob("kv/*.*"))} == {0}


def test_other_weights_kernels_or_types_miss(restart, path, tmp_path):
    restart()
    assert not cached(restart(quant="q8_0")) and not cached(restart(kernels="reference"))
    assert not cached(restart(source=shutil.copytree(path, tmp_path / "copy")))


def test_it_holds_more_than_the_memory_does(restart):
    restart(prefix_cache_budget=1000)
    assert cached(restart(prefix_cache_budget=1000)) >= 256


def test_a_request_that_waits_reads_nothing_meanwhile(restart, rig, path, tmp_path):
    restart(), restart(TEXT[::-1])
    on = rig(path, kv_cache_dir=tmp_path / "kv", limits={"pages": 6})
    on.run(on.request([1] * 100, 200), on.request([*TEXT, TURN, 3], 2), on.request(TEXT[::-1], 2))
    assert on.engine.stats.disk_cache.hits == 2


def test_others_go_on_while_a_prefix_is_read(restart, rig, path, tmp_path, monkeypatch):
    wanted = restart().sink.tokens
    on = rig(path, kv_cache_dir=tmp_path / "kv")
    monkeypatch.setattr(disk_cache, "MOST_LOAD_BYTES", 1)
    monkeypatch.setattr(disk_cache, "LEAST_LOAD_BYTES", 1)
    talker = on.request([1, 2], 3000)
    on.engine.submit([talker])
    wait_until(lambda: talker.sink.tokens)
    read = disk.DiskStore.read

    def slow_read(store, name):
        heard = len(talker.sink.tokens)
        wait_until(lambda: len(talker.sink.tokens) > heard)
        return read(store, name)

    monkeypatch.setattr(disk.DiskStore, "read", slow_read)
    reader = on.ask([*TEXT, TURN, 3])
    assert reader.sink.tokens == wanted and cached(reader) >= 256


@pytest.mark.parametrize("method", ["longest", "read", "touch", "write"])
def test_any_fault_of_the_store_is_only_a_miss(restart, monkeypatch, method):
    wanted = restart(TEXT[:100]).sink.tokens
    monkeypatch.setattr(disk.DiskStore, method, lambda *_: 1 / 0)
    restart()
    assert restart(TEXT[:100]).sink.tokens == wanted


def test_a_request_during_the_last_writes_is_refused(rig, path, tmp_path, monkeypatch):
    may_write = threading.Event()
    monkeypatch.setattr(disk.DiskStore, "write", lambda *_: may_write.wait())
    on = rig(path, kv_cache_dir=tmp_path / "kv")
    on.ask(TEXT)
    with ThreadPoolExecutor() as threads:
        threads.submit(on.instance.close)
        wait_until(lambda: on.engine._is_closing)
        try:
            with pytest.raises(RequestError, match="stopping"):
                on.engine.submit([on.request([1], 1)])
            assert on.engine.is_alive
        finally:
            may_write.set()


def test_a_damaged_file_is_only_a_miss(restart, tmp_path):
    wanted = restart().sink.tokens
    rng = random.Random(0)
    for damage in (
        lambda d: d[:-1],
        lambda d: d[:99] + bytes([d[99] ^ 1]) + d[100:],
        lambda _: b"",
    ):
        for file in rng.sample(sorted(tmp_path.glob("kv/*.*")), 3):
            file.write_bytes(damage(file.read_bytes().ljust(100)))
        assert restart().sink.tokens == wanted


def test_the_budget_holds_and_spares_other_files(restart, tmp_path):
    restart()
    size = sum(file.stat().st_size for file in tmp_path.glob("kv/*.*"))
    (tmp_path / "kv/notes.txt").write_text("")
    for other in (TEXT[::-1], TEXT[1:]):
        restart(other, kv_cache_budget=size * 3 // 2)
    assert sum(file.stat().st_size for file in tmp_path.glob("kv/*.*")) <= size * 3 // 2
    assert cached(restart(TEXT[1:])) >= 256 and (tmp_path / "kv/notes.txt").exists()


def test_a_full_disk_is_only_a_miss(restart, tmp_path, monkeypatch):
    def full(path, *rest, real=os.open, **options):
        return (
            real("/dev/full", os.O_WRONLY) if "/kv/" in str(path) else real(path, *rest, **options)
        )

    with monkeypatch.context() as patch:
        patch.setattr(disk.os, "open", full)
        wanted = restart().sink.tokens
    again = restart()
    assert (again.sink.tokens, cached(again)) == (wanted, 0)


def test_a_cancelled_prefill_survives_a_restart(restart, rig, path, tmp_path):
    on = rig(path, kv_cache_dir=tmp_path / "kv")
    request = on.request(TEXT, 5)
    on.before_step = lambda _: request.computed_len > 100 and request.cancel()
    on.engine.submit([request])
    wait_until(lambda: request.is_over and not request.sequence.pages)
    on.close()
    assert cached(restart()) == 192


def test_no_request_waits_for_a_write(rig, path, tmp_path, monkeypatch):
    may_write = threading.Event()
    monkeypatch.setattr(disk.DiskStore, "write", lambda *_: may_write.wait())
    on = rig(path, kv_cache_dir=tmp_path / "kv")
    try:
        for prompt in (TEXT, TEXT[::-1], TEXT):
            assert on.ask(prompt).sink.tokens
    finally:
        may_write.set()


def test_a_load_that_is_cancelled_leaves_the_cache_within_its_budget(
    restart, rig, path, tmp_path, monkeypatch
):
    restart()
    on = rig(path, kv_cache_dir=tmp_path / "kv", prefix_cache_budget=1000)
    request = on.request([*TEXT, TURN, 3], 4)
    read = disk.DiskStore.read

    def cancelling_read(store, name):
        if len(on.kv_cache.tree.nodes) >= 2:
            request.cancel()
        return read(store, name)

    monkeypatch.setattr(disk_cache, "MOST_LOAD_BYTES", 1)
    monkeypatch.setattr(disk_cache, "LEAST_LOAD_BYTES", 1)
    monkeypatch.setattr(disk.DiskStore, "read", cancelling_read)
    on.engine.submit([request])
    wait_until(lambda: request.is_over and not on.engine.stats.waiting)
    assert not on.kv_cache.is_over_budget
