"""Measures speed by prompt length and by concurrency, and checks batch invariance."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from lucebox.bench.client import Client, TimedReply
from lucebox.bench.measure import Measurement
from lucebox.bench.suites.base import Measurements, SuiteConfig, pass_rate

REPLY_TOKENS = 64
TOPICS = ("tides", "bread", "bridges", "comets", "glass", "owls", "clocks", "salt", "maps", "rain")


def by_prompt_length(config: SuiteConfig) -> Measurements:
    for length in config.fitting_lengths():
        prompts = [config.prose.story_prompt(length, run) for run in range(config.runs)]
        replies = [_generate(config.client, prompt) for prompt in prompts]
        case = f"{length} tokens"
        ttfts = [reply.ttft for reply in replies]
        rates = [reply.decode_rate for reply in replies]
        yield Measurement(metric="time to first token", case=case, unit="s", samples=ttfts)
        yield Measurement(metric="decode rate", case=case, unit="tokens/s", samples=rates)


def concurrency(config: SuiteConfig) -> Measurements:
    for count in config.clients:
        rates = []
        for run in range(config.runs):
            prompts = [config.prose.story_prompt(0, run * count + i) for i in range(count)]
            started_at = time.perf_counter()
            replies = _generate_concurrently(config.client, prompts)
            seconds = time.perf_counter() - started_at
            rates.append(sum(reply.completion_tokens for reply in replies) / seconds)
        case = f"{count} at once"
        yield Measurement(metric="total rate", case=case, unit="tokens/s", samples=rates)


def agreement(config: SuiteConfig) -> Measurements:
    """Checks that requests of different lengths get the same replies in a batch as alone."""
    prompts = [f"Explain {topic} to a child. " * repeats for repeats, topic in enumerate(TOPICS, 1)]
    texts_alone = [_generate(config.client, prompt).text for prompt in prompts]
    same = []
    for _ in range(config.runs):
        replies = _generate_concurrently(config.client, prompts)
        same += [reply.text == text for reply, text in zip(replies, texts_alone, strict=True)]
    yield pass_rate("same reply as alone", f"{len(prompts)} at once", same)


def _generate(client: Client, prompt: str) -> TimedReply:
    return client.ask(prompt, REPLY_TOKENS, ignore_eos=True)


def _generate_concurrently(client: Client, prompts: list[str]) -> list[TimedReply]:
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(partial(_generate, client), prompts))
