import json
import random
from itertools import product

import numpy as np
import pytest

from lucebox.runtime.cache.radix_tree import RadixTree
from lucebox.runtime.request import TokenConstraint
from support import families, tiny
from support.scheduling import PLAIN, TURN
from support.serving import wait_until

TEXT = tiny.PROMPT


@pytest.fixture(scope="module", params=families.CACHE_KINDS)
def path(request, tmp_path_factory):
    return families.write(tmp_path_factory.mktemp("model"), request.param)


def cached(request):
    return request.stats.cached_tokens


OPTIONS = {
    "ample": {},
    "scarce": {"limits": {"pages": 9, "slots": 3}},
    "small budget": {"prefix_cache_budget": "300kB", "cache_type_v": "f16", "chunk": 200},
}


@pytest.mark.parametrize(
    ("path", "room"),
    [*product(families.CACHE_KINDS, OPTIONS), *product(families.OTHER_CACHES, ["scarce"])],
    indirect=["path"],
)
def test_any_traffic_gives_the_same_bits_and_leaks_nothing(rig, path, room):
    rng = random.Random(0)
    cold = rig(path, **PLAIN)
    warm = rig(path, **OPTIONS[room])
    known = [TEXT[:200]]
    hits = 0
    for _ in range(25):
        prompts = []
        for _ in range(rng.randint(1, 4)):
            earlier = rng.choice(known[-6:])
            cut = rng.choice([len(earlier), len(earlier), rng.randrange(len(earlier)), 64, 128])
            prompts.append([*earlier[:cut][:350], TURN, *rng.sample(TEXT, rng.choice([0, 2, 70]))])
        requests = [warm.request(prompt, 1 + len(prompt) % 20) for prompt in prompts]
        assert warm.run(*requests) == cold.run(*(cold.request(p, 1 + len(p) % 20) for p in prompts))
        known += [request.sequence.tokens.tolist() for request in requests]
        hits += sum(map(cached, requests))
    assert hits > 500


def test_a_next_turn_computes_only_what_is_new(rig, path):
    on = rig(path, speculation="off")
    first = on.ask([*TEXT[:150], TURN, 1, 2], 9).sequence.tokens.tolist()
    assert cached(on.ask([*first, 5, 6])) == len(first) - 1
    # With the reply rendered otherwise, from its turn's mark; states cannot go back further.
    assert cached(on.ask([*first[:151], 7, 8])) == 151
    assert on.rows == 153 + 8 + (3 + 3) + (2 + 3)


def test_a_place_where_prompts_part_gets_a_checkpoint(rig, path):
    on = rig(path)
    system = [*TEXT[:200], TURN]
    found = [cached(on.ask([*system, 9, i, *TEXT[:50]])) for i in range(3)]
    assert found[0] == 0 and found[2] >= len(system)


def test_equal_prompts_at_once_are_computed_once(rig, path):
    on = rig(path, speculation="off")
    requests = [on.request(TEXT, 2) for _ in range(4)]
    results = on.run(*requests)
    assert results == results[:1] * 4 and min(map(cached, requests[1:])) >= 256
    assert on.rows < 1.5 * len(TEXT)


def test_a_cancelled_request_keeps_its_prefill(rig, path):
    on = rig(path)
    request = on.request(TEXT, 5)
    on.before_step = lambda _: request.computed_len > 100 and request.cancel()
    on.engine.submit([request])
    wait_until(lambda: request.is_over and not request.sequence.pages)
    assert cached(on.ask(TEXT)) == request.computed_len == 192


def test_side_requests_do_not_evict_the_conversation(rig, path):
    sizes = rig(path).model.plan.footprint
    on = rig(path, prefix_cache_budget=sizes.sequence(1100) + 2 * sizes.slot, limits={"slots": 5})
    rng = random.Random(0)
    talk = TEXT * 2
    for turn in range(6):
        request = on.ask([*talk, TURN, turn])
        assert cached(request) == (len(talk) - 1 if turn else 0)
        talk = request.sequence.tokens.tolist()
        for _ in range(10):
            on.ask(rng.sample(TEXT, 100))
        assert len(on.kv_cache.tree.nodes) <= on.engine.stats.kv_cache.prefix_capacity
    for _ in range(90):
        on.ask(rng.sample(TEXT, 100), 1)
    assert cached(on.ask(talk)) < 300  # one that is left does age out


def test_a_side_request_takes_no_checkpoint_at_the_conversations_cost(rig, path):
    on = rig(path, limits={"slots": 2})
    talk = on.ask([*TEXT, TURN, 1]).sequence.tokens
    on.ask([9, TURN, 9, 9])
    assert cached(on.ask([*talk, 2])) >= len(TEXT)


def test_what_failed_or_was_scored_is_not_reused(rig, path):
    on = rig(path)
    request = on.request(TEXT, 9)
    request.controller.constraint = lambda: TokenConstraint(mask=bytes(40))
    on.run(request)
    assert request.sink.error and not on.kv_cache.tree.nodes
    assert cached(on.ask(TEXT)) == 0
    scores, _ = on.run(on.request(TEXT, 1, score_prompt=True))[0]
    assert len(scores) == len(TEXT) - 1


def test_a_failure_after_the_first_token_costs_the_others_no_prefill(rig, caplog):
    on = rig(speculation="off")
    requests = [on.request(TEXT, 20) for _ in range(3)]
    accept = requests[0].controller.accept
    requests[0].controller.accept = lambda sampled: (
        accept(sampled) and 1 / (10 - requests[0].controller.generated)
    )
    on.run(*requests)
    assert [len(request.sink.tokens) for request in requests] == [9, 20, 20]
    assert on.rows < 1.5 * len(TEXT)
    assert caplog.text.count("generation failed") == 1


class TestWithDamagedWeights:
    """One token's embedding is NaN, which spoils the rows before it in the same step too."""

    BAD = 255
    PREFIX = [token for token in TEXT if token != 255][:130]
    HEALTHY = [*PREFIX, 1, 2]
    DOOMED = [*PREFIX[:129], BAD, *PREFIX * 2]

    @pytest.fixture
    def damaged(self, tmp_path_factory):
        tensors = families.weights("qwen3")
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        tensors["model.embed_tokens.weight"][self.BAD] = np.nan
        folder = tmp_path_factory.mktemp("damaged")
        path = families.write(folder, "qwen3", tensors=tensors)
        config = json.loads((path / "config.json").read_text()) | {"tie_word_embeddings": False}
        (path / "config.json").write_text(json.dumps(config))
        return path

    @pytest.fixture
    def on(self, rig, damaged):
        return rig(damaged, chunk=200, speculation="off")

    @pytest.fixture
    def wanted(self, rig, damaged):
        return rig(damaged, **PLAIN).ask(self.HEALTHY, 1).sink.tokens

    def test_a_failed_request_leaves_nothing_in_the_cache(self, on, wanted):
        [(error, _)] = on.run(on.request(self.DOOMED, 1))
        assert "not finite" in str(error)
        later = on.ask(self.HEALTHY, 1)
        assert (later.sink.tokens, cached(later)) == (wanted, 0)

    def test_a_request_that_shared_its_pages_still_succeeds(self, on, wanted):
        doomed, healthy = on.run(on.request(self.DOOMED, 1), on.request(self.HEALTHY, 1))
        assert "not finite" in str(doomed[0])
        assert healthy == ([], wanted)

    def test_pages_that_a_cancelled_request_spoilt_are_found_out(self, on, wanted):
        doomed = on.request(self.DOOMED, 1)
        on.before_step = lambda _: doomed.cancel()
        on.engine.submit([doomed])
        wait_until(lambda: doomed.is_over and not doomed.sequence.pages)
        assert on.ask(self.HEALTHY, 1).sink.tokens == wanted
        rows = on.rows
        assert on.ask(self.HEALTHY, 1).sink.tokens == wanted
        assert on.rows == rows + 1  # from good pages, with no second try

    def test_spoilt_pages_on_disk_are_written_anew(self, rig, damaged, wanted, tmp_path):
        def restart():
            return rig(damaged, chunk=200, speculation="off", kv_cache_dir=tmp_path / "kv")

        on = restart()
        doomed = on.request(self.DOOMED, 1)
        on.before_step = lambda _: doomed.cancel()
        on.engine.submit([doomed])
        wait_until(lambda: doomed.is_over and not doomed.sequence.pages)
        on.close()
        for cached_tokens in (0, 128):
            on = restart()
            request = on.ask(self.HEALTHY, 1)
            on.close()
            assert (request.sink.tokens, cached(request)) == (wanted, cached_tokens)

    def test_a_failure_spares_the_prefix_that_others_cached(self, on):
        on.ask(self.HEALTHY, 1)
        [(error, _)] = on.run(on.request(self.DOOMED, 1))
        assert error
        assert cached(on.ask(self.HEALTHY, 1)) == len(self.HEALTHY) - 1


def test_eviction_does_not_look_at_every_leaf():
    class Counted(float):
        comparisons = 0

        def __lt__(self, other):
            Counted.comparisons += 1
            return float(self) < other

    tree = RadixTree()
    priorities = random.Random(0).sample(range(1000), 1000)
    for page, priority in enumerate(priorities):
        tree.insert(tree.root, page.to_bytes(4, "little"), page, Counted(priority))
    evicted = []
    while leaf := tree.next_to_evict():
        evicted.append(leaf.priority)
        tree.remove(leaf)
    assert evicted == sorted(priorities)
    assert Counted.comparisons < 20 * len(priorities)


def test_old_turns_leave_their_few_slots_to_subagents(rig, tmp_path):
    on = rig(families.write(tmp_path / "model", "qwen35"), limits={"slots": 8}, speculation="off")

    def next_turn(history):
        request = on.ask([*history, 3, 4, TURN, 1], 2)
        return list(request.sequence.tokens), len(history) - request.stats.cached_tokens

    main = [5] * 300
    for _ in range(5):
        main, _ = next_turn(main)
    subagents = [next_turn([token] * 20)[0] for token in (6, 7)]
    for history in (*subagents, main):
        _, computed_again = next_turn(history)
        assert computed_again <= 1  # A reply's last token was never computed.
