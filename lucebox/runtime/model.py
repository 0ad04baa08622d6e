"""From settings to a model that is ready to step."""

from collections import Counter
from dataclasses import dataclass

from lucebox import machine
from lucebox.checkpoint import Checkpoint, Tokenizer, open_checkpoint
from lucebox.checkpoint.locate import Location, installed, locate
from lucebox.checkpoint.quantize import through_cache
from lucebox.console import warn
from lucebox.engine import Device, Program, Weights
from lucebox.errors import LuceboxError
from lucebox.models import describe
from lucebox.models.config import DecoderConfig
from lucebox.runtime.plan import Plan, default_model, make_plan
from lucebox.settings import Settings


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    config: DecoderConfig
    tokenizer: Tokenizer
    plan: Plan
    device: Device
    program: Program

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


def fetch(settings: Settings) -> Location:
    return locate(settings.model or default_model(machine.available_memory()), settings.models)


def sole_model(settings: Settings) -> str:
    """A container serves what is in its volume, and never picks a download by itself."""
    found = [name for name in installed(settings.models) if not name.startswith("draft/")]
    if len(found) != 1:
        names = ", ".join(found) or "none"
        raise LuceboxError(f"name a model, or set LUCEBOX_MODEL: {settings.models} holds {names}")
    return found[0]


def load_model(settings: Settings) -> Model:
    """Everything that can be refused is refused before the weights are read."""
    if settings.device.startswith("cuda"):
        raise LuceboxError(f"cannot use {settings.device}: this build has no CUDA back end")
    device = Device(settings.threads or machine.usable_cores(), settings.kernels)
    memory = machine.available_memory()
    checkpoint = open_checkpoint(*fetch(settings))
    network = describe(checkpoint)
    plan = make_plan(network, settings, memory)
    if plan.limits.context > (trained := network.config.max_position_embeddings):
        warn(f"{checkpoint.name} was trained on {trained} tokens; beyond that its output decays")
    tokenizer = checkpoint.load_tokenizer()

    tensors = plan.tensors
    if plan.quant != "none":
        cache = settings.cache_dir / "quantized"
        tensors = through_cache(checkpoint, tensors, cache, device.threads)
    program = Program(network.graph, Weights(device, tensors), plan.limits)
    return Model(checkpoint, network.config, tokenizer, plan, device, program)
