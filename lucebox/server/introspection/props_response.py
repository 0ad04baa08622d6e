"""These types declare /props. Benchmarks store it, so a key is present even when it is off."""

from typing import Any, Literal

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.engine import BackendName
from lucebox.settings import Effort

SCHEMA_VERSION = 2  # This goes up when a key is removed, renamed, retyped or narrowed.

DraftResidency = Literal["auto", "persistent", "request-scoped"]
SpeculativeMode = Literal["off", "pflash", "dflash", "mtp", "model", "lookup"]


class ServerProps(TypedDict):
    name: Literal["lucebox"]
    version: str
    props_schema: NonNegativeInt


class ModelProps(TypedDict):
    """`tool_calls_readable` is false if `tool_format` does not match the chat template."""

    arch: str
    draft_path: str | None
    tokenizer_id: str | None
    tool_format: str
    tool_calls_readable: bool


EffortTiers = TypedDict(
    "EffortTiers",
    {
        "low": NonNegativeInt,
        "medium": NonNegativeInt,
        "high": NonNegativeInt,
        "x-high": NonNegativeInt,
        "max": NonNegativeInt,
    },
)


class EnvelopeProps(TypedDict):
    model_card_source: str
    default_max_tokens: NonNegativeInt
    think_max_tokens: NonNegativeInt
    hard_limit_reply_budget: NonNegativeInt
    effort_tiers: EffortTiers
    soft_limit_reply_budget: NonNegativeInt
    soft_limit_close_rank: NonNegativeInt
    thinking_preamble: str | None
    thinking_preamble_format: str | None


class GenerationDefaults(TypedDict):
    n_ctx: NonNegativeInt
    temperature: float
    top_p: float
    top_k: NonNegativeInt
    min_p: float
    repeat_penalty: float
    presence_penalty: float


class SamplingCapabilities(TypedDict):
    supports_temperature: bool
    supports_top_p: bool
    supports_top_k: bool
    supports_frequency_penalty: bool
    supports_seed: bool


class SamplingProps(TypedDict):
    """`sources` says where the default of each sampling parameter came from."""

    capabilities: SamplingCapabilities
    sources: dict[str, str]


class ReasoningProps(TypedDict):
    supported: bool
    supported_efforts: list[Effort]
    default: Effort | None


class ServerCapabilities(TypedDict):
    reasoning_supported: bool
    speculative_supported: bool
    tools_supported: bool


class RuntimeProps(TypedDict):
    backend: BackendName
    kernels: str
    threads: NonNegativeInt
    weights: str
    chunk: NonNegativeInt
    fa_window: NonNegativeInt
    kv_cache_k: str
    kv_cache_v: str
    target_device: str
    draft_device: str | None
    lazy_draft: bool
    draft_residency: DraftResidency
    target_sharding: bool


class PartProps(TypedDict):
    """These are the layers on one device, and its bytes of each kind."""

    device: str
    first_layer: NonNegativeInt
    layers: NonNegativeInt
    weight_bytes: NonNegativeInt
    kv_cache_bytes: NonNegativeInt
    expert_cache_bytes: NonNegativeInt


class PlacementProps(TypedDict):
    reason: str
    devices: list[PartProps]


class ExpertCacheProps(TypedDict):
    """`capacity` counts experts. `hit_rate` is null until a step has counted a hit or a miss."""

    enabled: bool
    bytes: NonNegativeInt
    offloaded_bytes: NonNegativeInt
    unpinned_bytes: NonNegativeInt
    experts: NonNegativeInt
    capacity: NonNegativeInt
    hits: NonNegativeInt
    misses: NonNegativeInt
    hit_rate: float | None
    fetched_bytes: NonNegativeInt


class SpeculationProps(TypedDict):
    enabled: bool
    ddtree_budget: NonNegativeInt | None


class CompressionProps(TypedDict):
    """The keys of prompt compression are null while it is off. `drafter_gguf` is the scorer."""

    enabled: bool
    mode: Literal["off", "auto", "always"]
    threshold: NonNegativeInt | None
    keep_ratio: float | None
    drafter_gguf: str | None
    skip_park: bool | None
    bsa_enabled: bool | None
    bsa_alpha: float | None
    lm_head_fix: bool | None
    curve: str | None
    exit_layers: NonNegativeInt | None
    router: bool | None
    history: bool | None
    draft_residency: DraftResidency


class PrefixCacheProps(TypedDict):
    """The prefix cache's `capacity` and `in_use` count pages."""

    capacity: NonNegativeInt
    in_use: NonNegativeInt
    lifetime_hits: NonNegativeInt
    budget_bytes: NonNegativeInt


class DiskCacheProps(TypedDict):
    """The disk cache's `capacity` counts bytes, and its `in_use` counts files."""

    enabled: bool
    capacity: NonNegativeInt
    in_use: NonNegativeInt
    lifetime_hits: NonNegativeInt
    disk_bytes: NonNegativeInt
    disk_policy: Literal["full", "off"]


class TokenHistoryProps(TypedDict):
    max_entries: NonNegativeInt
    max_bytes: NonNegativeInt
    current_entries: NonNegativeInt
    current_bytes: NonNegativeInt


class DaemonProps(TypedDict):
    alive: bool


class ApiProps(TypedDict):
    endpoints: list[str]


class Modalities(TypedDict):
    """These are what the model takes besides text, under llama.cpp's names."""

    vision: bool
    audio: Literal[False]


class VisionProps(TypedDict):
    """`reason` says why there is no tower. One is loaded when the first image comes."""

    reason: str | None
    path: str | None
    device: str | None
    max_tokens: NonNegativeInt
    memory_bytes: NonNegativeInt
    loaded: bool


class Props(TypedDict):
    server: ServerProps
    build_info: str
    model_alias: str
    model_path: str
    model: ModelProps
    model_card: dict[str, Any] | None
    budget_envelope: EnvelopeProps
    default_generation_settings: GenerationDefaults
    sampling: SamplingProps
    reasoning: ReasoningProps
    capabilities: ServerCapabilities
    modalities: Modalities
    vision: VisionProps
    runtime: RuntimeProps
    placement: PlacementProps
    expert_cache: ExpertCacheProps
    speculative_mode: SpeculativeMode
    speculative: SpeculationProps
    pflash: CompressionProps
    prefix_cache: PrefixCacheProps
    full_cache: DiskCacheProps
    tool_replay: TokenHistoryProps
    daemon: DaemonProps
    api: ApiProps
