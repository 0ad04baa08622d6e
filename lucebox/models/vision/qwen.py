"""The tower of Qwen3-VL and Qwen3.5: it reads an image of any shape whole, and merges patches."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Activation, Axis, Tensor, Value, WeightType
from lucebox.models.config import RopeConfig
from lucebox.models.matrices import split_rows
from lucebox.models.rope import Rope, rope_frequencies
from lucebox.models.vision.config import CHANNELS
from lucebox.models.vision.qwen_config import (
    BLOCKS,
    DEEPSTACK_MERGERS,
    MERGER,
    PATCH_EMBEDDING,
    POSITION_EMBEDDING,
    QwenTowerConfig,
    in_one_form,
)
from lucebox.models.vision.qwen_resizing import Resizing
from lucebox.models.vision.tower import (
    MAX_PATCHES,
    Grid,
    RunPass,
    Tower,
    Vectors,
    cut_patches,
    join_blocks,
)
from lucebox.pictures import Size

DEFAULT_MAX_TOKENS = 1024
VISION_START = "<|vision_start|>"
IMAGE_PAD = "<|image_pad|>"
VISION_END = "<|vision_end|>"
QWEN3_VL = ("qwen3vl", "qwen3vlmoe")
QWEN35 = ("qwen35", "qwen35moe")


class QwenTower(Tower):
    model_types = (*QWEN3_VL, *QWEN35)
    projector_types = ("qwen3vl_merger", *model_types)
    text_architectures: tuple[str, ...] = model_types
    marker = VISION_START + IMAGE_PAD + VISION_END
    row_token = IMAGE_PAD

    def __init__(self, checkpoint: Checkpoint, max_tokens: int | None) -> None:
        super().__init__(in_one_form(checkpoint), max_tokens)
        config = self.config = QwenTowerConfig.read(self.checkpoint)
        token_patches = config.spatial_merge_size**2
        allowed_tokens = min(max_tokens or DEFAULT_MAX_TOKENS, MAX_PATCHES // token_patches)
        max_area = min(config.max_area, allowed_tokens * config.token_side**2)
        self._resizing = Resizing(config.token_side, config.min_area, max_area)
        deepstack_layers = self._deepstack_layers()
        # The two families have models of equal widths, so only deepstack tells their towers apart.
        self.text_architectures = QWEN3_VL if deepstack_layers else QWEN35
        self.hidden_size = config.text_hidden_size
        self.deepstack_count = len(deepstack_layers)
        self.max_tokens = self._resizing.max_tokens
        self.max_patches = self.max_tokens * token_patches

        n_positions = config.num_position_embeddings
        self._position_table = self.weight(POSITION_EMBEDDING, n_positions, config.hidden_size)
        self._encoder_passes = self._add_encoder_passes(deepstack_layers)
        self._merger_passes = self._add_merger_passes()
        self.refuse_unused_tensors()

    def layout(self, size: Size) -> list[str | Grid]:
        return [VISION_START, self._resizing.grid(size), VISION_END]

    def encode(self, image: Image.Image, run: RunPass) -> Vectors:
        config = self.config
        merge_size = config.spatial_merge_size
        tokens = self._resizing.grid(Size(*image.size))
        patches = Grid(tokens.rows * merge_size, tokens.columns * merge_size)
        size = Size(tokens.columns * config.token_side, tokens.rows * config.token_side)
        pixels = config.normalized(image.resize(size, config.resample))
        states = np.hstack([cut_patches(pixels, config.patch_size), self._positions(patches)])

        parts = []
        for encoder_pass, merger_pass in zip(
            self._encoder_passes, self._merger_passes, strict=True
        ):
            states = run(encoder_pass, patches, states)
            joined = join_blocks(states.reshape(*patches, -1), merge_size)
            parts.append(run(merger_pass, tokens, joined))
        *deepstack, main = parts
        return np.hstack([main, *deepstack])

    def _positions(self, patches: Grid) -> Vectors:
        """Stretches the square table of position embeddings over a grid."""
        by_rows = _interpolated(self._position_square, patches.rows)
        by_columns = _interpolated(by_rows.swapaxes(0, 1), patches.columns)
        return by_columns.swapaxes(0, 1).reshape(patches.cells, -1)

    @cached_property
    def _position_square(self) -> NDArray[np.float32]:
        side = self.config.position_table_side
        return self._position_table.to_array().reshape(side, side, -1)

    def _deepstack_layers(self) -> tuple[int, ...]:
        """Returns the layers after which a further merger reads the patches."""
        if self.checkpoint.architecture in QWEN35:
            return ()  # transformers ignores the key in their configs.
        layers = self.config.deepstack_visual_indexes
        n_layers = self.config.num_hidden_layers
        if list(layers) != sorted(set(layers)) or any(layer >= n_layers for layer in layers):
            raise self.checkpoint.error(
                f"deepstack_visual_indexes must rise and stay below {n_layers}, "
                f"but are {list(layers)!r:.80}"
            )
        return layers

    def _add_encoder_passes(self, deepstack_layers: tuple[int, ...]) -> list[int]:
        """Each ends where a merger reads the patches, and the next takes its output."""
        config = self.config
        bounds = (0, *(layer + 1 for layer in deepstack_layers), config.num_hidden_layers)
        passes = []
        for index, (start, end) in enumerate(pairwise(bounds)):
            x = self.graph.input(config.hidden_size) if start else self._embed()
            rope = self._rope()
            for layer in range(start, end):
                self._block(x, rope, f"{BLOCKS}.{layer}")
            if index == len(deepstack_layers):
                x = self.layer_norm(x, f"{MERGER}.norm", config.layer_norm_eps)
            passes.append(self.end_pass(x))
        return passes

    def _embed(self) -> Value:
        """Its input is a patch, followed by the embedding of that patch's position."""
        width = self.config.patch_width
        (x,) = self.graph.matmul(self.graph.input(width), self._patch_matrix())
        self.add_bias(x, PATCH_EMBEDDING)
        self.graph.add_input(x, width)
        return x

    def _patch_matrix(self) -> Tensor:
        """A picture's frames are all the same, so their kernels can be added up."""
        config = self.config
        width = config.hidden_size
        area = (config.patch_size, config.patch_size)
        name = f"{PATCH_EMBEDDING}.weight"
        if self.checkpoint.has(f"{name}.1"):  # An mmproj has a tensor for each frame.
            kernels = [self.tensor(part, width, CHANNELS, *area) for part in (name, f"{name}.1")]
        elif self.checkpoint.format == "gguf":  # Ollama has to make do with four dimensions.
            kernels = [self.tensor(name, width * CHANNELS, config.temporal_patch_size, *area)]
        else:
            kernels = [self.tensor(name, width, CHANNELS, config.temporal_patch_size, *area)]

        def read(rows: range) -> bytes:
            shape = (width, CHANNELS, -1, *area)
            frames = np.concatenate([kernel.to_array().reshape(shape) for kernel in kernels], 2)
            return bytes(frames[rows.start : rows.stop].sum(2).tobytes())

        return Tensor(name, WeightType.F32, (width, config.patch_width), read, keep_type=True)

    def _rope(self) -> Rope:
        """The first half of the pairs turns with a patch's row, and the second with its column."""
        head_dim = self.config.head_dim
        one_axis = RopeConfig(rope_theta=self.config.rope_theta)
        inv_freq, _ = rope_frequencies(self.checkpoint, one_axis, head_dim // 2, False)
        frequencies = Tensor.from_array("rope", np.tile(inv_freq, 2))
        axes = Tensor.from_array("rope axes", np.repeat([Axis.Y, Axis.X], len(inv_freq)))
        angles = self.graph.rope_angles(frequencies, axes=axes)
        return Rope(self.graph, angles, head_dim, interleaved=False)

    def _block(self, x: Value, rope: Rope, prefix: str) -> None:
        config = self.config
        h = self.layer_norm(x, f"{prefix}.norm1", config.layer_norm_eps)
        q, k, v = self._qkv(h, f"{prefix}.attn")
        h = self.attention(rope(q), rope(k), v, config.head_dim)
        self.add_biased_linear(x, h, f"{prefix}.attn.proj")

        h = self.layer_norm(x, f"{prefix}.norm2", config.layer_norm_eps)
        up = f"{prefix}.mlp.linear_fc1"
        down = f"{prefix}.mlp.linear_fc2"
        self.add_mlp(x, h, up, down, config.intermediate_size, Activation.GELU)

    def _qkv(self, x: Value, prefix: str) -> tuple[Value, ...]:
        if self.checkpoint.has(f"{prefix}.q.weight"):  # Ollama has parted them.
            return self.biased_projections(x, *(f"{prefix}.{part}" for part in "qkv"))
        width = x.width
        fused = self.weight(f"{prefix}.qkv", 3 * width, width)
        projections = self.graph.matmul(x, *split_rows(fused, q=width, k=width, v=width))
        biases = self.tensor(f"{prefix}.qkv.bias", 3 * width)
        for projection, part in zip(projections, biases.column_parts(3), strict=True):
            self.graph.bias(projection, part)
        return projections

    def _add_merger_passes(self) -> list[int]:
        """Each takes a token's patches, joined. Only the last one's were normalised before that."""
        config = self.config
        width = config.spatial_merge_size**2 * config.hidden_size
        passes = []
        for index in range(self.deepstack_count):
            prefix = f"{DEEPSTACK_MERGERS}.{index}"
            x = self.layer_norm(self.graph.input(width), f"{prefix}.norm", config.layer_norm_eps)
            passes.append(self._end_merger(x, prefix))
        return [*passes, self._end_merger(self.graph.input(width), MERGER)]

    def _end_merger(self, x: Value, prefix: str) -> int:
        h = self.biased_linear(x, f"{prefix}.linear_fc1", x.width, Activation.EXACT_GELU)
        return self.end_pass(self.biased_linear(h, f"{prefix}.linear_fc2", self.hidden_size))


def _interpolated(table: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """Resamples the first of three dimensions linearly, and keeps both of its ends."""
    places = np.linspace(0, len(table) - 1, count, dtype=np.float32)
    below = np.floor(places).astype(int)
    above = np.ceil(places).astype(int)
    fractions = (places % 1).reshape(-1, 1, 1)
    return np.asarray(table[below] * (1 - fractions) + table[above] * fractions, np.float32)
