"""Random traffic on a starved scheduler: every request ends once, with the bits of a plain run.

STRESS_SEEDS=first:last chooses the seeds. A seed fixes the traffic, but not the threads' timing.
"""

import os
import random
import time
from dataclasses import dataclass

import pytest

from lucebox.engine import PAGE_TOKENS
from lucebox.engine.drafts import ROOT
from lucebox.errors import EngineError, RequestError
from lucebox.runtime.cache import disk_cache
from lucebox.runtime.request import RequestGroup, TokenConstraint
from support import drafts, families
from support.scheduling import GREEDY, PLAIN, SEEDED, TURN, Rig, eager

FAMILIES = ["llama", "qwen35", "gemma4"]
DRAFTERS = {
    "llama": ["dflash"],
    "qwen35": ["dflash", "dflash2", "mtp"],
    "gemma4": ["dflash", "dflash2", "assistant"],
}
SEEDS = range(*map(int, os.getenv("STRESS_SEEDS", "0:9").split(":")))
FATES = ["finish"] * 7 + ["cancel", "sink stops", "sink fails", "controller fails"]
LONGEST_PROMPT = 4 * PAGE_TOKENS
LEAST_PAGES = 5  # the longest prompt and its reply
TIMEOUT = 120  # seconds


@dataclass
class Case:
    prompt: list[int]
    count: int
    sampling: object
    score_prompt: bool
    is_constrained: bool
    is_eager: bool  # its sink gets each token at once
    fate: str
    fate_at: int  # in tokens, or in steps for a cancellation


class Injected(EngineError):
    pass


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stress")
    paths = {name: families.write(folder / name, name, mtp=name == "qwen35") for name in FAMILIES}
    kinds = {kind for of_family in DRAFTERS.values() for kind in of_family}
    return paths | {kind: drafts.write(folder / kind, kind=kind) for kind in kinds}


def random_options(rng, family, checkpoints, folder):
    options = {
        "threads": 1,
        "chunk": rng.choice([16, 37, 64, 256]),
        "limits": {"pages": rng.choice([LEAST_PAGES, 6, 8, 14, 40])},
    }
    if family != "llama":
        options["limits"]["slots"] = rng.choice([1, 2, 3, 8])
    if rng.random() < 0.7:
        options["kv_cache_dir"] = str(folder)
    match rng.choice(["off", "default", "model", "drafter"]):
        case "off":
            options["speculation"] = "off"
            options["limits"]["outputs"] = rng.choice([2, 5, 16])
        case "model":
            options["draft"] = str(checkpoints[family])
            options["draft_residency"] = rng.choice(["persistent", "request-scoped"])
        case "drafter":
            options["draft"] = str(checkpoints[rng.choice(DRAFTERS[family])])
    return options


def random_case(rng, history):
    """Most prompts begin like an earlier prompt or conversation."""
    earlier = rng.choice(history)
    cut = rng.choice([len(earlier), rng.randint(0, len(earlier)), PAGE_TOKENS, 2 * PAGE_TOKENS + 1])
    added = rng.choices([TURN, *range(1, 40)], k=rng.choice([0, 0, 1, 9, 70, 150]))
    prompt = (earlier[:cut] + added)[:LONGEST_PROMPT] or [1]
    history.append(prompt)
    return Case(
        prompt,
        count=rng.choice([1, 3, 12, 40]),
        sampling=rng.choice([GREEDY, SEEDED]),
        score_prompt=rng.random() < 0.1,
        is_constrained=rng.random() < 0.3,
        is_eager=rng.random() < 0.3,
        fate=rng.choice(FATES),
        fate_at=rng.randint(0, 12),
    )


def plain_request(on, case):
    request = on.request(case.prompt, case.count, case.sampling, score_prompt=case.score_prompt)
    if case.is_constrained:
        choices = [TokenConstraint(mask=b"\xfe" * 40), TokenConstraint(7), TokenConstraint(5, 100)]
        choices += [TokenConstraint()] * 4
        controller = request.controller
        tokens = request.sequence.tokens
        controller.constraint = lambda: choices[(controller.generated + tokens[-1]) % 7]
        controller.overrule = lambda sampled: None if sampled.token % 5 else TokenConstraint(11)
    return request


def fated_request(on, case):
    """The sink gets a list, `endings`, of every way in which it was told of the end."""
    request = plain_request(on, case)
    request.controller.sink_may_stop = case.is_eager
    sink = request.sink
    sink.endings = []
    write = sink.write
    accept = request.controller.accept

    def fated_write(output):
        if sink.endings:
            sink.endings.append("written to after its end")
        write(output)
        is_due = len(sink.tokens) > case.fate_at
        if is_due and case.fate == "sink fails":
            raise Injected("the sink failed")
        if output.is_last or (is_due and case.fate == "sink stops"):
            sink.endings.append("last" if output.is_last else "stopped")
        return not sink.endings

    def fated_accept(sampled):
        if case.fate == "controller fails" and request.controller.generated == case.fate_at:
            raise Injected("the controller failed")
        return accept(sampled)

    sink.write = fated_write
    sink.fail = sink.endings.append
    request.controller.accept = fated_accept
    return request


def draft_from(truths, rng):
    """Returns an n-gram drafter's stand-in, whose trees hold the truth among wrong tokens."""

    def draft(tree, tokens, depth):
        known = tokens.tolist()
        for truth in [truth for truth in truths if truth[: len(known)] == known][:2]:
            tip = ROOT
            for token in truth[len(known) :][: rng.randint(0, min(6, depth))]:
                tree.add(tip, rng.randrange(256), rng.uniform(0.5, 1))
                tip = tree.add(tip, token, rng.uniform(0.5, 1))

    return draft


def wait_for_idle(on):
    deadline = time.monotonic() + TIMEOUT
    while (stats := on.engine.stats).running or stats.waiting:
        assert on.engine.is_alive, on.engine.stopped.exception()
        assert time.monotonic() < deadline, f"it hangs with {stats}"
        time.sleep(0.002)


def serve(on, cases, rng, closes_early):
    requests = [fated_request(on, case) for case in cases]
    steps = 0

    def cancel_some(_batch):
        nonlocal steps
        steps += 1
        for case, request in zip(cases, requests, strict=True):
            if case.fate == "cancel" and steps > 2 * case.fate_at:
                request.cancel()

    on.before_step = cancel_some
    groups = [RequestGroup(), RequestGroup()]
    for request in requests:
        request.group = rng.choice([request.group, *groups])
        on.engine.submit([request])
        time.sleep(rng.choice([0, 0, 0, 0.003]))
    if not closes_early:
        wait_for_idle(on)
    return requests


def check(case, request, wanted, may_be_aborted):
    scores, tokens = wanted
    sink = request.sink
    assert sink.tokens == tokens[: len(sink.tokens)]
    assert not sink.tokens or sink.scores == scores
    assert len(sink.endings) == 1 or (case.fate == "cancel" and not sink.endings)
    for ending in sink.endings:
        if ending == "last":
            assert sink.tokens == tokens
        elif isinstance(ending, RequestError):
            assert may_be_aborted
        elif ending != "stopped":
            assert isinstance(ending, Injected)
            assert case.fate.endswith("fails")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_traffic(checkpoints, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    options = random_options(rng, family, checkpoints, tmp_path / "kv")
    piece_bytes = rng.choice([1, 1 << 25])
    monkeypatch.setattr(disk_cache, "LEAST_LOAD_BYTES", piece_bytes)
    monkeypatch.setattr(disk_cache, "MOST_LOAD_BYTES", piece_bytes)
    history = [rng.choices(range(1, 40), k=200)]
    plain = Rig(checkpoints[family], threads=1, **PLAIN)

    for _restart in range(2):
        on = Rig(checkpoints[family], **options)
        truths = []
        if on.scheduler.speculator:
            eager(on, draft_from(truths, random.Random(seed)))
        served = []
        for wave in range(2):
            cases = [random_case(rng, history) for _ in range(rng.randint(4, 12))]
            references = [plain_request(plain, case) for case in cases]
            wanted = [plain.run(reference)[0] for reference in references]
            truths += [reference.sequence.tokens.tolist() for reference in references]
            history += truths[-len(cases) :]
            closes_early = wave == 1 and rng.random() < 0.3
            requests = serve(on, cases, rng, closes_early)
            served += zip(cases, requests, wanted, [closes_early] * len(cases), strict=True)
        on.close()
        assert on.engine.stopped.exception() is None
        assert not any(node.ref_count for node in on.kv_cache.tree.nodes)
        for each in served:
            check(*each)

        for file in sorted((tmp_path / "kv").glob("*.*")):
            if rng.random() < 0.03:
                file.write_bytes(b"damaged")
    plain.close()
