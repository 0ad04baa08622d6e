"""Measures what the default speculation costs where drafts are useless: on sampled prose.

python benchmarks/worst_case.py MODEL
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from probes import START_TIMEOUT_SECONDS

from lucebox.bench.client import Client
from lucebox.host.trial import fresh_daemon
from lucebox.settings import load_settings

REPLY_TOKENS = 32
CONCURRENCIES = (1, 4)
SAMPLING = {"temperature": 1.2, "top_p": 1, "ignore_eos": True}


def batch_seconds(client: Client, seeds: range) -> float:
    """Times concurrent requests, one for each seed."""

    def ask(seed: int) -> None:
        client.ask("Write a story.", REPLY_TOKENS, seed=seed, **SAMPLING)

    with ThreadPoolExecutor(len(seeds)) as threads:
        started_at = time.perf_counter()
        list(threads.map(ask, seeds))
        return time.perf_counter() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=21, help="of a plain and a default run")
    args = parser.parse_args()
    os.environ["LUCEBOX_MODEL"] = args.model
    settings = load_settings()
    with (
        fresh_daemon(settings, {"speculation": "off"}, START_TIMEOUT_SECONDS) as plain,
        fresh_daemon(settings, {}, START_TIMEOUT_SECONDS) as default,
    ):
        # No seed is used twice, since the n-gram lookup would remember its reply.
        next_seed = 0
        for concurrency in CONCURRENCIES:
            ratios = []
            for pair in range(args.pairs):
                seeds = range(next_seed, next_seed + concurrency)
                next_seed = seeds.stop
                clients = (plain, default) if pair % 2 else (default, plain)
                seconds = {client: batch_seconds(client, seeds) for client in clients}
                ratios.append(seconds[plain] / seconds[default])
            ratio = statistics.median(ratios)
            print(f"{concurrency} at once: {ratio:.3f}x plain decoding", flush=True)


if __name__ == "__main__":
    main()
