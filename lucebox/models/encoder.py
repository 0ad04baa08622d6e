"""What encoders share: networks such as BERT or a vision tower, which read their input at once."""

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Activation, KvCacheSpec, Value
from lucebox.models.modules import Modules


class Encoder(Modules):
    """A step must hold all the rows of each of its sequences."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._caches: dict[KvCacheSpec, int] = {}

    def layer_norm(self, x: Value, prefix: str, epsilon: float) -> Value:
        biases = self.tensor(f"{prefix}.bias", x.width)
        return self.graph.layer_norm(x, self.weight(prefix, x.width), biases, epsilon)

    def biased_linear(
        self, x: Value, prefix: str, width: int, f: Activation = Activation.IDENTITY
    ) -> Value:
        y = self.linear(x, prefix, width)
        self.add_bias(y, prefix, f)
        return y

    def add_biased_linear(self, residual: Value, x: Value, prefix: str) -> None:
        self.add_linear(residual, x, prefix)
        self.add_bias(residual, prefix)

    def biased_projections(self, x: Value, *prefixes: str) -> tuple[Value, ...]:
        """Applies several square modules to one input, such as the query, key and value."""
        matrices = [self.weight(prefix, x.width, x.width) for prefix in prefixes]
        projections = self.graph.matmul(x, *matrices)
        for projection, prefix in zip(projections, prefixes, strict=True):
            self.add_bias(projection, prefix)
        return projections

    def attention(
        self, q: Value, k: Value, v: Value, head_dim: int, scale: float | None = None
    ) -> Value:
        """Lets each row see its whole sequence. No step looks back, so layers share a cache."""
        spec = KvCacheSpec(k.width // head_dim, head_dim)
        if spec not in self._caches:
            self._caches[spec] = self.graph.kv_cache(spec)
        self.graph.store_kv(self._caches[spec], k, v)
        return self.graph.attention(self._caches[spec], q, scale or head_dim**-0.5, non_causal=True)
