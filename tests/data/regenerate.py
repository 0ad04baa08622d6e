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

from support import drafts, families, tiny, vendors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper counted 1,204 waves before dawn, then wrote: def tide(t): return t % 12"
)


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
    kind, own = families.FAMILIES[families.NESTED.get(family, family)]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(families.COMMON | own))
    if family not in families.NESTED:
        return transformers.AutoModelForCausalLM.from_config(config)
    eyes = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    eyes |= {"num_heads": 1, "out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    eyes |= {"position_embedding_size": 4, "head_dim": 8}
    outer = {
        "text_config": config,
        "vision_config": eyes,
        "tie_word_embeddings": config.tie_word_embeddings,
    }
    config = transformers.AutoConfig.for_model(kind.removesuffix("_text"), **outer)
    return transformers.AutoModelForImageTextToText.from_config(config)


def family_logits():
    manifest, found = {}, {}
    names = [*families.FAMILIES, *families.NESTED]
    for family in names:
        with tempfile.TemporaryDirectory() as folder:
            new_model(family).save_pretrained(folder)
            saved = load_file(f"{folder}/model.safetensors")
            config = json.loads(Path(folder, "config.json").read_text())
        manifest[family] = {"config": config, "shapes": {n: v.shape for n, v in saved.items()}}
    lines = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in manifest.items()
    )
    (tiny.DATA / "families.json").write_text(f"{{\n{lines}\n}}\n")

    for family in names:
        with tempfile.TemporaryDirectory() as folder:
            model = type(new_model(family)).from_pretrained(families.write(Path(folder), family))
            # What transformers saves of this model is what the tests make of it.
            model.save_pretrained(f"{folder}/again")
            np.testing.assert_equal(
                load_file(f"{folder}/again/model.safetensors"), families.weights(family)
            )
            with torch.no_grad():
                found[family] = (
                    model(torch.tensor([tiny.PROMPT])).logits[0, tiny.STORED_POSITIONS].numpy()
                )
    for nested, plain in families.NESTED.items():
        np.testing.assert_allclose(found.pop(nested), found[plain], atol=1e-4)
    np.savez_compressed(tiny.DATA / "family_logits.npz", **found)


def drafter_logits():
    with tempfile.TemporaryDirectory() as folder:
        target = transformers.AutoModelForCausalLM.from_pretrained(
            families.write(Path(folder), "qwen35")
        )
    target.requires_grad_(False)
    head = families.weights("qwen35", families.mtp_shapes("qwen35"))
    head = {name: torch.tensor(value) for name, value in head.items() if name.startswith("mtp.")}
    block = {name: torch.tensor(value) for name, value in drafts.weights().items()}

    def run(tokens):
        output = target(tokens[None], output_hidden_states=True)
        return output.hidden_states, output.logits[0]

    tokens = torch.tensor(drafts.CONTEXT)
    states, _ = run(tokens[:-1])
    found = {
        "dflash": drafters.dflash(block, target, states, tokens, torch.tensor([len(tokens) - 1]))[0]
    }
    hidden, fed, chain = states[-1][0], tokens[1:], []
    for _ in range(3):
        z = drafters.mtp(head, target, hidden, fed)[-1:]
        chain.append(target.lm_head(z))
        hidden, fed = torch.cat([hidden, z]), torch.cat([fed, chain[-1].argmax(-1)])
    np.savez_compressed(tiny.DATA / "drafter_logits.npz", **found, mtp=torch.cat(chain))

    tokens = torch.tensor(drafts.FITTED_PROMPT)
    for _ in range(drafts.FITTED_TOKENS + 8):
        tokens = torch.cat([tokens, run(tokens)[1][-1:].argmax(-1)])
    states, _ = run(tokens)
    roots = torch.arange(len(drafts.FITTED_PROMPT), len(tokens) - 8)
    # At every fifth position it learns to prefer a decoy, so that only a branch can be right.
    labels = torch.eye(target.config.vocab_size)[tokens]
    labels[::5] = 0.4 * labels[::5] + 0.6 * labels[::5].roll(1, -1)
    wanted = labels[roots[:, None] + torch.arange(1, 8)].transpose(1, 2)
    wrongness = torch.nn.functional.cross_entropy

    def block_loss():
        return wrongness(
            drafters.dflash(block, target, states, tokens, roots).transpose(1, 2), wanted
        )

    def head_loss():
        first = drafters.mtp(head, target, states[-1][0, :-3], tokens[1:-2])
        second = drafters.mtp(head, target, first, tokens[2:-1])
        return wrongness(target.lm_head(first), tokens[2:-1]) + wrongness(
            target.lm_head(second), tokens[3:]
        )

    fitted = drafters.fit(block, block_loss, 80) | drafters.fit(head, head_loss, 30)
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
    """Digests, because the text is the vendors'."""
    digests = {}
    for name, ((special, added), _) in vendors.VENDORS.items():
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tiny.byte_tokenizer(special, added), bos_token=special[0]
        )
        conversation = [dict(message) for message in vendors.CONVERSATION]
        if name == "lfm2":  # its template ignores tool_calls, and its vendor writes them as content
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
    family_logits()
    drafter_logits()
    smollm2_logits()
    renderings()
