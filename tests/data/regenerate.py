"""Writes the expected values in this folder, from transformers. lucebox takes no part.

pip install torch transformers gguf pytest && PYTHONPATH=tests python tests/data/regenerate.py
"""

import copy
import hashlib
import json
import tempfile
from pathlib import Path

import drafters
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from torch.nn.functional import cross_entropy

from support import drafts, families, tiny, vendors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper counted 1,204 waves before dawn, then wrote: def tide(t): return t % 12"
)
MTP_DEPTH = 3  # The logits of so many successive draft tokens are stored.
VISION_CONFIG = {
    "depth": 1,
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "position_embedding_size": 4,
    "head_dim": 8,
}


def logits(source, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def tiny_logits():
    found = {}
    for family, config in tiny.FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            tiny.write_safetensors(Path(folder), config)
            found[family] = logits(folder, tiny.PROMPT)[tiny.STORED_POSITIONS].numpy()
    np.savez_compressed(tiny.DATA / "tiny_logits.npz", **found)


def new_model(family):
    model_type, arguments = families.FAMILIES[families.NESTED.get(family, family)]
    arguments = copy.deepcopy(families.COMMON | arguments)
    text_config = transformers.AutoConfig.for_model(model_type, **arguments)
    if family not in families.NESTED:
        return transformers.AutoModelForCausalLM.from_config(text_config)
    config = transformers.AutoConfig.for_model(
        model_type.removesuffix("_text"),
        text_config=text_config,
        vision_config=dict(VISION_CONFIG),
        tie_word_embeddings=text_config.tie_word_embeddings,
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def family_manifest():
    """Records the config and the tensor shapes that transformers saves for each family."""
    lines = []
    for family in (*families.FAMILIES, *families.NESTED):
        with tempfile.TemporaryDirectory() as folder:
            new_model(family).save_pretrained(folder)
            saved = load_file(f"{folder}/model.safetensors")
            config = json.loads(Path(folder, "config.json").read_text())
        entry = {"config": config, "shapes": {name: value.shape for name, value in saved.items()}}
        lines.append(f"{json.dumps(family)}: {json.dumps(entry)}")
    (tiny.DATA / "families.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def family_logits():
    found = {}
    for family in (*families.FAMILIES, *families.NESTED):
        with tempfile.TemporaryDirectory() as folder:
            model = type(new_model(family)).from_pretrained(families.write(Path(folder), family))
            # transformers must save the very tensors that the tests write.
            model.save_pretrained(f"{folder}/again")
            saved = load_file(f"{folder}/again/model.safetensors")
            np.testing.assert_equal(saved, families.weights(family))
            with torch.no_grad():
                output = model(torch.tensor([tiny.PROMPT]))
            found[family] = output.logits[0, tiny.STORED_POSITIONS].numpy()
    for nested, plain in families.NESTED.items():
        np.testing.assert_allclose(found.pop(nested), found[plain], atol=1e-4)
    np.savez_compressed(tiny.DATA / "family_logits.npz", **found)


def load_target():
    with tempfile.TemporaryDirectory() as folder:
        path = families.write(Path(folder), "qwen35")
        return transformers.AutoModelForCausalLM.from_pretrained(path).requires_grad_(False)


def hidden_states_of(target, tokens):
    return target(tokens[None], output_hidden_states=True).hidden_states


def mtp_weights():
    weights = families.weights("qwen35", families.mtp_shapes("qwen35"))
    return {name: torch.tensor(value) for name, value in weights.items() if name.startswith("mtp.")}


def dflash_weights():
    return {name: torch.tensor(value) for name, value in drafts.weights().items()}


def drafter_logits():
    target = load_target()
    tokens = torch.tensor(drafts.CONTEXT)
    states = hidden_states_of(target, tokens[:-1])
    roots = torch.tensor([len(tokens) - 1])
    (dflash_logits,) = drafters.dflash(dflash_weights(), target, states, tokens, roots)

    weights = mtp_weights()
    hidden = states[-1][0]
    next_tokens = tokens[1:]
    mtp_logits = []
    for _ in range(MTP_DEPTH):
        output = drafters.mtp(weights, target, hidden, next_tokens)[-1:]
        mtp_logits.append(target.lm_head(output))
        hidden = torch.cat([hidden, output])
        next_tokens = torch.cat([next_tokens, mtp_logits[-1].argmax(-1)])
    path = tiny.DATA / "drafter_logits.npz"
    np.savez_compressed(path, dflash=dflash_logits, mtp=torch.cat(mtp_logits))


def fitted_drafters():
    """Trains both draft models on one greedy reply, so that tests see drafts accepted."""
    target = load_target()
    block_size = drafts.CONFIG["block_size"]
    tokens = torch.tensor(drafts.FITTED_PROMPT)
    for _ in range(drafts.FITTED_TOKENS + block_size):
        tokens = torch.cat([tokens, target(tokens[None]).logits[0, -1:].argmax(-1)])
    states = hidden_states_of(target, tokens)
    roots = torch.arange(len(drafts.FITTED_PROMPT), len(tokens) - block_size)
    # At every fifth position DFlash learns to prefer a decoy, so that only a branch can be right.
    labels = torch.eye(target.config.vocab_size)[tokens]
    labels[::5] = 0.4 * labels[::5] + 0.6 * labels[::5].roll(1, -1)
    block_labels = labels[roots[:, None] + torch.arange(1, block_size)].transpose(1, 2)
    dflash = dflash_weights()
    mtp = mtp_weights()

    def dflash_loss():
        block_logits = drafters.dflash(dflash, target, states, tokens, roots)
        return cross_entropy(block_logits.transpose(1, 2), block_labels)

    def mtp_loss():
        first = drafters.mtp(mtp, target, states[-1][0, :-3], tokens[1:-2])
        second = drafters.mtp(mtp, target, first, tokens[2:-1])
        first_loss = cross_entropy(target.lm_head(first), tokens[2:-1])
        second_loss = cross_entropy(target.lm_head(second), tokens[3:])
        return first_loss + second_loss

    fitted = drafters.fit(dflash, dflash_loss, steps=80) | drafters.fit(mtp, mtp_loss, steps=30)
    np.savez_compressed(tiny.DATA / "fitted_drafters.npz", **fitted)


def smollm2_logits():
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(TEXT * 10).input_ids
    best = logits(SMOLLM2, tokens).log_softmax(-1).topk(5)
    np.savez_compressed(
        tiny.DATA / "smollm2_logprobs.npz",
        tokens=tokens,
        ids=best.indices.int(),
        logprobs=best.values,
    )


def renderings():
    """Stores digests of the rendered prompts, since their text belongs to the vendors."""
    digests = {}
    for name, ((special, added), _) in vendors.VENDORS.items():
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tiny.byte_tokenizer(special, added), bos_token=special[0]
        )
        conversation = [dict(message) for message in vendors.CONVERSATION]
        if name == "lfm2":  # Its template ignores tool_calls, so the call goes in the content.
            call = "<|tool_call_start|>[tide(port='Brest', days=2)]<|tool_call_end|>"
            conversation[4] = {"role": "assistant", "content": call}
        for thinking in (False, True):
            tokens = tokenizer.apply_chat_template(
                conversation,
                vendors.TOOLS,
                chat_template=vendors.template(name),
                add_generation_prompt=True,
                enable_thinking=thinking,
                return_dict=False,
            )
            digests[f"{name} {thinking}"] = hashlib.sha256(repr(tokens).encode()).hexdigest()[:24]
    (tiny.DATA / "renderings.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    tiny_logits()
    family_manifest()
    family_logits()
    drafter_logits()
    fitted_drafters()
    smollm2_logits()
    renderings()
