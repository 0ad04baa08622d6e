"""What the daemon says when it is ready: each effective value, and where it came from."""

from lucebox import __version__
from lucebox.chat.engine import ChatEngine
from lucebox.engine import PAGE_TOKENS
from lucebox.runtime.scorer import scorer_bytes


def banner(chat_engine: ChatEngine, url: str) -> str:
    model, settings, envelope = chat_engine.model, chat_engine.settings, chat_engine.envelope
    plan, source, origins = model.plan, settings.source, envelope.sources
    keys, values = plan.limits.kv_types
    how = "as stored" if plan.quant == "none" else f"quantised to {plan.quant} at load"
    is_as_placed = settings.placement in ("auto", model.device.name)
    device_source = source("device") if is_as_placed else f"in place of {settings.placement}"
    is_cut = settings.max_ctx and model.context < settings.max_ctx
    context_source = f"in place of {settings.max_ctx}" if is_cut else source("max_ctx")
    lines = {
        "model": f"{chat_engine.name} ({source('model')}), {model.config.model_type}, "
        f"from {model.checkpoint.path}",
        "weights": f"{' + '.join(model.weight_types)}, {plan.weight_bytes / 1e9:.2f} GB, "
        f"{how} ({source('quant')})",
        "engine": f"{model.device.name} ({device_source}), "
        f"{model.device.kernels} kernels ({source('kernels')}), "
        f"{model.device.threads} threads ({source('threads')}), "
        f"chunk {settings.chunk} ({source('chunk')})",
        "context": f"{model.context} tokens ({context_source}), "
        f"{plan.footprint.page / PAGE_TOKENS / 1e3:.0f} kB of KV cache each as "
        f"{keys} ({source('cache_type_k')}) and {values} ({source('cache_type_v')})",
        "memory": f"{plan.estimate(1) / 1e9:.2f} GB, and "
        f"{plan.estimate(model.context) / 1e9:.2f} GB with a full context",
        "cache": f"{plan.prefix_budget / 1e9:.2f} GB for prefixes ({source('prefix_cache_budget')})"
        + (f", and on disk in {settings.kv_cache_dir}" if settings.kv_cache_dir else ""),
        "drafting": f"{_drafting(chat_engine)} "
        f"({source('draft' if model.draft_model else 'speculation')})",
        "pflash": f"{_compression(chat_engine)} ({source('prefill_compression')})",
        "envelope": f"{envelope.source}: "
        f"max_tokens {envelope.default_max_tokens} ({origins['default_max_tokens']}), "
        f"thinking {envelope.think_max_tokens} ({origins['think_max_tokens']}), "
        f"reply reserve {envelope.reply_budget} ({origins['hard_limit_reply_budget']})",
        "thinking": _thinking(chat_engine),
        "tools": f"{chat_engine.prompt_builder.tool_format} calls ({source('tool_format')})"
        + (
            ""
            if chat_engine.prompt_builder.knows_tools
            else "; the template has none, so lucebox lists them"
        ),
        "api key": f"required ({source('api_key')})" if settings.api_key else "none",
    }
    table = "\n".join(f"  {label:9} {text}" for label, text in lines.items())
    return f"lucebox {__version__}\n{table}\nListening on {url}"


def _drafting(chat_engine: ChatEngine) -> str:
    if chat_engine.settings.speculation == "off":
        return "off"
    draft_model = chat_engine.model.draft_model
    return (
        f"lookup, and {draft_model.kind} from {draft_model.checkpoint.path}"
        if draft_model
        else "lookup"
    )


def _compression(chat_engine: ChatEngine) -> str:
    if not (scorer := chat_engine.model.scorer):
        return "off"
    settings, model_graph = chat_engine.settings, scorer.model_graph
    when = "always" if settings.prefill_compression == "always" else ""
    if settings.prefill_history:
        when = f"old messages from {settings.prefill_history_threshold} tokens"
    return (
        f"lossy, {when or f'from {settings.prefill_threshold} tokens'}, "
        f"keeping {settings.prefill_curve or settings.prefill_keep_ratio}, by {model_graph.layers} "
        f"layers of {model_graph.checkpoint.path} in {scorer_bytes(model_graph) / 1e9:.2f} GB more"
    )


def _thinking(chat_engine: ChatEngine) -> str:
    if not chat_engine.prompt_builder.markers:
        return "not in this model's template"
    settings = chat_engine.settings
    tiers = ", ".join(f"{name} {tokens}" for name, tokens in chat_engine.envelope.tiers.items())
    default, source = settings.reasoning_default, settings.source("reasoning_default")
    return f"{default} unless asked ({source}); {tiers}"
