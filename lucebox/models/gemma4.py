"""Gemma 4, 31B and 26B-A4B: five sliding layers to one full one, and experts beside the MLP."""

from pydantic import BaseModel, PositiveFloat

from lucebox.engine import Activation, Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig, RopeConfig, Size
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.network import EMBEDDING, Network


class Override(BaseModel, extra="forbid"):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Config(DecoderConfig):
    tie_word_embeddings: bool = True
    sliding_window: Size
    sliding_rope: RopeConfig
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, Override] | None = None  # what transformers saves those two as
    attention_k_eq_v: bool | None = None  # GGUF tells by leaving out V
    enable_moe_block: bool = True  # if there are experts
    final_logit_softcapping: PositiveFloat | None = None

    def is_sliding(self, index: int) -> bool:
        if index == self.num_hidden_layers - 1:
            return False
        return self.layer_types[index] == "sliding_attention" if self.layer_types else index % 6 < 5

    def heads(self, index: int) -> blocks.Heads:
        queries, keys = self.head_counts(index)
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(index, Override())
            return blocks.Heads(
                queries, own.num_key_value_heads or keys, own.head_dim or self.head_dim
            )
        if self.is_sliding(index):
            return blocks.Heads(queries, keys, self.head_dim)
        global_keys = self.attention_k_eq_v and self.num_global_key_value_heads
        return blocks.Heads(queries, global_keys or keys, self.global_head_dim)


class Gemma4(Network[Config]):
    config_type = Config
    fixed = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "use_bidirectional_attention": "vision",
    }

    def embed(self, at: str = EMBEDDING) -> Value:
        x = super().embed(at)
        self.graph.scale(x, self.constant(x.width**0.5))
        return x

    def layer(self, x: Value, index: int, at: str) -> None:
        h = self.attention(self.norm(x, f"{at}.input_layernorm"), index, f"{at}.self_attn")
        self.graph.add(x, self.norm(h, f"{at}.post_attention_layernorm"))

        h = self.norm(x, f"{at}.pre_feedforward_layernorm")
        h = blocks.mlp(self, h, f"{at}.mlp", self.config.intermediate_size, f=Activation.GELU)
        if self.config.num_experts and self.config.enable_moe_block:
            h = self.norm(h, f"{at}.post_feedforward_layernorm_1")
            self.graph.add(h, self.norm(self.experts(x, at), f"{at}.post_feedforward_layernorm_2"))
        self.graph.add(x, self.norm(h, f"{at}.post_feedforward_layernorm"))
        self.graph.scale(x, self.tensor(f"{at}.layer_scalar", 1))

    def attention(self, x: Value, index: int, at: str) -> Value:
        config, is_sliding = self.config, self.config.is_sliding(index)
        queries, keys, size = config.heads(index)
        shares = config.attention_k_eq_v
        if shares is None:
            shares = not self.checkpoint.has(f"{at}.v_proj.weight")
        counts = {"q": queries, "k": keys} | ({} if shares and not is_sliding else {"v": keys})
        weights = (
            self.weight(f"{at}.{name}_proj", n * size, x.width) for name, n in counts.items()
        )
        q, k, *own = self.graph.matmul(x, *weights)
        v = self.graph.rms_norm(own[0] if own else k, self.constant(1, size), config.rms_norm_eps)

        rope = config.sliding_rope if is_sliding else config.rope_parameters
        angles = self.angles(rope, size, divisors=not is_sliding)
        q = blocks.turned(self, q, f"{at}.q_norm", angles, size)
        k = blocks.turned(self, k, f"{at}.k_norm", angles, size)
        h = blocks.attention(self, q, k, v, size, config.sliding_window * is_sliding, scale=1)
        return self.linear(h, f"{at}.o_proj", x.width)

    def experts(self, x: Value, at: str) -> Value:
        gains = self.tensor(f"{at}.router.scale", x.width).mapped(lambda w: w / len(w) ** 0.5)
        scales = self.tensor(f"{at}.router.per_expert_scale", self.config.num_experts)
        h = self.graph.rms_norm(x, gains, self.config.rms_norm_eps)
        chosen = blocks.route(self, h, f"{at}.router.proj", scales=scales)
        h = self.norm(x, f"{at}.pre_feedforward_layernorm_2")
        return blocks.experts(self, h, chosen, f"{at}.experts", f=Activation.GELU)

    def logits(self, x: Value, at: str | None = None) -> Value:
        logits = super().logits(x, at)
        if cap := self.config.final_logit_softcapping:
            self.graph.softcap(logits, cap)
        return logits


GEMMA4 = Family(("gemma4",), Gemma4, ChatDefaults(max_tokens=16384, thinks_before_tool_calls=True))
