"""Real models' shapes with no weights behind them."""

from pathlib import Path

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Tensor, WeightType
from lucebox.models import describe
from support import tiny

SMOLLM3 = tiny.BASE | {
    "model_type": "smollm3",
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 128256,
    "max_position_embeddings": 65536,
}


def network_of(config):
    tensors = {
        name: Tensor(name, WeightType.BF16, shape, bytes)
        for name, shape in tiny.shapes(config).items()
    }
    return describe(
        Checkpoint(Path("/model"), "Model", "safetensors", (), config, tensors, {}, None)
    )
