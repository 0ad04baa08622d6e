"""Loads an embedding or reranking model, so that it is ready to step."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from lucebox import machine
from lucebox.checkpoint import Checkpoint, Tokenizer
from lucebox.console import warn
from lucebox.engine import Device, Program, Weights
from lucebox.errors import blaming
from lucebox.loader.conversion import converted_tensors, require_converted
from lucebox.loader.devices import Devices, free_memory, may_fall_back, on_best_devices
from lucebox.loader.find import find_model
from lucebox.loader.hardware import CPU
from lucebox.loader.judge import judge_model
from lucebox.loader.needs import facts_of_devices
from lucebox.loader.plan import TooBigError
from lucebox.loader.pooling_plan import PoolingPlan, plan_pooling
from lucebox.loader.sharing import Bytes, CrowdedError, MemoryUse, Sharing, memory_of
from lucebox.models.pooling import PoolingGraph, open_pooling_graph
from lucebox.settings import Settings
from lucebox.settings.needs import facts_of_settings, warn_of_ignored_by_pooling


@dataclass(frozen=True)
class PoolingModel:
    """A loaded model owns its device, and with it the weights and the program."""

    pooling_graph: PoolingGraph
    tokenizer: Tokenizer
    plan: PoolingPlan
    device: Device
    program: Program

    @property
    def context(self) -> int:
        return self.plan.limits.context

    @property
    def checkpoint(self) -> Checkpoint:
        return self.pooling_graph.checkpoint

    @property
    def memory_use(self) -> MemoryUse:
        """A GPU takes the memory for inputs at once, and a CPU only as they come."""
        use = MemoryUse.empty()
        use.held[memory_of(self.device)] += self.program.weights[0].nbytes
        if self.device.name != CPU:
            use.held[memory_of(self.device)] += self.plan.pool_bytes
        elif machine.is_short_of_addresses():
            use.reserved[CPU] += self.plan.pool_bytes
        else:
            use.promised[CPU] += self.plan.pool_bytes
        return use

    def close(self) -> None:
        """No step may be running. A second call is harmless."""
        self.device.close()


def load_pooling_model(settings: Settings, sharing: Sharing | None = None) -> PoolingModel:
    """A load that fails or is cancelled has freed all that it took by the time it raises."""
    if (location := find_model(settings)).is_remote:
        judge_model(location, settings, must_fit=True)
        location.fetch()
    pooling_graph = open_pooling_graph(*find_model(settings))
    tokenizer = pooling_graph.checkpoint.load_tokenizer()
    model = on_best_devices(settings, partial(_load_on_best, pooling_graph, tokenizer, sharing))
    _warn_of_surprises(model, settings)
    facts = facts_of_settings(settings) | facts_of_devices([model.device], None)
    warn_of_ignored_by_pooling(settings, facts)
    return model


def _load_on_best(
    pooling_graph: PoolingGraph,
    tokenizer: Tokenizer,
    sharing: Sharing | None,
    settings: Settings,
    gpus: list[str],
) -> PoolingModel:
    """These models are small, so they are never split."""
    if gpus:
        try:
            return _load(pooling_graph, tokenizer, sharing, settings, gpus[0])
        except TooBigError as error:
            if settings.devices:
                raise
            warn(f"{error}, so it runs on the CPU")
        except CrowdedError:
            # The CPU is better for so small a model than to push the chat model off its GPU.
            if not sharing or not may_fall_back(settings):
                raise
            sharing.require_place()
            name = pooling_graph.checkpoint.name
            warn(f"other models leave no room on {gpus[0]}, so {name} runs on the CPU")
    return _load(pooling_graph, tokenizer, sharing, settings, CPU)


def _load(
    pooling_graph: PoolingGraph,
    tokenizer: Tokenizer,
    sharing: Sharing | None,
    settings: Settings,
    name: str,
) -> PoolingModel:
    graph = pooling_graph.graph
    devices = Devices(settings, [], sharing)
    with ExitStack() as on_failure, devices.making_room(), blaming(name):
        on_failure.callback(devices.close)
        device = devices.open(name)
        plan = _plan(pooling_graph, sharing, settings, device)
        tensors = plan.tensors
        devices.self_check(name, graph, tensors, plan.limits.kv_types)
        if plan.quant != "none":
            checkpoint = pooling_graph.checkpoint
            require_converted(checkpoint, tensors, settings, sharing)
            tensors = converted_tensors(checkpoint, tensors, settings)
        program = Program(graph, [Weights(device, tensors)], plan.limits)
        pooling_graph.read_host_weights()
        on_failure.pop_all()
    return PoolingModel(pooling_graph, tokenizer, plan, device, program)


def _plan(
    pooling_graph: PoolingGraph, sharing: Sharing | None, settings: Settings, device: Device
) -> PoolingPlan:
    free = free_memory(device)

    def plan_with(extra: Bytes) -> PoolingPlan:
        usable = free + extra.get(memory_of(device), 0)
        return plan_pooling(pooling_graph, settings, device.name, usable)

    if not sharing:
        return plan_with({})
    return sharing.plan(plan_with, lambda plan, alone: plan.limits == alone.limits)


def _warn_of_surprises(model: PoolingModel, settings: Settings) -> None:
    pooling_graph = model.pooling_graph
    name = pooling_graph.checkpoint.name
    if pooling_graph.is_pooling_assumed:
        warn(f"the files of {name} do not say how to pool, so the mean of all tokens is taken")
    if len(settings.devices) > 1:
        warn(f"an embedding or reranking model is not split: {name} runs on {model.device.name}")
    if settings.source("max_ctx") in ("flag", "environment") and settings.max_ctx:
        if settings.max_ctx > model.context:
            warn(f"--max-ctx is cut to the {model.context} positions that {name} has")
    elif model.context < min(pooling_graph.default_context, settings.max_ctx or model.context + 1):
        warn(f"there is memory for inputs of only {model.context} tokens")
