"""The tower of SmolVLM and Idefics3: SigLIP reads each tile, and a connector joins its patches."""

from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field, model_validator

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Activation, Value
from lucebox.models.config import PositiveSize
from lucebox.models.vision.config import CHANNELS, TowerConfig
from lucebox.models.vision.tensors import as_matrix, renamed
from lucebox.models.vision.tiling import Tiling
from lucebox.models.vision.tower import Grid, RunPass, Tower, Vectors, cut_patches, join_blocks
from lucebox.pictures import Size

BOUNDARY = "<fake_token_around_image>"
OVERVIEW = "<global-img>"  # This names the tile that shows the whole image.
DEFAULT_TILES_ALONG_EDGE = (
    4  # Every published model has this, but older mmproj files do not say so.
)
MAX_TILES_ALONG_EDGE = 16
MAX_EDGE = 4096  # transformers scales nothing to more pixels than this.

PATCH_EMBEDDING = "vision_model.embeddings.patch_embedding"
POSITION_EMBEDDING = "vision_model.embeddings.position_embedding"
LAYERS = "vision_model.encoder.layers"
FINAL_NORM = "vision_model.post_layernorm"
CONNECTOR = "connector.modality_projection.proj"
GGUF_NAMES = {
    r"^v\.patch_embd": PATCH_EMBEDDING,
    r"^v\.position_embd": POSITION_EMBEDDING,
    r"^v\.blk": LAYERS,
    r"^v\.post_ln": FINAL_NORM,
    r"^mm\.model\.fc": CONNECTOR,
    r"\.ln([12])\.": r".layer_norm\1.",
    r"\.attn_(q|k|v|out)\.": r".self_attn.\1_proj.",
    r"\.ffn_up\.": ".mlp.fc1.",
    r"\.ffn_down\.": ".mlp.fc2.",
}
# llama.cpp's converter at first had these two the wrong way round.
SWAPPED_GGUF_NAMES = GGUF_NAMES | {r"\.ffn_up\.": ".mlp.fc2.", r"\.ffn_down\.": ".mlp.fc1."}


class SmolVlmTowerConfig(TowerConfig):
    json_keys = TowerConfig.json_keys | {
        "scale_factor": "scale_factor",
        "do_resize": "image_processor.do_resize",
        "do_image_splitting": "image_processor.do_image_splitting",
        "tile_size": "image_processor.max_image_size.longest_edge",
        "longest_edge": "image_processor.size.longest_edge",
    }
    gguf_keys = TowerConfig.gguf_keys | {
        "image_size": "clip.vision.image_size",
        "scale_factor": "clip.vision.projector.scale_factor",
        "longest_edge": "clip.vision.preproc_image_size",
    }
    required_in_gguf = (
        *TowerConfig.required_in_gguf,
        *("intermediate_size", "image_size", "scale_factor", "text_hidden_size"),
    )

    hidden_size: PositiveSize = 1152
    intermediate_size: PositiveSize = 3072
    num_hidden_layers: PositiveSize = 12
    num_attention_heads: PositiveSize = 16
    patch_size: PositiveSize = 32
    image_size: Annotated[PositiveSize, Field(le=MAX_EDGE)] = 224
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    text_hidden_size: PositiveSize = 4096
    scale_factor: PositiveSize = 2  # A token joins a square of patches with this side.

    resample: Image.Resampling = Image.Resampling.LANCZOS
    do_resize: Literal[True] = True
    do_image_splitting: bool = True
    tile_size: PositiveSize = Field(default_factory=lambda fields: fields.get("image_size", 1))
    longest_edge: Annotated[PositiveSize, Field(le=MAX_EDGE)] = Field(
        default_factory=lambda fields: DEFAULT_TILES_ALONG_EDGE * fields.get("tile_size", 1)
    )

    @property
    def patches_along_tile(self) -> int:
        return self.image_size // self.patch_size

    @model_validator(mode="after")
    def _check_tiles(self) -> Self:
        patches = self.patches_along_tile
        if not patches or patches % self.scale_factor:
            raise ValueError(
                f"{patches} patches along a tile cannot be joined by {self.scale_factor}"
            )
        if self.tile_size // self.patch_size != patches:
            raise ValueError(
                f"the image processor cuts tiles of {self.tile_size} pixels, "
                f"but the tower reads {self.image_size}"
            )
        if self.tile_size % 2:  # An edge that is raised to an even length would gain a tile.
            raise ValueError(f"a tile's size must be even, not {self.tile_size}")
        if self.longest_edge > MAX_TILES_ALONG_EDGE * self.tile_size:
            raise ValueError(
                f"a longest edge of {self.longest_edge} is over {MAX_TILES_ALONG_EDGE} tiles"
            )
        return self


class SmolVlmTower(Tower):
    model_types = ("idefics3", "smolvlm")
    projector_types = ("idefics3",)
    text_architectures = ("llama", *model_types)
    marker = "<image>"
    row_token = "<image>"

    def __init__(self, checkpoint: Checkpoint, max_tokens: int | None) -> None:
        config = self.config = SmolVlmTowerConfig.read(checkpoint)
        super().__init__(renamed(checkpoint, _gguf_names(checkpoint, config)), max_tokens)
        side = config.patches_along_tile
        self._patches = Grid(side, side)
        self._tokens = Grid(side // config.scale_factor, side // config.scale_factor)
        self._tiling = Tiling(
            config.tile_size,
            config.longest_edge,
            config.resample,
            splits=config.do_image_splitting,
            tile_limit=None if max_tokens is None else max_tokens // self._tokens.cells,
        )
        self.hidden_size = config.text_hidden_size
        self.max_patches = self._patches.cells
        self.max_tokens = self._tiling.max_tiles * self._tokens.cells

        self._position_table = self.weight(POSITION_EMBEDDING, side * side, config.hidden_size)
        self._encoder_pass = self.end_pass(self._encoder())
        joined = self.graph.input(config.scale_factor**2 * config.hidden_size)
        self._connector_pass = self.end_pass(self.linear(joined, CONNECTOR, self.hidden_size))
        self.refuse_unused_tensors()

    def layout(self, size: Size) -> list[str | Grid]:
        grid = self._tiling.grid(size)
        pieces: list[str | Grid] = []
        line_end = ""
        for row in range(1, grid.rows + 1):
            for column in range(1, grid.columns + 1):
                pieces += [f"{line_end}{BOUNDARY}<row_{row}_col_{column}>", self._tokens]
                line_end = "\n" if column == grid.columns else ""
        blank_line = "\n\n" if pieces else ""
        return [*pieces, f"{blank_line}{BOUNDARY}{OVERVIEW}", self._tokens, BOUNDARY]

    def encode(self, image: Image.Image, run: RunPass) -> Vectors:
        embeddings = []
        by_pixels: dict[bytes, Vectors] = {}  # A screenshot often has several blank tiles.
        for tile in self._tiling.tiles(image):
            pixels = tile.tobytes()
            if pixels not in by_pixels:
                by_pixels[pixels] = self._encode_tile(tile, run)
            embeddings.append(by_pixels[pixels])
        return np.concatenate(embeddings)

    def _encode_tile(self, tile: Image.Image, run: RunPass) -> Vectors:
        config = self.config
        patches = cut_patches(config.normalized(tile), config.patch_size)
        features = run(self._encoder_pass, self._patches, np.hstack([patches, self._positions]))
        joined = join_blocks(features.reshape(*self._patches, -1), config.scale_factor)
        return run(self._connector_pass, self._tokens, joined)

    @cached_property
    def _positions(self) -> Vectors:
        return self._position_table.to_array()

    def _encoder(self) -> Value:
        """Its input is a patch, followed by the embedding of that patch's position."""
        config = self.config
        side = config.patch_size
        kernel = self.weight(PATCH_EMBEDDING, config.hidden_size, CHANNELS, side, side)
        (x,) = self.graph.matmul(self.graph.input(config.patch_width), as_matrix(kernel))
        self.add_bias(x, PATCH_EMBEDDING)
        self.graph.add_input(x, config.patch_width)
        for index in range(config.num_hidden_layers):
            self._layer(x, f"{LAYERS}.{index}")
        return self.layer_norm(x, FINAL_NORM, config.layer_norm_eps)

    def _layer(self, x: Value, prefix: str) -> None:
        config = self.config
        h = self.layer_norm(x, f"{prefix}.layer_norm1", config.layer_norm_eps)
        q, k, v = self.biased_projections(h, *(f"{prefix}.self_attn.{p}_proj" for p in "qkv"))
        h = self.attention(q, k, v, config.head_dim)
        self.add_biased_linear(x, h, f"{prefix}.self_attn.out_proj")

        h = self.layer_norm(x, f"{prefix}.layer_norm2", config.layer_norm_eps)
        up = f"{prefix}.mlp.fc1"
        down = f"{prefix}.mlp.fc2"
        self.add_mlp(x, h, up, down, config.intermediate_size, Activation.GELU)


def _gguf_names(checkpoint: Checkpoint, config: TowerConfig) -> dict[str, str]:
    """Only the shapes tell whether a file's MLP has its names swapped."""
    down = checkpoint.tensors.get("v.blk.0.ffn_down.weight")
    is_swapped = down is not None and down.rows != config.hidden_size
    return SWAPPED_GGUF_NAMES if is_swapped else GGUF_NAMES
