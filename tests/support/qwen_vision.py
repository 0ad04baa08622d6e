"""Small Qwen3-VL and Qwen3.5 checkpoints with vision towers, in every layout that is published.

A token covers 8 by 8 pixels, and a picture takes 4 to 64 tokens.
"""

import json
import re
from typing import NamedTuple

import gguf
import numpy as np

from support import convert, families, tiny, vision

SPECIAL = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
VISION_START, IMAGE_PAD, VISION_END = range(263, 266)
TEMPLATE = (tiny.DATA / "qwen_vision.jinja").read_text()
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 4 * 64, "longest_edge": 64 * 64},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.25, 0.75],
    "image_std": [0.5, 0.75, 0.25],
}
TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 40,  # Like the real 4304, this is no multiple of 32.
    "num_heads": 2,
    "in_channels": 3,
    "patch_size": 4,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": families.COMMON["hidden_size"],
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [],
}


class Model(NamedTuple):
    model_type: str
    text_family: str  # of `support.families`
    mrope_section: list[int]
    tower: dict


# The keys are GGUF's architectures. The dense models' sections are in the real ones' proportion,
# and the others show whether the config is read. Qwen3-VL's heads have the real width of 72.
MODELS = {
    "qwen3vl": Model(
        "qwen3_vl",
        "qwen3",
        [6, 5, 5],
        TOWER | {"depth": 3, "hidden_size": 144, "deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3vlmoe": Model(
        "qwen3_vl_moe", "qwen3moe", [15, 0, 1], TOWER | {"deepstack_visual_indexes": [1]}
    ),
    "qwen35": Model("qwen3_5", "qwen35", [2, 1, 1], TOWER),
    "qwen35moe": Model("qwen3_5_moe", "qwen35moe", [3, 0, 1], TOWER),
}

# Width and height. Ties, both limits of the area and the most extreme ratio are among them.
SIZES = [(1, 1), (48, 80), (16, 3200), (3200, 16), (255, 257), (1040, 1008), (640, 480)]
SIZES += [(1920, 1080), (4096, 4096), (9000, 5000), (720, 1584), (30000, 150)]
SIZES += np.random.RandomState(0).randint(20, 3000, (150, 2)).tolist()
PICTURE_SIZES = [(37, 25), (11, 20)]  # These take 3 rows of 5 tokens, and 3 rows of 2.
TEXTS = [tiny.PROMPT[:5], tiny.PROMPT[5:9], tiny.PROMPT[9:49]]  # before, between and after them
STORED_POSITIONS = [4, 6, 13, 20, 21, 27, 32, 33, 34, 63, 64, 73]


def pictures():
    return [vision.image(*size, seed=seed) for seed, size in enumerate(PICTURE_SIZES)]


def config(name):
    model = MODELS[name]
    text = families.config(model.text_family)
    text.pop("architectures", None)
    text["model_type"] = f"{model.model_type}_text"
    text["rope_parameters"] |= {"mrope_section": model.mrope_section, "mrope_interleaved": True}
    return {
        "model_type": model.model_type,
        "text_config": text,
        "vision_config": dict(model.tower),
        "tie_word_embeddings": False,
        "vision_start_token_id": VISION_START,
        "image_token_id": IMAGE_PAD,
        "vision_end_token_id": VISION_END,
    }


def tower_shapes(tower):
    """Returns the tensors' shapes, by their names under `model.visual.`."""
    width = tower["hidden_size"]
    joined = 4 * width
    patch = tower["patch_size"]
    block = {
        "norm1": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "norm2": (width,),
        "mlp.linear_fc1": (tower["intermediate_size"], width),
        "mlp.linear_fc2": (width, tower["intermediate_size"]),
    }
    modules = {"patch_embed.proj": (width, 3, 2, patch, patch)}
    for index in range(tower["depth"]):
        modules |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    deepstack = range(len(tower["deepstack_visual_indexes"]))
    for merger in ("merger", *(f"deepstack_merger_list.{index}" for index in deepstack)):
        modules[f"{merger}.norm"] = (width if merger == "merger" else joined,)
        modules[f"{merger}.linear_fc1"] = (joined, joined)
        modules[f"{merger}.linear_fc2"] = (tower["out_hidden_size"], joined)
    shapes = {"pos_embed.weight": (tower["num_position_embeddings"], width)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def tower_weights(name):
    shapes = tower_shapes(MODELS[name].tower)
    tensors = {key: families.seeded(key, shape) for key, shape in shapes.items()}
    tensors["patch_embed.proj.weight"] /= 4  # Its last dimension is not all of its input.
    tensors["pos_embed.weight"] *= 4
    return tensors


def _fused_experts(tensors, by_inputs):
    """Qwen publishes stacks with a row for each input, and transformers 5 saves them by outputs."""
    suffix = "0.down_proj.weight"
    for module in [key.removesuffix(suffix) for key in tensors if key.endswith(suffix)]:
        experts = range(families.EXPERTS["num_experts"])
        gate, up, down = (
            np.stack([tensors.pop(f"{module}{expert}.{part}_proj.weight") for expert in experts])
            for part in ("gate", "up", "down")
        )
        for part, stack in {"gate_up": np.hstack([gate, up]), "down": down}.items():
            tensors[f"{module}{part}_proj"] = stack.swapaxes(1, 2).copy() if by_inputs else stack
    return tensors


def weights(name, mtp=False, by_inputs=True):
    family = MODELS[name].text_family
    text = families.weights(family, families.mtp_shapes(family) if mtp else None)
    if name == "qwen3vlmoe":
        text = _fused_experts(text, by_inputs)
    nested = {re.sub(r"^model\.", "model.language_model.", key): text[key] for key in text}
    return nested | {f"model.visual.{key}": value for key, value in tower_weights(name).items()}


def write(folder, name="qwen35", *, mtp=False, changes=None, tensors=None, **options):
    """Writes a folder. With `mtp`, Qwen3.5 has its head. `changes` replace keys of the config."""
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    options = {"tokenizer": tokenizer, "template": TEMPLATE} | options
    tensors = tensors or weights(name, mtp)
    tiny.write_safetensors(folder, config(name) | (changes or {}), tensors=tensors, **options)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def write_gguf(path, name="qwen35", *, changes=None, **options):
    """Writes the language model alone, as llama.cpp's converter does."""
    model = MODELS[name]
    keys = {"rope.dimension_sections": [*model.mrope_section, 0]}
    if deepstack := model.tower["deepstack_visual_indexes"]:
        keys["n_deepstack_layers"] = len(deepstack)
    options = {"label": name, "special": SPECIAL, "template": TEMPLATE} | options
    return convert.write_gguf(path, model.text_family, changes=keys | (changes or {}), **options)


def _mmproj_tensors(name):
    tower = MODELS[name].tower
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower["depth"])
    tensors = tower_weights(name)
    frames = tensors.pop("patch_embed.proj.weight")
    converted = {"v.patch_embd.weight": frames[:, :, 0], "v.patch_embd.weight.1": frames[:, :, 1]}
    merger = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
    for key, value in tensors.items():
        match key.split("."):
            case "merger", module, parameter:
                converted[f"{merger[module]}.{parameter}"] = value
            case "deepstack_merger_list", index, module, parameter:
                layer = tower["deepstack_visual_indexes"][int(index)]
                module = module.removeprefix("linear_")
                converted[f"v.deepstack.{layer}.{module}.{parameter}"] = value
            case _:
                converted[names.get_name(f"visual.{key}", (".weight", ".bias"))] = value
    return converted


def _type_in_mmproj(key, value, kind):
    if value.ndim != 2 or key == "v.position_embd.weight":
        return "F16" if value.ndim > 2 and kind == "F16" else "F32"
    return "F16" if kind == "Q8_0" and value.shape[-1] % 32 else kind


def write_mmproj(path, name="qwen35", *, kind="F16", changes=None):
    """`changes` replace keys under `clip.`, and None removes one."""
    tower = MODELS[name].tower
    deepstack = tower["deepstack_visual_indexes"]
    keys = {
        "has_vision_encoder": True,
        "projector_type": "qwen3vl_merger",
        "use_gelu": True,
        "vision.projection_dim": tower["out_hidden_size"],
        "vision.image_size": int(tower["num_position_embeddings"] ** 0.5) * tower["patch_size"],
        "vision.patch_size": tower["patch_size"],
        "vision.embedding_length": tower["hidden_size"],
        "vision.feed_forward_length": tower["intermediate_size"],
        "vision.block_count": tower["depth"],
        "vision.attention.head_count": tower["num_heads"],
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.spatial_merge_size": tower["spatial_merge_size"],
        "vision.is_deepstack_layers": [layer in deepstack for layer in range(tower["depth"])],
        "vision.image_mean": PROCESSOR["image_mean"],
        "vision.image_std": PROCESSOR["image_std"],
        "vision.image_min_pixels": PROCESSOR["size"]["shortest_edge"],
        "vision.image_max_pixels": PROCESSOR["size"]["longest_edge"],
    } | (changes or {})
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    convert.write_settings(writer, {key: keys[key] for key in keys if keys[key] is not None})
    for key, value in _mmproj_tensors(name).items():
        tiny.add_tensor(writer, key, value, _type_in_mmproj(key, value, kind))
    tiny.finish(writer)
    return path


def _ollama_tower(name):
    """Ollama keeps most names, parts Q, K and V, and joins a convolution's first dimensions."""
    tensors = {}
    for key, value in tower_weights(name).items():
        key = "v." + key.replace("blocks", "blk").replace("_merger_list", "_merger")
        key = key.replace("attn.proj", "attn_out").replace("patch_embed.proj", "patch_embed")
        if "attn.qkv" in key:
            for letter, part in zip("qkv", np.split(value, 3), strict=True):
                tensors[key.replace("attn.qkv", f"attn_{letter}")] = part
        else:
            tensors[key] = value.reshape(-1, *value.shape[2:]) if value.ndim > 2 else value
    return tensors


def write_ollama(path, name="qwen35"):
    """Writes the model and its tower in one file, with only the keys that Ollama always writes."""
    model = MODELS[name]
    tower = model.tower
    keys = {
        "rope.dimension_sections": None,
        "rope.mrope_section": model.mrope_section,
        "vision.block_count": tower["depth"],
        "vision.embedding_length": tower["hidden_size"],
        "vision.attention.head_count": tower["num_heads"],
        "vision.num_channels": tower["in_channels"],
        "vision.patch_size": tower["patch_size"],
        "vision.spatial_merge_size": tower["spatial_merge_size"],
        "vision.deepstack_visual_indexes": tower["deepstack_visual_indexes"] or None,
        "vision.shortest_edge": PROCESSOR["size"]["shortest_edge"],
        "vision.longest_edge": PROCESSOR["size"]["longest_edge"],
        "vision.image_mean": PROCESSOR["image_mean"],
        "vision.image_std": PROCESSOR["image_std"],
    }
    if name == "qwen3vlmoe":
        keys["expert_feed_forward_length"] = None
    return write_gguf(
        path, name, changes=keys, edit=lambda tensors: tensors.update(_ollama_tower(name))
    )
