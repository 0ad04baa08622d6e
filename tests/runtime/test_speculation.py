import random
import shutil

import pytest

from lucebox.engine import Sampling
from lucebox.engine.drafts import ROOT
from lucebox.errors import EngineError, OutOfMemoryError
from lucebox.runtime.request import TokenConstraint
from lucebox.runtime.speculation.costs import StepCostModel
from lucebox.runtime.speculation.speculator import MAX_REST_STEPS
from support import drafts, families, tiny
from support.scheduling import (
    GREEDY,
    PLAIN,
    SEEDED,
    eager,
    fix_acceptance,
    make_rows_free,
    replace_lookup,
)
from support.serving import wait_until

EVERY_FAMILY = ["llama", "smollm3", *families.FAMILIES]


def constrained(request):
    """Gives the request masks, forced tokens and soft closes that depend on its tokens so far."""

    def constraint():
        key = request.controller.generated + request.sequence.tokens[-1]
        choices = (
            TokenConstraint(mask=b"\xfe" * 40),
            TokenConstraint(key % 200),
            TokenConstraint(5, 100),
        )
        return choices[key % 9] if key % 9 < 3 else TokenConstraint()

    request.controller.constraint = constraint
    return request


def workload(on):
    prompts = tiny.PROMPT[:20], tiny.PROMPT[:250], tiny.PROMPT[30:93]
    requests = [on.request(p, 50, sampling) for p in prompts for sampling in (GREEDY, SEEDED)]
    requests[2:4] = map(constrained, requests[2:4])
    results = on.run(requests[0]) + on.run(*requests[1:])
    # Going on from the cache shows that what was committed is right.
    results += on.run(*(on.request([*request.sequence.tokens, 7], 6) for request in requests))
    return results, requests


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_any_tree_gives_the_same_bits(rig, tmp_path, family):
    path = families.write(tmp_path, family)
    rng = random.Random(0)
    wanted, known = workload(rig(path, **PLAIN))

    def draft(tree, tokens, depth):
        truths = (
            request.sequence.tokens[len(tokens) :]
            for request in known
            if request.sequence.tokens[: len(tokens)] == tokens
        )
        for truth in truths:
            tip = ROOT
            for token in truth[: rng.randint(0, min(7, depth))]:
                tree.add(tip, rng.randrange(256), rng.uniform(0.5, 1))
                tip = tree.add(tip, token, rng.uniform(0.5, 1))

    found, requests = workload(eager(rig(path), draft))
    assert found == wanted
    assert all(
        10 < request.stats.accepted_tokens < request.stats.drafted_tokens for request in requests
    )


@pytest.mark.parametrize(
    ("kind", "family"),
    [(kind, family) for kind in ("model", "dflash") for family in EVERY_FAMILY]
    + [("own head", "qwen35"), ("own head", "qwen35moe"), ("mtp file", "qwen35moe")]
    + [("dflash2", "qwen35"), ("dflash2", "gemma4"), ("assistant", "gemma4moe")],
)
def test_every_drafter_gives_the_same_bits_cold_warm_and_from_disk(rig, tmp_path, kind, family):
    path, settings = drafts.write_pair(tmp_path, kind, family)
    wanted, _ = workload(rig(path, **PLAIN))
    for is_restored in (False, True):
        on = eager(rig(path, **settings, kv_cache_dir=tmp_path / "kv"))
        fix_acceptance(on.instance, 0.7)
        found, requests = workload(on)
        on.close()
        assert on.model.draft_model and found == wanted
        assert sum(request.stats.drafted_tokens for request in requests) > 50
        assert (requests[2].stats.cached_tokens >= 192) == is_restored
        if kind == "model":  # a model that drafts for itself is right, if its KV cache is
            assert requests[0].stats.accepted_tokens >= 0.9 * 50 * 6 / 7


def test_a_window_is_lossy_and_stays_out_of_the_cache(rig, tiny_model):
    wanted = rig(**PLAIN).ask(tiny.PROMPT, 20, GREEDY).sink.tokens
    wide, narrow = (eager(rig(draft=str(tiny_model), fa_window=size)) for size in (1000, 8))
    assert wide.ask(tiny.PROMPT, 20, GREEDY).sink.tokens == wanted
    request = narrow.ask(tiny.PROMPT, 20, GREEDY)
    assert request.sink.tokens[0] == wanted[0] and request.sink.tokens != wanted
    assert narrow.ask(request.sequence.tokens).stats.cached_tokens == len(tiny.PROMPT)


def test_pages_that_a_preempted_request_has_not_computed_again_are_not_cached(rig):
    on = rig(chunk=16)
    request = on.request(tiny.PROMPT, 5)
    request.cacheable_len = 200  # as it is left by an earlier turn under a window
    on.before_step = lambda _: request.cancel()
    on.engine.submit([request])
    wait_until(lambda: request.is_over and not request.sequence.pages)
    assert on.ask(tiny.PROMPT).stats.cached_tokens == 16


@pytest.mark.parametrize(
    ("window", "length", "speculates"), [(0, 4000, True), (300, 300, True), (100, 300, False)]
)
def test_only_a_window_that_a_whole_prompt_would_widen_too_far_stops_speculation(
    rig, tiny_model, window, length, speculates
):
    on = eager(rig(draft=str(tiny_model), fa_window=window, chunk=512))
    request = on.ask((tiny.PROMPT * 20)[:length], 9, GREEDY, attends_whole_prompt=True)
    assert bool(request.stats.drafted_tokens) == speculates


@pytest.mark.parametrize("kind", ["model", "dflash", "mtp"])
def test_a_drafter_whose_file_is_gone_is_dropped_and_fails_no_request(rig, tmp_path, kind, caplog):
    path = families.write(tmp_path / "target", "qwen35")
    draft = tmp_path / "draft"
    families.write(draft, "qwen35") if kind == "model" else drafts.write(draft, kind=kind)
    wanted = rig(path, **PLAIN).ask(tiny.PROMPT, 20).sink.tokens
    on = eager(rig(path, draft=str(draft), draft_residency="request-scoped"))
    wait_until(lambda: not on.model.draft_weights.is_loaded)
    shutil.rmtree(draft)
    for _ in range(2):
        assert on.ask(tiny.PROMPT, 20).sink.tokens == wanted
    assert caplog.text.count("the draft model is left out") == 1


def test_a_reply_that_the_history_has_no_memory_for_stops_nothing(rig, caplog):
    on = rig()

    def refuse(reply):
        raise OutOfMemoryError("no room")

    on.scheduler.speculator.drafting.add_reply = refuse
    assert on.ask(tiny.PROMPT).sink.tokens == on.ask(tiny.PROMPT).sink.tokens
    assert "left out of the history" in caplog.text


@pytest.mark.parametrize("fails", [False, True])
def test_a_request_that_is_over_keeps_no_index_of_its_tokens(rig, fails):
    on = rig()
    request = on.request(tiny.PROMPT, 5)
    trees = []

    def watch(batch):
        trees.append(request.draft_tree)
        if fails and request.draft_tree:
            request.fail(EngineError("it failed"))

    on.before_step = watch
    on.run(request)
    assert any(trees) and request.draft_tree is None


def test_lookup_rests_after_it_has_found_nothing_in_too_long_a_time(rig):
    on = rig()
    make_rows_free(on)
    on.scheduler.speculator.costs.unit_seconds = 1e-9
    lengths = []
    replace_lookup(on, lambda tree, tokens, room: lengths.append(len(tokens)))
    on.ask([1], 30)
    assert [lengths[-1] - lengths[-2], lengths[-2] - lengths[-3]] == [1 + MAX_REST_STEPS] * 2


def test_a_useless_drafter_falls_out_of_use(rig, tmp_path):
    other = families.write(tmp_path, "llama3")
    on = rig(draft=str(other))
    costs = on.scheduler.speculator.costs
    learn = costs.learn
    costs.learn = lambda rows, _: learn(rows, 0.7 + 0.3 * rows)  # whatever this host's load
    request = on.ask(
        tiny.PROMPT[:9],
        1000,
        Sampling(5.0, top_k=200, seed=3, logit_bias=dict.fromkeys(range(99), 9.0)),
    )
    assert request.stats.drafted_tokens < 100


@pytest.mark.parametrize("row_cost", [0.05, 0.6])
def test_a_drafter_that_never_pauses_is_sized_by_what_its_rows_cost(rig, row_cost):
    """Rows are dear when each brings more experts across the bus."""
    acceptance = 0.7
    prompt = tiny.PROMPT[:9]
    text = prompt + [sampled.token for sampled in rig(**PLAIN).ask(prompt, 600).sink.tokens]
    rng = random.Random(0)

    def draft(tree, tokens, room):
        tip = ROOT
        for token in text[len(tokens) :][:room]:
            tip = tree.add(tip, token if rng.random() < acceptance else token ^ 1, acceptance)

    on = rig()
    replace_lookup(on, draft)
    costs = on.scheduler.speculator.costs
    learn = costs.learn
    depths = []

    def learn_simulated(rows, _):
        depths.append(rows - 1)
        learn(rows, 1 + row_cost * (rows - 1))

    costs.learn = learn_simulated
    on.ask(prompt, 600)

    def rate(depths):
        tokens = sum(acceptance**i for depth in depths for i in range(depth + 1))
        return tokens / sum(1 + row_cost * depth for depth in depths)

    assert rate(depths) > 0.95 * max(rate([depth]) for depth in range(20))


def test_costs_are_learned_whatever_the_load():
    costs = StepCostModel(20)
    rng = random.Random(0)
    for step in range(600):
        rows = rng.choice([1, 1, 4, 12])
        costs.learn(
            rows,
            (1 + step / 300)
            * (0.7 + 0.3 * rows)
            * rng.uniform(0.9, 1.1)
            * (9 if step == 500 else 1),
        )
    assert costs.by_rows[[1, 4, 8, 20]] == pytest.approx([1, 1.9, 3.1, 6.7], rel=0.12)


def test_lookup_finds_an_earlier_reply(rig):
    on = rig(prefix_cache_budget=0)
    make_rows_free(on)
    first, again = (on.ask(tiny.PROMPT[:9], 60) for _ in range(2))
    assert again.sink.tokens == first.sink.tokens
    assert first.stats.accepted_tokens < 20 and again.stats.accepted_tokens > 45
