"""These suites send the same prompts with and without prefill compression, to one server."""

import json
import random
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import NamedTuple

from lucebox.bench.connection import Json, ServerError
from lucebox.bench.dossier import QuestionKind, make_dossier
from lucebox.bench.measure import Measurement
from lucebox.bench.prose import with_unique_prefix
from lucebox.bench.suites.agent import CHAT_TOOLS, SYSTEM, ToolCase, tool_case
from lucebox.bench.suites.base import Measurements, SuiteConfig, pass_rate
from lucebox.bench.suites.questions import says
from lucebox.console import warn

MIN_LENGTH = 1500  # A user message of much fewer tokens is never compressed.
ANSWER_TOKENS = 48
TOOL_CALL_TOKENS = 96

FILES_READ = 6
FILES_SHARE = 7 / 8  # The rest of an agent's prompt is its tools and calls.
UNRELATED_CASES = 3

OVERSIZE_CONTEXTS = 4  # An oversize prompt is this many times as long as the context.
OVERSIZE_KEEP_RATIO = 0.5 / OVERSIZE_CONTEXTS  # At most, it is compressed to half of the context.
NEEDLE_STRIDE = 4  # Each run asks for the needle that is this many places deeper.

UNCOMPRESSED = "uncompressed"
COMPRESSED = "compressed"
KeepRatios = dict[str, float]  # The keys are the two labels above.


class _AgentTranscript(NamedTuple):
    messages: list[Json]
    cases: list[ToolCase]  # Each is sent alone after the messages.


def _needs_compression(
    suite: Callable[[SuiteConfig, KeepRatios], Measurements],
) -> Callable[[SuiteConfig], Measurements]:
    """Gives a suite the ratios to compare, or skips it if the server does not compress."""

    @wraps(suite)
    def run(config: SuiteConfig) -> Measurements:
        props = config.client.props or {}
        keep_ratio = props.get("pflash", {}).get("keep_ratio")
        if keep_ratio:
            yield from suite(config, {UNCOMPRESSED: 1, COMPRESSED: keep_ratio})
        else:
            name = suite.__name__.replace("_", "-")
            warn(f"{name} is left out: the server has no --prefill-compression")

    return run


@_needs_compression
def compressed_speed(config: SuiteConfig, ratios: KeepRatios) -> Measurements:
    """Measures the time to the first token, and how much shorter the prompt becomes."""
    for length in _lengths(config):
        ttfts: dict[str, list[float]] = {label: [] for label in ratios}
        speedups = []
        reductions = []
        for run in range(config.runs):
            dossier = make_dossier(config.prose.of_length(length, run), run)
            prompt = dossier.prompt_for(dossier.questions[run % len(dossier.questions)])
            replies = {}
            for label, ratio in ratios.items():
                reply = config.client.ask(with_unique_prefix(prompt), 1, prefill_keep_ratio=ratio)
                replies[label] = reply
                ttfts[label].append(reply.ttft)
            compressed = replies[COMPRESSED]
            kept_tokens = compressed.kept_tokens or compressed.prompt_tokens
            speedups.append(replies[UNCOMPRESSED].ttft / compressed.ttft)
            reductions.append(compressed.prompt_tokens / kept_tokens)

        case = f"{length} tokens"
        for label, samples in ttfts.items():
            yield Measurement(metric=f"first token, {label}", case=case, unit="s", samples=samples)
        yield Measurement(
            metric="first token, sooner by", case=case, unit="times", samples=speedups
        )
        yield Measurement(metric="prompt, shorter by", case=case, unit="times", samples=reductions)


@_needs_compression
def compressed_answers(config: SuiteConfig, ratios: KeepRatios) -> Measurements:
    """Measures how many questions about a long document are answered correctly."""
    for length in _lengths(config):
        outcomes: dict[tuple[str, str], list[bool]] = defaultdict(list)
        for run in range(config.runs):
            dossier = make_dossier(config.prose.of_length(length, run), run)
            for label, ratio in ratios.items():
                for question in dossier.questions:
                    prompt = dossier.prompt_for(question)
                    reply = config.client.ask(prompt, ANSWER_TOKENS, prefill_keep_ratio=ratio)
                    outcomes[question.kind.value, label].append(says(reply.text, question.answer))
        for (metric, label), samples in outcomes.items():
            yield pass_rate(metric, f"{length} tokens, {label}", samples)


@_needs_compression
def compressed_agent(config: SuiteConfig, ratios: KeepRatios) -> Measurements:
    """Measures how many tool calls parse, and are correct, after a long transcript."""
    for length in _lengths(config):
        outcomes: dict[tuple[str, str], list[bool]] = defaultdict(list)
        for run in range(config.runs):
            filler = config.prose.of_length(int(length * FILES_SHARE), run)
            transcript = _agent_transcript(filler, run)
            for label, ratio in ratios.items():
                for case in transcript.cases:
                    messages = [*transcript.messages, {"role": "user", "content": case.prompt}]
                    reply = config.client.chat(
                        messages, TOOL_CALL_TOKENS, tools=CHAT_TOOLS, prefill_keep_ratio=ratio
                    )
                    outcomes["calls that parse", label].append(bool(reply.tool_calls))
                    outcomes["right calls", label].append(reply.is_call(case.name, case.arguments))
        for (metric, label), samples in outcomes.items():
            yield pass_rate(metric, f"{length} tokens, {label}", samples)


@_needs_compression
def oversize(config: SuiteConfig, ratios: KeepRatios) -> Measurements:
    """Asks for needles in prompts that fit the context only once they are compressed."""
    context = config.client.context
    length = OVERSIZE_CONTEXTS * (context or 0)
    ratio = min(ratios[COMPRESSED], OVERSIZE_KEEP_RATIO)
    outcomes = []
    for run in range(config.runs):
        dossier = make_dossier(config.prose.of_length(length, run), run)
        needles = [each for each in dossier.questions if each.kind is QuestionKind.NEEDLE]
        middle = len(needles) // 2
        needle = needles[(middle + NEEDLE_STRIDE * run) % len(needles)]
        prompt = dossier.prompt_for(needle)
        reply = config.client.ask(prompt, ANSWER_TOKENS, prefill_keep_ratio=ratio)
        outcomes.append(says(reply.text, needle.answer))
    yield pass_rate("needles", f"{length} tokens, in a context of {context}", outcomes)


def _lengths(config: SuiteConfig) -> list[int]:
    lengths = [length for length in config.fitting_lengths() if length >= MIN_LENGTH]
    if not lengths:
        raise ServerError(f"compression needs one of --lengths, and a context, above {MIN_LENGTH}")
    return lengths


def _agent_transcript(filler: list[str], seed: int) -> _AgentTranscript:
    """Returns the history of an agent that has read files. Half of the cases need a fact in one."""
    rng = random.Random(seed)
    cases_by_fact = _cases_by_fact(rng)
    files = [filler[index::FILES_READ] for index in range(FILES_READ)]
    for fact, lines in zip(cases_by_fact, rng.sample(files, len(cases_by_fact)), strict=True):
        lines.insert(rng.randint(0, len(lines)), fact)

    messages: list[Json] = [{"role": "system", "content": SYSTEM}]
    for index, lines in enumerate(files):
        path = f"notes/day{index}.txt"
        call_id = f"call{index}"
        function = {"name": "read_file", "arguments": json.dumps({"path": path})}
        messages += [
            {"role": "user", "content": f"Read the file {path}"},
            {"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]},
            {"role": "tool", "tool_call_id": call_id, "content": " ".join(lines)},
        ]
    unrelated = [tool_case(UNRELATED_CASES * seed + index) for index in range(UNRELATED_CASES)]
    return _AgentTranscript(messages, [*cases_by_fact.values(), *unrelated])


def _cases_by_fact(rng: random.Random) -> dict[str, ToolCase]:
    path = f"src/ledger{rng.randrange(100)}.py"
    minutes = rng.randrange(20, 60)
    city = "Quito"
    return {
        f"The billing code is in the file {path}.": ToolCase(
            "Read the file that has the billing code.", "read_file", {"path": path}
        ),
        f"The next meeting is in {city}.": ToolCase(
            "Get the weather in the city of the next meeting.", "get_weather", {"city": city}
        ),
        f"The backup takes {minutes} minutes.": ToolCase(
            "Set a timer for as many minutes as the backup takes.",
            "set_timer",
            {"minutes": minutes},
        ),
    }
