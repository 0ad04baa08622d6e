import random
from array import array

import pytest

from lucebox.engine import Sampling
from lucebox.runtime.request import TokenConstraint
from lucebox.runtime.speculation.costs import StepCostModel
from lucebox.runtime.speculation.draft_tree import AcceptanceRates, DraftNode
from lucebox.runtime.speculation.ngram import NgramDrafter
from lucebox.runtime.speculation.speculator import may_speculate
from support import drafts, families, tiny
from support.scheduling import GREEDY, PLAIN, SEEDED, make_rows_free
from support.serving import wait_until

EVERY_FAMILY = ["llama", "smollm3", *families.FAMILIES]


def eager(on, lookup=None):
    make_rows_free(on.scheduler)
    on.scheduler.speculator.lookup.guess = lookup or (lambda *_: None)
    return on


def steered(job):
    """Masks, forces and soft closes, each depending on the tokens so far."""

    def steer():
        picks = job.listener.picks
        key = len(picks) + (picks[-1].token if picks else 0)
        choices = (
            TokenConstraint(mask=b"\xfe" * 40),
            TokenConstraint(key % 200),
            TokenConstraint(5, 100),
        )
        return choices[key % 9] if key % 9 < 3 else TokenConstraint()

    job.listener.steer = steer
    return job


def workload(on):
    prompts = tiny.PROMPT[:20], tiny.PROMPT[:250], tiny.PROMPT[30:93]
    jobs = [on.job(p, 50, sampling) for p in prompts for sampling in (GREEDY, SEEDED)]
    jobs[2:4] = map(steered, jobs[2:4])
    results = on.run(jobs[0]) + on.run(*jobs[1:])
    # Going on from the cache shows that what was committed is right.
    results += on.run(*(on.job([*job.sequence.tokens, 7], 6) for job in jobs))
    return results, jobs


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_any_tree_gives_the_same_bits(bench, tmp_path, family):
    path, dice = families.write(tmp_path, family), random.Random(0)
    wanted, known = workload(bench(path, **PLAIN))

    def guess(root, tokens, depth):
        truths = (
            j.sequence.tokens[len(tokens) :]
            for j in known
            if j.sequence.tokens[: len(tokens)] == tokens
        )
        for truth in truths:
            tip = root
            for token in truth[: dice.randint(0, min(7, depth))]:
                tip.follow(dice.randrange(256), dice.uniform(0.5, 1))
                tip = tip.follow(token, dice.uniform(0.5, 1))

    found, jobs = workload(eager(bench(path), guess))
    assert found == wanted
    assert all(10 < job.stats.accepted_tokens < job.stats.drafted_tokens for job in jobs)


def drafter(kind, family, folder):
    """The target, and the settings that give it the drafter."""
    path = families.write(folder / "target", family, mtp=kind == "mtp")
    if kind == "dflash":
        return path, {"draft": str(drafts.write(folder / "draft"))}
    return path, {"draft": str(path)} if kind == "model" else {}


@pytest.mark.parametrize(
    ("kind", "family"),
    [(kind, family) for kind in ("model", "dflash") for family in EVERY_FAMILY]
    + [("mtp", "qwen35"), ("mtp", "qwen35moe")],
)
def test_every_drafter_gives_the_same_bits_cold_warm_and_from_disk(bench, tmp_path, kind, family):
    path, settings = drafter(kind, family, tmp_path)
    wanted, _ = workload(bench(path, **PLAIN))
    for is_restored in (False, True):
        on = eager(bench(path, **settings, kv_cache_dir=tmp_path / "kv"))
        on.scheduler.speculator.odds.of = lambda *_: 0.7
        on.scheduler.speculator.odds.learn = lambda *_: None
        found, jobs = workload(on)
        on.scheduler.close()
        assert on.model.draft_model.kind == kind and found == wanted
        assert sum(job.stats.drafted_tokens for job in jobs) > 50
        assert (jobs[2].stats.cached_tokens >= 192) == is_restored
        if kind == "model":  # a model that drafts for itself is right, if its memory is
            assert jobs[0].stats.accepted_tokens >= 0.9 * 50 * 6 / 7


@pytest.fixture
def fitted(bench, tmp_path):
    def start(kind, **options):
        tensors = families.weights("qwen35") | drafts.fitted("mtp")
        path = families.write(tmp_path / "target", "qwen35", tensors=tensors)
        if kind == "dflash":
            options["draft"] = str(drafts.write(tmp_path / "draft", tensors=drafts.fitted(kind)))
        on = eager(bench(path, **options))
        on.paths, learn = [], on.scheduler.speculator.learn

        def record(root, tokens):
            ranks, guess = [], root
            for token in tokens[:-1]:
                ranks.append(list(guess.children).index(token))
                guess = guess.children[token]
            on.paths.append(ranks)
            learn(root, tokens)

        on.scheduler.speculator.learn = record
        return on

    return start


def fitted_reply(on):
    return on.ask(drafts.FITTED_PROMPT, drafts.FITTED_TOKENS, GREEDY).listener.picks


def test_a_fitted_dflash_is_accepted_deep_and_on_branches(fitted, bench, tmp_path):
    tree, chain = fitted("dflash"), fitted("dflash", ddtree=False)
    wanted = fitted_reply(bench(tmp_path / "target", **PLAIN))
    assert fitted_reply(tree) == fitted_reply(chain) == wanted
    assert max(map(len, tree.paths)) == 7 and any(map(any, tree.paths))
    assert not any(map(any, chain.paths)) and len(tree.paths) < len(chain.paths) < 45


@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_the_cache_carries_the_drafters_memory(fitted, kind):
    on = fitted(kind, draft_residency="request-scoped")
    talk = on.ask(drafts.FITTED_PROMPT, 60, GREEDY).sequence.tokens
    assert max(map(len, on.paths)) >= 3
    if kind == "dflash":
        wait_until(lambda: not on.model.draft_weights.is_loaded)
    work = on.ask(talk, 50, GREEDY).stats
    assert work.cached_tokens == 79 and work.accepted_tokens > 25


def test_the_budget_and_the_context_bound_a_draft(fitted):
    on = fitted("dflash", ddtree_budget=3, max_ctx=100)
    job = on.ask(drafts.FITTED_PROMPT, 80, GREEDY)
    assert max(map(len, on.paths)) == 3 and job.stats.drafted_tokens <= 3 * len(on.paths)


def test_a_window_is_lossy_and_stays_out_of_the_cache(bench, tiny_model):
    wanted = bench(**PLAIN).ask(tiny.PROMPT, 20, GREEDY).listener.picks
    wide, narrow = (eager(bench(draft=str(tiny_model), fa_window=size)) for size in (1000, 8))
    assert wide.ask(tiny.PROMPT, 20, GREEDY).listener.picks == wanted
    job = narrow.ask(tiny.PROMPT, 20, GREEDY)
    assert job.listener.picks[0] == wanted[0] and job.listener.picks != wanted
    assert narrow.ask(job.sequence.tokens).stats.cached_tokens == len(tiny.PROMPT)


def test_pages_that_a_preempted_job_has_not_computed_again_are_not_cached(bench):
    on = bench(chunk=16)
    job, step = on.job(tiny.PROMPT, 5), on.model.program.step
    job.exact = 200  # as it is left by an earlier turn under a window
    on.model.program.step = lambda *a: setattr(job, "cancelled", True) or step(*a)
    on.scheduler.submit([job])
    wait_until(lambda: job.cancelled and not job.sequence.pages)
    assert on.ask(tiny.PROMPT).stats.cached_tokens == 16


@pytest.mark.parametrize(
    ("override", "window", "allowed"),
    [(0, 0, True), (4096, 0, True), (4097, 0, False), (2001, 1000, False)],
)
def test_the_gate(override, window, allowed):
    assert may_speculate(override, window) == allowed


def test_a_useless_drafter_falls_out_of_use(bench, tmp_path):
    other = families.write(tmp_path, "llama3")
    on = bench(draft=str(other))
    job = on.ask(
        tiny.PROMPT[:9],
        1000,
        Sampling(5.0, top_k=200, seed=3, logit_bias=dict.fromkeys(range(99), 9.0)),
    )
    assert job.stats.drafted_tokens < 100


def test_costs_are_learned_whatever_the_load():
    costs, dice = StepCostModel(), random.Random(0)
    for step in range(600):
        rows = dice.choice([1, 1, 4, 12])
        costs.learn(
            rows,
            (1 + step / 300)
            * (0.7 + 0.3 * rows)
            * dice.uniform(0.9, 1.1)
            * (9 if step == 500 else 1),
        )
    assert [costs.of(rows) for rows in (1, 4, 8, 20)] == pytest.approx([1, 1.9, 3.1, 6.7], rel=0.12)


def looked_up(lookup, tokens):
    lookup.guess(root := DraftNode(tokens[-1]), array("i", tokens), 4)
    return [(guess.depth, guess.token) for guess in root.descendants()]


def test_lookup_follows_the_longest_match_and_earlier_replies():
    lookup = NgramDrafter(AcceptanceRates())
    assert looked_up(lookup, [1, 2, 3]) == []
    assert looked_up(lookup, [7, 1, 2, 3, 4, 5, 2, 9, 7, 1, 2])[:2] == [(1, 3), (2, 4)]
    assert {token for depth, token in looked_up(lookup, [1, 2, 1, 3, 1]) if depth == 1} == {2, 3}
    lookup.remember(array("i", [5, 6, 7, 8]))
    assert looked_up(lookup, [5, 6, 7]) == [(1, 8)]
