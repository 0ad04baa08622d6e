"""Takes the samples that versus.py wants of a daemon, over HTTP and with speculation off."""

import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import httpx
import psutil

from lucebox.bench.connection import TIMEOUT_SECONDS
from lucebox.bench.engine import DECODE_TOKENS, PREFILL_TOKENS
from lucebox.host.trial import fresh_daemon
from lucebox.settings import load_settings

Samples = dict[str, float]  # by the name of the quantity

SHORT_PROMPT_TOKENS = 8
LONG_PROMPT_TOKENS = 4096
REPLY_TOKENS = 64
IDLE_SECONDS = 10
START_TIMEOUT_SECONDS = 600
TOKEN_IDS = range(100, 30_000)  # These are ordinary tokens in every model that is timed.
# The penalty keeps a reply from repeating one token, whose experts would stay in the CPU's cache.
GREEDY = {"temperature": 0, "frequency_penalty": 2, "ignore_eos": True}


def random_tokens(count: int) -> list[int]:
    """Returns other tokens at each call, so that the prefix cache cannot help."""
    return random.choices(TOKEN_IDS, k=count)


class Daemon:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http
        self._shared_prefix = random_tokens(LONG_PROMPT_TOKENS)

    @classmethod
    @contextmanager
    def started(cls, path: Path, threads: int) -> Iterator[Self]:
        """Starts a daemon, and yields once it has generated its first token."""
        os.environ["LUCEBOX_MODEL"] = str(path)
        settings = load_settings()
        flags = {"device": "cpu", "threads": threads, "speculation": "off"}
        api_key = settings.plain("api_key")
        headers = {"x-api-key": api_key} if api_key else {}
        with (
            fresh_daemon(settings, flags, START_TIMEOUT_SECONDS) as client,
            httpx.Client(
                base_url=client.url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False
            ) as http,
        ):
            daemon = cls(http)
            daemon.complete(random_tokens(SHORT_PROMPT_TOKENS), 1)
            yield daemon

    def complete(self, prompt: list[int] | list[list[int]], max_tokens: int) -> dict[str, Any]:
        """Sends a completion request, and returns its usage."""
        body = GREEDY | {"prompt": prompt, "max_tokens": max_tokens}
        response = self._http.post("/v1/completions", json=body).raise_for_status()
        usage: dict[str, Any] = response.json()["usage"]
        return usage

    def rates(self, depth: int) -> Samples:
        """Measures tokens a second, after `depth` tokens that the prefix cache holds."""
        prefix = self._shared_prefix[:depth]
        self.complete(prefix + random_tokens(SHORT_PROMPT_TOKENS), 1)

        started_at = time.perf_counter()
        usage = self.complete(prefix + random_tokens(PREFILL_TOKENS), 1)
        seconds = time.perf_counter() - started_at
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        if not depth <= cached < depth + SHORT_PROMPT_TOKENS:
            raise RuntimeError(f"{cached} tokens were cached, and not {depth}")
        prefill_rate = (depth + PREFILL_TOKENS - cached) / seconds

        # The first token comes from the prefill.
        usage = self.complete(prefix + random_tokens(SHORT_PROMPT_TOKENS), DECODE_TOKENS + 1)
        decode_rate = 1000 * DECODE_TOKENS / usage["timings"]["decode_ms"]
        return {"prefill": prefill_rate, "decode": decode_rate}

    def step_ms(self, rows: int) -> Samples:
        """Times a decode step. The prompts of one request are batched, with a row for each."""
        prompts = [random_tokens(SHORT_PROMPT_TOKENS) for _ in range(rows)]
        usage = self.complete(prompts, DECODE_TOKENS + 1)
        return {f"ms for {rows}": usage["timings"]["decode_ms"] / DECODE_TOKENS}

    def total_rate(self, clients: int) -> Samples:
        """Measures the tokens a second that concurrent clients get in all."""
        prompts = [random_tokens(SHORT_PROMPT_TOKENS) for _ in range(clients)]
        with ThreadPoolExecutor(clients) as threads:
            started_at = time.perf_counter()
            usages = list(threads.map(self.complete, prompts, [REPLY_TOKENS] * clients))
            seconds = time.perf_counter() - started_at
        tokens = sum(usage["completion_tokens"] for usage in usages)
        return {f"rate of {clients}": tokens / seconds}

    def longest_gap(self) -> Samples:
        """Measures the longest gap in a stream while another client's prompt is prefilled."""
        # A model that counts writes text with every token, so each token is an event.
        body = GREEDY | {
            "prompt": "1, 2, 3, 4, 5,",
            "frequency_penalty": 0,
            "max_tokens": LONG_PROMPT_TOKENS,
            "stream": True,
        }
        with (
            ThreadPoolExecutor(1) as other_client,
            self._http.stream("POST", "/v1/completions", json=body) as response,
        ):
            lines = response.raise_for_status().iter_lines()
            arrivals = (time.perf_counter() for line in lines if line.startswith("data:"))
            times = [next(arrivals)]
            prefill = other_client.submit(self.complete, random_tokens(LONG_PROMPT_TOKENS), 1)
            while not prefill.done():
                times.append(next(arrivals))
            prefill.result()
        return {"gap": max(later - earlier for earlier, later in pairwise(times))}

    def idle_load(self) -> Samples:
        """Measures the share of one core that the daemon uses, from the end of a reply on."""
        (process,) = psutil.Process().children()
        self.complete(random_tokens(SHORT_PROMPT_TOKENS), 2)
        return {"load": process.cpu_percent(IDLE_SECONDS) / 100}


def start_seconds(path: Path, threads: int) -> Samples:
    """Measures the time from the daemon's command to its first token."""
    started_at = time.perf_counter()
    with Daemon.started(path, threads):
        return {"start": time.perf_counter() - started_at}
