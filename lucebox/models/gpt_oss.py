"""gpt-oss: attention sinks, a window in every other layer, and biased experts that are clamped."""

from dataclasses import replace

from pydantic import AliasChoices, Field, PositiveFloat

from lucebox.checkpoint import Layout
from lucebox.engine import Activation, Tensor, Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig, PositiveSize, RopeConfig
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.matrices import is_packed, split_rows, transposed
from lucebox.models.network import Network


class GptOssRopeConfig(RopeConfig):
    # GGUF cannot say `truncate`, and Ollama's files leave out the type too.
    rope_type: str = Field("yarn", validation_alias=AliasChoices("rope_type", "type"))
    truncate: bool = False
    rope_theta: PositiveFloat = 150000.0
    factor: PositiveFloat = 32.0
    original_max_position_embeddings: PositiveSize = 4096


class GptOssConfig(DecoderConfig):
    rope_parameters: GptOssRopeConfig
    sliding_window: PositiveSize
    swiglu_limit: PositiveFloat = 7.0

    def window(self, index: int) -> int:
        """Returns a layer's sliding window, or 0 if it sees everything."""
        if self.layer_types:
            is_sliding = self.layer_types[index] == "sliding_attention"
        else:
            is_sliding = index % 2 == 0
        return self.sliding_window if is_sliding else 0


class GptOss(Network[GptOssConfig]):
    config_type = GptOssConfig
    fixed = {"attention_bias": True, "swiglu_alpha": 1.702}

    def layer(self, x: Value, index: int, prefix: str) -> None:
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, index, f"{prefix}.self_attn")
        self.add_linear(x, h, f"{prefix}.self_attn.o_proj")
        self.add_bias(x, f"{prefix}.self_attn.o_proj")

        h = self.norm(x, f"{prefix}.post_attention_layernorm")
        self.moe(h, f"{prefix}.mlp", residual=x)

    def attention(self, x: Value, index: int, prefix: str) -> Value:
        shape = self.config.attention_shape(index)
        rope = self.rope(self.config.rope_parameters, shape.head_dim)
        q, k, v = blocks.biased_qkv(self, x, prefix, shape)
        sinks = self.tensor(f"{prefix}.sinks", shape.n_heads)
        window = self.config.window(index)
        return blocks.attention(
            self, rope(q), rope(k), v, shape.head_dim, window=window, sinks=sinks
        )

    def moe(self, x: Value, prefix: str, residual: Value) -> None:
        routing = blocks.router(self, x, f"{prefix}.router", has_bias=True)
        prefix = f"{prefix}.experts"
        n_experts = self.config.num_experts
        size = self.config.intermediate_size
        if self.checkpoint.format == "gguf":
            names = (f"{prefix}.gate_proj", f"{prefix}.up_proj")
            matrices = [self._stack(name, size, x.width) for name in names]
            biases = [self.tensor(f"{name}_bias", n_experts, size) for name in names]
        else:  # The rows of the gate and of the up projection alternate.
            fused = self._stack(f"{prefix}.gate_up_proj", 2 * size, x.width)
            matrices = split_rows(fused, gate=1, up=1)
            fused_bias = self.tensor(f"{prefix}.gate_up_proj_bias", n_experts, 2 * size)
            biases = [_every_other(fused_bias, start) for start in (0, 1)]
        down_proj = self._stack(f"{prefix}.down_proj", x.width, size)
        # `--quant q4_k` knows a down projection by this ending.
        matrices.append(replace(down_proj, name=f"{down_proj.name} as down_proj.weight"))
        biases.append(self.tensor(f"{prefix}.down_proj_bias", n_experts, x.width))
        limit = self.config.swiglu_limit
        self.graph.experts(
            x, routing, matrices, Activation.QUICK_GELU, residual, biases=biases, limit=limit
        )

    def _stack(self, name: str, rows: int, columns: int) -> Tensor:
        """Returns one projection of all experts. transformers saves it transposed unless packed."""
        n_experts = self.config.num_experts
        stored = self.checkpoint.tensors.get(name)
        if self.checkpoint.format == "safetensors" and stored and not is_packed(stored):
            return transposed(self.tensor(name, n_experts, columns, rows), n_experts)
        stack = self.tensor(name, n_experts, rows, columns)
        return replace(stack, shape=(stack.rows, columns))


def _every_other(biases: Tensor, start: int) -> Tensor:
    half = biases.mapped(lambda values: values[:, start::2])
    return replace(half, name=f"{biases.name} part {start}", shape=(half.columns // 2,))


GPT_OSS = Family(
    architectures=("gptoss", "gpt-oss"),
    network=GptOss,
    layout=Layout(
        gguf_layer_names={
            "attn_sinks.weight": "self_attn.sinks",
            "ffn_gate_inp": "mlp.router",
            "ffn_gate_exps.bias": "mlp.experts.gate_proj_bias",
            "ffn_up_exps.bias": "mlp.experts.up_proj_bias",
            "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
            # Ollama's files have these names.
            "attn_sinks": "self_attn.sinks",
            "attn_out": "self_attn.o_proj",
        },
    ),
    chat=ChatDefaults(max_tokens=32768, default_effort="medium"),
)
