"""The daemon prints its banner when it is ready: each effective value, and where it came from."""

from lucebox import __version__
from lucebox.chat.engine import ChatEngine
from lucebox.chat.envelope import Envelope
from lucebox.chat.prompt import PromptBuilder
from lucebox.chat.sampling_defaults import FALLBACK
from lucebox.engine import PAGE_TOKENS, ExpertStats, Sampling
from lucebox.loader.experts import resident_expert_layers
from lucebox.loader.model import Model
from lucebox.loader.plan import MemoryPlan, Part
from lucebox.loader.pooling_plan import PoolingPlan
from lucebox.models.drafters import DraftModel
from lucebox.runtime.scorer import Scorer
from lucebox.settings import Settings


def banner(chat_engine: ChatEngine, url: str) -> str:
    model = chat_engine.model
    settings = chat_engine.settings
    lines = {
        "model": _model(chat_engine.name, model, settings),
        "weights": weights_line(model.weight_types, model.plan, settings),
        "engine": _engine(model, settings),
        "placement": _placement(model.plan),
        "experts": _experts(model, chat_engine.stats.experts, settings),
        "context": _context(model.context, model.plan, settings),
        "memory": _memory(model.context, model.plan),
        "cache": _cache(model.plan, settings),
        "images": _images(model, settings),
        "drafting": _drafting(model.draft_model, settings),
        "pflash": _compression(model.scorer, settings),
        "envelope": _envelope(chat_engine.envelope),
        "sampling": _sampling(chat_engine.default_sampling, chat_engine.sampling_sources),
        "thinking": _thinking(chat_engine, settings),
        "tools": _tools(chat_engine.prompt_builder, settings),
    }
    return format_banner(lines, settings, url)


def format_banner(lines: dict[str, str], settings: Settings, url: str) -> str:
    key = with_source("required", settings, "api_key") if settings.api_key else "none"
    lines = lines | {"api key": key}
    rows = (f"  {label:9} {text}" for label, text in lines.items() if text)
    table = "\n".join(row.replace("\n", f"\n  {'':9} ") for row in rows)
    return f"lucebox {__version__}\n{table}\nListening on {url}"


def with_source(text: str, settings: Settings, setting: str) -> str:
    return f"{text} ({settings.source(setting)})"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def _model(name: str, model: Model, settings: Settings) -> str:
    name = with_source(name, settings, "model")
    return f"{name}, {model.config.model_type}, from {model.checkpoint.path}"


def weights_line(
    weight_types: list[str], plan: MemoryPlan | PoolingPlan, settings: Settings
) -> str:
    conversion = "as stored" if plan.quant == "none" else f"quantised to {plan.quant} at load"
    text = f"{' + '.join(weight_types)}, {gigabytes(plan.weight_bytes)}, {conversion}"
    return with_source(text, settings, "quant")


def _engine(model: Model, settings: Settings) -> str:
    plan = model.plan
    if settings.placement in ("auto", plan.device):
        placement = with_source(plan.device, settings, "device")
    else:
        placement = f"{plan.device} (in place of {settings.placement})"
    kernel_sets = " and ".join(dict.fromkeys(device.kernels for device in model.devices))
    kernels = with_source(f"{kernel_sets} kernels", settings, "kernels")
    threads = with_source(f"{model.device.threads} threads", settings, "threads")
    chunk = with_source(f"chunk {plan.chunk}", settings, "chunk")
    return f"{placement}, {kernels}, {threads}, {chunk}"


def _placement(plan: MemoryPlan) -> str:
    if len(plan.parts) > 1:
        return "\n".join([plan.reason, *(_part(part, plan) for part in plan.parts)])
    what = "all but the experts" if plan.offloaded_bytes else "the whole model"
    return f"{what} on {plan.device}: {plan.reason}"


def _part(part: Part, plan: MemoryPlan) -> str:
    contents = f"layers {part.layers.start + 1} to {part.layers.stop}"
    if len(part.layers) == 1:
        contents = f"layer {part.layers.stop}"
    if part is plan.parts[0]:
        contents = f"the embedding and {contents}"
    if part is plan.parts[-1]:
        contents = f"{contents} and the head"
    sizes = {
        "weights": part.footprint.weights,
        "KV cache": part.footprint.kv_cache(plan.limits),
        "expert cache": part.expert_cache,
    }
    listed = ", ".join(f"{gigabytes(size)} of {kind}" for kind, size in sizes.items() if size)
    return f"{part.device} has {contents}: {listed}"


def _experts(model: Model, stats: ExpertStats, settings: Settings) -> str:
    plan = model.plan
    if not plan.offloaded_bytes:
        return ""
    text = f"{gigabytes(plan.offloaded_bytes)} in RAM"
    if model.unpinned_bytes:
        text += f" ({gigabytes(model.unpinned_bytes)} not pinned)"
    share = stats.capacity / stats.experts
    text += f", and a cache of {gigabytes(plan.expert_cache)} on the GPU for {share:.0%} of them"
    text = with_source(text, settings, "expert_cache")
    if resident := resident_expert_layers(plan):
        text += f"; RAM is short, so those of {resident} layers stay on the GPU"
    return text


def _context(context: int, plan: MemoryPlan, settings: Settings) -> str:
    if settings.max_ctx and context < settings.max_ctx:
        length = f"{context} tokens (in place of {settings.max_ctx})"
    else:
        length = with_source(f"{context} tokens", settings, "max_ctx")
    token_kilobytes = plan.footprint.page / PAGE_TOKENS / 1e3
    key_type, value_type = plan.limits.kv_types
    keys = with_source(str(key_type), settings, "cache_type_k")
    values = with_source(str(value_type), settings, "cache_type_v")
    return f"{length}, {token_kilobytes:.0f} kB of KV cache each as {keys} and {values}"


def _memory(context: int, plan: MemoryPlan) -> str:
    idle = gigabytes(plan.estimate(1))
    full = gigabytes(plan.estimate(context))
    text = f"{idle}, and {full} with a full context"
    return f"{text}, besides the experts in RAM" if plan.offloaded_bytes else text


def _cache(plan: MemoryPlan, settings: Settings) -> str:
    budget = gigabytes(plan.prefix_budget)
    text = with_source(f"{budget} for prefixes", settings, "prefix_cache_budget")
    if settings.kv_cache_dir:
        text += f", and on disk in {settings.kv_cache_dir}"
    return text


def _images(model: Model, settings: Settings) -> str:
    if not model.vision:
        return f"not seen: {model.no_vision.reason}" if model.no_vision else ""
    tower = model.vision.tower
    loader = model.vision.loader
    source = with_source(f"by the tower in {tower.checkpoint.path}", settings, "mmproj")
    tokens = with_source(f"up to {tower.max_tokens} tokens each", settings, "image_max_tokens")
    size = gigabytes(loader.recipe.memory_bytes)
    return f"{source}, {tokens}, with {size} kept for it on {loader.device.name}"


def _drafting(draft_model: DraftModel | None, settings: Settings) -> str:
    if draft_model:
        text = f"lookup, and {draft_model.kind} from {draft_model.checkpoint.path}"
        return with_source(text, settings, "draft")
    text = "off" if settings.speculation == "off" else "lookup"
    return with_source(text, settings, "speculation")


def _compression(scorer: Scorer | None, settings: Settings) -> str:
    if not scorer:
        return with_source("off", settings, "prefill_compression")
    if settings.prefill_history:
        when = f"old messages from {settings.prefill_history_threshold} tokens"
    elif settings.prefill_compression == "always":
        when = "always"
    else:
        when = f"from {settings.prefill_threshold} tokens"
    scorer_graph = scorer.model_graph
    text = (
        f"lossy, {when}, keeping {settings.prefill_curve or settings.prefill_keep_ratio}, "
        f"by {scorer_graph.layers} layers of {scorer_graph.checkpoint.path} "
        f"in {gigabytes(scorer.memory_bytes)} more"
    )
    return with_source(text, settings, "prefill_compression")


def _envelope(envelope: Envelope) -> str:
    sources = envelope.sources
    return (
        f"{envelope.source}: "
        f"max_tokens {envelope.default_max_tokens} ({sources['default_max_tokens']}), "
        f"thinking {envelope.think_max_tokens} ({sources['think_max_tokens']}), "
        f"reply reserve {envelope.reply_budget} ({sources['hard_limit_reply_budget']})"
    )


def _sampling(sampling: Sampling, sources: dict[str, str]) -> str:
    """The fallbacks switch their samplers off, so only the temperature's is shown."""
    shown = [name for name in sources if name == "temperature" or sources[name] != FALLBACK]
    text = ", ".join(f"{name} {getattr(sampling, name):g} ({sources[name]})" for name in shown)
    return text if sampling.temperature else f"greedy: {text}"


def _thinking(chat_engine: ChatEngine, settings: Settings) -> str:
    if not chat_engine.prompt_builder.markers:
        return "not in this model's template"
    default = f"{chat_engine.default_effort or 'off'} unless asked"
    tiers = ", ".join(f"{tier} {tokens}" for tier, tokens in chat_engine.envelope.tiers.items())
    return f"{with_source(default, settings, 'reasoning_default')}; {tiers}"


def _tools(prompt_builder: PromptBuilder, settings: Settings) -> str:
    text = with_source(f"{prompt_builder.tool_format} calls", settings, "tool_format")
    if not prompt_builder.tool_calls_readable:
        text += ", which do not match the template: calls may arrive as text"
    elif not prompt_builder.template_renders_tools:
        text += "; the template has none, so lucebox lists them"
    return text
