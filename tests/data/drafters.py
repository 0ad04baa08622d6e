"""Writes the drafters' expected outputs and fitted weights. lucebox takes no part.

pip install torch transformers dflash gguf pytest && PYTHONPATH=tests python tests/data/drafters.py

DFlash and DFlash2 are those of the dflash package, and Gemma's assistants those of transformers.
Qwen's MTP head is put together here from transformers' own layer.
"""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from torch.nn.functional import cross_entropy, rms_norm
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from support import drafts, tiny

DEPTH = 3  # An MTP head's logits are stored for so many successive drafts.
BLOCK_SIZE = drafts.DFLASH["block_size"]
BLOCKS_IN_STEP = 24  # of fitting


def load_target(kind):
    with tempfile.TemporaryDirectory() as folder:
        path = drafts.write_target(Path(folder), kind)
        return transformers.AutoModelForCausalLM.from_pretrained(path).requires_grad_(False)


def load_drafter(kind):
    """Loads the very files that the tests write, and misses none of their tensors."""
    if kind in drafts.ASSISTANTS:
        model_class = transformers.AutoModelForCausalLM
        changes = {}
    else:
        model_class = DFlash2DraftModel if kind == "dflash2" else DFlashDraftModel
        changes = {
            "num_target_layers": 4,
            "use_sliding_window": True,
            "vocab_size": drafts.VOCABULARY,
        }
    with tempfile.TemporaryDirectory() as folder:
        path = drafts.write(Path(folder), changes, kind=kind)
        model, report = model_class.from_pretrained(path, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert not report["unexpected_keys"] or kind == "dflash-own-head"
    return model


def torch_weights(kind):
    return {name: torch.tensor(value) for name, value in drafts.weights(kind).items()}


def hidden_states_of(target, tokens):
    return target(tokens[None], output_hidden_states=True).hidden_states


def block_hidden(model, embed, states, tokens, root):
    """Returns DFlash's hidden states for the masks of the block at the position `root`."""
    block = torch.tensor([[tokens[root], *[model.mask_token_id] * (BLOCK_SIZE - 1)]])
    hidden = model(
        target_hidden=extract_context_feature(states, model.target_layer_ids)[:, :root],
        noise_embedding=embed(block) * model.config.dflash_config.get("input_embedding_scale", 1),
        position_ids=torch.arange(root + BLOCK_SIZE)[None],
    )
    return hidden[0, 1:]


def selector_bonus(model, hidden, predecessors):
    """Returns what DFlash2's selector adds to the logit of every token."""
    selector = model.candidate_selector
    gated = selector.predecessor_codebook(predecessors) * selector.hidden_projection(hidden)
    return gated @ selector.successor_codebook.weight.T


def dflash_outputs(kind):
    target = load_target(kind)
    model = load_drafter(kind)
    tokens = torch.tensor(drafts.CONTEXT)
    # Gemma's embedding includes its scale, as in the package's MLX code, which serves Gemma.
    embed = target.get_input_embeddings()
    head = target.lm_head
    if kind == "dflash-own-head":
        weights = torch_weights(kind)
        embed = torch.nn.Embedding.from_pretrained(weights["embed_tokens.weight"])
        head.weight.data = weights["lm_head.weight"]
    hidden = block_hidden(model, embed, hidden_states_of(target, tokens), tokens, len(tokens) - 1)
    logits = model.compute_logits(hidden, head)
    if kind != "dflash2":
        return {kind: logits}

    candidates = logits.topk(model.candidate_selector.top_k).indices
    predecessors = torch.cat([tokens[-1].expand(1, candidates.shape[1]), candidates[:-1]])
    scores = logits[:, None] + selector_bonus(model, hidden[:, None], predecessors)
    scores = scores.gather(-1, candidates[:, None].expand(-1, candidates.shape[1], -1))
    (path,), _, _ = model.propose(hidden[None], tokens[-1:], head, temperature=0)
    return {kind: logits, "candidates": candidates, "scores": scores, "path": path}


def assistant_logits(kind):
    target = load_target(kind)
    model = load_drafter(kind)
    tokens = torch.tensor([drafts.CONTEXT])
    # After a step of decoding, a sliding layer's shared keys are exactly those of its window.
    cache = target(tokens[:, :-2], use_cache=True).cache
    outputs = target(
        tokens[:, -2:-1],
        cache=cache,
        output_hidden_states=True,
        return_shared_kv_states=True,
    )
    model.generation_config.num_assistant_tokens = DEPTH
    generator = SinglePositionMultiTokenCandidateGenerator(
        model, target.get_input_embeddings(), transformers.GenerationConfig(max_length=1000)
    )
    _, (logits,) = generator.get_candidates(tokens, {}, outputs, False, n_last_matches=0)
    return logits


def mtp_hidden(weights, target, hidden, tokens):
    """Returns Qwen's head's output for each pair (hidden[i], tokens[i])."""
    positions = torch.arange(len(tokens)).expand(3, 1, -1)  # Qwen3.5's RoPE has three axes.
    return mtp_layer(weights, target.model, hidden, target.model.embed_tokens(tokens), positions)


def mtp_layer(weights, model, hidden, embeddings, positions):
    def norm(x, name):
        weight = 1 + weights[f"mtp.{name}.weight"]
        return rms_norm(x, x.shape[-1:], weight, model.config.rms_norm_eps)

    embedding = norm(embeddings, "pre_fc_norm_embedding")
    x = torch.cat([embedding, norm(hidden, "pre_fc_norm_hidden")], -1)
    x = (x @ weights["mtp.fc.weight"].T)[None]
    position_embeddings = model.rotary_emb(x, positions)
    layer = copy.deepcopy(model.layers[-1])
    prefix = "mtp.layers.0."
    own = {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
    x = torch.func.functional_call(layer, own, (x, position_embeddings), strict=True)
    return norm(x[0], "norm")


def mtp_logits():
    target = load_target("mtp")
    weights = torch_weights("mtp")
    tokens = torch.tensor(drafts.CONTEXT)
    hidden = hidden_states_of(target, tokens[:-1])[-1][0]
    next_tokens = tokens[1:]
    logits = []
    for _ in range(DEPTH):
        output = mtp_hidden(weights, target, hidden, next_tokens)[-1:]
        logits.append(target.lm_head(output))
        hidden = torch.cat([hidden, output])
        next_tokens = torch.cat([next_tokens, logits[-1].argmax(-1)])
    return torch.cat(logits)


@torch.no_grad()
def drafter_logits():
    found = {"mtp": mtp_logits()} | {kind: assistant_logits(kind) for kind in drafts.ASSISTANTS}
    for kind in drafts.DFLASHES:
        found |= dflash_outputs(kind)
    np.savez_compressed(tiny.DATA / "drafter_logits.npz", **found)


def greedy_text(target):
    tokens = torch.tensor(drafts.FITTED_PROMPT)
    for _ in range(drafts.FITTED_TOKENS + BLOCK_SIZE):
        tokens = torch.cat([tokens, target(tokens[None]).logits[0, -1:].argmax(-1)])
    return tokens


def fit(kind, weights, loss_function, steps):
    """Trains the weights in place, and returns them by the names that `drafts.fitted` reads."""
    optimizer = torch.optim.Adam([value.requires_grad_() for value in weights.values()], lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_function()
        loss.backward()
        optimizer.step()
        schedule.step()
    print(f"{kind} is fitted to a loss of {loss.item():.2f}")
    return {
        f"{kind}/{name.replace('_codebook.weight', '_codebook')}": value.detach().half().numpy()
        for name, value in weights.items()
    }


def fitted_dflash(kind):
    target = load_target(kind)
    model = load_drafter(kind)
    tokens = greedy_text(target)
    states = hidden_states_of(target, tokens)
    # At every fifth position it learns to prefer a decoy, so that only a branch can be right.
    labels = torch.eye(target.config.vocab_size)[tokens]
    labels[::5] = 0.4 * labels[::5] + 0.6 * labels[::5].roll(1, -1)

    def block_loss(root):
        hidden = block_hidden(model, target.get_input_embeddings(), states, tokens, root)
        logits = target.lm_head(hidden)
        block_labels = labels[root + 1 : root + BLOCK_SIZE]
        loss = cross_entropy(logits, block_labels)
        if kind == "dflash2":
            bonus = selector_bonus(model, hidden, tokens[root : root + BLOCK_SIZE - 1])
            loss += cross_entropy(logits + bonus, block_labels)
        return loss

    def loss():
        roots = len(drafts.FITTED_PROMPT) + torch.randperm(drafts.FITTED_TOKENS)[:BLOCKS_IN_STEP]
        return sum(map(block_loss, roots.tolist())) / BLOCKS_IN_STEP

    return fit(kind, dict(model.named_parameters()), loss, steps=200)


def fitted_mtp():
    target = load_target("mtp")
    weights = torch_weights("mtp")
    tokens = greedy_text(target)
    hidden = hidden_states_of(target, tokens)[-1][0]

    def loss():
        first = mtp_hidden(weights, target, hidden[:-3], tokens[1:-2])
        second = mtp_hidden(weights, target, first, tokens[2:-1])
        first_loss = cross_entropy(target.lm_head(first), tokens[2:-1])
        return first_loss + cross_entropy(target.lm_head(second), tokens[3:])

    return fit("mtp", weights, loss, steps=50)


def fitted_assistant():
    target = load_target("assistant")
    model = load_drafter("assistant")
    tokens = greedy_text(target)
    outputs = target(tokens[None], output_hidden_states=True, return_shared_kv_states=True)
    roots = len(drafts.FITTED_PROMPT) + torch.arange(drafts.FITTED_TOKENS)
    ages = (roots[:, None] - torch.arange(len(tokens)))[None, None]
    masks = {
        "full_attention": ages > 0,
        "sliding_attention": (ages > 0) & (ages <= target.config.sliding_window),
    }

    def loss():
        total = 0
        hidden = outputs.hidden_states[-1][:, roots - 1]
        for depth in range(DEPTH):
            embedding = target.get_input_embeddings()(tokens[None, roots + depth])
            hidden = model.model(
                inputs_embeds=model.pre_projection(torch.cat([embedding, hidden], -1)),
                attention_mask=masks,
                position_ids=roots[None],
                shared_kv_states=outputs.shared_kv_states,
                use_cache=False,
            ).last_hidden_state
            total += cross_entropy(model.lm_head(hidden[0]), tokens[roots + depth + 1])
            hidden = model.post_projection(hidden)
        return total

    state = model.state_dict(keep_vars=True)
    weights = {name: state[name] for name in drafts.weights("assistant")}
    return fit("assistant", weights, loss, steps=100)


def fitted_drafters():
    """Trains each kind on one greedy reply of its target, so that tests see drafts accepted."""
    torch.manual_seed(0)
    fitted = fitted_mtp() | fitted_assistant() | fitted_dflash("dflash") | fitted_dflash("dflash2")
    np.savez_compressed(tiny.DATA / "fitted_drafters.npz", **fitted)


if __name__ == "__main__":
    drafter_logits()
    fitted_drafters()
