"""Prompts with images keep the same bits through batching, caching, drafts and preemption."""

import random
import threading
from dataclasses import replace

import pytest

from lucebox.engine import Program, Share, cuts
from lucebox.engine.drafts import ROOT
from lucebox.errors import EngineError
from lucebox.models.vision import open_tower
from lucebox.runtime import tower_program
from lucebox.runtime.image_encoder import MAX_HELD_PICTURES
from lucebox.runtime.request import TokenConstraint
from support import gemma_vision, qwen_vision, towers, vision
from support.image_prompts import FIRST, PICTURES, SECOND, TEXT, THIRD, ask, request_for
from support.scheduling import PLAIN, TURN, drafting, eager
from support.serving import wait_until

WRITERS = {
    "smolvlm": vision.write_smolvlm,
    "qwen3vl": lambda folder: qwen_vision.write(folder, "qwen3vlmoe"),
    "qwen35": lambda folder: qwen_vision.write(folder, mtp=True),
    "gemma": gemma_vision.write,
}
only_smolvlm = pytest.mark.parametrize("path", ["smolvlm"], indirect=True)


@pytest.fixture(scope="module", params=WRITERS)
def path(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp("model"))


def workload(on):
    prompts = [
        (TEXT, FIRST, TEXT[:3], SECOND, [TURN, 3]),
        (TEXT, SECOND, TEXT[:3], FIRST, [TURN, 3]),
        (THIRD, THIRD, TEXT),
        (TEXT[::-1],),
    ]
    return [request_for(on, *parts, count=12) for parts in prompts]


def test_the_same_bits_in_any_batch_with_drafts_and_under_preemption(rig, path):
    plain = rig(path, chunk=256, **PLAIN)
    known = workload(plain)
    wanted = [result for request in known for result in plain.run(request)]
    assert len({tuple(tokens) for _, tokens in wanted}) == len(wanted)
    rng = random.Random(0)

    def draft(tree, tokens, depth):
        tip = ROOT
        for request in known:
            if request.sequence.tokens[: len(tokens)][-9:] == tokens[-9:]:
                for token in request.sequence.tokens[len(tokens) :][: min(4, depth)]:
                    tree.add(tip, rng.randrange(256), 0.9)
                    tip = tree.add(tip, token, 0.9)
                return

    crowded = eager(rig(path, chunk=16), draft)
    requests = workload(crowded)
    assert crowded.run(*requests) == wanted
    assert any(request.stats.accepted_tokens for request in requests)
    assert crowded.instance.image_encoder.encoded_count == 3

    preempted = drafting(rig(path, chunk=16, prefix_cache_budget=0))
    admission = preempted.scheduler._admission
    admit = admission.admit

    def admit_after_preempting(live, may_start):
        if admission.preemptions < 8 and admission.running_count and rng.random() < 0.1:
            admission._preempt(rng.choice(list(admission._running)))
        return admit(live, may_start)

    admission.admit = admit_after_preempting
    assert preempted.run(*workload(preempted)) == wanted
    assert admission.preemptions


def test_the_caches_tell_pictures_of_one_size_apart(rig, path, tmp_path):
    on = rig(path, kv_cache_dir=tmp_path)
    first = ask(on, TEXT, FIRST, [TURN, 3])
    other = ask(on, TEXT, SECOND, [TURN, 3])
    assert other.stats.cached_tokens <= other.images[0].start
    assert other.sink.tokens != first.sink.tokens
    in_memory = ask(on, first.sequence.tokens, [TURN, 4])
    on.close()

    restarted = rig(path, kv_cache_dir=tmp_path)
    from_disk = ask(restarted, first.sequence.tokens, [TURN, 4])
    assert min(in_memory.stats.cached_tokens, from_disk.stats.cached_tokens) > first.images[0].end
    assert restarted.model.vision.loader.program is None
    uncached = ask(
        rig(path, **PLAIN),
        TEXT,
        FIRST,
        first.sequence.tokens[first.sequence.prompt_length - 2 :],
        [TURN, 4],
    )
    assert in_memory.sink.tokens == from_disk.sink.tokens == uncached.sink.tokens


@pytest.mark.parametrize("path", ["qwen3vl"], indirect=True)
def test_a_pass_without_attention_has_the_same_bits_in_short_steps(path, monkeypatch):
    tower = open_tower(path)
    whole = towers.embeddings_of(tower, FIRST.decode())
    monkeypatch.setattr(tower_program, "FEW_ROWS", len(whole) // 3 + 1)
    assert (towers.embeddings_of(tower, FIRST.decode()) == whole).all()


@only_smolvlm
def test_one_equal_key_is_no_match(rig, path):
    on = rig(path)
    request = ask(on, TEXT, FIRST, TEXT)
    span = request.images[0].spans[0]
    colliding = request.sequence.tokens[: span.end]
    colliding[span.start + 1] ^= 1
    assert on.engine.cached_tokens(colliding) == span.start


@pytest.mark.parametrize("path", ["qwen3vl"], indirect=True)
def test_lookup_never_drafts_a_key(rig, path):
    on = drafting(rig(path))
    request = request_for(on, TEXT, FIRST, TEXT[:-2], count=8)
    # The reply goes on as the text before the picture did.
    script = request.sequence.tokens[len(TEXT) - 2 : request.images[0].start]
    request.controller.constraint = lambda: TokenConstraint(
        script[min(request.controller.generated, len(script) - 1)]
    )
    on.run(request)
    assert not request.sink.error and request.stats.accepted_tokens


@only_smolvlm
def test_a_small_draft_model_passes_over_images(rig, path):
    on = eager(rig(path, draft=str(path)))
    request = ask(on, TEXT, FIRST, TEXT, count=12)
    assert on.scheduler.speculator.drafter and request.stats.drafted_tokens
    assert request.sink.tokens == ask(rig(path, **PLAIN), TEXT, FIRST, TEXT, count=12).sink.tokens


@only_smolvlm
def test_others_go_on_while_few_pictures_are_held_and_a_cancelled_one_is_dropped(rig, path):
    on = rig(path)
    tower = on.model.vision.tower
    encode = tower.encode
    may_go_on = threading.Event()
    tower.encode = lambda *arguments: may_go_on.wait(60) and encode(*arguments)
    encoder = on.instance.image_encoder
    started = []
    start = encoder.start
    encoder.start = lambda picture: started.append(picture) or start(picture)

    waiting = [request_for(on, picture, TEXT) for picture in PICTURES]
    on.engine.submit(waiting)
    assert len(on.ask(TEXT, 20).sink.tokens) == 20
    assert started == PICTURES[:MAX_HELD_PICTURES]
    waiting[0].cancel()
    on.ask(TEXT)
    may_go_on.set()
    wait_until(lambda: all(request.sink.done.is_set() for request in waiting[1:]))
    assert encoder.encoded_count == len(PICTURES) - 1


@only_smolvlm
def test_prompts_of_many_pictures_do_not_keep_out_a_later_one(rig, path):
    on = rig(path, **PLAIN)
    encoder = on.instance.image_encoder
    started = []
    start = encoder.start
    encoder.start = lambda picture: started.append(picture) or start(picture)
    first, second, third, last = PICTURES
    hogs = [request_for(on, first, third, first, TEXT), request_for(on, second, first, third, TEXT)]
    on.run(*hogs, request_for(on, last, TEXT))
    assert started.index(last) == MAX_HELD_PICTURES


@only_smolvlm
def test_a_failed_encoding_costs_only_its_request(rig, path):
    on = rig(path)
    tower = on.model.vision.tower
    encode = tower.encode
    tower.encode = lambda *arguments: encode(*arguments) * float("nan")
    (error, _), (_, tokens) = on.run(request_for(on, FIRST, TEXT), on.request(TEXT, 4))
    assert isinstance(error, EngineError) and "vision tower" in str(error) and len(tokens) == 4
    tower.encode = encode
    assert ask(on, FIRST, TEXT).sink.tokens


@pytest.mark.parametrize("path", ["qwen3vl", "gemma"], indirect=True)
def test_a_split_has_the_same_bits(rig, path):
    """Micro-batches must not cut a bidirectional image, nor a cut part the deepstack layers."""
    whole = rig(path, chunk=256, **PLAIN)
    split = rig(path, chunk=256, **PLAIN)
    old = split.model.program
    cut = cuts(old.graph)[0]
    layers = [cut, len(old.graph.layer_starts) - cut]
    limits = replace(old.limits, micro_batch=8)
    shares = [Share(split.model.device, count) for count in layers]
    split.scheduler._program = Program(old.graph, old.weights, limits, shares)
    assert split.run(*workload(split)) == whole.run(*workload(whole))
