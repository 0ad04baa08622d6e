"""Questions whose answers are known or computed."""

import random
import re

from lucebox.bench.prose import fresh
from lucebox.bench.suites.base import Measures, Setup, passed

QUIZ = {
    "What is the capital of France?": "paris",
    "What is 7 plus 5? Answer with a number.": "12|twelve",
    "Which planet do we live on?": "earth",
    "What colour do blue and yellow paint make when mixed?": "green",
    "Which Python keyword defines a function?": "def",
    "Which HTTP status code means Not Found?": "404",
}
DEPTHS = (0.1, 0.5, 0.9)


def quiz(setup: Setup) -> Measures:
    answers = [(setup.client.ask(question, 48).text, key) for question, key in QUIZ.items()]
    yield passed("right answers", "quiz", [says(text, key) for text, key in answers])


def reasoning(setup: Setup) -> Measures:
    right = []
    for seed in range(4 * setup.runs):
        question, wanted = word_problem(seed)
        text = setup.client.ask(f"{question} Work it out, and end with the number.", 256).text
        right.append(re.findall(r"\d+", text.replace(",", ""))[-1:] == [str(wanted)])
    yield passed("right answers", "word problems", right)


def word_problem(seed: int) -> tuple[str, int]:
    a, b, c = random.Random(seed).sample(range(3, 20), 3)
    return [
        (f"{a} boxes hold {b} nails each, and {c} more lie loose. How many nails?", a * b + c),
        (f"{a * b + c} fish are caught and {c} escape. {a} cats share the rest. How many each?", b),
        (f"A ferry sails {a} km an hour for {b} hours, then {c} km more. How far?", a * b + c),
        (f"A garden is {a} m by {b} m. Its fence costs {c} a metre. The total?", 2 * (a + b) * c),
    ][seed % 4]


def needles(setup: Setup) -> Measures:
    for length in setup.fitting_lengths():
        found = []
        for seed, depth in enumerate(DEPTHS * setup.runs):
            lines, code = setup.prose.of_length(length, seed), random.Random(seed).getrandbits(16)
            lines.insert(int(depth * len(lines)), f"The code of the safe is {code}.")
            prompt = fresh(f"{' '.join(lines)}\n\nWhat is the code of the safe?")
            found.append(says(setup.client.ask(prompt, 32).text, str(code)))
        yield passed("needles found", f"{length} tokens", found)


def says(text: str, pattern: str) -> bool:
    return bool(re.search(rf"\b({pattern})\b", text, re.IGNORECASE))
