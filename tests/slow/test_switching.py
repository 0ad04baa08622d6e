"""The real command loads and unloads models: its memory comes back, and no bit changes.

`-k tiny` needs no download.
"""

import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil
import pytest

from lucebox.checkpoint.locate import locate
from support import several, vision
from support.serving import CHAT, daemon, raw_request, user, wait_until

pytestmark = pytest.mark.slow

MB = 1e6
SWITCHES = 200
CLIENTS = 4
POOL_SLACK = 12  # Pools of threads and connections fill as they are needed. A leak would be 150.
MAX_GROWTH = 5 * MB  # from the end of the first quarter of the switches to the end of the last
IMAGE = f"data:image/png;base64,{base64.b64encode(vision.image_file(64, 48)).decode()}"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}


class Cast(NamedTuple):
    default: str
    chat: str
    seer: str
    embedder: str


TINY = Cast("acme/alpha", "acme/beta", "acme/seer", "acme/embedder")
REAL = Cast(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
)


@pytest.fixture
def folders(tmp_path, models):
    def folder_of(cast):
        if cast is TINY:
            return several.write_models(tmp_path / "models")
        for name in cast:
            locate(name, models).fetch()
        return models

    return folder_of


class Usage(NamedTuple):
    rss: int
    threads: int
    files: int
    processes: int


def usage(server):
    """Grammar workers hold vocabularies, so the daemon's children count too."""
    root = psutil.Process(server.process.pid)
    rows = []
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            rows.append((process.memory_info().rss, process.num_threads(), process.num_fds(), 1))
    return Usage(*map(sum, zip(*rows, strict=True)))


def unload(server, name):
    def is_gone():
        server.http.post("/api/generate", json={"model": name, "keep_alive": 0}).raise_for_status()
        return server.http.get(f"/v1/models/{name}").json()["status"] == "unloaded"

    wait_until(is_gone, 120)
    server.http.post("/api/generate", json={"model": name, "keep_alive": 0})


def exercise(server, cast, name):
    if name == cast.embedder:
        server.post("/v1/embeddings", model=name, input=["The tide turns. " * 6] * 16)
        return
    options = {"model": name, "max_tokens": 8}
    reply_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    server.chat("Name a city.", response_format=reply_format, **options)
    server.chat("Is it wet in Oslo?", tools=[TOOL], tool_choice="required", **options)
    if name == cast.seer:
        server.chat([{"type": "image_url", "image_url": {"url": IMAGE}}], **options)


def test_unloading_gives_back_95_percent_of_a_models_memory(folders):
    """The first request of a kind also imports modules, which a tiny model does beforehand."""
    tiny_models = folders(TINY)
    tables = (f'[models.{name.split("/")[1]}]\nmodel = "{tiny_models / name}"\n' for name in TINY)
    config = tiny_models.parent / "config.toml"
    config.write_text("".join(tables))
    flags = "--models", folders(REAL), "--image-max-tokens", 64
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUCEBOX_HOME", str(config.parent))
        with daemon(tiny_models / TINY.default, *flags) as server:
            warming = Cast(*(name.split("/")[1] for name in TINY))
            for name in warming[1:]:
                exercise(server, warming, name)
                unload(server, name)
            shares = [share_given_back(server, name) for name in REAL[1:]]
    assert min(shares) >= 0.95


def share_given_back(server, name):
    before = usage(server)
    exercise(server, REAL, name)
    taken = usage(server).rss - before.rss
    unload(server, name)
    wait_until(lambda: usage(server).processes <= before.processes)
    kept = usage(server).rss - before.rss
    print(f"{name}: took {taken / MB:.0f} MB, kept {kept / MB:.1f}: {1 - kept / taken:.1%} back")
    return 1 - kept / taken


def completion(server, name):
    body = {"prompt": "The sea is", "max_tokens": 3, "logprobs": 2, "temperature": 0}
    return server.post("/v1/completions", model=name, **body)["choices"]


def streamed_chat(server, name):
    body = {"messages": user("Hello"), "max_tokens": 3, "logprobs": True, "seed": 1}
    choices = [
        each for event in server.stream(CHAT, model=name, **body) for each in event["choices"]
    ]
    return [token for each in choices for token in (each.get("logprobs") or {}).get("content", [])]


def message(server, name):
    body = {"messages": user("Hello"), "max_tokens": 3, "temperature": 0}
    return server.post("/v1/messages", model=name, **body)["content"]


def response(server, name):
    body = {"input": "Hello", "max_output_tokens": 3, "temperature": 0, "store": False}
    return [
        item.get("content") for item in server.post("/v1/responses", model=name, **body)["output"]
    ]


def ollama_chat(server, name):
    body = {"messages": user("Hello"), "options": {"num_predict": 3, "temperature": 0}}
    lines = server.http.post("/api/chat", json=body | {"model": name}).raise_for_status().text
    return "".join(json.loads(line)["message"]["content"] for line in lines.splitlines())


def embedding(server, name):
    return server.post("/v1/embeddings", model=name, input=["The sea is", "grey"])["data"]


def asks_of(cast, name):
    if name == cast.embedder:
        return [embedding]
    return [completion, streamed_chat, message, response, ollama_chat]


def leave_early(server, name, rng):
    """Leaves while the model loads, or once the stream has begun."""
    body = json.dumps({"model": name, "messages": user("Hi"), "max_tokens": 50, "stream": True})
    with raw_request(server, len(body), body) as client:
        if rng.random() < 0.5:
            client.settimeout(600)
            assert client.recv(12).endswith(b"200")


@pytest.mark.parametrize("cast", [TINY, REAL], ids=["tiny", "real"])
def test_random_switches_under_load(folders, cast):
    flags = "--models", folders(cast)
    wanted = {}
    for name in cast:
        with daemon(name, *flags, "--no-on-demand") as alone:
            wanted |= {(name, ask): ask(alone, name) for ask in asks_of(cast, name)}
    answers = []

    def loads():
        return server.log().count(" loaded ")

    def client(rng, until):
        while loads() < until:
            name = rng.choice(cast)
            if name != cast.embedder and rng.random() < 0.15:
                leave_early(server, name, rng)
            else:
                ask = rng.choice(asks_of(cast, name))
                assert ask(server, name) == wanted[name, ask]
                answers.append(name)

    def usage_at_rest():
        for name in (*cast[1:], cast.default):
            unload(server, name)
        return usage(server)

    rngs = [random.Random(seed) for seed in range(CLIENTS)]
    with daemon(cast.default, *flags, "--max-models", 2) as server:
        usages = []
        for quarter in range(1, 5):
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(client, rngs, [SWITCHES * quarter // 4] * CLIENTS))
            usages.append(usage_at_rest())
        metrics = server.http.get("/metrics").text
        print(f"{loads()} loads and {len(answers)} answers. At rest after each quarter:")
        print(*usages, sep="\n")
        assert 'status="200"' in metrics and 'status="5' not in metrics
        assert "Traceback" not in server.log()
    first, last = usages[0], usages[-1]
    assert last.rss - first.rss < MAX_GROWTH and last.processes == first.processes
    assert last.threads <= first.threads + POOL_SLACK and last.files <= first.files + POOL_SLACK
