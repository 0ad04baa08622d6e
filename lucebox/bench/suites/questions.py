"""Asks questions whose answers are known or computed."""

import random
import re
from typing import NamedTuple

from lucebox.bench.prose import with_unique_prefix
from lucebox.bench.suites.base import Measurements, SuiteConfig, pass_rate

# Each question has a pattern for its answer.
QUIZ = {
    "What is the capital of France?": "paris",
    "What is 7 plus 5? Answer with a number.": "12|twelve",
    "Which planet do we live on?": "earth",
    "What colour do blue and yellow paint make when mixed?": "green",
    "Which Python keyword defines a function?": "def",
    "Which HTTP status code means Not Found?": "404",
}
WORD_PROBLEM_KINDS = 4
NEEDLE_DEPTHS = (0.1, 0.5, 0.9)


class WordProblem(NamedTuple):
    question: str
    answer: int


def quiz(config: SuiteConfig) -> Measurements:
    correct = []
    for question, pattern in QUIZ.items():
        reply = config.client.ask(question, max_tokens=48)
        correct.append(says(reply.text, pattern))
    yield pass_rate("right answers", "quiz", correct)


def reasoning(config: SuiteConfig) -> Measurements:
    correct = []
    for seed in range(WORD_PROBLEM_KINDS * config.runs):
        problem = word_problem(seed)
        prompt = f"{problem.question} Work it out, and end with the number."
        reply = config.client.ask(prompt, max_tokens=256)
        numbers = re.findall(r"\d+", reply.text.replace(",", ""))
        correct.append(bool(numbers) and numbers[-1] == str(problem.answer))
    yield pass_rate("right answers", "word problems", correct)


def word_problem(seed: int) -> WordProblem:
    a, b, c = random.Random(seed).sample(range(3, 20), 3)
    problems = [
        (f"{a} boxes hold {b} nails each, and {c} more lie loose. How many nails?", a * b + c),
        (f"{a * b + c} fish are caught and {c} escape. {a} cats share the rest. How many each?", b),
        (f"A ferry sails {a} km an hour for {b} hours, then {c} km more. How far?", a * b + c),
        (f"A garden is {a} m by {b} m. Its fence costs {c} a metre. The total?", 2 * (a + b) * c),
    ]
    return WordProblem(*problems[seed % WORD_PROBLEM_KINDS])


def needles(config: SuiteConfig) -> Measurements:
    for length in config.fitting_lengths():
        found = []
        for seed, depth in enumerate(NEEDLE_DEPTHS * config.runs):
            haystack = config.prose.of_length(length, seed)
            code = random.Random(seed).getrandbits(16)
            haystack.insert(int(depth * len(haystack)), f"The code of the safe is {code}.")
            prompt = with_unique_prefix(f"{' '.join(haystack)}\n\nWhat is the code of the safe?")
            reply = config.client.ask(prompt, max_tokens=32)
            found.append(says(reply.text, str(code)))
        yield pass_rate("needles found", f"{length} tokens", found)


def says(text: str, pattern: str) -> bool:
    """Returns whether the pattern occurs in the text as whole words, in any case."""
    return bool(re.search(rf"\b({pattern})\b", text, re.IGNORECASE))
