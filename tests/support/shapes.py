"""Graphs with the shapes of real models, and no weights behind them."""

from pathlib import Path

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.models import build_graph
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


def meta_graph(config):
    return build_graph(MetaCheckpoint.of(Path("/model"), config))
