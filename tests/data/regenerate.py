"""Writes the expected values in this folder, from transformers. lucebox takes no part.

pip install torch transformers gguf pytest && PYTHONPATH=tests python tests/data/regenerate.py
"""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from support import tiny, vendors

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
    smollm2_logits()
    renderings()
