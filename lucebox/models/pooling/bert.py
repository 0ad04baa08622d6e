"""BERT, RoBERTa and XLM-RoBERTa, as embedding models and as cross-encoders."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from lucebox.checkpoint import Checkpoint, Layout
from lucebox.checkpoint.quant_config import refuse_unsupported_quantization
from lucebox.checkpoint.sentence_files import SentenceFiles
from lucebox.engine import Activation, Value
from lucebox.errors import first_problem
from lucebox.models.config import NonNegativeSize, PositiveSize
from lucebox.models.encoder import Encoder
from lucebox.models.pooling.base import (
    PoolingGraph,
    PositionTables,
    classifier_weight,
    score_activation,
)
from lucebox.models.pooling.head import Dense, Head, stated_head

ARCHITECTURES = ("bert", "roberta", "xlm-roberta")  # GGUF calls them all `bert`.
ACTIVATIONS = {
    "gelu": Activation.EXACT_GELU,
    "gelu_new": Activation.GELU,
    "gelu_pytorch_tanh": Activation.GELU,
}
# These are the heads of pre-training, and buffers that old releases of transformers saved.
UNUSED = ("cls.", "lm_head.", "pooler.", "embeddings.position_ids", "embeddings.token_type_ids")

LAYOUT = Layout(
    safetensors_renames={
        r"^(bert|roberta)\.": "",
        r"^encoder\.layer\.": "model.layers.",
        r"^embeddings\.word_embeddings\.": "model.embed_tokens.",
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
        # RoBERTa's classifier is the same two layers as BERT's pooler and classifier.
        r"^classifier\.out_proj\.": "classifier.",
    },
    gguf_config_keys={
        "attention.layer_norm_epsilon": "layer_norm_eps",
        "pooling_type": "pooling_type",
    },
    gguf_global_names={
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "cls": "classifier.dense",
        "cls.output": "classifier",
    },
    gguf_layer_names={
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    },
)


class BertConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    hidden_size: PositiveSize
    intermediate_size: PositiveSize
    num_hidden_layers: PositiveSize
    num_attention_heads: PositiveSize
    vocab_size: PositiveSize
    max_position_embeddings: PositiveSize = 512
    layer_norm_eps: PositiveFloat = 1e-12
    pad_token_id: NonNegativeSize | None = 1
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] | None = None
    is_decoder: Literal[False] = False


class Bert(Encoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        refuse_unsupported_quantization(checkpoint)
        try:
            self.config = config = BertConfig.model_validate(checkpoint.config)
        except ValidationError as error:
            field, complaint = first_problem(error)
            raise checkpoint.error(f"config: {field}: {complaint}") from None
        if config.hidden_size % config.num_attention_heads:
            raise checkpoint.error("hidden_size must be a multiple of num_attention_heads")

    def backbone(self) -> Value:
        config = self.config
        table = self.weight("model.embed_tokens", config.vocab_size, config.hidden_size)
        x = self.graph.embed(table)
        self.graph.add_input(x)
        x = self.layer_norm(x, "embeddings.LayerNorm", config.layer_norm_eps)
        for index in range(config.num_hidden_layers):
            x = self.layer(x, f"model.layers.{index}")
        return x

    def layer(self, x: Value, prefix: str) -> Value:
        config = self.config
        names = (f"{prefix}.attention.self.{name}" for name in ("query", "key", "value"))
        q, k, v = self.biased_projections(x, *names)
        h = self.attention(q, k, v, config.hidden_size // config.num_attention_heads)
        self.add_biased_linear(x, h, f"{prefix}.attention.output.dense")
        x = self.layer_norm(x, f"{prefix}.attention.output.LayerNorm", config.layer_norm_eps)

        f = ACTIVATIONS[config.hidden_act]
        h = self.biased_linear(x, f"{prefix}.intermediate.dense", config.intermediate_size, f)
        self.add_biased_linear(x, h, f"{prefix}.output.dense")
        return self.layer_norm(x, f"{prefix}.output.LayerNorm", config.layer_norm_eps)

    def position_tables(self) -> PositionTables:
        config = self.config
        pad_token = None if self.checkpoint.architecture == "bert" else config.pad_token_id or 0
        positions = self.weight(
            "embeddings.position_embeddings", config.max_position_embeddings, config.hidden_size
        )
        # GGUF states the number of types only among the tokenizer's keys.
        stored = self.checkpoint.tensors.get("embeddings.token_type_embeddings.weight")
        n_types = stored.rows if stored else 1
        types = self.weight("embeddings.token_type_embeddings", n_types, config.hidden_size)
        return PositionTables(positions, types, pad_token)

    def classifier(self) -> Head:
        checkpoint = self.checkpoint
        size = self.config.hidden_size
        pooler = "classifier.dense" if checkpoint.has("classifier.dense.weight") else "pooler.dense"
        if checkpoint.format == "gguf" and not checkpoint.has(f"{pooler}.weight"):
            raise checkpoint.error(
                "its converter left out the cross-encoder's pooler (cls.weight), without which the "
                "scores are wrong: use the model's safetensors"
            )
        weight = classifier_weight(checkpoint, "classifier.weight", size)
        layers = (
            Dense(self.weight(pooler, size, size), self.tensor(f"{pooler}.bias", size), "Tanh"),
            Dense(weight, self.tensor("classifier.bias", 1)),
        )
        return Head(size, ("cls",), layers)

    def may_be_unused(self, name: str) -> bool:
        return name.startswith(UNUSED) or name == "classifier.weight"


def build(checkpoint: Checkpoint, files: SentenceFiles) -> PoolingGraph:
    bert = Bert(checkpoint)
    size = bert.config.hidden_size
    bert.graph.output(bert.backbone())
    tables = bert.position_tables()
    is_reranker = checkpoint.has("classifier.weight")
    head = bert.classifier() if is_reranker else stated_head(checkpoint, files, size)
    bert.refuse_unused_tensors()
    return PoolingGraph(
        checkpoint=checkpoint,
        graph=bert.graph,
        head=head or Head(size, ("mean",), normalizes=True),
        settings=files.settings,
        layers=bert.config.num_hidden_layers,
        vocab_size=bert.config.vocab_size,
        max_positions=tables.max_positions,
        position_tables=tables,
        is_pooling_assumed=head is None,
        score_activation=score_activation(checkpoint, files) if is_reranker else None,
    )
