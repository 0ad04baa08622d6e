"""Says whether a model is supported and what would fit on this machine, without its weights."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lucebox.checkpoint import DISK
from lucebox.checkpoint.locate import Location, downloaded, variants
from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.retry import HubError
from lucebox.checkpoint.shards import CONFIG_FILE
from lucebox.console import warn
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.host.budgets import Budget, budgets_for
from lucebox.host.facts import Facts
from lucebox.loader.find import find_draft, find_model
from lucebox.loader.fit import fit
from lucebox.loader.graphs import graph_for
from lucebox.loader.hardware import CPU, GpuRoom, Hardware
from lucebox.loader.judge import judge_model, plain_graph
from lucebox.loader.plan import TooBigError
from lucebox.loader.pooling_plan import plan_pooling
from lucebox.loader.tower_choice import Planned, add_tower
from lucebox.loader.vision import tower_bytes
from lucebox.models import ModelGraph, build_graph, open_checkpoint
from lucebox.models.pooling import PoolingGraph, is_pooling_model, open_pooling_graph
from lucebox.progress import task
from lucebox.settings import Settings

JUDGING_THREADS = 4  # They mostly wait for the hub.
MODELOPT_FILE = "hf_quant_config.json"  # Older releases of ModelOpt name the types only here.
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth")
FOUR_BITS = re.compile(r"fp4|bits': 4\b|4bit': True", re.IGNORECASE)


class Fit(NamedTuple):
    """The field names are keys of `lucebox check MODEL --json`."""

    device: str
    quant: str
    weight_bytes: int
    context: int
    cache_type_k: str
    cache_type_v: str
    drafter: str | None
    split: tuple[int, ...]  # the layers on each device
    offloaded_bytes: int  # of the weights, that lie in RAM
    expert_cache_bytes: int
    vision_bytes: int  # kept for a vision tower; 0 if the model would see no images
    vision_problem: str | None  # why its tower would be left out

    def __str__(self) -> str:
        stored = "" if self.quant == "none" else f" as {self.quant}"
        cache = "/".join(dict.fromkeys([self.cache_type_k, self.cache_type_v]))
        layers = f" ({' + '.join(map(str, self.split))} layers)" if len(self.split) > 1 else ""
        parts = [
            f"on {self.device}{layers}",
            f"{self.weight_bytes / 1e9:.1f} GB of weights{stored}",
            f"a context of {self.context} in {cache}",
        ]
        if self.offloaded_bytes:
            parts.append(
                f"{self.offloaded_bytes / 1e9:.1f} GB of experts in RAM behind a cache of "
                f"{self.expert_cache_bytes / 1e9:.1f} GB"
            )
        if self.drafter:
            parts.append(f"drafting by {self.drafter}")
        if self.vision_bytes:
            parts.append(f"images in {self.vision_bytes / 1e9:.1f} GB more")
        if self.vision_problem:
            parts.append(f"no images ({self.vision_problem})")
        return ", ".join(parts)


class Verdict(NamedTuple):
    """The field names are keys of `lucebox check MODEL --json`."""

    model: str
    status: Literal["fits", "too big", "refused"]
    file_bytes: int | None  # A bare config has no file, and its plan is an estimate.
    architecture: str | None = None
    fit: Fit | None = None
    problem: str | None = None

    def row(self) -> list[str]:
        size = "estimate" if self.file_bytes is None else f"{self.file_bytes / 1e9:5.1f} GB"
        text = f"{self.architecture} {self.fit}" if self.fit else str(self.problem)
        if self.status == "too big":
            text = f"{self.architecture} is supported, but {text}"
        return [self.status, self.model, size, text]


class ModelReport(NamedTuple):
    verdicts: list[Verdict]

    @property
    def is_ok(self) -> bool:
        return any(verdict.fit for verdict in self.verdicts)

    def as_json(self) -> dict[str, Any]:
        models = [
            verdict._asdict() | {"fit": verdict.fit._asdict() if verdict.fit else None}
            for verdict in self.verdicts
        ]
        return {"ok": self.is_ok, "models": models}

    def rows(self) -> Iterator[list[str]]:
        return (verdict.row() for verdict in self.verdicts)


def check_model(facts: Facts, settings: Settings) -> ModelReport:
    """A repository or a folder with no `:QUANT` gets a verdict for each model in it."""
    model = str(settings.model)
    budgets = budgets_for(facts, settings)
    if config_file := _bare_config(model):
        return ModelReport([_check_config(config_file, budgets, settings)])
    locations = _variants(model, settings) or {model: find_model(settings)}
    if len(locations) > 1:
        # In a table of a whole repository, a refusal need not point to another row.
        check = partial(_check_location, plain_graph, budgets, settings)
        return ModelReport(_check_all(locations, check))
    return ModelReport([_check_location(judge_model, budgets, settings, *locations.popitem())])


def _check_all(
    locations: dict[str, Location], check: Callable[[str, Location], Verdict]
) -> list[Verdict]:
    """Returns the verdicts with the smallest file first."""
    verdicts = []
    message = f"Reading the headers of {len(locations)} models"
    threads = ThreadPoolExecutor(JUDGING_THREADS)
    with threads, task("judging", message, len(locations)) as advance:
        for verdict in threads.map(check, locations, locations.values()):
            verdicts.append(verdict)
            advance(1)
    return sorted(verdicts, key=lambda verdict: verdict.file_bytes or 0)


def _bare_config(model: str) -> Path | None:
    """Returns the config that `model` names, unless its weights lie beside it."""
    path = Path(model).expanduser()
    if path.is_dir():
        if any(name.endswith(".gguf") for name in DISK.names(path)):
            return None
        path /= CONFIG_FILE
    if path.suffix != ".json" or not path.is_file():
        return None
    # Weights that cannot be read count too, so that the verdict is the refusal of a load.
    has_weights = any(file.suffix in WEIGHT_SUFFIXES for file in path.parent.iterdir())
    return None if path.name == CONFIG_FILE and has_weights else path


def _variants(model: str, settings: Settings) -> dict[str, Location]:
    try:
        return variants(model, settings.models)
    except HubError as error:
        if not downloaded(model, None, settings.models):
            raise
        warn(f"only what is downloaded is checked: {error}")
        return {}


def _check_config(path: Path, budgets: list[Budget], settings: Settings) -> Verdict:
    modelopt_file = path.with_name(path.name.replace(CONFIG_FILE, MODELOPT_FILE))
    try:
        draft = find_draft(settings)
        model_graph = build_graph(
            MetaCheckpoint.read(path), open_checkpoint(*draft) if draft else None
        )
        modelopt = DISK.read_json(modelopt_file, optional=True).get("quantization")
    except CheckpointError as error:
        return Verdict(str(path), "refused", None, problem=str(error))
    # Weights that are stored quantised are planned as the `--quant` that is nearest in size.
    if stored := model_graph.checkpoint.config.get("quantization_config") or modelopt:
        nearest = "q4_k" if FOUR_BITS.search(str(stored)) else "q8_0"
        settings = settings.model_copy(update={"quant": nearest})
    return _place(str(path), None, model_graph, budgets, settings)


def _check_location(
    judge: Callable[[Location, Settings], object],
    budgets: list[Budget],
    settings: Settings,
    label: str,
    location: Location,
) -> Verdict:
    try:
        if is_pooling_model(*location):
            return _check_pooling(budgets, settings, label, location)
        judge(location, settings)
        model_graph = graph_for(settings, location)
    except HubError:
        raise
    except CheckpointError as error:
        return Verdict(label, "refused", location.size(), problem=str(error))
    return _place(label, location, model_graph, budgets, settings)


def _check_pooling(
    budgets: list[Budget], settings: Settings, label: str, location: Location
) -> Verdict:
    judge_model(location, settings)
    pooling_graph = open_pooling_graph(*location)
    architecture = pooling_graph.checkpoint.architecture
    plan = partial(_pooling_fit, pooling_graph, settings)
    return _first_fit(label, location.size(), architecture, budgets, plan)


def _pooling_fit(pooling_graph: PoolingGraph, settings: Settings, hardware: Hardware) -> Fit:
    room = max(hardware.gpus, key=lambda gpu: gpu.free, default=GpuRoom(CPU, hardware.ram))
    plan = plan_pooling(pooling_graph, settings, room.name, room.free)
    key_type, value_type = plan.limits.kv_types
    return Fit(
        device=plan.device,
        quant=plan.quant,
        weight_bytes=plan.weight_bytes,
        context=plan.limits.context,
        cache_type_k=str(key_type),
        cache_type_v=str(value_type),
        drafter=None,
        split=(pooling_graph.layers,),
        offloaded_bytes=0,
        expert_cache_bytes=0,
        vision_bytes=0,
        vision_problem=None,
    )


def _place(
    label: str,
    location: Location | None,
    model_graph: ModelGraph,
    budgets: list[Budget],
    settings: Settings,
) -> Verdict:
    """A bare config has no location."""

    def plan(hardware: Hardware) -> Fit:
        plan_for = partial(fit, settings=settings, hardware=hardware)
        planned = Planned(model_graph, plan_for(model_graph))
        if location:
            planned = add_tower(planned, location, settings, plan_for)
        return _fit_of(planned, settings)

    file_bytes = location.size() if location else None
    return _first_fit(label, file_bytes, model_graph.checkpoint.architecture, budgets, plan)


def _first_fit(
    label: str,
    file_bytes: int | None,
    architecture: str,
    budgets: list[Budget],
    plan: Callable[[Hardware], Fit],
) -> Verdict:
    """Takes the first budget with which the loader's own plan succeeds."""
    problem = ""
    for budget in budgets:
        try:
            found = plan(budget.hardware)
        except HubError:
            raise
        except TooBigError as error:
            problem = problem or str(error)
        except LuceboxError as error:  # A flag does not suit this file.
            return Verdict(label, "refused", file_bytes, architecture, problem=str(error))
        else:
            return Verdict(label, "fits", file_bytes, architecture, found)
    return Verdict(label, "too big", file_bytes, architecture, problem=problem)


def _fit_of(planned: Planned, settings: Settings) -> Fit:
    model_graph, plan, no_vision = planned
    tower = model_graph.tower
    key_type, value_type = plan.limits.kv_types
    return Fit(
        device=plan.device,
        quant=plan.quant,
        weight_bytes=plan.weight_bytes,
        context=plan.limits.context,
        cache_type_k=str(key_type),
        cache_type_v=str(value_type),
        drafter=model_graph.draft_model.kind if model_graph.draft_model else None,
        split=plan.split,
        offloaded_bytes=plan.offloaded_bytes,
        expert_cache_bytes=plan.expert_cache,
        vision_bytes=tower_bytes(tower, settings, plan.main_device) if tower else 0,
        vision_problem=no_vision.reason if no_vision and no_vision.is_dropped else None,
    )
