"""/props: the effective settings. Benchmarks store it, so a key is present even when it is off."""

from lucebox import __version__
from lucebox.chat import token_history
from lucebox.chat.engine import ChatEngine
from lucebox.chat.envelope import EFFORTS
from lucebox.server.dialects.writer import Json

SCHEMA = 2  # goes up when a field is removed, renamed, retyped or narrowed


def props(chat_engine: ChatEngine, endpoints: list[str]) -> Json:
    model, sampling = chat_engine.model, chat_engine.default_sampling
    thinks, default = (
        chat_engine.prompt_builder.markers is not None,
        chat_engine.settings.reasoning_default,
    )
    settings, draft_model, speculates = (
        chat_engine.settings,
        model.draft_model,
        chat_engine.settings.speculation == "auto",
    )
    drafting = draft_model.kind if draft_model else "lookup" if speculates else "off"
    samplers = ("temperature", "top_p", "top_k", "frequency_penalty", "seed")
    return {
        "server": {"name": "lucebox", "version": __version__, "props_schema": SCHEMA},
        "build_info": f"lucebox v{__version__} props_schema={SCHEMA}",
        "model_alias": chat_engine.name,
        "model_path": str(model.checkpoint.path),
        "model": {
            "arch": model.config.model_type,
            "draft_path": str(draft_model.checkpoint.path) if draft_model else None,
            "tokenizer_id": model.tokenizer.family,
            "tool_format": chat_engine.prompt_builder.tool_format,
        },
        "model_card": chat_engine.sidecar and chat_engine.sidecar.document,
        "budget_envelope": _envelope(chat_engine),
        "default_generation_settings": {
            "n_ctx": model.context,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
        },
        "sampling": {"capabilities": {f"supports_{name}": True for name in samplers}},
        "reasoning": {
            "supported": thinks,
            "supported_efforts": EFFORTS if thinks else [],
            "default": default if thinks and default != "off" else None,
        },
        "capabilities": {
            "reasoning_supported": thinks,
            "speculative_supported": True,
            "tools_supported": chat_engine.prompt_builder.knows_tools,
        },
        "runtime": _runtime(chat_engine),
        "speculative_mode": "pflash" if model.scorer else drafting,
        "speculative": {
            "enabled": speculates,
            "ddtree_budget": settings.ddtree_budget if speculates else None,
        },
        "pflash": _compression(chat_engine),
        **_caches(chat_engine),
        "daemon": {"alive": chat_engine.is_alive},
        "api": {"endpoints": endpoints},
    }


def _envelope(chat_engine: ChatEngine) -> Json:
    envelope, card = chat_engine.envelope, chat_engine.envelope.card
    return {
        "model_card_source": envelope.source,
        "default_max_tokens": envelope.default_max_tokens,
        "think_max_tokens": envelope.think_max_tokens,
        "hard_limit_reply_budget": envelope.reply_budget,
        "effort_tiers": envelope.tiers,
        "soft_limit_reply_budget": card.soft_limit_reply_budget,
        "soft_limit_close_rank": card.soft_limit_close_rank,
        "thinking_preamble": card.thinking_preamble,
        "thinking_preamble_format": card.thinking_preamble_format
        if card.thinking_preamble
        else None,
    }


def _compression(chat_engine: ChatEngine) -> Json:
    settings, scorer = chat_engine.settings, chat_engine.model.scorer
    tuning = {
        "threshold": settings.prefill_threshold,
        "keep_ratio": settings.prefill_keep_ratio,
        "drafter_gguf": scorer and str(scorer.model_graph.checkpoint.path),
        "skip_park": True,  # both models stay loaded
        "bsa_enabled": settings.prefill_sparse_alpha > 0,
        "bsa_alpha": settings.prefill_sparse_alpha,
        "lm_head_fix": False,  # the scorer has no head
        "curve": settings.prefill_curve,
        "exit_layers": scorer and scorer.model_graph.layers,
        "router": settings.prefill_router,
        "history": settings.prefill_history,
    }
    return {
        "enabled": bool(scorer),
        "mode": settings.prefill_compression,
        **(tuning if scorer else dict.fromkeys(tuning)),
        "draft_residency": settings.draft_residency,
    }


def _caches(chat_engine: ChatEngine) -> Json:
    memory, archive, raw = (
        chat_engine.stats.kv_cache,
        chat_engine.stats.disk_cache,
        chat_engine.prompt_builder.token_history,
    )
    return {
        "prefix_cache": {
            "capacity": memory.prefix_capacity,
            "in_use": memory.prefix_pages,
            "lifetime_hits": memory.prefix_hits,
            "budget_bytes": memory.prefix_budget,
        },
        "full_cache": {
            "enabled": bool(archive),
            "capacity": archive.budget if archive else 0,
            "in_use": archive.files if archive else 0,
            "lifetime_hits": archive.hits if archive else 0,
            "disk_bytes": archive.size if archive else 0,
            "disk_policy": "full" if archive else "off",
        },
        "tool_replay": {
            "max_entries": token_history.MAX_ENTRIES * (raw is not None),
            "max_bytes": token_history.MAX_BYTES * (raw is not None),
            "current_entries": raw.count if raw else 0,
            "current_bytes": raw.size if raw else 0,
        },
    }


def _runtime(chat_engine: ChatEngine) -> Json:
    device, settings = chat_engine.model.device, chat_engine.settings
    draft_device = chat_engine.model.draft_device
    keys, values = chat_engine.model.plan.limits.kv_types
    return {
        "backend": device.backend,
        "kernels": device.kernels,
        "threads": device.threads,
        "weights": chat_engine.model.weight_types[0],
        "chunk": settings.chunk,
        "fa_window": settings.fa_window if settings.speculation == "auto" else 0,
        "kv_cache_k": str(keys),
        "kv_cache_v": str(values),
        "target_device": device.name,
        "draft_device": draft_device.name if draft_device else None,
        "lazy_draft": bool(chat_engine.model.draft_weights)
        and settings.draft_residency == "request-scoped",
        "draft_residency": settings.draft_residency,
        "target_sharding": False,
    }
