"""The disk cache's files. Two stores on one folder stand for two daemons: they share no memory."""

import fcntl
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lucebox.runtime.cache import disk_journal, disk_store
from lucebox.runtime.cache.disk_store import DiskStore, file_name, link

FILE_BYTES = 100
DATA = bytes(FILE_BYTES - disk_store.HEADER_BYTES)
KEY = link("model", b"")
TIMEOUT = 60  # Only a deadlock waits this long.


def name_of(number):
    return file_name(KEY, b"%04d" % number, "page")


def open_store(folder, files=4):
    return DiskStore(folder, files * FILE_BYTES, "model")


def stored_in(folder):
    return {path.name for path in folder.glob("*.page")}


def test_names_and_bytes_are_those_of_the_release(tmp_path):
    store = open_store(tmp_path)
    name = file_name(store.root_key, b"abcd", "PAGE")
    store.write(name, b"data")
    assert name == "9372c470eeadd5ecd9c3c74c2b3cb633-4-1cce6df90e017f30af63b56171aae0a9.page"
    assert (tmp_path / name).read_bytes() == b"lucebox kv 1\n\xab\xa4\xa0~data"


def test_every_folder_and_file_that_it_creates_is_private(tmp_path):
    open_store(tmp_path / "cache/kv/frontier").write(name_of(0), DATA)
    open_store(tmp_path / "cache/kv").write(name_of(0), DATA)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_the_index_forgets_evicted_files(tmp_path):
    store = open_store(tmp_path)
    for number in range(50):
        store.write(file_name(link(KEY, b"%d" % number), b"abcd", "page"), DATA)
    assert len(store._index._lengths) == store.count == 4


def test_a_file_is_still_found_when_another_of_its_length_is_evicted(tmp_path):
    store = open_store(tmp_path, files=1)
    store.write(name_of(0), DATA)
    store.write(name_of(1), DATA)
    assert store.longest(KEY, b"0000 and more", "page") == b""
    assert store.longest(KEY, b"0001 and more", "page") == b"0001"


@pytest.mark.parametrize("journal_bytes", [1, 1 << 20])
def test_daemons_share_one_budget_and_see_each_others_files(tmp_path, monkeypatch, journal_bytes):
    monkeypatch.setattr(disk_journal, "MAX_BYTES", journal_bytes)
    stores = [open_store(tmp_path), open_store(tmp_path)]
    for number in range(12):
        writer, reader = stores if number % 3 else stores[::-1]
        writer.write(name_of(number), DATA)
        assert reader.longest(KEY, b"%04d" % number, "page")
        assert reader.read(name_of(number)) == DATA
        assert reader.count == len(stored_in(tmp_path)) == min(number + 1, 4)
        assert reader.size == writer.size == reader.count * FILE_BYTES


def test_a_daemon_does_not_evict_what_another_has_just_used(tmp_path):
    first = open_store(tmp_path, files=2)
    second = open_store(tmp_path, files=2)
    first.write(name_of(0), DATA)
    first.write(name_of(1), DATA)
    assert second.touch(name_of(0))
    first.write(name_of(2), DATA)
    assert stored_in(tmp_path) == {name_of(0), name_of(2)}


def test_a_daemon_that_is_alone_scans_only_at_start(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_journal, "MAX_BYTES", 500)
    store = open_store(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda _: pytest.fail("the folder was scanned"))
        for number in range(20):
            store.write(name_of(number), DATA)
            assert store.touch(name_of(number)) and store.read(name_of(number)) == DATA
    assert (tmp_path / disk_journal.FILE_NAME).stat().st_size < 1000


def test_a_damaged_or_unusable_journal_loses_no_file(tmp_path):
    first = open_store(tmp_path)
    second = open_store(tmp_path)
    first.write(name_of(0), DATA)
    assert second.read(name_of(0)) == DATA
    journal = tmp_path / disk_journal.FILE_NAME
    with journal.open("ab") as file:
        file.write(b"../notes.txt 900\n\xff" + name_of(7).encode()[:40])
    first.write(name_of(1), DATA)
    assert second.read(name_of(1)) == DATA and second.count == 2

    journal.unlink()
    journal.mkdir()
    third = open_store(tmp_path)
    third.write(name_of(2), DATA)
    assert [third.read(name_of(number)) for number in range(3)] == [DATA] * 3


def test_lookups_do_not_wait_for_another_daemons_write(tmp_path):
    store = open_store(tmp_path)
    store.write(name_of(0), DATA)
    with ThreadPoolExecutor() as pool, (tmp_path / disk_journal.FILE_NAME).open() as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        assert pool.submit(store.longest, KEY, b"0000", "page").result(TIMEOUT) == b"0000"
        assert pool.submit(store.read, name_of(0)).result(TIMEOUT) == DATA
        assert (store.size, store.count) == (FILE_BYTES, 1)


def test_a_slow_read_holds_up_no_other_thread(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    store.write(name_of(0), DATA)
    reading = threading.Event()
    may_finish = threading.Event()

    def slow_read(path, size, real=disk_store._read_checked):
        reading.set()
        may_finish.wait()
        return real(path, size)

    monkeypatch.setattr(disk_store, "_read_checked", slow_read)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(store.read, name_of(0))
        try:
            assert reading.wait(TIMEOUT)
            pool.submit(store.write, name_of(1), DATA).result(TIMEOUT)
        finally:
            may_finish.set()
    assert read.result() == DATA and store.count == 2


def test_threads_of_two_daemons_keep_the_count_right(tmp_path):
    stores = [open_store(tmp_path), open_store(tmp_path)]

    def work(seed):
        rng = random.Random(seed)
        store = stores[seed % 2]
        for _ in range(60):
            store.write(name_of(rng.randrange(9)), DATA)
            store.touch(name_of(rng.randrange(9)))
            assert store.read(name_of(rng.randrange(9))) in (DATA, None)
            assert store.size <= store.budget

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    for store in stores:
        store.longest(KEY, b"", "page")
        assert store.size == len(stored_in(tmp_path)) * FILE_BYTES <= store.budget


def test_the_budget_covers_the_token_history_and_the_journals(tmp_path):
    budget = 4 << 20
    daemons = [
        (DiskStore(tmp_path, budget, model), DiskStore.for_history(tmp_path, budget, model))
        for model in ("one", "two")
    ]
    for number in range(200):
        pages, history = daemons[number % 2]
        pages.write(name_of(number), bytes(30_000))
        history.write(file_name(KEY, b"%04d" % number, "ids"), bytes(3000))
        for _ in range(10):
            pages.touch(name_of(number))
    used = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert 0.9 * budget < used <= budget


def test_a_file_is_counted_though_its_daemon_was_killed_while_writing_it(tmp_path, monkeypatch):
    killed = open_store(tmp_path)
    survivor = open_store(tmp_path)
    survivor.write(name_of(0), DATA)

    def die(descriptor, mode):
        os.write(descriptor, DATA)
        os.close(descriptor)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "fdopen", die)
        killed.write(name_of(1), DATA)
    for number in range(2, 6):
        survivor.write(name_of(number), DATA)
    assert stored_in(tmp_path) == set(map(name_of, range(2, 6)))


def test_a_lock_that_is_never_given_up_costs_one_wait_and_some_writes(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    store.write(name_of(0), DATA)
    with ThreadPoolExecutor() as pool, (tmp_path / disk_journal.FILE_NAME).open() as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        monkeypatch.setattr(disk_journal, "LOCK_SECONDS", 0.01)
        newcomer = pool.submit(open_store, tmp_path).result(TIMEOUT)
        pool.submit(store.write, name_of(1), DATA).result(TIMEOUT)
        monkeypatch.setattr(disk_journal, "LOCK_SECONDS", 2 * TIMEOUT)
        pool.submit(store.write, name_of(2), DATA).result(TIMEOUT)
        assert store.touch(name_of(0)) and newcomer.read(name_of(0)) == DATA
    store.write(name_of(3), DATA)
    assert stored_in(tmp_path) == {name_of(0), name_of(3)}
    assert newcomer.read(name_of(3)) == DATA
