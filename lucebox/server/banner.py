"""What the daemon says when it is ready: each effective value, and where it came from."""

from lucebox import __version__
from lucebox.chat.assistant import Assistant


def banner(assistant: Assistant, url: str) -> str:
    model, settings, envelope = assistant.model, assistant.settings, assistant.envelope
    plan, source, origins = model.plan, settings.source, envelope.sources
    how = "as stored" if plan.quant == "none" else f"quantised to {plan.quant} at load"
    lines = {
        "model": f"{assistant.name} ({source('model')}), {model.config.model_type}, "
        f"from {model.checkpoint.path}",
        "weights": f"{' + '.join(model.weight_types)}, {plan.weight_bytes / 1e9:.2f} GB, "
        f"{how} ({source('quant')})",
        "engine": f"{model.device.backend}, {model.device.kernels} kernels ({source('kernels')}), "
        f"{model.device.threads} threads ({source('threads')}), "
        f"chunk {settings.chunk} ({source('chunk')})",
        "context": f"{model.context} tokens ({source('max_ctx')}), "
        f"{model.program.graph.kv_bytes_per_token / 1e3:.0f} kB of KV cache each",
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


def _thinking(assistant: Assistant) -> str:
    if not assistant.prompter.markers:
        return "not in this model's template"
    settings = assistant.settings
    tiers = ", ".join(f"{name} {tokens}" for name, tokens in assistant.envelope.tiers.items())
    default, source = settings.reasoning_default, settings.source("reasoning_default")
    return f"{default} unless asked ({source}); {tiers}"
