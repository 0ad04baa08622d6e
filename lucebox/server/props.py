"""/props: the effective settings. Benchmarks store it, so a key is present even when it is off."""

from lucebox import __version__
from lucebox.chat.assistant import Assistant
from lucebox.chat.envelope import EFFORTS
from lucebox.engine.graph import KV_TYPE
from lucebox.server.wire import Json

SCHEMA = 2  # goes up when a field is removed, renamed, retyped or narrowed

ABSENT_FEATURES: Json = {
    "speculative_mode": "off",
    "speculative": {"enabled": False, "ddtree_budget": None},
    "pflash": {
        "enabled": False,
        "mode": "off",
        **dict.fromkeys(("threshold", "keep_ratio", "drafter_gguf", "skip_park")),
        **dict.fromkeys(("bsa_enabled", "lm_head_fix", "bsa_alpha")),
        "draft_residency": "auto",
    },
    "prefix_cache": {"capacity": 0, "in_use": 0, "lifetime_hits": 0},
    "full_cache": {
        "enabled": False,
        **dict.fromkeys(("capacity", "in_use", "lifetime_hits", "disk_bytes"), 0),
        "disk_policy": "off",
    },
    "tool_replay": dict.fromkeys(
        ("max_entries", "max_bytes", "current_entries", "current_bytes"), 0
    ),
}


def props(assistant: Assistant, endpoints: list[str]) -> Json:
    model, sampling = assistant.model, assistant.default_sampling
    thinks, default = assistant.prompter.markers is not None, assistant.settings.reasoning_default
    samplers = ("temperature", "top_p", "top_k", "frequency_penalty", "seed")
    return {
        "server": {"name": "lucebox", "version": __version__, "props_schema": SCHEMA},
        "build_info": f"lucebox v{__version__} props_schema={SCHEMA}",
        "model_alias": assistant.name,
        "model_path": str(model.checkpoint.path),
        "model": {
            "arch": model.config.model_type,
            "draft_path": None,
            "tokenizer_id": model.tokenizer.family,
            "tool_format": assistant.prompter.tool_format,
        },
        "model_card": assistant.sidecar and assistant.sidecar.document,
        "budget_envelope": _envelope(assistant),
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
            "speculative_supported": False,
            "tools_supported": assistant.prompter.knows_tools,
        },
        "runtime": _runtime(assistant),
        **ABSENT_FEATURES,
        "daemon": {"alive": assistant.scheduler.alive},
        "api": {"endpoints": endpoints},
    }


def _envelope(assistant: Assistant) -> Json:
    envelope, card = assistant.envelope, assistant.envelope.card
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


def _runtime(assistant: Assistant) -> Json:
    device = assistant.model.device
    return {
        "backend": device.backend,
        "kernels": device.kernels,
        "threads": device.threads,
        "weights": assistant.model.weight_types[0],
        "chunk": assistant.settings.chunk,
        "fa_window": 0,
        "kv_cache_k": KV_TYPE.name.lower(),
        "kv_cache_v": KV_TYPE.name.lower(),
        "target_device": device.backend,
        "draft_device": None,
        "lazy_draft": False,
        "draft_residency": "auto",
        "target_sharding": False,
    }
