"""Which models each setting applies to, when one daemon serves several."""

from lucebox.errors import LuceboxError
from lucebox.settings.schema import SECTIONS

# These have one value for the whole daemon, so no model's table may hold them.
DAEMON_WIDE = (
    *("models", "cache_dir", "host", "port", "api_key", "allow_origin"),
    *("on_demand", "max_models", "drain_delay", "drain_timeout"),
    *("runtime", "image", "variant", "container"),
)

# config.toml's values for these suit its own model, and do not apply if another is the default.
MODEL_SPECIFIC = (
    *("quant", "mmproj", "rope_attention_factor", "split", "expert_cache", "max_ctx"),
    *("cache_type_k", "cache_type_v", "draft", "draft_swa"),
)
# These were chosen for the default model. So were the lossy modes, whose harm differs by model.
NOT_INHERITED = (
    *MODEL_SPECIFIC,
    *("model", "model_name", "image_max_tokens", "chat_template_file", "tool_format"),
    *("draft_device", "fa_window", "prefill_compression"),
    *("default_max_tokens", "think_max_tokens", "hard_limit_reply_budget"),
    *("reasoning_effort_low", "reasoning_effort_medium", "reasoning_effort_high"),
    *("reasoning_effort_x_high", "reasoning_effort_max"),
)

# The user's value is meant for the machine, but `configure` and `profile` fit theirs to one model.
INHERITED_UNLESS_FITTED = ("device", "chunk", "ddtree_budget", "prefix_cache_budget")

INHERITED = (
    *("target_device", "threads", "kernels", "keep_alive"),
    *("raw_frontier", "kv_cache_dir", "kv_cache_budget"),
    *("speculation", "ddtree", "draft_residency"),
    *("prefill_drafter", "prefill_threshold", "prefill_keep_ratio", "prefill_curve"),
    *("prefill_exit_layers", "prefill_score_layers", "prefill_sparse_alpha"),
    *("prefill_anchor_radius", "prefill_anchor_hits", "prefill_cascade"),
    *("prefill_router", "prefill_guard_tokens"),
    *("prefill_history", "prefill_history_threshold", "prefill_hot_messages"),
    *("model_cards_dir", "reasoning_default", "collapse_tool_bursts", "stream_tool_calls"),
)


def require_per_model(name: str) -> None:
    """Refuses a setting that a model's table may not hold."""
    if name in DAEMON_WIDE:
        raise LuceboxError(
            f"{name} applies to the whole server, not to one model: "
            f"it belongs under [{SECTIONS[name]}]"
        )
    if name == "model_name":
        raise LuceboxError(
            "a model's table takes no model_name: to rename a model, give its table the new name "
            "and a `model` key"
        )
