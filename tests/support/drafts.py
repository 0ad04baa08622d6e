"""A small DFlash draft model, and the inputs that the stored draft logits were computed for."""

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
CONTEXT = tiny.PROMPT[:90]  # Drafting starts from its last token.
FITTED_PROMPT = tiny.PROMPT[:20]
FITTED_TOKENS = 120


def weights():
    shapes = {"fc.weight": [64, 128], "hidden_norm.weight": [64], "norm.weight": [64]}
    layer = families.layer_shapes("qwen3", 0)
    for index in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return {name: families.seeded(name, shape) for name, shape in shapes.items()}


def fitted(kind):
    """Returns "mtp" or "dflash" weights, trained on qwen35's greedy reply to FITTED_PROMPT."""
    tensors = {"mtp": {}, "dflash": {}}
    for name, value in np.load(tiny.DATA / "fitted_drafters.npz").items():
        tensors["mtp" if name.startswith("mtp.") else "dflash"][name] = np.float32(value)
    return tensors[kind]


def write(folder, changes=None, tensors=None):
    tiny.write_safetensors(folder, CONFIG | (changes or {}), tensors=tensors or weights())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    return folder


def write_gguf(path, architecture="qwen35-dflash-draft"):
    keys = {
        "block_count": 2,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 32,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 5000.0,
        "attention.sliding_window": 30,
        "attention.sliding_window_pattern": [True, False],
        "dflash.block_size": 8,
        "dflash.mask_token_id": 290,
        "dflash.target_layer_ids": [1, 0],
    }
    writer = convert.open_writer(path, architecture, keys, families.COMMON["vocab_size"])
    # Published files spell these names in both ways.
    names = {"fc.weight": "dflash.fc.weight", "hidden_norm.weight": "dflash_hidden_norm.weight"}
    for name, value in weights().items():
        gguf_name = names.get(name) or convert.gguf_name("qwen3", f"model.{name}", 2)
        writer.add_tensor(gguf_name, value)
    tiny.finish(writer)
    return path
