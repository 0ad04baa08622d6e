"""What each recipe in deploy/ passes, and where it sends it. A replica's reply is its number."""

import json
import subprocess
from contextlib import ExitStack
from itertools import count, islice

import httpx
import pytest

from support.routers import API_KEY, MODEL, haproxy, replicas, smg
from support.serving import CHAT, COMMAND, scripted, user, wait_until

pytestmark = pytest.mark.slow

MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
SYSTEM = {"role": "system", "content": "Be brief."}
ROUTERS = pytest.mark.parametrize("router", [haproxy, smg])


@pytest.fixture
def servers(tiny_model):
    with ExitStack() as stack:
        options = {"api_key": API_KEY, "model_name": MODEL}
        started = [stack.enter_context(scripted(tiny_model, **options)) for _ in range(3)]
        for number, server in enumerate(started):
            server.model.says(f"#{number}")
        yield started


def send(front, path, headers=None, **body):
    body = {"model": MODEL, "max_output_tokens" if path == RESPONSES else "max_tokens": 999} | body
    return front.http.post(path, json=body, headers=headers)


def replica_of(response):
    assert response.is_success, response.text
    return response.text.partition("#")[2][0]


def assert_sticks_and_spreads(ask):
    """`ask(conversation, turn)` sends a request. With 25 in a round, round robin would fail."""
    rounds = [[replica_of(ask(number, turn)) for number in range(25)] for turn in range(3)]
    assert rounds[0] == rounds[1] == rounds[2] and len(set(rounds[0])) == 3


@pytest.mark.parametrize("header", ["x-claude-code-session-id", "session-id", "x-session-id"])
@ROUTERS
def test_a_session_stays_on_its_replica_whatever_it_says(router, header, servers):
    def ask(number, turn):
        return send(front, CHAT, {header: f"s{number}"}, messages=user(f"{turn} " * 50))

    with router(servers) as front:
        assert_sticks_and_spreads(ask)


@pytest.mark.parametrize("preamble", [[], [SYSTEM]])
@pytest.mark.parametrize("has_parts", [False, True])
@pytest.mark.parametrize(
    ("path", "field", "part"), [(CHAT, "messages", "text"), (RESPONSES, "input", "input_text")]
)
def test_haproxy_knows_a_conversation_by_its_opening(
    servers, path, field, part, has_parts, preamble
):
    def ask(number, turn):
        text = f"Task {number}"
        opening = user([{"type": part, "text": text}] if has_parts else text)
        later = [{"role": "assistant", "content": "Done."}, *user("Go on.")] * turn
        return send(front, path, **{field: [*preamble, *opening, *later]})

    with haproxy(servers) as front:
        assert_sticks_and_spreads(ask)


def test_haproxy_follows_a_prompt_cache_key(servers):
    with haproxy(servers) as front:
        assert_sticks_and_spreads(
            lambda number, turn: send(front, RESPONSES, input="a", prompt_cache_key=f"k{number}")
        )


def test_haproxy_finds_the_replica_that_has_stored_a_response(servers):
    padding = "x" * 1_500_000  # The id comes after this, as it does after a long input.
    with haproxy(servers) as front:
        for stream in (False, True):
            first = send(front, RESPONSES, input="a", stream=stream)
            first_id = response_id = first.headers["lucebox-response-id"]
            replica = replica_of(front.http.get(f"{RESPONSES}/{first_id}"))
            for _ in range(3):
                later = send(
                    front, RESPONSES, input="b", padding=padding, previous_response_id=response_id
                )
                assert replica_of(later) == replica
                response_id = later.json()["id"]
                assert front.http.get(f"/responses/{response_id}/input_items").is_success
            front.openai.responses.delete(first_id)


def test_haproxy_passes_a_body_that_outgrows_its_buffer_and_leaves_the_guards_on(servers):
    with haproxy(servers) as front:
        assert send(front, CHAT, messages=user("a"), padding="x" * 5_000_000).is_success
        assert front.get("/props")["daemon"] == {"alive": True}
        assert front.http.get("/props", headers={"host": "other.example"}).status_code == 403
        assert httpx.get(f"{front.url}/props").status_code == 401
        assert httpx.get(f"{front.url}/props", headers={"x-api-key": API_KEY}).is_success


@pytest.mark.parametrize("stream", [False, True])
@ROUTERS
def test_tokens_come_as_they_are_made_and_a_client_that_leaves_cancels(router, stream, servers):
    server = servers[0]
    server.model.says("a" * 3000, delay=0.05)
    body = {"model": MODEL, "messages": user("hi"), "max_tokens": 3000, "stream": stream}
    with router([server] * 3 if router is haproxy else [server]) as front:
        if stream:
            with front.http.stream("POST", CHAT, json=body) as response:
                lines = response.iter_lines()
                assert any('"content":"a"' in line for line in lines)
                assert server.load == (1, 0)
        else:
            with pytest.raises(httpx.ReadTimeout):
                front.http.post(CHAT, json=body, timeout=3)
        wait_until(lambda: server.load == (0, 0))
        assert 0 < server.chat_engine.stats.decode.tokens < 1000


@ROUTERS
def test_a_replica_that_comes_back_is_used_again(router, tiny_model):
    def answers(server):
        for session in islice(sessions, 6):
            headers = {"x-session-id": f"s{session}"}
            assert send(front, CHAT, headers, messages=user("hi"), max_tokens=1).is_success
        return "POST" in server.log()

    sessions = count()
    with replicas(tiny_model, 3) as servers, router(servers) as front:
        servers[0].process.kill()
        servers[0].process.wait()
        assert not answers(servers[0])
        with replicas(tiny_model, 1, port=httpx.URL(servers[0].url).port) as (again,):
            wait_until(lambda: answers(again))


def test_smg_reads_the_load(servers):
    server = servers[0]
    server.model.says("a" * 3000, delay=0.02)
    body = {"messages": user("hi"), "stream": True, "n": 40}

    def load():
        (seen,) = front.http.get("/loads").json()["loads"] or [{}]
        return seen

    # These requests pass smg by, so it can know of them only from the daemon.
    server.http.headers["authorization"] = f"Bearer {API_KEY}"
    with (
        smg([server]) as front,
        server.http.stream("POST", CHAT, json=body),
        server.http.stream("POST", CHAT, json=body),
    ):
        wait_until(lambda: load().get("num_running_reqs") == 64)
        seen = load()
        assert seen["num_waiting_reqs"] == 16
        usage = seen["num_used_tokens"] / seen["max_total_num_tokens"]
        assert seen["token_usage"] == pytest.approx(usage) and usage > 0


def test_what_smg_passes_and_what_it_refuses(servers):
    with smg(servers[:1]) as front:
        assert send(front, "/v1/completions", prompt="a").is_success
        assert send(front, f"{MESSAGES}/count_tokens", messages=user("a")).is_success
        assert send(front, CHAT, messages=user("a"), model="any").status_code == 404
        assert send(front, RESPONSES, input="a", client_metadata={}).status_code == 400
        assert send(front, RESPONSES, input="a", seed=1).status_code == 400
        stored = send(front, RESPONSES, input="a").json()
        assert stored["temperature"] == 1
        assert front.http.get(f"{RESPONSES}/{stored['id']}").status_code == 404
        assert front.http.get("/props").status_code == 404
        only_header = {"x-api-key": API_KEY}
        body = json.dumps({"model": MODEL, "max_tokens": 1, "messages": user("a")})
        refusal = httpx.post(f"{front.url}{MESSAGES}", content=body, headers=only_header)
        assert refusal.status_code == 401

        launch = [*COMMAND, "launch", "claude", "--print", "--url", front.url, "--api-key", API_KEY]
        assert "see --max-ctx" in subprocess.run(launch, capture_output=True, text=True).stderr
        printed = subprocess.check_output([*launch, "--max-ctx", "32k"], text=True)
        assert "CLAUDE_CODE_MAX_CONTEXT_TOKENS=32768" in printed
