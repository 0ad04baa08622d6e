"""The blocks that architectures are composed from. Each names its tensors and their shapes."""

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Graph, Tensor, Value
from lucebox.models import rope
from lucebox.models.config import DecoderConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Network:
    """A model's graph, and what builds it."""

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.graph = Graph()

    def embed(self) -> Value:
        shape = self.config.vocab_size, self.config.hidden_size
        return self.graph.embed(self.checkpoint.tensor(EMBEDDING, *shape))

    def rope_angles(self) -> Value:
        values = rope.frequencies(
            self.checkpoint, self.config.rope_parameters, self.config.head_dim
        )
        return self.graph.angles(Tensor.from_array("rope.frequencies", values))

    def norm(self, x: Value, module: str) -> Value:
        return self.graph.rms_norm(x, self._weight(module, x.width), self.config.rms_norm_eps)

    def attention(self, x: Value, module: str, angles: Value | None, *, neighbours: bool) -> Value:
        """Grouped-query attention, up to but without the output projection."""
        size = self.config.head_dim
        q, k, v = self.graph.matmul(
            x,
            self._weight(f"{module}.q_proj", self.config.num_attention_heads * size, x.width),
            self._weight(f"{module}.k_proj", self.config.num_key_value_heads * size, x.width),
            self._weight(f"{module}.v_proj", self.config.num_key_value_heads * size, x.width),
        )
        if angles:
            self.graph.rope(f"{module}.q_rope", q, angles, size, neighbours)
            self.graph.rope(f"{module}.k_rope", k, angles, size, neighbours)
        return self.graph.attention(module, q, k, v, size, scale=size**-0.5)

    def gated_mlp(self, x: Value, module: str) -> Value:
        """Up to but without the down projection."""
        shape = self.config.intermediate_size, x.width
        gate, up = (self._weight(f"{module}.{name}", *shape) for name in ("gate_proj", "up_proj"))
        return self.graph.gated(x, gate, up)

    def add_projection(self, residual: Value, x: Value, module: str) -> None:
        self.graph.add_matmul(residual, x, self._weight(module, residual.width, x.width))

    def sample(self, x: Value) -> None:
        tied = self.config.tie_word_embeddings
        head = self.checkpoint.tensor(EMBEDDING if tied else HEAD, self.config.vocab_size, x.width)
        self.graph.sample(*self.graph.matmul(x, head))

    def refuse_unused_tensors(self) -> None:
        """A tensor that no op reads means a variant that would run, but wrongly."""
        for name in (*self.checkpoint.tensors, *self.checkpoint.unreadable):
            derived = name in (HEAD, rope.DIVISORS) or name.endswith("rotary_emb.inv_freq")
            if not derived and name not in self.graph.tensors:
                raise self.checkpoint.error(
                    f"a {self.config.model_type} model with the tensor {name} is not supported"
                )

    def _weight(self, module: str, *shape: int) -> Tensor:
        return self.checkpoint.tensor(f"{module}.weight", *shape)
