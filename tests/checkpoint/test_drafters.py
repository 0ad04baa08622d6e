"""Each drafter, in each form that is published, against the references of data/drafters.py."""

import numpy as np
import pytest

from lucebox.engine import Row
from lucebox.errors import CheckpointError
from support import convert, drafts, families, tiny
from support.stepping import chain, load, log_softmax, sequence_of

EXPECTED = np.load(tiny.DATA / "drafter_logits.npz")
ROOT_TOKEN = drafts.CONTEXT[-1]
ROOT_POSITION = len(drafts.CONTEXT) - 1
TOLERANCE = 0.01


def distance(actual, expected):
    return np.abs(log_softmax(actual) - log_softmax(expected)).max()


def prefill_context(model):
    """Runs the target on the context up to the root token, and returns the sequence."""
    sequence = sequence_of(drafts.CONTEXT, pages=[0, 1])
    model.program.step(chain(drafts.CONTEXT[:ROOT_POSITION]), [sequence])
    return sequence


def draft_logits(program, rows, sequence, pass_index):
    """Runs a pass up to the last op whose output is as wide as the vocabulary."""
    ops = [program.graph.ops[index] for index in program.graph.passes[pass_index]]
    *_, last = (op for op in ops if op.outputs and op.outputs[0].width == drafts.VOCABULARY)
    (logits,) = program.trace(rows, [sequence], last)
    return logits


def block_rows():
    block_size = drafts.DFLASH["block_size"]
    masks = [drafts.DFLASH["dflash_config"]["mask_token_id"]] * (block_size - 1)
    mask_positions = range(ROOT_POSITION + 1, ROOT_POSITION + block_size)
    block = chain([ROOT_TOKEN, *masks], ROOT_POSITION, outputs=mask_positions)
    return [row._replace(draft=True) for row in block]


def block_logits(model):
    sequence = prefill_context(model)
    return draft_logits(model.program, block_rows(), sequence, model.draft_model.draft_pass)


def chain_logits(model, kind):
    """Returns an MTP head's logits along the reference's own chain of drafts."""
    sequence = prefill_context(model)
    head = model.draft_model
    tokens = [ROOT_TOKEN, *EXPECTED[kind].argmax(-1)[:-1].tolist()]
    logits = []
    for depth, token in enumerate(tokens):
        rows = [Row(token, head.row_position(ROOT_POSITION, depth), output=True)]
        pass_index = head.next_pass if depth else head.first_pass
        logits.append(draft_logits(model.program, rows, sequence, pass_index))
    return np.concatenate(logits)


def with_dflash(folder, kind, form):
    if form == "safetensors":
        draft = drafts.write(folder / "draft", kind=kind)
    else:
        draft = drafts.write_dflash_gguf(folder / "draft.gguf", kind, architecture=form)
    return load(drafts.write_target(folder / "target", kind), draft=str(draft))


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *((kind, form) for kind in drafts.DFLASHES for form in ("safetensors", "dflash")),
        ("dflash", "qwen35-dflash-draft"),
        ("dflash", "dflash-draft"),
        ("dflash-gemma", "gemma4-dflash-draft"),
        ("dflash2", "qwen35-dflash-draft"),
    ],
)
def test_dflash(tmp_path, kind, form):
    assert distance(block_logits(with_dflash(tmp_path, kind, form)), EXPECTED[kind]) < TOLERANCE


def test_dflash_with_its_window_from_a_flag(tmp_path):
    draft = drafts.write(tmp_path / "draft", {"sliding_window": None})
    model = load(families.write(tmp_path, "qwen35"), draft=str(draft), draft_swa=30)
    assert distance(block_logits(model), EXPECTED["dflash"]) < TOLERANCE


@pytest.mark.parametrize("form", ["safetensors", "dflash", "qwen35-dflash-draft"])
def test_the_selector_of_dflash2(tmp_path, form):
    model = with_dflash(tmp_path, "dflash2", form)
    sequence = prefill_context(model)
    vectors = model.program.forward(block_rows(), [sequence], model.draft_model.draft_pass)
    candidates, scores = np.split(vectors, [drafts.SELECTOR["selector_top_k"]], axis=1)
    assert np.array_equal(candidates, EXPECTED["candidates"])
    assert np.abs(scores.ravel() - EXPECTED["scores"].ravel()).max() < 2 * TOLERANCE


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *((kind, "safetensors") for kind in drafts.ASSISTANTS),
        ("assistant", "gguf"),
        ("assistant-centroids", "gguf"),
    ],
)
def test_gemmas_assistant(tmp_path, kind, form):
    if form == "gguf":
        draft = drafts.write_assistant_gguf(tmp_path / "mtp-gemma.gguf", kind)
    else:
        draft = drafts.write(tmp_path / "draft", kind=kind)
    model = load(drafts.write_target(tmp_path / "target", kind), draft=str(draft))
    # The reference gives the tokens outside its best clusters one logit, which is the lowest.
    expected = EXPECTED[kind]
    is_scored = expected > expected.min(-1, keepdims=True)
    assert is_scored.sum(-1).min() >= 128
    # A GPU rounds queries to halves too, which Gemma's unscaled scores magnify.
    tolerance = TOLERANCE if model.device.name == "cpu" else 2 * TOLERANCE
    assert np.abs(chain_logits(model, kind) - expected)[is_scored].max() < tolerance


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_the_mtp_head(tmp_path, form):
    if form == "gguf":
        model = load(convert.write_gguf(tmp_path / "m.gguf", "qwen35", mtp=True))
    else:
        model = load(families.write(tmp_path, "qwen35", mtp=True))
    assert distance(chain_logits(model, "mtp"), EXPECTED["mtp"]) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
@pytest.mark.parametrize("has_embedding", [True, False])
def test_an_mtp_file_drafts_as_the_head_inside_does(tmp_path, family, has_embedding):
    inside = load(convert.write_gguf(tmp_path / "whole.gguf", family, mtp=True))
    head = drafts.write_mtp_gguf(tmp_path / "mtp-m.gguf", family, has_embedding=has_embedding)
    apart = load(convert.write_gguf(tmp_path / "m.gguf", family), draft=str(head))
    assert np.array_equal(chain_logits(apart, "mtp"), chain_logits(inside, "mtp"))
    assert not any("embed_tokens" in tensor.name for tensor in apart.plan.draft_tensors)


def test_an_mtp_file_may_have_an_embedding_and_an_lm_head_that_are_not_the_models(tmp_path):
    tensors = families.weights("qwen35")
    embedding = tensors["model.embed_tokens.weight"]
    own = {
        "mtp.embed_tokens.weight": embedding[:, ::-1].copy(),
        "mtp.lm_head.weight": -tensors["lm_head.weight"],
    }
    # The head's own weights undo the reversal, so only the logits' sign changes.
    weights = drafts.weights("mtp")
    weights["mtp.pre_fc_norm_embedding.weight"][:] = weights["mtp.pre_fc_norm_embedding.weight"][
        ::-1
    ]
    weights["mtp.fc.weight"][:, :64] = weights["mtp.fc.weight"][:, 63::-1]
    head = drafts.write(tmp_path / "head", tensors=weights | own, kind="mtp")
    model = load(families.write(tmp_path / "target", "qwen35"), draft=str(head))
    assert distance(-chain_logits(model, "mtp"), EXPECTED["mtp"]) < TOLERANCE


@pytest.mark.parametrize("target_form", ["safetensors", "gguf"])
@pytest.mark.parametrize("head_form", ["folder", "bare folder", "bare file", "gguf"])
def test_an_mtp_file_need_not_have_its_models_format(tmp_path, target_form, head_form):
    if target_form == "gguf":
        target = convert.write_gguf(tmp_path / "m.gguf", "qwen35")
    else:
        target = families.write(tmp_path / "target", "qwen35")
    if head_form == "gguf":
        head = drafts.write_mtp_gguf(tmp_path / "mtp-m.gguf")
    else:
        head = drafts.write(tmp_path / "head", kind="mtp")
    if head_form.startswith("bare"):
        (head / "config.json").unlink()
        file = (head / "model.safetensors").rename(head / "model_mtp.safetensors")
        head = file if head_form == "bare file" else head
    model = load(target, draft=str(head))
    assert distance(chain_logits(model, "mtp"), EXPECTED["mtp"]) < TOLERANCE


def nested(**changes):
    return {"dflash_config": drafts.DFLASH["dflash_config"] | changes}


@pytest.mark.parametrize(
    ("kind", "changes", "complaint"),
    [
        ("dflash", {"architectures": ["Qwen3DSparkModel"]}, "Qwen3DSparkModel"),
        ("dflash", {"rope_theta": None}, "rope_theta is missing"),
        ("dflash", {"rope_is_neox_style": False}, "rope_is_neox_style"),
        ("dflash", nested(attention_value_scale=0.5), "attention_value_scale"),
        ("dflash", {"hidden_size": 128}, "a hidden size of 128, but m has a hidden size of 64"),
        ("dflash", {"num_target_layers": 64}, "with 64 layers, but m has 4 layers"),
        ("dflash", {"vocab_size": 400}, "vocabulary of 400 tokens, but m has a vocabulary of 320"),
        ("dflash", nested(target_layer_ids=[1, 9]), r"layers \[1, 9\], but m has 4 layers"),
        ("dflash", nested(target_layer_ids=[1]), "fc.weight is"),
        ("dflash", {"num_hidden_layers": 1 << 24, "layer_types": None}, r"layers\.2\..* missing"),
        ("dflash", nested(mask_token_id=999), "the token 999"),
        ("dflash2", nested(), "conv_kernel_size: Field required"),
        ("dflash2", nested(**drafts.SELECTOR | {"conv_group_size": 24}), "of conv_group_size"),
        ("dflash2", nested(**drafts.SELECTOR | {"selector_rank": 64}), "hidden_projection"),
        ("assistant", {}, "with the architecture gemma4, but m has qwen35"),
        ("mtp", {"hidden_size": 128}, "a hidden size of 128, but m has a hidden size of 64"),
        ("mtp", {"num_hidden_layers": 3}, "with 3 layers, but m has 4 layers"),
        ("mtp", {"vocab_size": 400}, "vocabulary of 400 tokens, but m has a vocabulary of 320"),
        ("mtp", {"model_type": "qwen3_5_moe"}, "is for a qwen35moe model, but m is qwen35"),
    ],
)
def test_a_drafter_that_does_not_fit_or_is_a_variant_is_refused(tmp_path, kind, changes, complaint):
    draft = drafts.write(tmp_path / "draft", changes, kind=kind)
    with pytest.raises(CheckpointError, match=complaint):
        load(families.write(tmp_path / "m", "qwen35"), draft=str(draft))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"vocab_size": 400}, "vocabulary of 400 tokens, but m has a vocabulary of 320"),
        ({"head_dim": 16}, "2 x 16 KV heads in its sliding layers, but m has 2 x 32"),
        ({"num_global_key_value_heads": 2}, "2 x 64 KV heads in its full layers, but m has 1 x 64"),
        ({}, "a hidden size of 96, but m has a hidden size of 64"),
    ],
)
def test_an_assistant_of_another_gemma_is_refused(tmp_path, changes, complaint):
    tensors = drafts.weights("assistant")
    if not changes:
        tensors["post_projection.weight"] = np.ones((96, 32), np.float32)
    config = {"text_config": drafts.ASSISTANT_TEXT | changes}
    draft = drafts.write(tmp_path / "draft", config, tensors, kind="assistant")
    with pytest.raises(CheckpointError, match=complaint):
        load(families.write(tmp_path / "m", "gemma4"), draft=str(draft))


def test_a_drafter_with_a_tensor_that_nothing_reads_is_refused(tmp_path):
    tensors = drafts.weights() | {"markov_w1.weight": np.ones((4, 64), np.float32)}
    draft = drafts.write(tmp_path / "draft", tensors=tensors)
    with pytest.raises(CheckpointError, match=r"with the tensor markov_w1\.weight"):
        load(families.write(tmp_path, "qwen35"), draft=str(draft))


def test_an_unknown_gguf_form_of_dflash_is_refused_by_name(tmp_path):
    draft = drafts.write_dflash_gguf(tmp_path / "d.gguf", architecture="other-dflash")
    with pytest.raises(CheckpointError, match="architecture 'other-dflash' is not supported"):
        load(families.write(tmp_path, "qwen35"), draft=str(draft))


def test_a_head_is_refused_by_a_family_that_has_none(tmp_path, tiny_model):
    with pytest.raises(CheckpointError, match="tiny is a llama model, which takes no such MTP"):
        load(tiny_model, draft=str(drafts.write(tmp_path, kind="mtp")))


@pytest.mark.parametrize("speculation", ["auto", "off"])
@pytest.mark.parametrize(
    ("write", "description"),
    [
        (drafts.write, "a DFlash drafter"),
        (drafts.write_dflash_gguf, "a DFlash drafter"),
        (lambda path: drafts.write_dflash_gguf(path, "dflash2"), "a DFlash2 drafter"),
        (drafts.write_assistant_gguf, "an MTP head for Gemma 4"),
        (lambda path: drafts.write(path, kind="assistant-unified"), "an MTP head for Gemma 4"),
        (drafts.write_mtp_gguf, "an MTP head"),
        (lambda path: drafts.write(path, kind="mtp"), "an MTP head"),
    ],
)
def test_a_drafter_given_as_the_model_says_what_it_is(tmp_path, write, description, speculation):
    with pytest.raises(CheckpointError, match=f"this is {description} and cannot .* as --draft"):
        load(write(tmp_path / "drafter"), speculation=speculation)


def test_a_draft_model_needs_the_same_vocabulary(tiny_model, smollm2):
    with pytest.raises(CheckpointError, match="must have the vocabulary of tiny"):
        load(tiny_model, draft=str(smollm2))


def test_dflash_borrows_the_head_that_mistrals_wrapper_calls_tied(tmp_path):
    draft = drafts.write(tmp_path / "draft")
    logits = []
    for is_tied in (False, True):
        changes = {"tie_word_embeddings": is_tied}
        target = families.write(tmp_path / str(is_tied), "ministral3-nested", changes=changes)
        logits.append(block_logits(load(target, draft=str(draft))))
    np.testing.assert_array_equal(*logits)
