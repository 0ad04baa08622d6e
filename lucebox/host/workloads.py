"""The workloads on which `profile` times settings. Reports store their function names."""

import time
from collections.abc import Callable
from dataclasses import replace

from lucebox.bench.client import Client
from lucebox.bench.connection import ServerError
from lucebox.bench.measure import Measurement
from lucebox.bench.suites import SuiteConfig
from lucebox.host.conversations import TASKS, conversation

MIN_SAMPLES = 2  # A confidence interval needs two.
MAX_SAMPLES = 5
TRIAL_SECONDS = 240
ABANDON_RATIO = 0.7  # A trial below this share of the baseline's rate takes no more samples.

REPLY_TOKENS = 256
MIN_REPLY_TOKENS = 50
PREFILL_TOKENS = 1100  # This exceeds the largest chunk that is tried on one device.
LONG_PROMPT_TOKENS = 4096  # The long-context gate covers this, so it tests whatever wins here.
COPIED_TOKENS = 160
CONVERSATIONS = 4
TURN_REPLY_TOKENS = 128

# A workload takes the index of a sample, and returns its tokens a second.
Workload = Callable[[SuiteConfig, int], float]


def decode(config: SuiteConfig, index: int) -> float:
    reply = config.client.ask(config.prose.story_prompt(0, index), REPLY_TOKENS, ignore_eos=True)
    if reply.completion_tokens < MIN_REPLY_TOKENS:
        raise ServerError(f"a reply had only {reply.completion_tokens} tokens")
    return reply.decode_rate


def prefill(config: SuiteConfig, index: int) -> float:
    prompt = config.prose.story_prompt(config.fitting_lengths()[0], index)
    reply = config.client.ask(prompt, max_tokens=1)
    return reply.prompt_tokens / reply.ttft


def long_prefill(config: SuiteConfig, index: int) -> float:
    return prefill(replace(config, lengths=(LONG_PROMPT_TOKENS,)), index)


def deep_decode(config: SuiteConfig, index: int) -> float:
    """Decodes after a long prompt, where reading the KV cache takes much of the time."""
    filler = _filler(replace(config, lengths=(LONG_PROMPT_TOKENS,)), seed=0)
    prompt = f"{filler}\n\nWrite story {index}."
    return config.client.ask(prompt, max_tokens=64, ignore_eos=True).decode_rate


def rewrite(config: SuiteConfig, index: int) -> float:
    """Copies a text, as an agent does when it edits a file. Speculation gains most there."""
    text = " ".join(config.prose.of_length(COPIED_TOKENS, index))
    prompt = f"Copy this text exactly:\n\n{text}"
    return config.client.ask(prompt, max_tokens=96, ignore_eos=True).decode_rate


def revisit(config: SuiteConfig, index: int) -> float:
    """Returns the prompt rate of conversations that take turns, which the prefix cache decides."""
    prompts = [f"{_filler(config, seed)} Turn {index}." for seed in range(CONVERSATIONS)]
    if index == 0:
        for prompt in prompts:
            config.client.ask(prompt, max_tokens=1)  # This warms the prefix cache.
    replies = [config.client.ask(prompt, max_tokens=1) for prompt in prompts]
    return sum(reply.prompt_tokens for reply in replies) / sum(reply.ttft for reply in replies)


def agent_turns(config: SuiteConfig, index: int) -> float:
    """Lets unlike conversations each take a turn, and returns the replies' rate over all the time.

    Offloaded experts share a GPU's memory with the prefill's buffers, the prefix cache and the
    drafter. What one gains another loses, so all of them are timed together.
    """
    # All of a conversation must fit in the context, even if each character is a token.
    max_read = (config.client.context or 0) // (2 * MAX_SAMPLES)
    replies = [
        config.client.chat(
            conversation(number, index + 1, max_read), TURN_REPLY_TOKENS, ignore_eos=True
        )
        for number in range(len(TASKS))
    ]
    tokens = sum(reply.completion_tokens for reply in replies)
    return tokens / sum(reply.latency for reply in replies)


def _filler(config: SuiteConfig, seed: int) -> str:
    return " ".join(config.prose.of_length(config.fitting_lengths()[0], seed))


def time_workload(
    workload: Workload, client: Client, baseline: Measurement | None = None
) -> Measurement:
    config = SuiteConfig(client, lengths=(PREFILL_TOKENS,))
    deadline = time.monotonic() + TRIAL_SECONDS
    rates = []
    for index in range(MAX_SAMPLES):
        if index >= MIN_SAMPLES and time.monotonic() >= deadline:
            break
        rates.append(workload(config, index))
        if baseline and max(rates) < ABANDON_RATIO * baseline.mean:
            break
    return Measurement(metric=workload.__name__, case="", unit="tokens/s", samples=rates)
