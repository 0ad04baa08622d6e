"""Models share the memory that the machine is said to have, and clients wait for them."""

import gc
import json
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from lucebox import machine
from lucebox.loader import fit, tower_choice
from lucebox.loader.footprint import PROCESS_BYTES
from lucebox.loader.model import load_model
from lucebox.loader.plan import TooBigError
from lucebox.loader.sharing import MemoryUse, Sharing
from lucebox.server.fleet import loading, room
from lucebox.server.http import body_budget
from lucebox.settings import load_settings
from support import several, tiny
from support.serving import CHAT, raw_request, user, wait_until
from support.several import bits_of, loaded, statuses, unload

GB = 10**9
LONG_CONTEXT = 200_000


@pytest.fixture
def tight(folder, host, monkeypatch):
    """Either chat model fits with its context, but the two would need a coarser cache."""
    host.write_config(several.tables(["beta"], max_ctx=LONG_CONTEXT, quant="none"))
    with several.serving(folder, max_ctx=LONG_CONTEXT) as server:
        needed = server.fleet.default.model.model.plan.estimate(LONG_CONTEXT)
        promised = server.fleet.default.model.memory_use.promised.total()
        monkeypatch.setattr(machine, "available_memory", lambda: needed + int(1.8 * promised))
        yield server


def test_a_neighbour_goes_rather_than_the_bits_change(tight, folder):
    wanted = bits_of(tight, "alpha")
    with several.serving(folder, "beta", max_ctx=LONG_CONTEXT) as alone:
        assert bits_of(tight, "beta") == bits_of(alone, "beta")
    assert loaded(tight) == {"beta"}
    several.wait_until_idle(tight)
    unload(tight, "beta")
    wait_until(lambda: loaded(tight) == {"alpha"})
    assert bits_of(tight, "alpha") == wanted
    assert tight.get("/v1/models")["data"][0]["context_length"] == LONG_CONTEXT


def test_a_model_that_is_too_big_moves_no_other(folder, monkeypatch):
    with several.serving(folder, max_models=1) as server:
        default = server.fleet.default.model
        monkeypatch.setattr(machine, "available_memory", lambda: PROCESS_BYTES // 2)
        assert "GB" in server.chat(status=400, model="beta")["error"]["message"]
        assert server.fleet.default.model is default


def test_advice_to_use_a_flag_points_to_the_models_table(folder, host, monkeypatch):
    host.write_config(several.tables(["beta"], max_ctx=50 * LONG_CONTEXT))
    with several.serving(folder) as server:
        monkeypatch.setattr(machine, "available_memory", lambda: GB // 2)
        message = server.chat(status=400, model="beta")["error"]["message"]
    assert "--max-ctx" in message and "[models.NAME]" in message


def test_caches_share_the_spare_memory_and_change_no_bit(folder, monkeypatch):
    def pages():
        return server.fleet.default.stats.kv_cache.total_pages

    def ask_at_once():
        with ThreadPoolExecutor(6) as clients:
            return list(clients.map(lambda prompt: bits_of(server, "alpha", prompt), prompts))

    prompts = [tiny.PROMPT[start : start + 200] for start in range(6)]
    with several.serving(folder, max_ctx=256) as server:
        wanted = ask_at_once()
    with several.serving(folder, max_ctx=256) as server:
        all_pages = pages()
        bits_of(server, "beta")
        monkeypatch.setattr(machine, "available_memory", lambda: 0)
        room.share_spare_memory([holder.model for holder in server.fleet.loaded])
        assert ask_at_once() == wanted and pages() < all_pages
        several.wait_until_idle(server)
        unload(server, "beta")
        assert pages() == all_pages


def test_a_busy_model_is_waited_for_until_the_client_leaves(folder):
    def request(server, **body):
        text = json.dumps({"messages": user("hi"), "max_tokens": 1} | body)
        return raw_request(server, len(text), text)

    with several.serving(folder, max_models=1) as server, ThreadPoolExecutor(1) as client:
        default = server.fleet.default
        assert default.try_enter()
        with request(server, model="beta"):
            wait_until(lambda: default.awaited_by)
            listed = {entry["id"]: entry for entry in server.get("/v1/models")["data"]}
            assert listed["beta"]["progress"]["stage"] == "waiting"
            queued = client.submit(server.chat, max_tokens=1)
            wait_until(lambda: default.waiters)
        assert queued.result()["model"] == "alpha"
        wait_until(lambda: statuses(server)["beta"] == "unloaded")
        server.loop.call_soon_threadsafe(server.fleet.release, default)


def test_bodies_that_wait_for_a_load_keep_no_other_out(folder, gate, monkeypatch):
    size = 2 * body_budget.FREE_BYTES
    monkeypatch.setattr(body_budget, "SHARED_BYTES", size)
    monkeypatch.setattr(body_budget, "MAX_ASIDE_BYTES", int(2.5 * size))

    def post(model):
        body = json.dumps({"model": model, "messages": user("hi"), "max_tokens": 1})
        return server.http.post(CHAT, content=body.ljust(size)).status_code

    with several.serving(folder) as server, ThreadPoolExecutor(2) as clients:
        waiting = clients.map(post, ["beta"] * 2)
        wait_until(lambda: len(server.fleet.find("beta").waiters) == 2)
        assert (post("alpha"), post("beta")) == (200, 503)
        gate.set()
        assert list(waiting) == [200, 200]


def test_a_first_quantisation_is_done_once_and_apart(folder, tmp_path, monkeypatch):
    def convert_and_look(*arguments):
        convert(*arguments)
        meanwhile.append(loaded(server))

    meanwhile = []
    convert = room.convert
    monkeypatch.setattr(room, "convert", convert_and_look)
    with several.serving(folder, cache_dir=tmp_path, max_models=1) as server:
        wanted = bits_of(server, "beta")
        several.wait_until_idle(server)
        unload(server, "beta")
        assert bits_of(server, "beta") == wanted
    assert meanwhile == [{"alpha"}], "the default gives way only afterwards"
    assert len(list(tmp_path.glob("quantized/beta-*.safetensors"))) == 1


def test_nothing_gives_way_to_a_tower_that_is_then_left_out(folder, monkeypatch):
    def refuse(*_):
        raise TooBigError("it costs too much")

    monkeypatch.setattr(fit, "tower_bytes", lambda *_: 2 * GB)
    monkeypatch.setattr(tower_choice, "_require_cheap", refuse)
    neighbour = MemoryUse(Counter(cpu=4 * GB), Counter(), Counter())
    monkeypatch.setattr(machine, "available_memory", lambda: GB)
    settings = load_settings(model="acme/seer", models=folder, quant="none", threads=1)
    with closing(load_model(settings, Sharing(4096, [neighbour]))) as model:
        assert model.no_vision.is_dropped


def test_a_closed_model_leaves_no_pattern_in_the_cache_of_re(folder):
    with several.serving(folder) as server:
        encoder = server.fleet.default.model.prompt_builder.encoder
        pattern = weakref.ref(encoder._control)
    del encoder, server
    loading.settle_heap()
    gc.unfreeze()
    assert pattern() is None


def test_the_heap_is_trimmed_once_the_last_thread_has_let_go_of_a_model(monkeypatch):
    holders = [{"a vocabulary"}]
    remnant = weakref.ref(holders[0])
    at_trim = []
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: holders.clear())
    monkeypatch.setattr(loading, "time", clock)
    monkeypatch.setattr(machine, "trim_heap", lambda: at_trim.append(remnant()))
    loading.settle_heap(remnant)
    gc.unfreeze()
    assert at_trim == [None]
