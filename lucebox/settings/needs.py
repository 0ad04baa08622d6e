"""Which setting has no effect without what, and the warning that says so."""

from collections.abc import Mapping
from enum import Enum

from lucebox.console import warn
from lucebox.settings.environment import read_environment, variable_for
from lucebox.settings.schema import Settings, flag_for

# These values turn a feature off or leave the choice to lucebox, so doing nothing obeys them.
PASSIVE_VALUES = ("auto", "auto:0", "off", "none", "0", "0.0")
ACTIVE_AT_ZERO = ("expert_cache",)  # An empty cache still asks for the experts to be offloaded.


class Need(Enum):
    """A condition that a setting depends on. Its value is the warning for when it is not met."""

    # The settings themselves decide these.
    ON_DEMAND = "has no effect with --no-on-demand"
    NO_OTHER_TARGET_DEVICE = "has no effect beside --target-device"
    SEVERAL_DEVICES = "has no effect unless --device is a list, such as cuda:0,cuda:1"
    DISK_CACHE = "has no effect without --kv-cache-dir"
    SPECULATION = "has no effect with --speculation off"
    COMPRESSION = "has no effect without --prefill-compression"
    AUTO_COMPRESSION = "has no effect unless --prefill-compression is auto"
    HISTORY_COMPRESSION = "has no effect without --prefill-history"
    NO_HISTORY_COMPRESSION = "has no effect beside --prefill-history"
    NO_CURVE = "has no effect beside --prefill-curve"
    NO_COLLAPSING = "has no effect beside --collapse-tool-bursts"
    DOCKER = "has no effect without --runtime docker"

    # The loader decides these.
    YARN = "has no effect on a model without YaRN"
    VISION = "has no effect without a vision tower"
    ROOM_FOR_IMAGE = "is raised to the least that the vision tower gives for an image"
    CPU = "has no effect on a GPU"
    EXPERTS = "has no effect on a model without experts"
    OWN_GPU_MEMORY = "has no effect without a GPU that has memory of its own"
    VALUE_CACHE = "has no effect on a latent cache, which takes --cache-type-k"
    DRAFT_MODEL = "has no effect without a draft model"
    DRAFT_WEIGHTS = "has no effect without a draft model in a file of its own"
    DFLASH = "has no effect without a DFlash drafter"
    DFLASH_WITHOUT_WINDOW = "has no effect on a DFlash drafter whose file names a window"
    ROOM_FOR_TREE = "has no effect when DFlash's own block fills --ddtree-budget"
    WINDOW_WITHIN_CONTEXT = "has no effect unless it is shorter than the context"
    ENOUGH_SCORER_LAYERS = "is cut to the number of layers that the scorer has"
    ENOUGH_LAYERS_TO_SCORE = (
        "is cut to the number of full-attention layers within --prefill-exit-layers"
    )
    SPARSE_ATTENTION = "has no effect unless the scorer runs two full-attention layers"

    # The chat layer decides these.
    CHAT_TEMPLATE = "has no effect on a model without a chat template"
    CARD_IN_FOLDER = "has no effect, since it holds no card for this model"
    THINKING = "has no effect on a model that does not think"
    THINKING_LIMIT = "has no effect while the hard_limit_reply_budget is 0"


# A setting that is not listed here always applies. The first unmet need gives the warning.
NEEDS: dict[str, tuple[Need, ...]] = {
    "image_max_tokens": (Need.VISION, Need.ROOM_FOR_IMAGE),
    "rope_attention_factor": (Need.YARN,),
    "device": (Need.NO_OTHER_TARGET_DEVICE,),
    "split": (Need.SEVERAL_DEVICES,),
    "expert_cache": (Need.EXPERTS, Need.OWN_GPU_MEMORY),
    "draft_device": (Need.SPECULATION, Need.DRAFT_MODEL),
    "kernels": (Need.CPU,),
    "cache_type_v": (Need.VALUE_CACHE,),
    "raw_frontier": (Need.CHAT_TEMPLATE,),
    "kv_cache_budget": (Need.DISK_CACHE,),
    "draft": (Need.SPECULATION,),
    "ddtree": (Need.SPECULATION, Need.DFLASH, Need.ROOM_FOR_TREE),
    "ddtree_budget": (Need.SPECULATION,),
    "draft_swa": (Need.SPECULATION, Need.DFLASH, Need.DFLASH_WITHOUT_WINDOW),
    "draft_residency": (Need.SPECULATION, Need.DRAFT_WEIGHTS),
    "fa_window": (Need.SPECULATION, Need.WINDOW_WITHIN_CONTEXT),
    "prefill_compression": (Need.CHAT_TEMPLATE,),
    "prefill_drafter": (Need.COMPRESSION,),
    "prefill_threshold": (Need.COMPRESSION, Need.AUTO_COMPRESSION, Need.NO_HISTORY_COMPRESSION),
    "prefill_keep_ratio": (Need.COMPRESSION, Need.NO_CURVE),
    "prefill_curve": (Need.COMPRESSION,),
    "prefill_exit_layers": (Need.COMPRESSION, Need.ENOUGH_SCORER_LAYERS),
    "prefill_score_layers": (Need.COMPRESSION, Need.ENOUGH_LAYERS_TO_SCORE),
    "prefill_sparse_alpha": (Need.COMPRESSION, Need.SPARSE_ATTENTION),
    "prefill_anchor_radius": (Need.COMPRESSION,),
    "prefill_anchor_hits": (Need.COMPRESSION,),
    "prefill_cascade": (Need.COMPRESSION,),
    "prefill_router": (Need.COMPRESSION,),
    "prefill_guard_tokens": (Need.COMPRESSION,),
    "prefill_history": (Need.COMPRESSION,),
    "prefill_history_threshold": (Need.COMPRESSION, Need.HISTORY_COMPRESSION),
    "prefill_hot_messages": (Need.COMPRESSION, Need.HISTORY_COMPRESSION),
    "max_models": (Need.ON_DEMAND,),
    "model_cards_dir": (Need.CARD_IN_FOLDER,),
    "think_max_tokens": (Need.THINKING, Need.THINKING_LIMIT),
    "hard_limit_reply_budget": (Need.THINKING,),
    "reasoning_default": (Need.THINKING,),
    "reasoning_effort_low": (Need.THINKING, Need.THINKING_LIMIT),
    "reasoning_effort_medium": (Need.THINKING, Need.THINKING_LIMIT),
    "reasoning_effort_high": (Need.THINKING, Need.THINKING_LIMIT),
    "reasoning_effort_x_high": (Need.THINKING, Need.THINKING_LIMIT),
    "reasoning_effort_max": (Need.THINKING, Need.THINKING_LIMIT),
    "tool_format": (Need.CHAT_TEMPLATE,),
    "collapse_tool_bursts": (Need.CHAT_TEMPLATE,),
    "stream_tool_calls": (Need.NO_COLLAPSING, Need.CHAT_TEMPLATE),
    "image": (Need.DOCKER,),
    "variant": (Need.DOCKER,),
    "container": (Need.DOCKER,),
}
# Only these have an effect on an embedding or reranking model.
POOLING_SETTINGS = (
    *("model", "quant", "models", "cache_dir"),
    *("device", "target_device", "max_ctx", "threads", "chunk", "kernels"),
    *("host", "port", "model_name", "api_key", "allow_origin", "drain_delay", "drain_timeout"),
    *("on_demand", "keep_alive", "max_models"),
    *("runtime", "image", "variant", "container"),
)


def facts_of_settings(settings: Settings) -> dict[Need, bool]:
    """Returns the needs that the settings themselves decide, and whether each is met."""
    return {
        Need.ON_DEMAND: settings.on_demand,
        Need.NO_OTHER_TARGET_DEVICE: settings.target_device in (None, settings.device),
        Need.SEVERAL_DEVICES: len(settings.devices) > 1,
        Need.DISK_CACHE: settings.kv_cache_dir is not None,
        Need.SPECULATION: settings.speculation != "off",
        Need.COMPRESSION: settings.prefill_compression != "off",
        Need.AUTO_COMPRESSION: settings.prefill_compression == "auto",
        Need.HISTORY_COMPRESSION: settings.prefill_history,
        Need.NO_HISTORY_COMPRESSION: not settings.prefill_history,
        Need.NO_CURVE: settings.prefill_curve is None,
        Need.NO_COLLAPSING: not settings.collapse_tool_bursts,
        Need.DOCKER: settings.runtime == "docker" or read_environment().in_image,
    }


def warn_of_ignored(settings: Settings, facts: Mapping[Need, bool]) -> None:
    """Warns of each flag and variable that has a need which `facts` says is not met.

    A need that `facts` leaves out is not judged, so each layer can call this with what it knows.
    Keys in config.toml are never warned of: the file may hold them for another model or mode.
    """
    for name, needs in NEEDS.items():
        unmet = [need for need in needs if need in facts and not facts[need]]
        if unmet and _asks_for_something(settings, name):
            warn(f"{_as_given(settings, name)} {unmet[0].value}")


def warn_of_ignored_by_pooling(settings: Settings, facts: Mapping[Need, bool]) -> None:
    """Does the same for an embedding or reranking model, to which few settings apply."""
    for name in Settings.model_fields:
        if name not in POOLING_SETTINGS and _asks_for_something(settings, name):
            warn(f"{_as_given(settings, name)} has no effect on an embedding or reranking model")
    own_needs = {need for name in POOLING_SETTINGS for need in NEEDS.get(name, ())}
    warn_of_ignored(settings, {need: facts[need] for need in own_needs & facts.keys()})


def _asks_for_something(settings: Settings, name: str) -> bool:
    if settings.provenance.is_on_demand:
        return False  # It only inherits the flags, which were judged at the start.
    is_given = settings.source(name) in ("flag", "environment")
    return is_given and not _is_passive(name, str(settings.plain(name)).lower())


def _is_passive(name: str, value: str) -> bool:
    return value in PASSIVE_VALUES and not (name in ACTIVE_AT_ZERO and value == "0")


def _as_given(settings: Settings, name: str) -> str:
    """Returns the variable or the flag that the user typed."""
    if settings.source(name) == "environment" and (variable := variable_for(name)):
        return variable.name
    if getattr(settings, name) is False:
        return flag_for(f"no_{name}")
    return flag_for(name)
