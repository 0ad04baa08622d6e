"""From settings to a model that is ready to step."""

from collections import Counter
from dataclasses import dataclass

from lucebox import machine
from lucebox.checkpoint import Checkpoint, Tokenizer
from lucebox.checkpoint.quantize import through_cache
from lucebox.console import warn
from lucebox.engine import Device, Program, Tensor, Weights
from lucebox.errors import LuceboxError
from lucebox.models.config import DecoderConfig
from lucebox.models.drafters import Rider
from lucebox.runtime.compression.scorer import Scorer, scorer_bytes
from lucebox.runtime.plan import Plan, make_plan
from lucebox.runtime.sources import design_for, scorer_for
from lucebox.settings import Settings


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    config: DecoderConfig
    tokenizer: Tokenizer
    plan: Plan
    device: Device
    program: Program
    rider: Rider | None
    draft_weights: Weights | None
    scorer: Scorer | None = None

    @property
    def draft_device(self) -> Device | None:
        if self.draft_weights:
            return self.draft_weights.device
        return self.device if self.rider else None

    def require_sound(self) -> None:
        for weights in self.program.weights:
            weights.device.require_sound()

    @property
    def context(self) -> int:
        return self.plan.limits.context

    @property
    def weight_types(self) -> list[str]:
        """Those of the matrices, by the number of weights that they hold."""
        counts: Counter[str] = Counter()
        for tensor in self.plan.tensors:
            if not tensor.is_vector:
                counts[tensor.type.name.lower()] += tensor.rows * tensor.columns
        return [name for name, _ in counts.most_common()]


def load_model(settings: Settings) -> Model:
    """Everything that can be refused is refused before the weights are read."""
    if settings.device.startswith("cuda"):
        raise LuceboxError(f"cannot use {settings.device}: this build has no CUDA back end")
    device = Device(settings.threads or machine.usable_cores(), settings.kernels)
    memory = machine.available_memory()
    checkpoint, config, graph, rider = design = design_for(settings)
    scoring = scorer_for(settings)
    plan = make_plan(design, settings, memory - (scorer_bytes(scoring) if scoring else 0))
    if plan.limits.context > (trained := config.max_position_embeddings):
        warn(f"{checkpoint.name} was trained on {trained} tokens; beyond that its output decays")
    tokenizer = checkpoint.load_tokenizer()

    def load(source: Checkpoint, tensors: list[Tensor]) -> Weights:
        if source.format == "safetensors" and settings.quant != "none":
            tensors = through_cache(
                source, tensors, settings.cache_dir / "quantized", device.threads
            )
        return Weights(device, tensors)

    weights = [load(checkpoint, plan.tensors)]
    if rider and plan.draft_tensors:
        weights.append(load(rider.checkpoint, plan.draft_tensors))
    program = Program(graph, weights, plan.limits)
    drafts, scorer = next(iter(weights[1:]), None), Scorer(scoring, device) if scoring else None
    return Model(checkpoint, config, tokenizer, plan, device, program, rider, drafts, scorer)
