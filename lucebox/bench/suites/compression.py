"""Prefill compression: the same prompts with it and without, on one server that has it on."""

import json
import random
from collections import defaultdict
from collections.abc import Callable
from functools import wraps

from lucebox.bench.client import Json, ServerError
from lucebox.bench.dossier import dossier
from lucebox.bench.measure import Measure
from lucebox.bench.prose import fresh
from lucebox.bench.suites.agent import CHAT_TOOLS, SYSTEM, errand
from lucebox.bench.suites.base import Measures, Setup, passed
from lucebox.bench.suites.questions import says
from lucebox.console import warn

SHORTEST = 1500  # tokens; a much shorter question is never cut
OVERSIZE = 4  # times the context
REPLY_TOKENS = 48
FILES = 6  # that an agent has read

Ratios = dict[str, float]  # to ask for, by the name of the outcome


def _compared(suite: Callable[[Setup, Ratios], Measures]) -> Callable[[Setup], Measures]:
    @wraps(suite)
    def run(setup: Setup) -> Measures:
        if ratio := (setup.client.props or {}).get("pflash", {}).get("keep_ratio"):
            yield from suite(setup, {"uncompressed": 1, "compressed": ratio})
        else:
            name = suite.__name__.replace("_", "-")
            warn(f"{name} is left out: the server has no --prefill-compression")

    return run


def _lengths(setup: Setup) -> list[int]:
    if lengths := [length for length in setup.fitting_lengths() if length >= SHORTEST]:
        return lengths
    raise ServerError(f"compression needs one of --lengths, and a context, above {SHORTEST}")


@_compared
def compressed_speed(setup: Setup, ratios: Ratios) -> Measures:
    for length in _lengths(setup):
        case, waits, cuts = f"{length} tokens", defaultdict[str, list[float]](list), []
        for run in range(setup.runs):
            text, questions = dossier(setup.prose.of_length(length, run), run)
            for name, ratio in ratios.items():
                prompt = fresh(f"{text}\n\n{questions[run % len(questions)].text}")
                answer = setup.client.ask(prompt, 1, prefill_keep_ratio=ratio)
                waits[name].append(answer.first_seconds)
            cuts.append(answer.prompt_tokens / (answer.kept_tokens or answer.prompt_tokens))
        for name, samples in waits.items():
            yield Measure(metric=f"first token, {name}", case=case, unit="s", samples=samples)
        gains = [slow / fast for slow, fast in zip(*waits.values(), strict=True)]
        yield Measure(metric="first token, sooner by", case=case, unit="times", samples=gains)
        yield Measure(metric="prompt, shorter by", case=case, unit="times", samples=cuts)


@_compared
def compressed_answers(setup: Setup, ratios: Ratios) -> Measures:
    for length in _lengths(setup):
        right = defaultdict[tuple[str, str], list[bool]](list)
        for run in range(setup.runs):
            text, questions = dossier(setup.prose.of_length(length, run), run)
            for name, ratio in ratios.items():
                for kind, question, wanted in questions:
                    prompt = f"{text}\n\n{question}"
                    answer = setup.client.ask(prompt, REPLY_TOKENS, prefill_keep_ratio=ratio)
                    right[kind, name].append(says(answer.text, wanted))
        for (kind, name), outcomes in right.items():
            yield passed(kind, f"{length} tokens, {name}", outcomes)


@_compared
def compressed_agent(setup: Setup, ratios: Ratios) -> Measures:
    for length in _lengths(setup):
        right = defaultdict[tuple[str, str], list[bool]](list)
        for run in range(setup.runs):
            history, errands = _transcript(setup.prose.of_length(length * 7 // 8, run), run)
            for name, ratio in ratios.items():
                for request, tool, arguments in errands:
                    messages = [*history, {"role": "user", "content": request}]
                    fields = {"tools": CHAT_TOOLS, "prefill_keep_ratio": ratio}
                    answer = setup.client.chat(messages, 2 * REPLY_TOKENS, **fields)
                    right["calls that parse", name].append(bool(answer.calls))
                    right["right calls", name].append(answer.is_call(tool, arguments))
        for (metric, name), outcomes in right.items():
            yield passed(metric, f"{length} tokens, {name}", outcomes)


@_compared
def oversize(setup: Setup, ratios: Ratios) -> Measures:
    """Only compression lets these in."""
    length, right = OVERSIZE * (setup.client.context or 0), []
    for run in range(setup.runs):
        text, questions = dossier(setup.prose.of_length(length, run), run)
        needles = [question for question in questions if question.kind == "needles"]
        _, question, wanted = needles[(5 + 4 * run) % len(needles)]
        ratio = min(ratios["compressed"], 0.5 / OVERSIZE)
        answer = setup.client.ask(f"{text}\n\n{question}", REPLY_TOKENS, prefill_keep_ratio=ratio)
        right.append(says(answer.text, wanted))
    yield passed("needles", f"{length} tokens, in a context of {setup.client.context}", right)


def _transcript(filler: list[str], seed: int) -> tuple[list[Json], list[tuple[str, str, Json]]]:
    """An agent's history, and requests to follow it. Half of them need what it has read."""
    dice = random.Random(seed)
    path, city, minutes = f"src/ledger{dice.randrange(100)}.py", "Quito", dice.randrange(20, 60)
    needing: dict[str, tuple[str, str, Json]] = {
        f"The billing code is in the file {path}.": (
            "Read the file that has the billing code.",
            "read_file",
            {"path": path},
        ),
        f"The next meeting is in {city}.": (
            "Get the weather in the city of the next meeting.",
            "get_weather",
            {"city": city},
        ),
        f"The backup takes {minutes} minutes.": (
            "Set a timer for as many minutes as the backup takes.",
            "set_timer",
            {"minutes": minutes},
        ),
    }
    files = [filler[index::FILES] for index in range(FILES)]
    for fact, lines in zip(needing, dice.sample(files, len(needing)), strict=True):
        lines.insert(dice.randint(0, len(lines)), fact)
    history: list[Json] = [{"role": "system", "content": SYSTEM}]
    for index, lines in enumerate(files):
        name, call = f"notes/day{index}.txt", f"call{index}"
        function = {"name": "read_file", "arguments": json.dumps({"path": name})}
        history += [
            {"role": "user", "content": f"Read the file {name}"},
            {"role": "assistant", "tool_calls": [{"id": call, "function": function}]},
            {"role": "tool", "tool_call_id": call, "content": " ".join(lines)},
        ]
    return history, [*needing.values(), *(errand(3 * seed + index) for index in range(3))]
