"""Measures how two models share the cores, and what a switch costs, on a running daemon.

lucebox serve HuggingFaceTB/SmolLM2-360M-Instruct &
python benchmarks/several_models.py SmolLM2-135M-Instruct all-MiniLM-L6-v2
"""

import argparse
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count

import httpx

DEFAULT = ""  # An unknown name means the daemon's default model.
DECODE_TOKENS = 128
PROMPT_TOKENS = 1024
QUERIES = 30
QUERY_PAUSE_SECONDS = 0.02  # so that the queries meet different moments of the other's steps

_serial = count(1)


def decode(client: httpx.Client, model: str) -> None:
    body = {"model": model, "prompt": "Once", "max_tokens": DECODE_TOKENS, "ignore_eos": True}
    client.post("/v1/completions", json=body | {"temperature": 5}).raise_for_status()


def prefill(client: httpx.Client, model: str) -> None:
    """Each prompt starts with another token, so none is found in the prefix cache."""
    body = {"model": model, "prompt": [next(_serial)] * PROMPT_TOKENS, "max_tokens": 1}
    client.post("/v1/completions", json=body).raise_for_status()


def embed(client: httpx.Client, model: str) -> None:
    body = {"model": model, "input": "Where is the configuration read?"}
    client.post("/v1/embeddings", json=body).raise_for_status()


def seconds_of(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@contextmanager
def meanwhile(work: Callable[[], None]) -> Iterator[None]:
    """Repeats the work in a thread, until the block ends."""
    is_over = threading.Event()

    def repeat() -> None:
        while not is_over.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def joint_share(first: Callable[[], None], second: Callable[[], None]) -> float:
    """Adds up what each keeps of its lone rate beside the other. Taking turns would give 1."""
    share = 0.0
    for timed, other in ((first, second), (second, first)):
        alone = seconds_of(timed)
        with meanwhile(other):
            share += alone / seconds_of(timed)
    return share


def query_ms(query: Callable[[], None]) -> float:
    samples = []
    for _ in range(QUERIES):
        time.sleep(QUERY_PAUSE_SECONDS)
        samples.append(seconds_of(query))
    return 1000 * statistics.median(samples)


def cold_seconds(client: httpx.Client, model: str) -> float:
    """Times a request for one token from a model that is not loaded."""
    client.post("/api/generate", json={"model": model, "keep_alive": 0}).raise_for_status()
    began = time.perf_counter()
    body = {"model": model, "prompt": "Once", "max_tokens": 1}
    client.post("/v1/completions", json=body).raise_for_status()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat_model")
    parser.add_argument("embedding_model")
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    turns = range(args.turns)

    with httpx.Client(base_url=args.url, timeout=None) as client:
        decode(client, args.chat_model)
        query = partial(embed, client, args.embedding_model)
        query()
        print(f"A query alone: {query_ms(query):.1f} ms")
        for work in (decode, prefill):
            own = partial(work, client, DEFAULT)
            other = partial(work, client, args.chat_model)
            share = statistics.median(joint_share(own, other) for _ in turns)
            print(f"Two models that {work.__name__}: {share:.2f} of their rates alone, added up")
            with meanwhile(own):
                print(f"A query beside a {work.__name__}: {query_ms(query):.1f} ms")
        seconds = statistics.median(cold_seconds(client, args.chat_model) for _ in turns)
        print(f"Loading {args.chat_model}, to its first token: {seconds:.2f} s")


if __name__ == "__main__":
    main()
