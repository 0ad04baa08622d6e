"""A request that is being compressed shares the engine, holds a place in the queue, and can end."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lucebox.errors import EngineError
from lucebox.loader.instance import COMPRESSION_THREADS
from lucebox.runtime import engine_thread
from support.compression import CHAT, compressing_server, kept_tokens, long_question
from support.serving import user, wait_until

ENDLESS_TOKENS = 4000
ENDLESS_PROMPT = long_question(ENDLESS_TOKENS + 500)


def make_long_scorings_endless(server, monkeypatch):
    """The scoring of ENDLESS_PROMPT then repeats its windows until something stops it."""
    scorer = server.chat_engine.model.scorer
    windows_of = scorer._windows

    def windows(length, query_length):
        finite = windows_of(length, query_length)
        return cycle(finite) if length > ENDLESS_TOKENS else finite

    monkeypatch.setattr(scorer, "_windows", windows)


@pytest.fixture
def endless(pflash, monkeypatch):
    make_long_scorings_endless(pflash, monkeypatch)
    yield pflash
    wait_until(lambda: pflash.load == (0, 0))


def endless_request(server, **fields):
    """Returns a context in which a client is connected, and its request is being compressed."""
    body = {"messages": user(ENDLESS_PROMPT), "stream": True, **fields}
    return server.http.stream("POST", CHAT, json=body)


def is_scoring(server):
    return bool(server.chat_engine.instance.engine.tasks)


def waiting_in_metrics(server):
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            if sample.name == "lucebox_generations" and sample.labels["state"] == "waiting":
                return sample.value
    raise AssertionError("/metrics does not count waiting generations")


def test_scoring_stalls_nobody_and_ends_when_its_client_leaves(endless):
    with endless_request(endless):
        wait_until(lambda: is_scoring(endless))
        assert kept_tokens(endless.chat(long_question(2100), max_tokens=2))
        assert endless.chat(max_tokens=2)["usage"]["completion_tokens"] == 2
        wait_until(lambda: endless.load == (0, 1))
    wait_until(lambda: endless.load == (0, 0))
    assert not is_scoring(endless)


def test_each_choice_of_a_request_in_compression_takes_a_place_in_the_queue(endless, monkeypatch):
    monkeypatch.setattr(engine_thread, "MAX_REQUESTS", 3)
    with endless_request(endless, n=3):
        assert waiting_in_metrics(endless) == 3
        for prompt in ("hi", long_question(2100)):
            assert (
                "3 generations are queued" in endless.chat(prompt, status=503)["error"]["message"]
            )
        assert waiting_in_metrics(endless) == 3
    wait_until(lambda: waiting_in_metrics(endless) == 0)
    # Its own places do not count against a request when it passes on to the scheduler.
    assert len(endless.chat(long_question(2100), n=3)["choices"]) == 3


def test_a_client_that_leaves_while_all_threads_are_busy_frees_its_place(endless):
    with ExitStack() as clients:
        for _ in range(COMPRESSION_THREADS):
            clients.enter_context(endless_request(endless))
        with endless_request(endless):
            assert endless.load == (0, COMPRESSION_THREADS + 1)
        wait_until(lambda: endless.load == (0, COMPRESSION_THREADS))


def test_a_failed_scoring_is_a_500_and_frees_its_place(pflash, monkeypatch):
    def fail(*_):
        raise EngineError("no good")

    monkeypatch.setattr(pflash.chat_engine.model.scorer.program, "forward", fail)
    prompt = long_question(3000, seed=4)
    assert pflash.chat(prompt, n=2, status=500)["error"]["message"] == "no good"
    assert pflash.stream(CHAT, messages=user(prompt))[-1]["error"]
    wait_until(lambda: waiting_in_metrics(pflash) == 0)
    assert not kept_tokens(pflash.chat())


def test_stopping_fails_the_requests_that_are_being_scored(tiny_model, scorer_path, monkeypatch):
    with ThreadPoolExecutor() as threads, compressing_server(tiny_model, scorer_path) as server:
        make_long_scorings_endless(server, monkeypatch)
        response = threads.submit(server.chat, ENDLESS_PROMPT, status=503)
        wait_until(lambda: is_scoring(server))
        server.chat_engine.close()
        assert "stopping" in response.result()["error"]["message"]
