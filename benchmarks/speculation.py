"""Greedy decoding with speculation, beside plain decoding, on daemons that take turns.

    python benchmarks/speculation.py TARGET [DRAFT]

No prompt is used twice, since lookup would remember the reply.
"""

import os
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from lucebox.host.trial import fresh_daemon
from lucebox.settings import load_settings

TOKENS = 160
SOURCES = Path(__file__).parents[1] / "lucebox"
WORK = {
    "copying code": [
        f"```python\n{(SOURCES / name).read_text()[:1100]}\n```\n"
        f"Repeat this code in full, but rename `{old}` to `{new}`."
        for name, old, new in (
            ("runtime/cache/allocator.py", "count", "size"),
            ("files.py", "folder", "directory"),
            ("chat/markers.py", "markers", "needles"),
        )
    ],
    "new code": [
        f"Write a Python {thing}. Only code."
        for thing in (
            "class for a binary search tree with insert, search and delete",
            "function for merge sort, and one for quicksort",
            "class for a bank account with deposit, withdraw and transfer",
        )
    ],
    "prose": [
        "Write a long story about a lighthouse keeper.",
        "Explain at length why the Roman Empire declined.",
        "Write an essay on what cities can learn from forests.",
    ],
}


def main(target: str, draft: str | None = None) -> None:
    os.environ["LUCEBOX_MODEL"] = target
    variants = {"plain": {"speculation": "off"}, "lookup": {}}
    variants |= {"with the draft": {"draft": draft}} if draft else {}
    with ExitStack() as daemons:
        clients = {
            name: daemons.enter_context(fresh_daemon(load_settings(), flags, 600))
            for name, flags in variants.items()
        }
        for work, prompts in WORK.items():
            rounds = [[client.ask(p, TOKENS) for client in clients.values()] for p in prompts]
            assert all(len({answer.text for answer in answers}) == 1 for answers in rounds)
            plain = statistics.median(answers[0].decode_rate for answers in rounds)
            print(f"{work}: plain {plain:.1f} tokens/s")
            for index, name in list(enumerate(clients))[1:]:
                gains = [answers[index].decode_rate / answers[0].decode_rate for answers in rounds]
                each = ", ".join(f"{gain:.2f}" for gain in gains)
                print(f"  {name}: {statistics.median(gains):.2f}x ({each})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
