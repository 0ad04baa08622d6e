"""Conversations whose tokens choose many different experts, for timing an expert cache.

The benchmarks' filler has some forty words, so the experts that it needs would all stay cached.
"""

import argparse
import difflib
import inspect
import statistics
import tarfile
from functools import cache

from lucebox.bench.connection import Json

# Each conversation reads a module of Python's, as an agent reads files, and has a task of its own.
TASKS = (
    (argparse, "Write unit tests for this code, in Python."),
    (difflib, "Explain in French, to a child, what a programmer does all day."),
    (statistics, "Prove the central limit theorem, with formulas in LaTeX."),
    (tarfile, "Copy the last thirty lines above exactly."),
)
# The conversations take these lengths in turn, so that each round reads as much as the others.
# The longest is about 4500 tokens, which exceeds the largest chunk that is tried.
READ_CHARACTERS = (1_200, 2_400, 4_800, 20_000)

_source_of = cache(inspect.getsource)


def conversation(number: int, turns: int, max_read: int) -> list[Json]:
    """Returns one conversation's messages. Those of fewer turns are a prefix of them."""
    module, task = TASKS[number]
    messages = []
    start = 0
    for turn in range(turns):
        length = min(max_read, READ_CHARACTERS[(number + turn) % len(READ_CHARACTERS)])
        text = _source_of(module)[start : start + length]
        start += length
        messages.append({"role": "user", "content": f"{text}\n\n{task}"})
        messages.append({"role": "assistant", "content": "Done."})
    return messages[:-1]
