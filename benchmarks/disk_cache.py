"""Measures how long a stream stalls while another request loads its prompt from the disk cache.

    python benchmarks/disk_cache.py HuggingFaceTB/SmolLM2-360M-Instruct

One daemon saves a long prompt. Each run then drops the files from the kernel's page cache, starts
a new daemon, and sends the prompt again beside a stream. Other arguments go to `lucebox serve`.

The script uses only HTTP and the command line, so it measures whichever version of lucebox the
Python that runs it has installed.
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import NamedTuple

import httpx

PAGE_TOKENS = 64
DEFAULT_PAGES = 127  # These leave room for a reply in a context of 8192.
TOKEN_IDS = range(32, 256)  # Every vocabulary has these.
WARMUP_TOKENS = 16
MIN_STREAM_TOKENS = 128
TIMEOUT_SECONDS = 1800
POLL_SECONDS = 0.05
QUIET_SECONDS = 1  # A folder that has not grown for so long is taken to be complete.


class BenchmarkError(Exception):
    pass


class Completion(NamedTuple):
    seconds: float
    cached_tokens: int


class RunResult(NamedTuple):
    """All three are in seconds."""

    gap_while_loading: float
    gap_alone: float
    ttft: float


@contextmanager
def running_daemon(serve_args: list[str]) -> Iterator[httpx.Client]:
    # -P keeps a checkout in the working directory from shadowing the installed package.
    argv = [sys.executable, "-P", "-m", "lucebox", "serve", *serve_args]
    with NamedTemporaryFile() as log:
        process = subprocess.Popen(argv, stderr=log)
        try:
            url = wait_for_url(process, Path(log.name))
            with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as http:
                yield http
        finally:
            process.terminate()  # SIGTERM lets the daemon finish its writes.
            process.wait()


def wait_for_url(process: "subprocess.Popen[bytes]", log: Path) -> str:
    while not (match := re.search(r"Listening on (\S+)\n", log.read_text())):
        if process.poll() is not None:
            raise BenchmarkError(f"the daemon did not start:\n{log.read_text()}")
        time.sleep(POLL_SECONDS)
    return match[1]


def require_success(response: httpx.Response) -> None:
    if not response.is_success:
        text = response.read().decode()
        raise BenchmarkError(f"the daemon answered {response.status_code}: {text}")


def first_token(http: httpx.Client, prompt: list[int]) -> Completion:
    started_at = time.perf_counter()
    response = http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1})
    seconds = time.perf_counter() - started_at
    require_success(response)
    return Completion(seconds, response.json()["usage"]["prompt_tokens_details"]["cached_tokens"])


@contextmanager
def token_stream(http: httpx.Client, max_tokens: int) -> Iterator[Iterator[float]]:
    """Yields the arrival times of a stream's tokens, once its first few have come."""
    # A model that counts writes text with every token, so each token is an event.
    body = {
        "prompt": "1, 2, 3, 4, 5,",
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }

    def arrival_times(response: httpx.Response) -> Iterator[float]:
        for line in response.iter_lines():
            if line.startswith("data:"):
                yield time.perf_counter()
        raise BenchmarkError("the stream ended before the measurement did")

    with http.stream("POST", "/v1/completions", json=body) as response:
        require_success(response)
        arrivals = arrival_times(response)
        for _ in range(WARMUP_TOKENS):
            next(arrivals)
        yield arrivals


def longest_gap(times: list[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(times))


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def wait_until_saved(folder: Path) -> None:
    previous_count = -1
    while (count := len(files_in(folder))) != previous_count:
        previous_count = count
        time.sleep(QUIET_SECONDS)


def drop_from_page_cache(folder: Path) -> None:
    for path in files_in(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # The kernel drops only clean pages.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(http: httpx.Client, saved: list[int]) -> RunResult:
    # With one token more than was saved, the request has a single row to compute.
    prompt = [*saved, TOKEN_IDS[0]]
    with ThreadPoolExecutor(1) as other_client, token_stream(http, len(saved)) as arrivals:
        while_loading = [next(arrivals)]
        loading = other_client.submit(first_token, http, prompt)
        while not loading.done() or len(while_loading) < MIN_STREAM_TOKENS:
            while_loading.append(next(arrivals))
        while_loading.append(next(arrivals))  # This one is certain to have come after the load.
    completion = loading.result()
    if completion.cached_tokens < len(saved):
        raise BenchmarkError(f"{completion.cached_tokens} of {len(saved)} tokens were cached")

    with token_stream(http, len(saved)) as arrivals:
        alone = [next(arrivals) for _ in while_loading]
    return RunResult(longest_gap(while_loading), longest_gap(alone), completion.seconds)


def describe(result: RunResult) -> str:
    return (
        f"longest gap {result.gap_while_loading:.3f} s beside the load, "
        f"{result.gap_alone:.3f} s alone; first token after {result.ttft:.3f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--pages", type=int, default=DEFAULT_PAGES, help="of 64 tokens each")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure")
    args, extra_args = parser.parse_known_args()
    if args.pages < 1 or args.runs < 1:
        parser.error("--pages and --runs must be at least 1")
    saved = random.Random(0).choices(TOKEN_IDS, k=args.pages * PAGE_TOKENS)

    results = []
    with TemporaryDirectory(dir=args.folder) as folder_name:
        folder = Path(folder_name)
        serve_args = [args.model, "--host=127.0.0.1", "--port=0", "--runtime=native"]
        # Without speculation, each step gives the stream exactly one token.
        serve_args += [f"--kv-cache-dir={folder}", "--speculation=off", *extra_args]
        with running_daemon(serve_args) as http:
            prefill = first_token(http, saved)
            wait_until_saved(folder)
        megabytes = sum(path.stat().st_size for path in files_in(folder)) / 1e6
        print(
            f"{len(saved)} tokens: {prefill.seconds:.1f} s to compute, {megabytes:.0f} MB on disk"
        )

        for run in range(args.runs):
            drop_from_page_cache(folder)
            with running_daemon(serve_args) as http:
                results.append(measure(http, saved))
            print(f"run {run + 1}: {describe(results[-1])}", flush=True)
    medians = RunResult(*(statistics.median(column) for column in zip(*results, strict=True)))
    print(f"median: {describe(medians)}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"disk_cache.py: {error}")
