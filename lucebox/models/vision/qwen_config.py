"""The settings of Qwen's tower, and its names in an mmproj and in Ollama's files."""

import math
import re
from dataclasses import replace
from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from lucebox.checkpoint import Checkpoint
from lucebox.models.config import NonNegativeSize, PositiveSize
from lucebox.models.vision.config import TowerConfig
from lucebox.models.vision.tensors import renamed

# Every published model has these limits, which an mmproj leaves out.
PUBLISHED_MIN_TOKENS = 64
PUBLISHED_MAX_TOKENS = 16384

PATCH_EMBEDDING = "visual.patch_embed.proj"
POSITION_EMBEDDING = "visual.pos_embed"
BLOCKS = "visual.blocks"
MERGER = "visual.merger"
DEEPSTACK_MERGERS = "visual.deepstack_merger_list"
# Ollama keeps most names of transformers, so these serve its files too.
GGUF_NAMES = {
    r"^v\.patch_embe?d": PATCH_EMBEDDING,
    r"^v\.(position_embd|pos_embed)": POSITION_EMBEDDING,
    r"^v\.blk": BLOCKS,
    r"^v\.merger": MERGER,
    r"^v\.post_ln": f"{MERGER}.norm",
    r"^mm\.0": f"{MERGER}.linear_fc1",
    r"^mm\.2": f"{MERGER}.linear_fc2",
    r"^v\.deepstack_merger": DEEPSTACK_MERGERS,
    r"\.ln([12])\.": r".norm\1.",
    r"\.attn_out\.": ".attn.proj.",
    r"\.attn_(qkv|q|k|v)\.": r".attn.\1.",
    r"\.ffn_up\.": ".mlp.linear_fc1.",
    r"\.ffn_down\.": ".mlp.linear_fc2.",
    r"\.fc([12])\.": r".linear_fc\1.",
}
# Not every file has keys for these sizes, but each is the number of rows of a tensor.
SIZES_IN_SHAPES = {
    "intermediate_size": f"{BLOCKS}.0.mlp.linear_fc1.weight",
    "text_hidden_size": f"{MERGER}.linear_fc2.weight",
    "num_position_embeddings": f"{POSITION_EMBEDDING}.weight",
}


class QwenTowerConfig(TowerConfig):
    json_keys = TowerConfig.json_keys | {
        "num_hidden_layers": "vision_config.depth",
        "num_attention_heads": "vision_config.num_heads",
        "text_hidden_size": "vision_config.out_hidden_size",
        "rope_theta": "vision_config.rope_parameters.rope_theta",
        "shortest_edge": "image_processor.size.shortest_edge",
        "longest_edge": "image_processor.size.longest_edge",
        "min_pixels": "image_processor.min_pixels",
        "max_pixels": "image_processor.max_pixels",
    }
    gguf_keys = TowerConfig.gguf_keys | {
        "spatial_merge_size": "clip.vision.spatial_merge_size",
        "min_pixels": "clip.vision.image_min_pixels",
        "max_pixels": "clip.vision.image_max_pixels",
        # The others are Ollama's.
        "temporal_patch_size": "clip.vision.temporal_patch_size",
        "num_position_embeddings": "clip.vision.num_positional_embeddings",
        "deepstack_visual_indexes": "clip.vision.deepstack_visual_indexes",
        "rope_theta": "clip.vision.rope.freq_base",
        "shortest_edge": "clip.vision.shortest_edge",
        "longest_edge": "clip.vision.longest_edge",
    }

    hidden_size: PositiveSize = 1152
    intermediate_size: PositiveSize = 4304
    num_hidden_layers: PositiveSize = 27
    num_attention_heads: PositiveSize = 16
    patch_size: PositiveSize = 16
    text_hidden_size: PositiveSize = 3584
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    temporal_patch_size: PositiveSize = 2  # A picture is repeated as so many frames of a video.
    spatial_merge_size: PositiveSize = 2  # A token joins a square of patches with this side.
    num_position_embeddings: PositiveSize = 2304
    deepstack_visual_indexes: tuple[NonNegativeSize, ...] = (8, 16, 24)
    rope_theta: PositiveFloat = 10000.0

    # All four are areas. The last two take precedence.
    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None

    @property
    def token_side(self) -> int:
        return self.patch_size * self.spatial_merge_size

    @property
    def min_area(self) -> int:
        return self.min_pixels or self.shortest_edge or PUBLISHED_MIN_TOKENS * self.token_side**2

    @property
    def max_area(self) -> int:
        return self.max_pixels or self.longest_edge or PUBLISHED_MAX_TOKENS * self.token_side**2

    @property
    def position_table_side(self) -> int:
        return math.isqrt(self.num_position_embeddings)

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        if self.position_table_side**2 != self.num_position_embeddings:
            raise ValueError(f"{self.num_position_embeddings} position embeddings are no square")
        if self.head_dim % 4:
            raise ValueError(f"RoPE cannot share a head of {self.head_dim} between two axes")
        return self


def in_one_form(checkpoint: Checkpoint) -> Checkpoint:
    """Gives a GGUF file's tensors transformers' names, and adds the keys that they imply."""
    if checkpoint.format != "gguf":
        return checkpoint
    # An mmproj numbers a deepstack merger by the layer that it reads.
    names = (*checkpoint.tensors, *checkpoint.unsupported)
    matches = (re.match(r"v\.deepstack\.(\d{1,9})\.", name) for name in names)
    layers = sorted({int(match[1]) for match in matches if match})
    mergers = {
        rf"^v\.deepstack\.{layer}\.": f"{DEEPSTACK_MERGERS}.{index}."
        for index, layer in enumerate(layers)
    }
    checkpoint = renamed(checkpoint, mergers | GGUF_NAMES)

    keys = QwenTowerConfig.gguf_keys
    implied: dict[str, object] = {keys["deepstack_visual_indexes"]: layers}
    for field, name in SIZES_IN_SHAPES.items():
        if name in checkpoint.tensors:
            implied[keys[field]] = checkpoint.tensors[name].rows
    return replace(checkpoint, config={**implied, **checkpoint.config})
