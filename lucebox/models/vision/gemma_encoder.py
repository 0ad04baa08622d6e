"""The tower of all Gemma 4 models but the 12B: Gemma's own layers read patches, which are pooled.

The 26B and the 31B standardise what they pool. E2B and E4B clamp around each matrix of a layer.
"""

from typing import Literal, Self

import numpy as np
from PIL import Image
from pydantic import PositiveFloat, model_validator

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Activation, Axis, Tensor, Value, WeightType
from lucebox.models.config import PositiveSize, RopeConfig
from lucebox.models.matrices import join_rows
from lucebox.models.rope import Rope, rope_frequencies
from lucebox.models.vision.config import CHANNELS, TowerConfig
from lucebox.models.vision.gemma import GemmaPatchConfig, GemmaTower
from lucebox.models.vision.tensors import as_matrix, padded_columns, padded_rows
from lucebox.models.vision.tower import Grid, RunPass, Vectors, join_blocks
from lucebox.pictures import Size

# transformers turns the quarters 0 and 1 of a head against each other by the column, and 2 and 3
# by the row. The engine pairs the halves of a head, so queries and keys get their quarters in this
# order, which leaves their products as they are.
QUARTERS = (0, 2, 1, 3)

PATCH_EMBEDDING = "vision_tower.patch_embedder.input_proj"
POSITION_EMBEDDING = "vision_tower.patch_embedder.position_embedding_table"
LAYERS = "vision_tower.encoder.layers"
STD_BIAS = "vision_tower.std_bias"
STD_SCALE = "vision_tower.std_scale"
GGUF_NAMES = {
    r"^v\.patch_embd": PATCH_EMBEDDING,
    r"^v\.position_embd\.weight": POSITION_EMBEDDING,
    r"^v\.std_": "vision_tower.std_",
    r"^v\.blk": LAYERS,
    r"\.ln1\.": ".input_layernorm.",
    r"\.attn_post_norm\.": ".post_attention_layernorm.",
    r"\.ln2\.": ".pre_feedforward_layernorm.",
    r"\.ffn_post_norm\.": ".post_feedforward_layernorm.",
    r"\.attn_([qk])_norm\.": r".self_attn.\1_norm.",
    r"\.attn_([qkv])\.": r".self_attn.\1_proj.",
    r"\.attn_out\.": ".self_attn.o_proj.",
    r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
    r"(\.(self_attn|mlp)\.\w+_proj)\.weight": r"\1.linear.weight",
}


class GemmaEncoderConfig(GemmaPatchConfig, TowerConfig):
    json_keys = GemmaPatchConfig.json_keys | {
        "rope_theta": "vision_config.rope_parameters.rope_theta",
        "rope_type": "vision_config.rope_parameters.rope_type",
    }
    gguf_keys = TowerConfig.gguf_keys | GemmaPatchConfig.gguf_keys

    hidden_size: PositiveSize = 768
    intermediate_size: PositiveSize = 3072
    num_hidden_layers: PositiveSize = 16
    num_attention_heads: PositiveSize = 12
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_theta: PositiveFloat = 100.0
    rope_type: Literal["default", "axial"] = "axial"  # These are the same.
    standardize: bool = False  # GGUF has only the tensors.

    @model_validator(mode="after")
    def _check_quarters(self) -> Self:
        if self.head_dim % len(QUARTERS):
            raise ValueError(f"RoPE cannot turn a head of {self.head_dim} values on two axes")
        return self


class GemmaEncoderTower(GemmaTower):
    model_types = ("gemma4",)
    projector_types = ("gemma4v", "gemma4")  # The second is Ollama's.

    config: GemmaEncoderConfig

    def __init__(self, checkpoint: Checkpoint, max_tokens: int | None) -> None:
        config = self.config = GemmaEncoderConfig.read(checkpoint)
        super().__init__(checkpoint, max_tokens, GGUF_NAMES)
        self._standardization: list[Tensor] = []
        if config.standardize or self.checkpoint.has(STD_BIAS):
            names = (STD_BIAS, STD_SCALE)
            self._standardization = [self.tensor(name, config.hidden_size) for name in names]
        if checkpoint.format == "gguf":
            # No key says so, but the models that standardise are those that were trained this way.
            self.is_bidirectional = bool(self._standardization)
        else:
            self.is_bidirectional = self.asks_for_whole_images(by_default=False)
        self.max_patches = self.max_tokens * config.pooling_kernel_size**2
        longest_side = self.max_tokens * config.pooling_kernel_size
        self.open_position_tables(POSITION_EMBEDDING, longest_side, interleaved=False)

        self._encoder_pass = self.end_pass(self._encoder())
        pooled = self.graph.input(config.hidden_size)
        self._projection_pass = self.end_pass(self.project(pooled))
        self.refuse_unused_tensors()

    def encode(self, image: Image.Image, run: RunPass) -> Vectors:
        side = self.config.pooling_kernel_size
        tokens = self.token_grid(Size(*image.size))
        grid = Grid(tokens.rows * side, tokens.columns * side)
        patches = 2 * self.patches(image, grid, self.config.patch_size) - 1
        inputs = np.hstack([patches, self.position_embeddings(grid)])
        features = run(self._encoder_pass, grid, inputs)
        return run(self._projection_pass, tokens, self._pool(features, grid))

    def may_be_unused(self, name: str) -> bool:
        """Some of Ollama's files repeat the bounds of all clamps in one tensor."""
        has_own_bounds = self._is_clamped(f"{LAYERS}.0.self_attn.q_proj")
        return name == "v.clamp_data" and has_own_bounds

    def _pool(self, features: Vectors, grid: Grid) -> Vectors:
        """Its values can be beyond F16's range, until the projection's norm."""
        width = self.config.hidden_size
        blocks = join_blocks(features.reshape(*grid, width), self.config.pooling_kernel_size)
        pooled: Vectors = blocks.reshape(len(blocks), -1, width).mean(axis=1) * width**0.5
        if not self._standardization:
            return pooled
        bias, scale = (tensor.to_array() for tensor in self._standardization)
        return (pooled - bias) * scale

    def _encoder(self) -> Value:
        """Its input is a patch, followed by the embedding of that patch's position."""
        config = self.config
        side = config.patch_size
        shape = (
            (CHANNELS, side, side) if self.checkpoint.format == "gguf" else (config.patch_width,)
        )
        kernel = self.weight(PATCH_EMBEDDING, config.hidden_size, *shape)
        (x,) = self.graph.matmul(self.graph.input(config.patch_width), as_matrix(kernel))
        self.graph.add_input(x, config.patch_width)
        rope = self._rope()
        for index in range(config.num_hidden_layers):
            self._layer(x, f"{LAYERS}.{index}", rope)
        return x

    def _rope(self) -> Rope:
        head_dim = self.config.head_dim
        config = RopeConfig(rope_theta=self.config.rope_theta)
        one_axis = rope_frequencies(self.checkpoint, config, head_dim // 2, False).inv_freq
        frequencies = Tensor.from_array("rope frequencies", np.tile(one_axis, 2))
        axes = Tensor.from_array("rope axes", np.repeat([Axis.X, Axis.Y], len(one_axis)))
        angles = self.graph.rope_angles(frequencies, axes=axes)
        return Rope(self.graph, angles, head_dim, interleaved=False)

    def _layer(self, x: Value, prefix: str, rope: Rope) -> None:
        h = self._norm(x, f"{prefix}.input_layernorm")
        h = self._self_attention(h, f"{prefix}.self_attn", rope)
        self.graph.add(x, self._norm(h, f"{prefix}.post_attention_layernorm"))
        h = self._norm(x, f"{prefix}.pre_feedforward_layernorm")
        h = self._mlp(h, f"{prefix}.mlp")
        self.graph.add(x, self._norm(h, f"{prefix}.post_feedforward_layernorm"))

    def _self_attention(self, x: Value, prefix: str, rope: Rope) -> Value:
        head_dim = self.config.head_dim
        matrices = {}
        for name in "qkv":
            matrix = self.weight(f"{prefix}.{name}_proj.linear", x.width, x.width)
            matrices[f"{prefix}.{name}_proj"] = matrix if name == "v" else self._reordered(matrix)
        q, k, v = self._linears(x, matrices)
        q = rope(self._head_norm(q, f"{prefix}.q_norm"))
        k = rope(self._head_norm(k, f"{prefix}.k_norm"))
        h = self.attention(q, k, self.weightless_norm(v, head_dim), head_dim, scale=1)
        o_proj = self.weight(f"{prefix}.o_proj.linear", x.width, x.width)
        (h,) = self._linears(h, {f"{prefix}.o_proj": o_proj})
        return h

    def _mlp(self, x: Value, prefix: str) -> Value:
        size = self.config.intermediate_size
        matrices = {
            module: padded_rows(self.weight(f"{module}.linear", size, x.width))
            for module in (f"{prefix}.gate_proj", f"{prefix}.up_proj")
        }
        if any(map(self._is_clamped, matrices)):
            gate, h = self._linears(x, matrices)
            self.graph.mul_act(h, gate, Activation.GELU)
        else:
            gate_proj, up_proj = matrices.values()
            h = self.graph.glu(x, gate_proj, up_proj, Activation.GELU)
        down_proj = padded_columns(self.weight(f"{prefix}.down_proj.linear", x.width, size))
        (h,) = self._linears(h, {f"{prefix}.down_proj": down_proj})
        return h

    def _linears(self, x: Value, matrices: dict[str, Tensor]) -> tuple[Value, ...]:
        """Applies modules to one input. `matrices` has their weights by their names."""
        if not any(map(self._is_clamped, matrices)):
            return self.graph.matmul(x, *matrices.values())
        outputs = []
        for module, matrix in matrices.items():
            (y,) = self.graph.matmul(self._clamp(x, f"{module}.input"), matrix)
            outputs.append(self._clamp(y, f"{module}.output"))
        return tuple(outputs)

    def _is_clamped(self, module: str) -> bool:
        return self.checkpoint.has(f"{module}.input_min")

    def _clamp(self, x: Value, name: str) -> Value:
        ends = [self.tensor(f"{name}_{end}", 1).converted(WeightType.F32) for end in ("min", "max")]
        return self.graph.clamp(x, join_rows(f"{name} bounds", ends).mapped(np.ravel))

    def _norm(self, x: Value, prefix: str) -> Value:
        return self.graph.rms_norm(x, self.weight(prefix, x.width), self.config.layer_norm_eps)

    def _head_norm(self, x: Value, prefix: str) -> Value:
        weight = self.weight(prefix, self.config.head_dim)
        reordered = weight.mapped(lambda w: w.reshape(len(QUARTERS), -1)[list(QUARTERS)])
        return self.graph.rms_norm(x, reordered, self.config.layer_norm_eps)

    def _reordered(self, matrix: Tensor) -> Tensor:
        """Puts the rows of each head in the order of QUARTERS."""
        head_dim = self.config.head_dim
        size = head_dim // len(QUARTERS)
        heads = range(0, matrix.rows, head_dim)
        starts = [head + quarter * size for head in heads for quarter in QUARTERS]
        return Tensor.gathered(matrix.name, [(matrix, range(row, row + size)) for row in starts])
