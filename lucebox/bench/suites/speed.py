"""Speed by prompt length and by number of clients, and whether company changes a reply."""

import time
from concurrent.futures import ThreadPoolExecutor

from lucebox.bench.client import Answer, Client
from lucebox.bench.measure import Measure
from lucebox.bench.suites.base import Measures, Setup, passed

TOKENS = 64
TOPICS = ("tides", "bread", "bridges", "comets", "glass", "owls", "clocks", "salt", "maps", "rain")


def frontiers(setup: Setup) -> Measures:
    for length in setup.fitting_lengths():
        prompts = (setup.prose.story_prompt(length, run) for run in range(setup.runs))
        answers = [setup.client.ask(prompt, TOKENS, ignore_eos=True) for prompt in prompts]
        case = f"{length} tokens"
        waits, rates = [a.first_seconds for a in answers], [a.decode_rate for a in answers]
        yield Measure(metric="time to first token", case=case, unit="s", samples=waits)
        yield Measure(metric="decode rate", case=case, unit="tokens/s", samples=rates)


def concurrency(setup: Setup) -> Measures:
    for count in setup.clients:
        rates = []
        for run in range(setup.runs):
            prompts = [setup.prose.story_prompt(0, run * count + i) for i in range(count)]
            began = time.perf_counter()
            tokens = sum(answer.tokens for answer in _together(setup.client, prompts))
            rates.append(tokens / (time.perf_counter() - began))
        yield Measure(metric="total rate", case=f"{count} at once", unit="tokens/s", samples=rates)


def agreement(setup: Setup) -> Measures:
    prompts = [f"Explain {topic} to a child. " * (1 + i) for i, topic in enumerate(TOPICS)]
    alone = [setup.client.ask(prompt, TOKENS, ignore_eos=True).text for prompt in prompts]
    same = [
        answer.text == text
        for _ in range(setup.runs)
        for answer, text in zip(_together(setup.client, prompts), alone, strict=True)
    ]
    yield passed("same reply as alone", f"{len(prompts)} at once", same)


def _together(client: Client, prompts: list[str]) -> list[Answer]:
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda p: client.ask(p, TOKENS, ignore_eos=True), prompts))
