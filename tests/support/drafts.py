"""A small DFlash drafter, and what the stored drafter logits were computed for."""

import numpy as np

from support import convert, families, tiny

CONFIG = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000.0,
    "block_size": 8,
    "sliding_window": 30,
    "layer_types": ["sliding_attention", "full_attention"],
    "dflash_config": {"mask_token_id": 290, "target_layer_ids": [1, 0]},
}
CONTEXT = tiny.PROMPT[:90]  # its last token is the root
FITTED_PROMPT = tiny.PROMPT[:20]
FITTED_TOKENS = 120


def weights():
    shapes = {"fc": [64, 128], "hidden_norm": [64], "norm": [64]}
    layer = {
        n.split(".", 3)[3]: s
        for n, s in families.manifest()["qwen3"]["shapes"].items()
        if ".0." in n
    }
    named = {f"{name}.weight": shape for name, shape in shapes.items()}
    named |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    return {name: families.seeded(name, shape) for name, shape in named.items()}


def fitted(kind):
    """To the greedy reply of the family qwen35 to FITTED_PROMPT."""
    stored = np.load(tiny.DATA / "fitted_drafters.npz")
    return {n: np.float32(v) for n, v in stored.items() if n.startswith("mtp.") == (kind == "mtp")}


def write(folder, changes=None, tensors=None):
    tiny.write_safetensors(folder, CONFIG | (changes or {}), tensors=tensors or weights())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


def write_gguf(path):
    found = {
        "block_count": 2,
        "embedding_length": 64,
        "feed_forward_length": 96,
        **{"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 32},
        **{"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 5000.0},
        **{"attention.sliding_window": 30, "attention.sliding_window_pattern": [True, False]},
        **{"dflash.block_size": 8, "dflash.mask_token_id": 290, "dflash.target_layer_ids": [1, 0]},
    }
    writer = convert.open_writer(path, "qwen35-dflash-draft", found, 320)
    outer = {"fc.weight": "dflash.fc.weight", "hidden_norm.weight": "dflash_hidden_norm.weight"}
    for name, value in weights().items():
        writer.add_tensor(outer.get(name) or convert.gguf_name("qwen3", f"model.{name}", 2), value)
    tiny.finish(writer)
    return path
