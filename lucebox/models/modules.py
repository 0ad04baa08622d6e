"""Gives a checkpoint's modules to a graph, each checked against the shape that it must have."""

from dataclasses import replace

import numpy as np

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Activation, Graph, Tensor, Value


class Modules:
    """Throughout this package, `prefix` is a module's name in transformers, as `model.norm` is."""

    def __init__(
        self, checkpoint: Checkpoint, graph: Graph | None = None, namespace: str = ""
    ) -> None:
        """`namespace` keeps the tensors apart from those of another network in the same graph."""
        self.checkpoint = checkpoint
        self.graph = graph or Graph()
        self._namespace = namespace
        self._used_tensors: set[str] = set()

    def linear(self, x: Value, prefix: str, width: int) -> Value:
        (y,) = self.graph.matmul(x, self.weight(prefix, width, x.width))
        return y

    def add_linear(self, residual: Value, x: Value, prefix: str) -> None:
        """Computes `residual += linear(x)` in one op."""
        self.graph.add_matmul(residual, x, self.weight(prefix, residual.width, x.width))

    def add_bias(self, x: Value, prefix: str, f: Activation = Activation.IDENTITY) -> None:
        """Computes `x = f(x + bias)`."""
        self.graph.bias(x, self.tensor(f"{prefix}.bias", x.width), f)

    def constant(self, value: float, width: int = 1) -> Tensor:
        name = f"{self._namespace}constant {width} times {value}"
        return Tensor.from_array(name, np.full(width, value))

    def weight(self, prefix: str, *shape: int) -> Tensor:
        return self.tensor(f"{prefix}.weight", *shape)

    def unquantized_weight(self, prefix: str, *shape: int) -> Tensor:
        """Returns a weight that `--quant` leaves alone, for small matrices such as routers."""
        return replace(self.weight(prefix, *shape), keep_type=True)

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._used_tensors.add(name)
        return replace(self.checkpoint.tensor(name, *shape), name=self._namespace + name)

    def refuse_unused_tensors(self) -> None:
        """Raises if no op reads some tensor, since such a variant would run, but wrongly."""
        for name in (*self.checkpoint.tensors, *self.checkpoint.unsupported):
            if name not in self._used_tensors and not self.may_be_unused(name):
                raise self.checkpoint.error(
                    f"a {self.checkpoint.architecture} model with the tensor {name} "
                    "is not supported"
                )

    def may_be_unused(self, name: str) -> bool:
        return False
