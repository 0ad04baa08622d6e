"""Qwen3-VL's language model, dense and with experts: Qwen3 with M-RoPE."""

from dataclasses import replace

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Graph, Tensor
from lucebox.models.matrices import transposed
from lucebox.models.qwen import QWEN3, Qwen3


class Qwen3Vl(Qwen3):
    default_mrope_section = (24, 20, 20)

    def __init__(
        self, checkpoint: Checkpoint, graph: Graph | None = None, namespace: str = ""
    ) -> None:
        super().__init__(checkpoint, graph, namespace)
        down_proj = checkpoint.tensors.get("model.layers.0.mlp.experts.down_proj")
        if down_proj and not self.config.moe_intermediate_size:  # Ollama's files have no such key.
            self.config.moe_intermediate_size = down_proj.columns

    def tensor(self, name: str, *shape: int) -> Tensor:
        module, _, _ = name.rpartition(".")
        if not self._holds_transposed_experts(module):
            return super().tensor(name, *shape)
        n_experts, rows, columns = shape
        return transposed(super().tensor(name, n_experts, columns, rows), n_experts)

    def _holds_transposed_experts(self, module: str) -> bool:
        """The published files have a row for each input, and transformers 5 saves it by outputs.

        Either stack may be square, but never both, so their shapes together tell which it is.
        """
        gate_up_proj = self.checkpoint.tensors.get(f"{module}.gate_up_proj")
        down_proj = self.checkpoint.tensors.get(f"{module}.down_proj")
        if not (gate_up_proj and down_proj):
            return False
        by_inputs = (2 * self.config.moe_intermediate_size, self.config.hidden_size)
        return (gate_up_proj.columns, down_proj.columns) == by_inputs


QWEN3_VL = replace(QWEN3, architectures=("qwen3vl", "qwen3vlmoe"), network=Qwen3Vl)
