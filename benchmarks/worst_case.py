"""What the default settings cost where guessing is useless: sampled prose, alone and in company.

python benchmarks/worst_case.py MODEL
"""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lucebox.bench.client import Client
from lucebox.host.trial import fresh_daemon
from lucebox.settings import load_settings

TOKENS, PAIRS = 32, 21


def seconds(client: Client, seeds: range) -> float:
    def ask(seed: int) -> None:
        client.ask("Write a story.", TOKENS, temperature=1.2, top_p=1, seed=seed, ignore_eos=True)

    with ThreadPoolExecutor(len(seeds)) as threads:
        began = time.perf_counter()
        list(threads.map(ask, seeds))
        return time.perf_counter() - began


def main(model: str) -> None:
    os.environ["LUCEBOX_MODEL"] = model
    start = partial(fresh_daemon, load_settings(), patience=600)
    with start({"speculation": "off"}) as plain, start({}) as default:
        for clients in (1, 4):
            ratios = []
            for pair in range(PAIRS):
                seeds = range(100 * clients + pair * clients, 100 * clients + (pair + 1) * clients)
                order = (plain, default) if pair % 2 else (default, plain)
                taken = {client: seconds(client, seeds) for client in order}
                ratios.append(taken[plain] / taken[default])
            print(f"{clients} at once: {statistics.median(ratios):.3f}x plain decoding", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
