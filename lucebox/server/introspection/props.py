"""/props gives the effective settings. Each section is made from only the parts that it shows."""

from lucebox import __version__
from lucebox.chat.engine import ChatEngine
from lucebox.chat.envelope import EFFORTS, Envelope
from lucebox.chat.prompt import PromptBuilder
from lucebox.chat.token_history import MAX_BYTES, MAX_ENTRIES, TokenHistory
from lucebox.engine import ExpertStats, Sampling
from lucebox.loader.model import Model
from lucebox.loader.plan import MemoryPlan
from lucebox.runtime.scorer import Scorer
from lucebox.runtime.stats import DiskCacheStats, KVCacheStats
from lucebox.server.introspection import props_response as api
from lucebox.settings import Effort, Settings

SERVER = api.ServerProps(name="lucebox", version=__version__, props_schema=api.SCHEMA_VERSION)
BUILD_INFO = f"lucebox v{__version__} props_schema={api.SCHEMA_VERSION}"


def props(chat_engine: ChatEngine, endpoints: list[str]) -> api.Props:
    model = chat_engine.model
    settings = chat_engine.settings
    prompt_builder = chat_engine.prompt_builder
    sidecar = chat_engine.sidecar
    stats = chat_engine.stats
    can_think = prompt_builder.markers is not None
    return {
        "server": SERVER,
        "build_info": BUILD_INFO,
        "model_alias": chat_engine.name,
        "model_path": str(model.checkpoint.path),
        "model": _model(model, prompt_builder),
        "model_card": sidecar.document if sidecar else None,
        "budget_envelope": _envelope(chat_engine.envelope),
        "default_generation_settings": _defaults(chat_engine.default_sampling, model.context),
        "sampling": {
            "capabilities": {
                "supports_temperature": True,
                "supports_top_p": True,
                "supports_top_k": True,
                "supports_frequency_penalty": True,
                "supports_seed": True,
            },
            "sources": chat_engine.sampling_sources,
        },
        "reasoning": _reasoning(chat_engine.default_effort, can_think),
        "capabilities": {
            "reasoning_supported": can_think,
            "speculative_supported": True,
            "tools_supported": prompt_builder.template_renders_tools,
        },
        "modalities": {"vision": model.vision is not None, "audio": False},
        "vision": _vision(model),
        "runtime": _runtime(model, settings),
        "placement": _placement(model.plan),
        "expert_cache": _expert_cache(model, stats.experts),
        "speculative_mode": _speculative_mode(model, settings),
        "speculative": _speculation(settings),
        "pflash": _compression(model.scorer, settings),
        "prefix_cache": _prefix_cache(stats.kv_cache),
        "full_cache": _disk_cache(stats.disk_cache),
        "tool_replay": _token_history(prompt_builder.token_history),
        "daemon": {"alive": chat_engine.is_alive},
        "api": {"endpoints": endpoints},
    }


def _model(model: Model, prompt_builder: PromptBuilder) -> api.ModelProps:
    draft_model = model.draft_model
    return {
        "arch": model.config.model_type,
        "draft_path": str(draft_model.checkpoint.path) if draft_model else None,
        "tokenizer_id": model.tokenizer.pre_tokenizer_name,
        "tool_format": prompt_builder.tool_format,
        "tool_calls_readable": prompt_builder.tool_calls_readable,
    }


def _envelope(envelope: Envelope) -> api.EnvelopeProps:
    card = envelope.card
    preamble_format = card.thinking_preamble_format if card.thinking_preamble else None
    return {
        "model_card_source": envelope.source,
        "default_max_tokens": envelope.default_max_tokens,
        "think_max_tokens": envelope.think_max_tokens,
        "hard_limit_reply_budget": envelope.reply_budget,
        "effort_tiers": {
            "low": envelope.tiers["low"],
            "medium": envelope.tiers["medium"],
            "high": envelope.tiers["high"],
            "x-high": envelope.tiers["x-high"],
            "max": envelope.tiers["max"],
        },
        "soft_limit_reply_budget": card.soft_limit_reply_budget,
        "soft_limit_close_rank": card.soft_limit_close_rank,
        "thinking_preamble": card.thinking_preamble,
        "thinking_preamble_format": preamble_format,
    }


def _defaults(sampling: Sampling, context: int) -> api.GenerationDefaults:
    return {
        "n_ctx": context,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
    }


def _reasoning(default: Effort | None, can_think: bool) -> api.ReasoningProps:
    if not can_think:
        return {"supported": False, "supported_efforts": [], "default": None}
    return {
        "supported": True,
        "supported_efforts": list(EFFORTS),
        "default": default,
    }


def _vision(model: Model) -> api.VisionProps:
    if not model.vision:
        return {
            "reason": model.no_vision.reason if model.no_vision else None,
            "path": None,
            "device": None,
            "max_tokens": 0,
            "memory_bytes": 0,
            "loaded": False,
        }
    tower = model.vision.tower
    loader = model.vision.loader
    return {
        "reason": None,
        "path": str(tower.checkpoint.path),
        "device": loader.device.name,
        "max_tokens": tower.max_tokens,
        "memory_bytes": loader.recipe.memory_bytes,
        "loaded": loader.program is not None,
    }


def _runtime(model: Model, settings: Settings) -> api.RuntimeProps:
    device = model.device
    draft_device = model.draft_device
    key_type, value_type = model.plan.limits.kv_types
    is_request_scoped = settings.draft_residency == "request-scoped"
    return {
        "backend": device.backend,
        "kernels": device.kernels,
        "threads": device.threads,
        "weights": model.weight_types[0],
        "chunk": model.plan.chunk,
        "fa_window": settings.fa_window if settings.speculation == "auto" else 0,
        "kv_cache_k": str(key_type),
        "kv_cache_v": str(value_type),
        "target_device": model.plan.device,
        "draft_device": draft_device.name if draft_device else None,
        "lazy_draft": model.draft_weights is not None and is_request_scoped,
        "draft_residency": settings.draft_residency,
        "target_sharding": len(model.plan.parts) > 1,
    }


def _placement(plan: MemoryPlan) -> api.PlacementProps:
    return {
        "reason": plan.reason,
        "devices": [
            {
                "device": part.device,
                "first_layer": part.layers.start,
                "layers": len(part.layers),
                "weight_bytes": part.footprint.weights,
                "kv_cache_bytes": part.footprint.kv_cache(plan.limits),
                "expert_cache_bytes": part.expert_cache,
            }
            for part in plan.parts
        ],
    }


def _expert_cache(model: Model, stats: ExpertStats) -> api.ExpertCacheProps:
    uses = stats.hits + stats.misses
    return {
        "enabled": model.plan.offloaded_bytes > 0,
        "bytes": model.plan.expert_cache,
        "offloaded_bytes": model.plan.offloaded_bytes,
        "unpinned_bytes": model.unpinned_bytes,
        "experts": stats.experts,
        "capacity": stats.capacity,
        "hits": stats.hits,
        "misses": stats.misses,
        "hit_rate": stats.hits / uses if uses else None,
        "fetched_bytes": stats.fetched_bytes,
    }


def _speculative_mode(model: Model, settings: Settings) -> api.SpeculativeMode:
    if model.scorer:
        return "pflash"
    if model.draft_model:
        return model.draft_model.kind
    return "lookup" if settings.speculation == "auto" else "off"


def _speculation(settings: Settings) -> api.SpeculationProps:
    if settings.speculation == "off":
        return {"enabled": False, "ddtree_budget": None}
    return {"enabled": True, "ddtree_budget": settings.ddtree_budget}


def _compression(scorer: Scorer | None, settings: Settings) -> api.CompressionProps:
    if not scorer:
        return {
            "enabled": False,
            "mode": settings.prefill_compression,
            "threshold": None,
            "keep_ratio": None,
            "drafter_gguf": None,
            "skip_park": None,
            "bsa_enabled": None,
            "bsa_alpha": None,
            "lm_head_fix": None,
            "curve": None,
            "exit_layers": None,
            "router": None,
            "history": None,
            "draft_residency": settings.draft_residency,
        }
    scorer_graph = scorer.model_graph
    return {
        "enabled": True,
        "mode": settings.prefill_compression,
        "threshold": settings.prefill_threshold,
        "keep_ratio": settings.prefill_keep_ratio,
        "drafter_gguf": str(scorer_graph.checkpoint.path),
        "skip_park": True,  # The model and the scorer both stay loaded.
        "bsa_enabled": settings.prefill_sparse_alpha > 0,
        "bsa_alpha": settings.prefill_sparse_alpha,
        "lm_head_fix": False,  # The scorer has no head.
        "curve": settings.prefill_curve,
        "exit_layers": scorer_graph.layers,
        "router": settings.prefill_router,
        "history": settings.prefill_history,
        "draft_residency": settings.draft_residency,
    }


def _prefix_cache(stats: KVCacheStats) -> api.PrefixCacheProps:
    return {
        "capacity": stats.prefix_capacity,
        "in_use": stats.prefix_pages,
        "lifetime_hits": stats.prefix_hits,
        "budget_bytes": stats.prefix_budget,
    }


def _disk_cache(stats: DiskCacheStats | None) -> api.DiskCacheProps:
    is_enabled = stats is not None
    stats = stats or DiskCacheStats(budget=0, size=0, files=0, hits=0)
    return {
        "enabled": is_enabled,
        "capacity": stats.budget,
        "in_use": stats.files,
        "lifetime_hits": stats.hits,
        "disk_bytes": stats.size,
        "disk_policy": "full" if is_enabled else "off",
    }


def _token_history(history: TokenHistory | None) -> api.TokenHistoryProps:
    if history is None:
        return {"max_entries": 0, "max_bytes": 0, "current_entries": 0, "current_bytes": 0}
    return {
        "max_entries": MAX_ENTRIES,
        "max_bytes": MAX_BYTES,
        "current_entries": history.count,
        "current_bytes": history.size,
    }
