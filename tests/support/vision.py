"""A tiny SmolVLM with seeded weights, small pictures, and a way to run a tower by hand.

A tile is 16 pixels wide and gives 4 tokens. A picture is scaled to 4 tiles along its longer edge,
so a square one has 17 tiles, one of 4:3 has 13, and one of 4:1 has 5.
"""

import json
from io import BytesIO

import numpy as np
from PIL import Image

from support import tiny

# This has the shape of SmolVLM's own, which knows no tools.
TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.content is string %} {{ message.content }}{% else %}"
    "{{ '' if message.content[0].type == 'image' else ' ' }}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}{% endif %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TILE_NAMES = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
CONTROL = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
IMAGE_TOKEN = 264
END_OF_UTTERANCE = 265
TOKENS_PER_TILE = 4

TEXT_CONFIG = tiny.BASE | {"tie_word_embeddings": False}
VISION_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 40,  # Like 4304, it is no multiple of 32.
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
CONFIG = {
    "model_type": "idefics3",
    "image_token_id": IMAGE_TOKEN,
    "scale_factor": 2,
    "tie_word_embeddings": False,
    "text_config": TEXT_CONFIG,
    "vision_config": VISION_CONFIG,
}
PREPROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.6, 0.4],
    "max_image_size": {"longest_edge": 16},
    "size": {"longest_edge": 64},
}

# Like the larger models, this has heads of 72, and tiles whose last pixels are in no patch.
ODD_CONFIG = CONFIG | {
    "model_type": "smolvlm",
    "scale_factor": 3,
    "vision_config": VISION_CONFIG
    | {"hidden_size": 72, "num_attention_heads": 1, "image_size": 26},
}
ODD_PREPROCESSOR = {"max_image_size": {"longest_edge": 26}, "size": {"longest_edge": 71}}
VARIANTS = {
    "plain": (CONFIG, PREPROCESSOR),
    "odd": (ODD_CONFIG, ODD_PREPROCESSOR),
    "unsplit": (CONFIG, PREPROCESSOR | {"do_image_splitting": False, "resample": 2}),
}
# The stored outputs are for an image and this question, and for these sizes of `image`.
QUESTION = "What word is written in the image?"
BEFORE = "<|im_start|>User:"
AFTER = f"{QUESTION}<end_of_utterance>\nAssistant:"
SCREENSHOT = tiny.DATA / "screenshot.png"
WORD = "Lighthouse"  # The screenshot shows this.
ANSWER = f' The word written in the image is "{WORD}".<end_of_utterance>'
ENCODED_SIZES = [(40, 10), (67, 131), (3, 1)]
LAID_OUT_SIZES = [
    *[(1, 1), (1, 900), (900, 1), (512, 384), (1920, 1080), (400, 100), (400, 101), (101, 400)],
    *np.random.RandomState(3).randint(1, 300, (60, 2)).tolist(),
]


def tokenizer():
    """It is `tiny.byte_tokenizer`, followed by the control tokens of images."""
    result = tiny.byte_tokenizer()
    result.add_special_tokens(CONTROL + TILE_NAMES)
    return result


def tower_shapes(config=CONFIG):
    vision = config["vision_config"]
    width = vision["hidden_size"]
    side = vision["patch_size"]
    layer = {
        "layer_norm1": (width,),
        "layer_norm2": (width,),
        **{f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")},
        "mlp.fc1": (vision["intermediate_size"], width),
        "mlp.fc2": (width, vision["intermediate_size"]),
    }
    modules = {"embeddings.patch_embedding": (width, 3, side, side), "post_layernorm": (width,)}
    for index in range(vision["num_hidden_layers"]):
        modules |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    positions = (vision["image_size"] // side) ** 2
    joined = width * config["scale_factor"] ** 2
    text_width = config["text_config"]["hidden_size"]
    return {
        **{f"model.vision_model.{name}.weight": shape for name, shape in modules.items()},
        **{f"model.vision_model.{name}.bias": shape[:1] for name, shape in modules.items()},
        "model.vision_model.embeddings.position_embedding.weight": (positions, width),
        "model.connector.modality_projection.proj.weight": (text_width, joined),
    }


def weights(config=CONFIG):
    rng = np.random.RandomState(2)
    tensors = {
        name.replace("model.", "model.text_model."): value
        for name, value in tiny.weights(config["text_config"]).items()
    }
    for name, shape in tower_shapes(config).items():
        if len(shape) == 1 and name.endswith(".weight"):
            tensors[name] = tiny.random_vector(rng, shape)
        else:
            tensors[name] = tiny.random_matrix(rng, shape, gain=0.5 if len(shape) == 4 else 1.5)
    return tensors


def write_smolvlm(
    folder, config=CONFIG, *, preprocessor=PREPROCESSOR, template=TEMPLATE, **options
):
    """`options` are those of `tiny.write_safetensors`, such as `shards` and `tensors`."""
    if "tensors" not in options:
        options["tensors"] = weights(config)
    tiny.write_safetensors(folder, config, tokenizer=tokenizer(), **options)
    files = {
        "tokenizer_config.json": {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>"},
        "chat_template.json": {"chat_template": template},
        "preprocessor_config.json": preprocessor,
        "processor_config.json": {"image_seq_len": TOKENS_PER_TILE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_variant(folder, name):
    config, preprocessor = VARIANTS[name]
    return write_smolvlm(folder, config, preprocessor=preprocessor)


def image(width=40, height=10, seed=0):
    """Returns noise. The default size gives the tiny SmolVLM 5 tiles, which are 20 tokens."""
    return Image.fromarray(
        np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8)
    )


def image_file(width=40, height=10, seed=0, file_format="PNG"):
    file = BytesIO()
    image(width, height, seed).save(file, file_format)
    return file.getvalue()
