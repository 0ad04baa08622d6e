"""Asks for short Python functions, and judges them by running them."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from lucebox.bench.measure import Measurement
from lucebox.bench.suites.base import Measurements, SuiteConfig, pass_rate

JUDGE = Path(__file__).with_name("judge.py")
JUDGE_TIMEOUT_SECONDS = 5

Checks = list[tuple[list[Any], Any]]  # Each check is the arguments and the expected result.


class CodingProblem(NamedTuple):
    signature: str
    returns: str
    checks: Checks


PROBLEMS = [
    CodingProblem(
        "sum_of_squares(numbers)", "the sum of their squares", [([[1, 2, 3]], 14), ([[]], 0)]
    ),
    CodingProblem(
        "count_vowels(text)", "how many of a, e, i, o, u it has", [(["harbour"], 3), (["sky"], 0)]
    ),
    CodingProblem(
        "reverse_words(text)", "its words in reverse order, as a string", [(["a bc d"], "d bc a")]
    ),
    CodingProblem(
        "is_prime(n)",
        "whether n is prime",
        [([1], False), ([2], True), ([91], False), ([97], True)],
    ),
    CodingProblem(
        "running_total(numbers)", "the list of cumulative sums", [([[3, 1, 4]], [3, 4, 8])]
    ),
    CodingProblem(
        "clamp(x, low, high)", "x limited to that range", [([9, 1, 5], 5), ([-2, 1, 5], 1)]
    ),
]


def code(config: SuiteConfig) -> Measurements:
    correct = []
    rates = []
    for signature, returns, checks in PROBLEMS:
        prompt = f"Write a Python function `{signature}` that returns {returns}. Use no imports."
        reply = config.client.ask(prompt, max_tokens=256)
        function_name = signature.partition("(")[0]
        correct.append(is_correct(reply.text, function_name, checks))
        rates.append(reply.decode_rate)
    yield pass_rate("working functions", "code", correct)
    yield Measurement(metric="decode rate", case="code", unit="tokens/s", samples=rates)


def is_correct(reply: str, function_name: str, checks: Checks) -> bool:
    fenced_block = re.search(r"```\w*\n(.*?)(```|$)", reply, re.DOTALL)
    source = fenced_block[1] if fenced_block else reply
    submission = json.dumps([source, function_name, checks]).encode()
    argv = [sys.executable, "-I", "-S", str(JUDGE)]
    try:
        judged = subprocess.run(
            argv, input=submission, capture_output=True, timeout=JUDGE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return judged.returncode == 0
