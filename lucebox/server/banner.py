"""What the daemon says when it is ready: each effective value, and where it came from."""

from lucebox import __version__
from lucebox.chat.assistant import Assistant
from lucebox.engine import PAGE_TOKENS
from lucebox.runtime.compression.scorer import scorer_bytes


def banner(assistant: Assistant, url: str) -> str:
    model, settings, envelope = assistant.model, assistant.settings, assistant.envelope
    plan, source, origins = model.plan, settings.source, envelope.sources
    keys, values = plan.limits.kv_types
    how = "as stored" if plan.quant == "none" else f"quantised to {plan.quant} at load"
    is_as_placed = settings.placement in ("auto", model.device.name)
    device_source = source("device") if is_as_placed else f"in place of {settings.placement}"
    is_cut = settings.max_ctx and model.context < settings.max_ctx
    context_source = f"in place of {settings.max_ctx}" if is_cut else source("max_ctx")
    lines = {
        "model": f"{assistant.name} ({source('model')}), {model.config.model_type}, "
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
        "drafting": f"{_drafting(assistant)} ({source('draft' if model.rider else 'speculation')})",
        "pflash": f"{_compression(assistant)} ({source('prefill_compression')})",
        "envelope": f"{envelope.source}: "
        f"max_tokens {envelope.default_max_tokens} ({origins['default_max_tokens']}), "
        f"thinking {envelope.think_max_tokens} ({origins['think_max_tokens']}), "
        f"reply reserve {envelope.reply_budget} ({origins['hard_limit_reply_budget']})",
        "thinking": _thinking(assistant),
        "tools": f"{assistant.prompter.tool_format} calls ({source('tool_format')})"
        + (
            ""
            if assistant.prompter.knows_tools
            else "; the template has none, so lucebox lists them"
        ),
        "api key": f"required ({source('api_key')})" if settings.api_key else "none",
    }
    table = "\n".join(f"  {label:9} {text}" for label, text in lines.items())
    return f"lucebox {__version__}\n{table}\nListening on {url}"


def _drafting(assistant: Assistant) -> str:
    if not assistant.scheduler.speculator:
        return "off"
    rider = assistant.model.rider
    return f"lookup, and {rider.kind} from {rider.checkpoint.path}" if rider else "lookup"


def _compression(assistant: Assistant) -> str:
    if not (scorer := assistant.model.scorer):
        return "off"
    settings, design = assistant.settings, scorer.design
    when = "always" if settings.prefill_compression == "always" else ""
    if settings.prefill_history:
        when = f"old messages from {settings.prefill_history_threshold} tokens"
    return (
        f"lossy, {when or f'from {settings.prefill_threshold} tokens'}, "
        f"keeping {settings.prefill_curve or settings.prefill_keep_ratio}, by {design.layers} "
        f"layers of {design.checkpoint.path} in {scorer_bytes(design) / 1e9:.2f} GB more"
    )


def _thinking(assistant: Assistant) -> str:
    if not assistant.prompter.markers:
        return "not in this model's template"
    settings = assistant.settings
    tiers = ", ".join(f"{name} {tokens}" for name, tokens in assistant.envelope.tiers.items())
    default, source = settings.reasoning_default, settings.source("reasoning_default")
    return f"{default} unless asked ({source}); {tiers}"
