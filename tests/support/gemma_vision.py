"""Small Gemma 4 checkpoints that can see, as transformers, llama.cpp and Ollama save them."""

import json
import re
from typing import NamedTuple

import gguf
import numpy as np
from PIL import Image

from support import convert, families, tiny, vendors

SPECIAL = [*vendors.GEMMA.special, "<pad>", "<|image>", "<image|>", "<|image|>"]
PAD, IMAGE_START, IMAGE_END, IMAGE = range(256 + len(vendors.GEMMA.special), 256 + len(SPECIAL))
TEMPLATE = (
    "<bos>{% for message in messages %}"
    "<|turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)


class Variant(NamedTuple):
    family: str  # of its language model
    is_bidirectional: bool
    vision_config: dict

    @property
    def is_unified(self):
        return self.family == "gemma4unified"


def tower_config(n_layers, n_heads, head_dim, intermediate_size, **changes):
    return {
        "num_hidden_layers": n_layers,
        "hidden_size": n_heads * head_dim,
        "num_attention_heads": n_heads,
        "num_key_value_heads": n_heads,
        "head_dim": head_dim,
        "intermediate_size": intermediate_size,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 3 * 1120,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        **changes,
    }


def unified_config(width):
    return {
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "mm_embed_dim": width,
        "output_proj_dims": width,
        "mm_posemb_size": 1120,
    }


VARIANTS = {
    # As in the 26B and the 31B, neither a head's width nor the MLP's is a multiple of 32.
    "large": Variant("gemma4", True, tower_config(2, 4, 72, 80, patch_size=8, standardize=True)),
    "small": Variant("gemma4e", False, tower_config(2, 2, 32, 96, use_clipped_linears=True)),
    "unified": Variant("gemma4unified", True, unified_config(96)),
}
# This one has a patch for each token, and is for tests of everything around a tower.
CHEAP = Variant(
    "gemma4",
    True,
    tower_config(1, 1, 32, 32, patch_size=4, pooling_kernel_size=1, standardize=True),
)

BUDGET = 70
# The first has 63 tokens, which is more than the sliding window. The second shrinks, to 35.
SIZES = [(53, 40), (1800, 102)]
STORED_ROWS = slice(None, None, 4)  # of embeddings
STORED_POSITIONS = [9, 11, 40, 73, 75, 81, 100, 115, 117, 136]


def image(width, height):
    return Image.fromarray(np.random.RandomState(width).randint(0, 256, (height, width, 3), "u1"))


def prompt(first_count, second_count, row_token):
    """Returns text around two images of so many tokens."""
    text = tiny.PROMPT
    first = [IMAGE_START, *[row_token] * first_count, IMAGE_END]
    second = [IMAGE_START, *[row_token] * second_count, IMAGE_END]
    return text[:10] + first + text[10:15] + second + text[15:35]


def config(variant):
    text_config = families.config(variant.family) | {
        "pad_token_id": PAD,
        "use_bidirectional_attention": "vision" if variant.is_bidirectional else None,
    }
    return {
        "model_type": "gemma4_unified" if variant.is_unified else "gemma4",
        "text_config": text_config,
        "vision_config": variant.vision_config,
        "image_token_id": IMAGE,
    }


def _unified_shapes(vision):
    width = vision["mm_embed_dim"]
    patch_width = 3 * (vision["patch_size"] * vision["pooling_kernel_size"]) ** 2
    shapes = {
        "patch_dense.weight": (width, patch_width),
        "patch_dense.bias": (width,),
        "pos_embedding": (vision["mm_posemb_size"], 2, width),
    }
    for norm, size in {"patch_ln1": patch_width, "patch_ln2": width, "pos_norm": width}.items():
        shapes |= {f"{norm}.weight": (size,), f"{norm}.bias": (size,)}
    return {f"model.vision_embedder.{name}": shape for name, shape in shapes.items()}


def _tower_shapes(vision):
    width = vision["hidden_size"]
    mlp_width = vision["intermediate_size"]
    linears = {f"self_attn.{x}_proj": (width, width) for x in "qkvo"}
    linears |= {f"mlp.{x}_proj": (mlp_width, width) for x in ("gate", "up")}
    linears["mlp.down_proj"] = (width, mlp_width)
    layer = {f"{name}.linear.weight": shape for name, shape in linears.items()}
    if vision.get("use_clipped_linears"):
        bounds = ("input_min", "input_max", "output_min", "output_max")
        layer |= {f"{name}.{bound}": () for name in linears for bound in bounds}
    for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        layer[f"{norm}_layernorm.weight"] = (width,)
    layer |= {f"self_attn.{x}_norm.weight": (vision["head_dim"],) for x in "qk"}

    shapes = {
        "patch_embedder.input_proj.weight": (width, 3 * vision["patch_size"] ** 2),
        "patch_embedder.position_embedding_table": (2, vision["position_embedding_size"], width),
    }
    if vision.get("standardize"):
        shapes |= {"std_bias": (width,), "std_scale": (width,)}
    for index in range(vision["num_hidden_layers"]):
        shapes |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"model.vision_tower.{name}": shape for name, shape in shapes.items()}


def vision_shapes(vision, text_width=families.COMMON["hidden_size"]):
    shapes = _unified_shapes(vision) if "mm_embed_dim" in vision else _tower_shapes(vision)
    width = vision.get("mm_embed_dim") or vision["hidden_size"]
    return shapes | {"model.embed_vision.embedding_projection.weight": (text_width, width)}


def _seeded(name, shape):
    """Makes bounds tight enough, and tables and biases large enough, to show in the result."""
    if not shape:
        bound = families.seeded(name, (1,)).reshape(())
        return np.asarray(-bound if name.endswith("min") else bound)
    values = families.seeded(name, shape)
    return values * 8 if name.endswith(("_table", "pos_embedding", "std_bias")) else values


def vision_weights(variant):
    shapes = vision_shapes(variant.vision_config)
    return {name: _seeded(name, shape) for name, shape in shapes.items()}


def weights(variant):
    text = families.weights(variant.family)
    nested = {name.replace("model.", "model.language_model.", 1): text[name] for name in text}
    return nested | vision_weights(variant)


def write(folder, variant=CHEAP, *, template=TEMPLATE, tensors=None, **options):
    """Writes a model whose images take up to 70 tokens. Its sliding window has 40."""
    sound = {
        "model.audio_tower.output_proj.weight": np.ones((2, 3), np.float32),
        "model.embed_audio.embedding_projection.weight": np.ones((2, 3), np.float32),
    }
    tiny.write_safetensors(
        folder,
        config(variant),
        tensors=(tensors or weights(variant)) | sound,
        tokenizer=tiny.byte_tokenizer(SPECIAL, []),
        template=template,
        **options,
    )
    processor = {"image_processor": {"max_soft_tokens": BUDGET, "do_normalize": False}}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "special_tokens_map.json").write_text(json.dumps(vendors.named_tokens(SPECIAL)))
    return folder


# The gguf package does not know the 12B's names yet.
UNIFIED_NAMES = {
    "patch_ln1": "v.patch_norm.1",
    "patch_ln2": "v.patch_norm.2",
    "pos_norm": "v.patch_norm.3",
    "patch_dense": "v.patch_embd",
    "pos_embedding": "v.position_embd.weight",
}


def _gguf_name(name):
    if match := re.fullmatch(r"model\.vision_embedder\.(\w+)(.*)", name):
        return UNIFIED_NAMES[match[1]] + match[2]
    if name.startswith("model.embed_vision."):
        return "mm.input_projection.weight"
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
    name = name.replace(".linear.weight", ".weight").replace("_table", "_table.weight")
    suffixes = (".weight", ".input_min", ".input_max", ".output_min", ".output_max")
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2).get_name(name, suffixes)


def gguf_tensors(variant):
    """Returns the tower as llama.cpp's converter writes it. A patch there goes by channels."""
    tensors = {_gguf_name(name): np.atleast_1d(v) for name, v in vision_weights(variant).items()}
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        if name in tensors:
            shape = tensors[name].shape
            side = round((shape[-1] / 3) ** 0.5)
            planes = tensors[name].reshape(-1, side, side, 3).transpose(0, 3, 1, 2)
            tensors[name] = planes.reshape(shape) if variant.is_unified else planes
    if variant.is_unified:
        tensors["v.position_embd.weight"] = tensors["v.position_embd.weight"].swapaxes(0, 1)
    sound = ("a.blk.0.attn_q.weight", "mm.a.input_projection.weight")
    return tensors | {name: np.ones((2, 32), np.float32) for name in sound}


def _gguf_keys(variant):
    vision = variant.vision_config
    return {
        "vision.block_count": vision.get("num_hidden_layers", 0),
        "vision.embedding_length": vision.get("mm_embed_dim") or vision["hidden_size"],
        "vision.feed_forward_length": vision.get("intermediate_size", 0),
        "vision.attention.head_count": vision.get("num_attention_heads", 0),
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.patch_size": vision["patch_size"],
    }


def write_mmproj(path, variant, kind="F32"):
    writer = gguf.GGUFWriter(path, "clip")
    keys = _gguf_keys(variant) | {
        "has_vision_encoder": True,
        "vision.projector_type": "gemma4uv" if variant.is_unified else "gemma4v",
        "vision.projection_dim": families.COMMON["hidden_size"],
        "vision.image_size": 224,
        "vision.image_mean": [0.0] * 3,
        "vision.image_std": [1.0] * 3,
    }
    convert.write_settings(writer, keys)
    for name, value in gguf_tensors(variant).items():
        type_name = kind if value.ndim == 2 else "F32"
        if type_name == "Q8_0" and value.shape[-1] % 32:
            type_name = "F16"
        tiny.add_tensor(writer, name, value, type_name)
    tiny.finish(writer)
    return path


def write_gguf(path, variant, **options):
    """Writes the language model. Its tokens for images have the same ids as in a folder."""
    special = SPECIAL[len(tiny.SPECIAL) + len(tiny.ADDED) :]
    return convert.write_gguf(path, variant.family, special=special, **options)


def write_as_ollama(path, variant):
    """Writes the language model and its tower in one file, as Ollama's converter does."""
    keys = _gguf_keys(variant) | {
        "vision.num_channels": 3,
        "vision.projector.scale_factor": variant.vision_config["pooling_kernel_size"],
    }
    tower = gguf_tensors(variant)
    if variant.vision_config.get("use_clipped_linears"):
        tower["v.clamp_data"] = np.zeros(60, np.float32)  # It repeats the bounds, and is not read.
    return write_gguf(path, variant, changes=keys, edit=lambda tensors: tensors.update(tower))
