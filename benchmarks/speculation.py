"""Compares greedy decoding with and without speculation, on daemons that take turns.

    python benchmarks/speculation.py TARGET [DRAFT]

No prompt is used twice, since the n-gram lookup would remember the reply.
"""

import argparse
import os
import statistics
from contextlib import ExitStack
from pathlib import Path

from probes import START_TIMEOUT_SECONDS

from lucebox.bench.client import Client
from lucebox.host.trial import fresh_daemon
from lucebox.settings import load_settings

BASELINE = "plain"
PACKAGE = Path(__file__).parents[1] / "lucebox"
EXCERPT_CHARACTERS = 1100


def copy_prompt(file: str, old_name: str, new_name: str) -> str:
    code = (PACKAGE / file).read_text()[:EXCERPT_CHARACTERS]
    if old_name not in code:
        raise ValueError(f"the start of {file} no longer has `{old_name}` to rename")
    return (
        f"```python\n{code}\n```\n"
        f"Repeat this code in full, but rename `{old_name}` to `{new_name}`."
    )


WORKLOADS = {
    "copying code": [
        copy_prompt("runtime/cache/allocator.py", "count", "size"),
        copy_prompt("files.py", "folder", "directory"),
        copy_prompt("chat/markers.py", "markers", "needles"),
    ],
    "new code": [
        "Write a Python class for a binary search tree with insert, search and delete. Only code.",
        "Write a Python function for merge sort, and one for quicksort. Only code.",
        "Write a Python class for a bank account with deposit, withdraw and transfer. Only code.",
    ],
    "prose": [
        "Write a long story about a lighthouse keeper.",
        "Explain at length why the Roman Empire declined.",
        "Write an essay on what cities can learn from forests.",
    ],
}


def decode_rates(clients: dict[str, Client], prompt: str, max_tokens: int) -> dict[str, float]:
    """Asks each daemon in turn, and returns its tokens a second."""
    replies = {name: client.ask(prompt, max_tokens) for name, client in clients.items()}
    if len({reply.text for reply in replies.values()}) > 1:
        raise RuntimeError(f"speculation changed the reply to: {prompt}")
    return {name: reply.decode_rate for name, reply in replies.items()}


def print_speedups(workload: str, rates_by_prompt: list[dict[str, float]]) -> None:
    baseline_rate = statistics.median(rates[BASELINE] for rates in rates_by_prompt)
    print(f"{workload}: {BASELINE} {baseline_rate:.1f} tokens/s")
    for name in rates_by_prompt[0]:
        if name == BASELINE:
            continue
        speedups = [rates[name] / rates[BASELINE] for rates in rates_by_prompt]
        listed = ", ".join(f"{speedup:.2f}" for speedup in speedups)
        print(f"  {name}: {statistics.median(speedups):.2f}x ({listed})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft", nargs="?", help="a draft model")
    parser.add_argument("--tokens", type=int, default=160, help="in each reply, at most")
    args = parser.parse_args()
    os.environ["LUCEBOX_MODEL"] = args.target
    variants: dict[str, dict[str, str]] = {BASELINE: {"speculation": "off"}, "lookup": {}}
    if args.draft:
        variants["with the draft model"] = {"draft": args.draft}

    with ExitStack() as daemons:
        clients = {}
        for name, flags in variants.items():
            daemon = fresh_daemon(load_settings(), flags, START_TIMEOUT_SECONDS)
            clients[name] = daemons.enter_context(daemon)
        for workload, prompts in WORKLOADS.items():
            rates_by_prompt = [decode_rates(clients, prompt, args.tokens) for prompt in prompts]
            print_speedups(workload, rates_by_prompt)


if __name__ == "__main__":
    main()
