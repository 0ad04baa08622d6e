"""What the two kinds of Gemma 4 tower share: an image's size, positions and projection."""

import math
from abc import ABC
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
from PIL import Image

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Value
from lucebox.models.config import PositiveSize
from lucebox.models.matrices import split_rows
from lucebox.models.vision.config import PatchConfig
from lucebox.models.vision.tensors import renamed
from lucebox.models.vision.tower import Grid, Tower, Vectors, cut_patches, join_blocks
from lucebox.pictures import Size

BUDGETS = (70, 140, 280, 560, 1120)  # The models were trained on images of up to so many tokens.
PROJECTION = "embed_vision.embedding_projection"
TABLES = 2  # A position embedding is the sum of one for the column and one for the row.


class GemmaPatchConfig(PatchConfig):
    json_keys = PatchConfig.json_keys | {
        "layer_norm_eps": "vision_config.rms_norm_eps",
        "do_resize": "image_processor.do_resize",
        "max_soft_tokens": "image_processor.max_soft_tokens",
    }
    gguf_keys = PatchConfig.gguf_keys | {
        "pooling_kernel_size": "clip.vision.projector.scale_factor"
    }

    patch_size: PositiveSize = 16
    pooling_kernel_size: PositiveSize = 3  # A token stands for a square of patches with this side.
    text_hidden_size: PositiveSize = 2304
    do_resize: Literal[True] = True
    do_normalize: bool = False
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    @property
    def token_size(self) -> int:
        """This is the side of the square of pixels that a token stands for."""
        return self.patch_size * self.pooling_kernel_size


class GemmaTower(Tower, ABC):
    text_architectures = ("gemma4", "gemma4unified")
    marker = "<|image|>"
    row_token = "<pad>"  # E2B and E4B look up their layers' own inputs by it.

    config: GemmaPatchConfig

    def __init__(
        self, checkpoint: Checkpoint, max_tokens: int | None, gguf_names: Mapping[str, str]
    ) -> None:
        """A subclass sets `config` first."""
        names = {**gguf_names, r"^mm\.input_projection": PROJECTION}
        super().__init__(renamed(checkpoint, names), max_tokens)
        self.max_tokens = self._budget(max_tokens)
        # Ollama's files have no key for this.
        projection = self.checkpoint.tensors.get(f"{PROJECTION}.weight")
        self.hidden_size = projection.rows if projection else self.config.text_hidden_size

    def layout(self, size: Size) -> list[str | Grid]:
        return ["<|image>", self.token_grid(size), "<image|>"]

    def token_grid(self, size: Size) -> Grid:
        """Scales a size to the budget, upwards too, and rounds as transformers does."""
        side = self.config.token_size
        factor = math.sqrt(self.max_tokens * side**2 / (size.width * size.height))
        rows = math.floor(factor * size.height / side)
        columns = math.floor(factor * size.width / side)
        if not rows:
            return Grid(1, self.max_tokens)
        if not columns:
            return Grid(self.max_tokens, 1)
        return Grid(rows, columns)

    def patches(self, image: Image.Image, grid: Grid, side: int) -> Vectors:
        """Scales an image to a grid of squares with this side, and returns their pixels."""
        scaled = image.resize((grid.columns * side, grid.rows * side), self.config.resample)
        pixels = self.config.normalized(scaled)
        # GGUF's weights take a patch channel by channel, and transformers' pixel by pixel.
        cut = cut_patches if self.checkpoint.format == "gguf" else join_blocks
        return cut(pixels, side)

    def open_position_tables(self, name: str, longest_side: int, *, interleaved: bool) -> None:
        """The tables stay in the file, since an image needs few of their rows."""
        stored = self.checkpoint.tensors.get(name)
        length = stored.rows // TABLES if stored else longest_side
        if length < longest_side:
            raise self.checkpoint.error(
                f"{name} has {length} positions, "
                f"but an image of {self.max_tokens} tokens can need {longest_side}"
            )
        shape = (length, TABLES) if interleaved else (TABLES, length)
        tables = self.tensor(name, *shape, self.config.hidden_size)
        run = 1 if interleaved else length
        self._x_table, self._y_table = split_rows(tables, x=run, y=run)

    def position_embeddings(self, grid: Grid) -> Vectors:
        width = self.config.hidden_size
        x = replace(self._x_table, shape=(grid.columns, width)).to_array()
        y = replace(self._y_table, shape=(grid.rows, width)).to_array()
        return (y[:, np.newaxis] + x).reshape(grid.cells, width)

    def weightless_norm(self, x: Value, head_dim: int | None = None) -> Value:
        ones = self.constant(1, head_dim or x.width)
        return self.graph.rms_norm(x, ones, self.config.layer_norm_eps)

    def project(self, x: Value) -> Value:
        return self.linear(self.weightless_norm(x), PROJECTION, self.hidden_size)

    def asks_for_whole_images(self, by_default: bool) -> bool:
        """Reads config.json, in which null is not the same as no value."""
        text_config = self.checkpoint.config.get("text_config") or {}
        if "use_bidirectional_attention" not in text_config:
            return by_default
        return bool(text_config["use_bidirectional_attention"] == "vision")

    def _budget(self, max_tokens: int | None) -> int:
        if max_tokens is None:
            return self.config.max_soft_tokens
        return max((budget for budget in BUDGETS if budget <= max_tokens), default=BUDGETS[0])
