"""What versus.py asks of a daemon. Each probe takes one sample, over HTTP, with speculation off."""

import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Self

import httpx
import psutil

from lucebox.bench.engine import DECODE_TOKENS, PREFILL_TOKENS
from lucebox.host.trial import fresh_daemon
from lucebox.settings import load_settings

Samples = dict[str, float]
SHORT_PROMPT, LONG_PROMPT, REPLY_TOKENS, IDLE_SECONDS = 8, 4096, 64, 10
# The penalty keeps a reply from repeating one token, whose experts would stay in the CPU's cache.
GREEDY = {"temperature": 0, "frequency_penalty": 2, "ignore_eos": True}


def random_tokens(count: int) -> list[int]:
    """Never the same twice, so the prefix cache cannot help."""
    return random.choices(range(100, 30000), k=count)


class Daemon:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http
        self._past = random_tokens(LONG_PROMPT)

    @classmethod
    @contextmanager
    def started(cls, path: Path, threads: int) -> Iterator[Self]:
        """It has given its first token."""
        os.environ["LUCEBOX_MODEL"] = str(path)
        settings = load_settings()
        flags = {"device": "cpu", "threads": threads, "speculation": "off"}
        headers = {"x-api-key": key} if (key := settings.plain("api_key")) else {}
        options = {"headers": headers, "timeout": 1800, "trust_env": False}
        with (
            fresh_daemon(settings, flags, 600) as client,
            httpx.Client(base_url=client.url, **options) as http,
        ):
            daemon = cls(http)
            daemon.complete(random_tokens(SHORT_PROMPT), 1)
            yield daemon

    def complete(self, prompt: list, tokens: int) -> dict:
        """Returns the usage."""
        body = GREEDY | {"prompt": prompt, "max_tokens": tokens}
        return self._http.post("/v1/completions", json=body).raise_for_status().json()["usage"]

    def rates(self, depth: int) -> Samples:
        """Tokens a second, after `depth` tokens that the prefix cache holds."""
        past = self._past[:depth]
        self.complete(past + random_tokens(SHORT_PROMPT), 1)
        began = time.perf_counter()
        usage = self.complete(past + random_tokens(PREFILL_TOKENS), 1)
        seconds = time.perf_counter() - began
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert depth <= cached < depth + SHORT_PROMPT, f"{cached} tokens were cached, not {depth}"
        usage = self.complete(past + random_tokens(SHORT_PROMPT), DECODE_TOKENS + 1)
        decode = DECODE_TOKENS / usage["timings"]["decode_ms"] * 1000
        return {"prefill": (depth + PREFILL_TOKENS - cached) / seconds, "decode": decode}

    def step_ms(self, rows: int) -> Samples:
        """The prompts of one request are decoded side by side, a row for each."""
        prompts = [random_tokens(SHORT_PROMPT) for _ in range(rows)]
        usage = self.complete(prompts, DECODE_TOKENS + 1)
        return {f"ms for {rows}": usage["timings"]["decode_ms"] / DECODE_TOKENS}

    def total_rate(self, clients: int) -> Samples:
        prompts = [random_tokens(SHORT_PROMPT) for _ in range(clients)]
        with ThreadPoolExecutor(clients) as threads:
            began = time.perf_counter()
            usages = list(threads.map(self.complete, prompts, [REPLY_TOKENS] * clients))
            seconds = time.perf_counter() - began
        return {f"rate of {clients}": sum(u["completion_tokens"] for u in usages) / seconds}

    def longest_gap(self) -> Samples:
        """In a stream, for as long as another client's prompt is prefilled."""
        counting = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": LONG_PROMPT, "stream": True}
        body = GREEDY | {"frequency_penalty": 0} | counting
        with (
            ThreadPoolExecutor(1) as other,
            self._http.stream("POST", "/v1/completions", json=body) as response,
        ):
            lines = response.raise_for_status().iter_lines()
            arrivals = (time.perf_counter() for line in lines if line.startswith("data:"))
            times = [next(arrivals)]
            prefill = other.submit(self.complete, random_tokens(LONG_PROMPT), 1)
            while not prefill.done():
                times.append(next(arrivals))
            prefill.result()
        return {"gap": max(after - before for before, after in pairwise(times))}

    def idle_load(self) -> Samples:
        """As a share of one core, from the end of a reply on."""
        (process,) = psutil.Process().children()
        self.complete(random_tokens(SHORT_PROMPT), 2)
        return {"load": process.cpu_percent(IDLE_SECONDS) / 100}


def start_seconds(path: Path, threads: int) -> Samples:
    began = time.perf_counter()
    with Daemon.started(path, threads):
        return {"start": time.perf_counter() - began}
