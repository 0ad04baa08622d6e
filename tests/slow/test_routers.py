"""Three real daemons behind each router, under 24 conversations: see docs/scaling.md."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.conversations import conversations
from support.routers import haproxy, replicas, round_robin, smg
from support.serving import wait_until

pytestmark = pytest.mark.slow

REPLICAS = 3
CONVERSATIONS = 24
TURNS = 4
LEAST_OF_ONE_DAEMON = 0.9
LEAST_REQUESTS = CONVERSATIONS * TURNS // REPLICAS // 2  # of a replica that is in use
TIMEOUT_SECONDS = 600  # Only a test that fails waits this long.


def turns_of(talks):
    return [turn for talk in talks for turn in talk.turns]


def requests_of(server):
    """Returns the lines in a daemon's log of the generations that have ended."""
    return re.findall(r"POST /v1/.*", server.log())


def cached_share(url):
    def converse(talk):
        for _ in range(TURNS):
            talk.run_tool()
            talk.take_turn()

    talks = conversations(url, CONVERSATIONS)
    with ThreadPoolExecutor(CONVERSATIONS) as clients:
        list(clients.map(converse, talks))
    turns = turns_of(talks)
    assert not [turn.error for turn in turns if turn.error]
    prompt_tokens = sum(turn.prompt_tokens for turn in turns)
    share = sum(turn.cached_tokens for turn in turns) / prompt_tokens
    print(f"{share:.1%} of {prompt_tokens} prompt tokens were cached")
    return share


@pytest.fixture(scope="module")
def one_daemons_share(smollm2):
    with replicas(smollm2, 1) as (server,):
        return cached_share(server.url)


@pytest.mark.parametrize("router", [haproxy, smg, round_robin])
def test_the_cached_share_with_all_three_in_use(router, smollm2, one_daemons_share):
    with replicas(smollm2, REPLICAS) as servers, router(servers) as front:
        ratio = cached_share(front.url) / one_daemons_share
        counts = [len(requests_of(server)) for server in servers]
    print(f"That is {ratio:.1%} of one daemon's share, with {counts} requests")
    assert min(counts) >= LEAST_REQUESTS
    # Round robin shows that this traffic tells a good router from a bad one.
    assert (ratio >= LEAST_OF_ONE_DAEMON) == (router is not round_robin)


def in_flight(server):
    return server.get("/v1/loads")["loads"][0]["num_total_reqs"]


def stop_one_under_load(router, model, number):
    """Returns all turns, and when the busiest replica had exited. The others must serve on."""
    has_exited = threading.Event()

    def converse(talk):
        while not has_exited.is_set():
            talk.take_turn()
        talk.take_turn()

    with (
        replicas(model, REPLICAS) as servers,
        router(servers) as front,
        ThreadPoolExecutor(CONVERSATIONS) as clients,
    ):
        talks = conversations(front.url, CONVERSATIONS)
        results = clients.map(converse, talks)
        try:
            wait_until(lambda: all(talk.turns for talk in talks), TIMEOUT_SECONDS)
            victim = max(servers, key=in_flight)
            busy = wait_until(lambda: in_flight(victim))
            victim.process.send_signal(number)
            status = victim.process.wait(TIMEOUT_SECONDS)
            exited_at = time.monotonic()
        finally:
            has_exited.set()
        list(results)
        lines = [line for server in servers if server is not victim for line in requests_of(server)]

    assert status == (0 if number == signal.SIGTERM else -number)
    assert all(re.fullmatch(r"\S+ \S+ 200 [^:]*", line) for line in lines), lines
    turns = turns_of(talks)
    lost = sum(bool(turn.error) for turn in turns)
    print(f"{lost} of {len(turns)} requests were lost; {busy} were in flight on that replica")
    return turns, exited_at


@pytest.mark.parametrize("router", [haproxy, smg])
def test_sigkill_loses_only_the_streams_of_that_replica(router, smollm2):
    turns, exited_at = stop_one_under_load(router, smollm2, signal.SIGKILL)
    lost = [turn for turn in turns if turn.error]
    # A daemon had begun each, and the logs of the other two show no stream that was cut.
    assert lost and all(turn.has_begun and turn.sent_at < exited_at for turn in lost), lost
    assert sum(turn.sent_at > exited_at for turn in turns) >= CONVERSATIONS


@pytest.mark.parametrize("router", [haproxy, smg])
def test_sigterm_loses_nothing(router, smollm2):
    turns, _ = stop_one_under_load(router, smollm2, signal.SIGTERM)
    assert not [turn.error for turn in turns if turn.error]
