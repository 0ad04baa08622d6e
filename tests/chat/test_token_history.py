"""The token history lets a conversation go on from the ids that it really went through."""

import threading
from array import array
from concurrent.futures import ThreadPoolExecutor

from lucebox.chat import token_history
from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.token_history import ConversationHash, TokenHistory
from lucebox.runtime.cache.disk_store import DiskStore, file_name

TOKENS = array("i", [1, 2, 3])
TIMEOUT = 60  # Only a deadlock waits this long.


def hash_of(reply):
    return ConversationHash.start().extended([Message("assistant", reply)])


def test_hashes_are_those_of_the_release():
    messages = [
        Message("user", "Hello"),
        Message("assistant", " Hi ", "hm", (ToolCall("tide", {"b": 1, "a": 2}, "x"),)),
        Message("tool", "high", call_id="x"),
    ]
    found = ConversationHash.start([], {"enable_thinking": True}).extended(messages)
    assert found.digest == "f9e09ff733608e067399d9729a79224d"
    assert found.reasoning_digests == ("b82e2178ecf4d0c5859dc2e169d7fed8",)


def test_the_least_recently_used_entry_goes_at_either_limit(monkeypatch):
    monkeypatch.setattr(token_history, "MAX_ENTRIES", 2)
    monkeypatch.setattr(token_history, "MAX_BYTES", 100)
    history = TokenHistory(None)
    history.put(hash_of("a"), TOKENS)
    history.put(hash_of("b"), TOKENS)
    history.get(hash_of("a"))
    history.put(hash_of("c"), TOKENS)
    assert [history.get(hash_of(reply)) for reply in "abc"] == [TOKENS, None, TOKENS]

    history.put(hash_of("fills it"), TOKENS * 8)
    history.put(hash_of("does not fit"), TOKENS * 9)
    assert (history.count, history.size) == (1, 1 + 8 * 12)


def test_a_file_that_may_hold_hidden_tokens_is_a_miss(tmp_path):
    disk = DiskStore(tmp_path, 1000, "model")
    first_version = file_name(disk.root_key, hash_of("a").digest.encode(), "ids")
    disk.write(first_version, b"\n" + TOKENS.tobytes())
    assert TokenHistory(disk).get(hash_of("a")) is None


def test_entries_do_not_pile_up_behind_a_slow_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(token_history, "MAX_UNWRITTEN_BYTES", 20)
    disk = DiskStore(tmp_path, 1000, "model")
    may_write = threading.Event()
    with ThreadPoolExecutor(1) as disk_io:
        disk_io.submit(may_write.wait, TIMEOUT)
        history = TokenHistory(disk, disk_io)
        for reply in "abcd":
            history.put(hash_of(reply), TOKENS)
        may_write.set()
        disk_io.submit(history.put, hash_of("e"), TOKENS).result(TIMEOUT)
    assert (history.count, disk.count) == (5, 3)


def test_a_slow_disk_read_does_not_hold_up_a_put(tmp_path, monkeypatch):
    disk = DiskStore(tmp_path, 1000, "model")
    TokenHistory(disk).put(hash_of("a"), TOKENS)
    history = TokenHistory(disk)
    has_read = threading.Event()
    may_finish = threading.Event()

    def slow_read(name, read=disk.read):
        data = read(name)
        has_read.set()
        may_finish.wait()
        return data

    monkeypatch.setattr(disk, "read", slow_read)
    with ThreadPoolExecutor() as pool:
        older = pool.submit(history.get, hash_of("a"))
        try:
            assert has_read.wait(TIMEOUT)
            pool.submit(history.put, hash_of("a"), TOKENS * 2).result(TIMEOUT)
        finally:
            may_finish.set()
    assert older.result() == TOKENS
    assert history.get(hash_of("a")) == TOKENS * 2
