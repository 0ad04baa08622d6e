"""Short functions, judged by running them."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from lucebox.bench.measure import Measure
from lucebox.bench.suites.base import Measures, Setup, passed

JUDGE = Path(__file__).with_name("judge.py")

Checks = list[tuple[list[Any], Any]]  # arguments and result
TASKS: list[tuple[str, str, Checks]] = [
    ("sum_of_squares(numbers)", "the sum of their squares", [([[1, 2, 3]], 14), ([[]], 0)]),
    ("count_vowels(text)", "how many of a, e, i, o, u it has", [(["harbour"], 3), (["sky"], 0)]),
    ("reverse_words(text)", "its words in reverse order, as a string", [(["a bc d"], "d bc a")]),
    ("is_prime(n)", "whether n is prime", [([1], False), ([2], True), ([91], False), ([97], True)]),
    ("running_total(numbers)", "the list of cumulative sums", [([[3, 1, 4]], [3, 4, 8])]),
    ("clamp(x, low, high)", "x limited to that range", [([9, 1, 5], 5), ([-2, 1, 5], 1)]),
]


def code(setup: Setup) -> Measures:
    works, rates = [], []
    for signature, result, checks in TASKS:
        prompt = f"Write a Python function `{signature}` that returns {result}. Use no imports."
        answer = setup.client.ask(prompt, 256)
        works.append(is_correct(answer.text, signature.partition("(")[0], checks))
        rates.append(answer.decode_rate)
    yield passed("working functions", "code", works)
    yield Measure(metric="decode rate", case="code", unit="tokens/s", samples=rates)


def is_correct(reply: str, name: str, checks: Checks) -> bool:
    block = re.search(r"```\w*\n(.*?)(```|$)", reply, re.DOTALL)
    task = json.dumps([block[1] if block else reply, name, checks]).encode()
    try:
        command = [sys.executable, "-I", "-S", str(JUDGE)]
        return not subprocess.run(command, input=task, capture_output=True, timeout=5).returncode
    except subprocess.TimeoutExpired:
        return False
