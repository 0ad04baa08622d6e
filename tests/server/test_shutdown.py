"""These tests shut a server down, and look at what its clients get and what it leaves on disk."""

import asyncio
import copy
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from lucebox.loader.model import load_model
from lucebox.runtime.cache.disk_store import HISTORY_FOLDER, DiskStore
from lucebox.server.app import create_app
from lucebox.server.fleet import Fleet, Startup
from lucebox.settings import load_settings
from support.serving import in_thread, user, wait_until

TIMEOUT_SECONDS = 30  # Only a test that fails waits this long.


def server_with_disk_cache(model_path, folder, **options):
    settings = load_settings(
        model=str(model_path),
        quant="none",
        threads=1,
        prefix_cache_budget=1 << 24,
        kv_cache_dir=folder,
        **options,
    )
    return in_thread(load_model(settings), settings)


def test_requests_get_their_503_while_the_last_writes_block(tiny_model, tmp_path, monkeypatch):
    is_writing = threading.Event()
    may_write = threading.Event()
    write = DiskStore.write
    written = []

    def blocked_write(store, name, data):
        is_writing.set()
        may_write.wait(TIMEOUT_SECONDS)
        may_write.set()  # After a timeout, this shows that the event loop was blocked.
        write(store, name, data)
        written.append(name)

    async def close_with_a_request_in_flight(server):
        startup = Startup(Fleet(server.chat_engine.settings, server.chat_engine))
        transport = httpx.ASGITransport(create_app(server.chat_engine.settings, startup))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            # This request's lookup in the disk cache waits behind the blocked write.
            body = {"messages": user("b" * 200)}
            in_flight = asyncio.create_task(client.post("/v1/chat/completions", json=body))
            await asyncio.to_thread(wait_until, lambda: sum(server.load) == 1)

            closing = asyncio.create_task(startup.close())
            assert (await in_flight).status_code == 503
            assert (await client.post("/v1/messages", json=body)).status_code == 503
            assert not may_write.is_set() and not closing.done()
            may_write.set()
            await closing

    monkeypatch.setattr(DiskStore, "write", blocked_write)
    with server_with_disk_cache(tiny_model, tmp_path, raw_frontier=False) as server:
        server.chat("a" * 200, max_tokens=1)
        assert is_writing.wait(TIMEOUT_SECONDS)
        asyncio.run(close_with_a_request_in_flight(server))
        assert written, "closing did not wait for the write"


def started_with(chat_engine, close):
    stand_in = copy.copy(chat_engine)
    stand_in.close = close
    return Startup(Fleet(chat_engine.settings, stand_in))


def test_a_model_is_closed_once_and_a_failure_of_that_is_not_lost(server):
    calls = []

    def close():
        calls.append("close")
        if len(calls) == 1:
            raise OSError("the first close failed")

    async def close_as_a_signal_and_then_the_server_do():
        startup = started_with(server.chat_engine, close)
        startup.start_closing()
        await startup.close()

    with pytest.raises(OSError, match="the first close failed"):
        asyncio.run(close_as_a_signal_and_then_the_server_do())
    assert calls == ["close"]


def test_closing_does_not_wait_for_the_threads_that_prepare_requests(server):
    is_closed = threading.Event()

    async def close_while_the_pool_is_busy():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        busy = loop.run_in_executor(None, is_closed.wait, TIMEOUT_SECONDS)
        await started_with(server.chat_engine, is_closed.set).close()
        return await busy

    assert asyncio.run(close_while_the_pool_is_busy())


def test_the_disk_cache_and_the_token_history_are_private(tiny_model, tmp_path):
    folder = tmp_path / "cache"
    umask = os.umask(0o022)  # A stricter one would hide a fault.
    try:
        with server_with_disk_cache(tiny_model, folder, raw_frontier=True) as server:
            server.chat("a" * 200, max_tokens=4)
    finally:
        os.umask(umask)

    paths = [folder, *folder.rglob("*")]
    assert folder / HISTORY_FOLDER in paths
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths if path.is_dir()} == {0o700}
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths if path.is_file()} == {0o600}
