"""DeepSeek-V3's feed-forward layers: a few dense ones, then experts chosen by biased sigmoids."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveFloat

from lucebox.engine import Activation, Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig, NonNegativeSize
from lucebox.models.network import Network

GGUF_SIGMOID_GATING = 2
FIXED = {"expert_gating_func": GGUF_SIGMOID_GATING, "scoring_func": "sigmoid", "n_group": 1}
GGUF_NAMES = {"exp_probs_b.bias": "mlp.experts.e_score_correction_bias"}
# These names differ between families, and between versions of transformers.
RENAMES = {r"\.shared_experts\.": ".shared_expert.", r"\.gate\.e_score": ".experts.e_score"}


class SigmoidMoeConfig(DecoderConfig):
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    leading_dense_layers: NonNegativeSize = Field(
        1,
        validation_alias=AliasChoices(
            "leading_dense_layers", "first_k_dense_replace", "num_dense_layers"
        ),
    )
    moe_routed_scaling_factor: PositiveFloat = Field(
        1.0, validation_alias=AliasChoices("moe_routed_scaling_factor", "routed_scaling_factor")
    )
    norm_topk_prob: bool = True

    def is_moe_layer(self, index: int) -> bool:
        if index < len(self.mlp_layer_types):
            return self.mlp_layer_types[index] == "sparse"
        return self.num_experts > 0 and index >= self.leading_dense_layers


def moe(net: Network[Any], x: Value, prefix: str, residual: Value, shared_size: int = 0) -> None:
    """Adds the routed experts to `residual`, and a shared expert if `shared_size` is above 0."""
    config: SigmoidMoeConfig = net.config
    routing = blocks.router(
        net,
        x,
        f"{prefix}.gate",
        Activation.SIGMOID,
        biases=net.tensor(f"{prefix}.experts.e_score_correction_bias", config.num_experts),
        scales=net.constant(config.moe_routed_scaling_factor, config.num_experts),
        normalize=config.norm_topk_prob,
    )
    blocks.experts(net, x, routing, f"{prefix}.experts", residual=residual)
    if shared_size:
        blocks.mlp(net, x, f"{prefix}.shared_expert", shared_size, residual=residual)
