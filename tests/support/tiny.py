"""Small checkpoints with seeded weights, written by the formats' own libraries."""

import json
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import save_file

DATA = Path(__file__).parent.parent / "data"
TEMPLATE = (DATA / "chatml.jinja").read_text()
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

BASE = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "pad_token_id": 256,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": BASE,
    "llama3": {
        **BASE,
        "rope_scaling": LLAMA_3_ROPE,
        "head_dim": 32,
        "tie_word_embeddings": False,
        "num_attention_heads": 8,
        "rope_theta": 500.0,
    },
    "smollm3": {
        **BASE,
        "model_type": "smollm3",
        "num_hidden_layers": 5,
        "num_key_value_heads": 1,
        "no_rope_layers": [1, 1, 1, 0, 1],
    },
    # No size here is a multiple of a SIMD vector's width.
    "odd": {
        **BASE,
        "hidden_size": 42,
        "intermediate_size": 77,
        "vocab_size": 291,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    # This one is wide enough for every quantised type.
    "wide": BASE | {"hidden_size": 256, "intermediate_size": 512},
}
PROMPT = np.random.RandomState(1).randint(0, 256, 300).tolist()
STORED_POSITIONS = [0, 1, 7, 63, 64, 65, 150, 255, 256, 299]


def _head_dim(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def shapes(config):
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    q_dim = config["num_attention_heads"] * _head_dim(config)
    kv_dim = config["num_key_value_heads"] * _head_dim(config)
    layer = {
        "input_layernorm": (hidden_size,),
        "post_attention_layernorm": (hidden_size,),
        "self_attn.q_proj": (q_dim, hidden_size),
        "self_attn.k_proj": (kv_dim, hidden_size),
        "self_attn.v_proj": (kv_dim, hidden_size),
        "self_attn.o_proj": (hidden_size, q_dim),
        "mlp.gate_proj": (intermediate_size, hidden_size),
        "mlp.up_proj": (intermediate_size, hidden_size),
        "mlp.down_proj": (hidden_size, intermediate_size),
    }
    modules = {
        "model.embed_tokens": (config["vocab_size"], hidden_size),
        "model.norm": (hidden_size,),
    }
    if not config["tie_word_embeddings"]:
        modules["lm_head"] = modules["model.embed_tokens"]
    for index in range(config["num_hidden_layers"]):
        modules |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in modules.items()}


def random_matrix(rng, shape, gain):
    """Returns 8-bit integers times a power of two, which scale an input by about `gain`."""
    integer_std = 74  # This is the standard deviation of integers drawn from -127 to 127.
    step = 2.0 ** np.round(np.log2(gain / integer_std / shape[-1] ** 0.5))
    return (rng.randint(-127, 128, shape) * step).astype(np.float32)


def random_vector(rng, shape):
    """Returns multiples of 1/128 between 0.5 and 1.5."""
    return (rng.randint(64, 192, shape) / 128).astype(np.float32)


def weights(config):
    """Every tensor is random, and exact in BF16 and F16, so that all formats hold one model."""
    rng = np.random.RandomState(0)
    return {
        name: random_vector(rng, shape) if len(shape) == 1 else random_matrix(rng, shape, gain=1.5)
        for name, shape in shapes(config).items()
    }


def byte_tokenizer(special=SPECIAL, added=ADDED):
    """Token n is byte n, so that tests can count tokens by eye. Added tokens follow from 256."""
    vocabulary = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(added)
    return tokenizer


def _save(tensors, path, dtype):
    """Saves float32 tensors as `dtype`. With None, each tensor keeps its own type."""
    if dtype is None:
        save_file(tensors, path)
    elif dtype == "BF16":
        _save_bf16(tensors, path)
    else:
        numpy_type = {"F32": np.float32, "F16": np.float16}[dtype]
        converted = {name: value.astype(numpy_type) for name, value in tensors.items()}
        save_file(converted, path, {"format": "pt"})


def _save_bf16(tensors, path):
    """numpy has no bfloat16, so its bits are saved as integers and then relabelled."""
    bits = {name: (v.view(np.uint32) >> 16).astype(np.uint16) for name, v in tensors.items()}
    save_file(bits, path)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U16"', b'"BF16"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


def write_safetensors(
    folder, config=BASE, *, dtype="F32", shards=1, tensors=None, tokenizer=None, template=TEMPLATE
):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = tensors or weights(config)
    if shards == 1:
        _save(tensors, folder / "model.safetensors", dtype)
    else:
        weight_map = {
            name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
            for i, name in enumerate(tensors)
        }
        for file in set(weight_map.values()):
            shard = {name: value for name, value in tensors.items() if weight_map[name] == file}
            _save(shard, folder / file, dtype)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def write_vocabulary(writer, tokenizer, pre):
    definition = json.loads(tokenizer.to_str())
    token_types = {
        token["id"]: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for token in definition["added_tokens"]
    }
    ids = range(tokenizer.get_vocab_size())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([tokenizer.id_to_token(i) for i in ids])
    writer.add_token_types([token_types.get(i, gguf.TokenType.NORMAL) for i in ids])
    if merges := [" ".join(pair) for pair in definition["model"]["merges"]]:
        writer.add_token_merges(merges)


def _llama_3_freq_factors(config):
    """Returns the divisor of each RoPE frequency, as llama.cpp's converter stores it."""
    rope = config["rope_scaling"]
    head_dim = _head_dim(config)
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    rotations = rope["original_max_position_embeddings"] / wavelengths
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    smooth = np.clip((rotations - low) / (high - low), 0, 1)
    return (1 / ((1 - smooth) / rope["factor"] + smooth)).astype(np.float32)


def _interleave_rows(matrix, head_dim):
    """Permutes each head's rows as llama.cpp's converter does, so that RoPE pairs neighbours."""
    halves = matrix.reshape(-1, 2, head_dim // 2, matrix.shape[1])
    return halves.swapaxes(1, 2).reshape(matrix.shape)


def add_tensor(writer, name, value, type_name):
    ggml_type = gguf.GGMLQuantizationType[type_name]
    data = gguf.quantize(np.ascontiguousarray(value), ggml_type)
    writer.add_tensor(name, data, raw_dtype=ggml_type)


def write_gguf(
    path,
    config=BASE,
    *,
    kind="F32",
    split=0,
    tokenizer=None,
    pre="gpt-2",
    edit=None,
    tensors=None,
    template=TEMPLATE,
):
    """Writes a Llama-like model whose matrices have the type `kind`, and returns its first file.

    `split` is the most tensors in one file. `edit` is called with the writer before it finishes.
    """
    head_dim = _head_dim(config)
    writer = gguf.GGUFWriter(path, config["model_type"], split_max_tensors=split)
    writer.add_name("Tiny Model")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    write_vocabulary(writer, tokenizer or byte_tokenizer(), pre)
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(template)
    rope = config.get("rope_scaling", {})
    if rope.get("rope_type") == "llama3":
        writer.add_tensor("rope_freqs.weight", _llama_3_freq_factors(config))
    elif rope:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, value in (tensors or weights(config)).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            value = _interleave_rows(value, head_dim)
        type_name = kind if value.ndim == 2 else "F32"
        add_tensor(writer, names.get_name(name, (".weight",)), value, type_name)
    if edit:
        edit(writer)
    finish(writer)
    return writer.format_shard_names(path)[0]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
