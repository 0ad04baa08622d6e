"""Decides those needs of the settings (lucebox.settings.needs) that only loading can."""

from lucebox.engine import Device, Gpu, Graph
from lucebox.engine.native import lib
from lucebox.loader.experts import expert_layers
from lucebox.loader.plan import MemoryPlan
from lucebox.loader.precision import is_latent
from lucebox.models.config import DecoderConfig
from lucebox.models.drafters import DFlash, DraftModel
from lucebox.models.scorer import ScorerGraph
from lucebox.models.vision import Tower
from lucebox.settings import Need, Settings


def facts_of_devices(devices: list[Device], draft_device: Device | None) -> dict[Need, bool]:
    gpus = [device for device in devices if isinstance(device, Gpu)]
    drafts_on_cpu = draft_device is not None and not isinstance(draft_device, Gpu)
    return {
        Need.CPU: len(gpus) < len(devices) or drafts_on_cpu,
        Need.OWN_GPU_MEMORY: any(not gpu.unified for gpu in gpus),
    }


def facts_of_model(
    settings: Settings,
    config: DecoderConfig,
    graph: Graph,
    draft_model: DraftModel | None,
    plan: MemoryPlan,
) -> dict[Need, bool]:
    facts = {
        Need.YARN: config.rope_parameters.rope_type == "yarn",
        Need.EXPERTS: bool(expert_layers(graph)),
        Need.VALUE_CACHE: not is_latent(graph),
        Need.DRAFT_MODEL: draft_model is not None,
        Need.DRAFT_WEIGHTS: bool(plan.draft_tensors),
        Need.DFLASH: isinstance(draft_model, DFlash),
        Need.WINDOW_WITHIN_CONTEXT: settings.fa_window < plan.limits.context,
    }
    if isinstance(draft_model, DFlash):
        chain_length = draft_model.config.block_size - 1  # a block starts with the last token
        facts[Need.ROOM_FOR_TREE] = settings.ddtree_budget > chain_length
        facts[Need.DFLASH_WITHOUT_WINDOW] = not draft_model.config.sliding_window
    return facts


def facts_of_tower(settings: Settings, tower: Tower | None) -> dict[Need, bool]:
    facts = {Need.VISION: tower is not None}
    if tower and settings.image_max_tokens:
        facts[Need.ROOM_FOR_IMAGE] = tower.max_tokens <= settings.image_max_tokens
    return facts


def facts_of_scorer(settings: Settings, scorer_graph: ScorerGraph) -> dict[Need, bool]:
    op_kinds = [op.kind for op in scorer_graph.graph.ops]
    scored_layers = op_kinds.count(lib.LB_SALIENCE)
    return {
        Need.ENOUGH_SCORER_LAYERS: scorer_graph.layers >= settings.prefill_exit_layers,
        Need.ENOUGH_LAYERS_TO_SCORE: scored_layers >= settings.prefill_score_layers,
        Need.SPARSE_ATTENTION: lib.LB_RANK_BLOCKS in op_kinds,
    }
