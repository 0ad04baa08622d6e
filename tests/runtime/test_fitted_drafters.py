"""Drafters that were fitted to one reply, so that their drafts are really accepted."""

import pytest

from lucebox.loader.model import load_model
from lucebox.settings import load_settings
from support import drafts
from support.scheduling import GREEDY, PLAIN, eager, fix_acceptance
from support.serving import in_thread, wait_until

KINDS = ["dflash", "dflash2", "mtp", "assistant"]


def write_fitted(folder, kind):
    """Returns a target, and a fitted drafter in a checkpoint of its own."""
    target = drafts.write_target(folder / "target", kind)
    return target, str(drafts.write(folder / "draft", tensors=drafts.fitted(kind), kind=kind))


def accepted_ranks(batch, entry):
    """A tree's rows are in the order of their chances."""
    ranks = []
    parent = entry.last_row
    for token in entry.request.sequence.tokens[batch.rows[parent].position + 1 : -1]:
        children = [row for row in entry.draft_rows if batch.rows[row].parent == parent]
        ranks.append([batch.rows[row].token for row in children].index(token))
        parent = children[ranks[-1]]
    return ranks


@pytest.fixture
def fitted(rig, tmp_path):
    """The rig's `paths` have, for each step, the rank of each accepted draft among its siblings."""

    def start(kind, **options):
        target, draft = write_fitted(tmp_path, kind)
        on = eager(rig(target, draft=draft, **options))
        on.paths = []
        update = on.scheduler.update

        def record(batch, outputs):
            update(batch, outputs)
            on.paths += [
                accepted_ranks(batch, entry) for entry in batch.entries if entry.draft_rows
            ]

        on.scheduler.update = record
        return on

    return start


def fitted_reply(on):
    return on.ask(drafts.FITTED_PROMPT, drafts.FITTED_TOKENS, GREEDY).sink.tokens


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_block_is_accepted_deep_and_on_branches(fitted, rig, tmp_path, kind):
    tree = fitted(kind)
    chain = fitted(kind, ddtree=False)
    wanted = fitted_reply(rig(tmp_path / "target", **PLAIN))
    assert fitted_reply(tree) == fitted_reply(chain) == wanted
    assert max(map(len, tree.paths)) == 7 and any(map(any, tree.paths))
    assert not any(map(any, chain.paths)) and len(tree.paths) < len(chain.paths) < 45


@pytest.mark.parametrize("kind", ["mtp", "assistant"])
def test_a_chain_that_is_awaited_once_drafts_what_a_wait_for_each_token_does(fitted, kind):
    def run(runs_once):
        on = fitted(kind, ddtree_budget=4)
        fix_acceptance(on, 0.9)
        on.scheduler.speculator.drafter.runs_once = runs_once
        program = on.model.program
        submit = program.submit
        steps = []
        program.submit = lambda rows, *rest: steps.append(list(rows)) or submit(rows, *rest)
        prompts = drafts.FITTED_PROMPT, drafts.FITTED_PROMPT[3:]
        replies = on.run(*(on.request(prompt, 12, GREEDY) for prompt in prompts))
        return replies, [rows for rows in steps if rows[-1].draft], len(steps)

    replies, trees, waits = run(runs_once=False)
    assert max(map(len, trees)) == 2 * (1 + 4)
    assert run(runs_once=True) == (replies, trees, waits - 3 * len(trees))


def test_a_chain_that_fails_costs_only_its_drafter(fitted, rig, tmp_path):
    on = fitted("mtp")
    wanted = rig(tmp_path / "target", **PLAIN).ask(drafts.FITTED_PROMPT, 9, GREEDY).sink.tokens
    speculator = on.scheduler.speculator
    speculator.drafter.runs_once = True
    speculator.drafter._model.stride = 2  # The engine refuses this.
    assert on.ask(drafts.FITTED_PROMPT, 9, GREEDY).sink.tokens == wanted
    assert speculator.drafter is None


@pytest.mark.parametrize("kind", KINDS)
def test_the_prefix_cache_carries_what_a_drafter_needs(fitted, kind):
    on = fitted(kind, draft_residency="request-scoped")
    talk = on.ask(drafts.FITTED_PROMPT, 60, GREEDY).sequence.tokens
    assert max(map(len, on.paths)) >= 3
    wait_until(lambda: not on.model.draft_weights.is_loaded)
    stats = on.ask(talk, 50, GREEDY).stats
    assert stats.cached_tokens == 79 and stats.accepted_tokens > 25


@pytest.mark.parametrize("kind", KINDS)
def test_the_disk_cache_carries_what_a_drafter_needs(rig, tmp_path, kind):
    target, draft = write_fitted(tmp_path, kind)
    settings = {"draft": draft, "kv_cache_dir": tmp_path / "kv"}
    first = rig(target, **settings)
    talk = first.ask(drafts.FITTED_PROMPT, 60, GREEDY).sequence.tokens
    first.close()
    stats = eager(rig(target, **settings)).ask(talk, 50, GREEDY).stats
    assert stats.cached_tokens >= 64 and stats.accepted_tokens > 25


@pytest.mark.parametrize("kind", KINDS)
def test_preempted_requests_keep_their_bits_and_their_drafts(fitted, rig, tmp_path, kind):
    on = fitted(kind, limits={"pages": 5}, prefix_cache_budget=0)
    wanted = fitted_reply(rig(tmp_path / "target", **PLAIN))
    requests = [on.request(drafts.FITTED_PROMPT, drafts.FITTED_TOKENS, GREEDY) for _ in range(4)]
    assert [tokens for _, tokens in on.run(*requests)] == [wanted] * 4
    assert on.engine.stats.preemptions
    assert all(request.stats.accepted_tokens > 40 for request in requests)


def test_the_budget_and_the_context_bound_a_draft(fitted):
    on = fitted("dflash", ddtree_budget=3, max_ctx=100)
    request = on.ask(drafts.FITTED_PROMPT, 80, GREEDY)
    assert max(map(len, on.paths)) == 3 and request.stats.drafted_tokens <= 3 * len(on.paths)


@pytest.mark.parametrize(("kind", "mode"), [("dflash2", "dflash"), ("assistant", "mtp")])
def test_through_the_server_with_quantised_weights(tmp_path, kind, mode):
    target, draft = write_fitted(tmp_path, kind)
    body = {"prompt": drafts.FITTED_PROMPT, "max_tokens": 60, "temperature": 0, "logprobs": 1}
    replies = []
    for options in ({"speculation": "off"}, {"draft": draft}):
        settings = load_settings(model=str(target), quant="q8_0", threads=2, **options)
        with in_thread(load_model(settings), settings) as server:
            if "draft" in options:
                eager(server.chat_engine.instance)
                assert server.get("/props")["speculative_mode"] == mode
            replies.append(server.post("/v1/completions", **body))
    plain, drafted = replies
    assert drafted["choices"] == plain["choices"] and drafted["usage"]["timings"]["accepted_tokens"]
