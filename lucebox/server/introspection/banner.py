"""The daemon prints its banner when it is ready: what is in use, and what chose it."""

from pathlib import Path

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
from lucebox.settings import Settings, read_environment

# A value that nobody chose is shown without a source.
UNCHOSEN = ("default", "derived", "hard-fallback", FALLBACK)
PLAIN_SOURCES = {"checkpoint": "model's files", "nvfp4": "for nvfp4 weights"}
DRAFT_KINDS = {
    "dflash": "the DFlash draft model",
    "mtp": "the MTP head",
    "model": "the draft model",
}
LOOPBACK_FOR_WILDCARD = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}


def banner(chat_engine: ChatEngine, url: str) -> str:
    model = chat_engine.model
    settings = chat_engine.settings
    lines = {
        "model": model_line(
            chat_engine.name, model.config.model_type, model.checkpoint.path, settings
        ),
        "weights": weights_line(model.weight_types, model.plan, settings),
        "runs on": _engine(model, settings),
        "placement": _placement(model.plan),
        "experts": _experts(model, chat_engine.stats.experts, settings),
        "context": _context(model.context, settings),
        "memory": _memory(model.context, model.plan, settings),
        "cache": _cache(model.plan, settings),
        "images": _images(model, settings),
        "speed-up": _speculation(model.draft_model, settings),
        "prompts": _compression(model.scorer, settings),
        "card": _card(chat_engine.envelope),
        "replies": _replies(chat_engine.envelope),
        "sampling": _sampling(chat_engine.default_sampling, chat_engine.sampling_sources),
        "thinking": _thinking(chat_engine, settings),
        "tools": _tools(chat_engine.prompt_builder, settings),
    }
    return format_banner(lines, settings, url)


def format_banner(lines: dict[str, str], settings: Settings, url: str) -> str:
    key = with_source("required", settings, "api_key") if settings.api_key else "not needed"
    lines = lines | {"api key": key, "requests": _requests(settings), "web page": _page(url)}
    rows = (f"  {label:9} {text}" for label, text in lines.items() if text)
    table = "\n".join(row.replace("\n", f"\n  {'':9} ") for row in rows)
    return f"lucebox {__version__}\n{table}\nListening on {url}"


def with_source(text: str, settings: Settings, setting: str) -> str:
    return _chosen_by(text, settings.source(setting))


def _chosen_by(text: str, source: str) -> str:
    if source in UNCHOSEN:
        return text
    return f"{text} ({PLAIN_SOURCES.get(source, source.replace('family:', 'usual for '))})"


def _requests(settings: Settings) -> str:
    if settings.on_demand:
        return "get this model, unless they name another that `lucebox ls` lists"
    return with_source("all get this model", settings, "on_demand")


def _page(url: str) -> str:
    if read_environment().in_image:
        return "open the port that Docker publishes in a browser"
    for wildcard, loopback in LOOPBACK_FOR_WILDCARD.items():
        url = url.replace(wildcard, loopback)
    return f"open {url} in a browser"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def model_line(name: str, family: str, path: Path, settings: Settings) -> str:
    chosen_by = "model_name" if settings.model_name else "model"
    return f"{with_source(name, settings, chosen_by)}, of the {family} family, from {path}"


def weights_line(
    weight_types: list[str], plan: MemoryPlan | PoolingPlan, settings: Settings
) -> str:
    conversion = "as stored" if plan.quant == "none" else f"quantised to {plan.quant} at load"
    size = gigabytes(plan.weight_bytes)
    if weight_types != [plan.quant]:
        size += f" of {' + '.join(weight_types)}"
    return with_source(f"{size}, {conversion}", settings, "quant")


def _engine(model: Model, settings: Settings) -> str:
    plan = model.plan
    if settings.placement in ("auto", plan.device):
        placement = with_source(plan.device, settings, "device")
    else:
        placement = f"{plan.device} (in place of {settings.placement})"
    kernel_sets = " and ".join(dict.fromkeys(device.kernels for device in model.devices))
    return engine_line(placement, kernel_sets, model.device.threads, plan.chunk, settings)


def engine_line(device: str, kernels: str, threads: int, chunk: int, settings: Settings) -> str:
    parts = {
        "threads": "1 thread" if threads == 1 else f"{threads} threads",
        "kernels": f"{kernels} code",
        "chunk": f"reading {chunk} tokens at a time",
    }
    return ", ".join([device, *(with_source(text, settings, name) for name, text in parts.items())])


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
        "context": part.footprint.kv_cache(plan.limits),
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


def _context(context: int, settings: Settings) -> str:
    if settings.max_ctx and context < settings.max_ctx:
        length = f"{context} tokens (in place of {settings.max_ctx})"
    else:
        length = with_source(f"{context} tokens", settings, "max_ctx")
    return f"{length} for a prompt and its reply"


def _memory(context: int, plan: MemoryPlan, settings: Settings) -> str:
    idle = gigabytes(plan.estimate(1))
    full = gigabytes(plan.estimate(context))
    text = f"{idle}, and {full} with a full context"
    if plan.offloaded_bytes:
        text += ", besides the experts in RAM"
    key_type, value_type = plan.limits.kv_types
    keys = with_source(str(key_type), settings, "cache_type_k")
    values = with_source(str(value_type), settings, "cache_type_v")
    types = keys if keys == values else f"{keys} and {values}"
    return f"{text}: {plan.footprint.page / PAGE_TOKENS / 1e3:.0f} kB a token, as {types}"


def _cache(plan: MemoryPlan, settings: Settings) -> str:
    budget = gigabytes(plan.prefix_budget)
    text = with_source(
        f"up to {budget} to remember earlier prompts", settings, "prefix_cache_budget"
    )
    if settings.kv_cache_dir:
        text += f", and on disk in {settings.kv_cache_dir}"
    return text


def _images(model: Model, settings: Settings) -> str:
    if not model.vision:
        return _no_images(model, settings)
    tower = model.vision.tower
    loader = model.vision.loader
    source = with_source(f"seen by the vision model in {tower.checkpoint.path}", settings, "mmproj")
    tokens = with_source(f"up to {tower.max_tokens} tokens each", settings, "image_max_tokens")
    size = gigabytes(loader.recipe.memory_bytes)
    return f"{source}, {tokens}, with {size} set aside on {loader.device.name}"


def _no_images(model: Model, settings: Settings) -> str:
    if model.no_vision and (model.no_vision.is_dropped or settings.is_vision_off):
        return f"not seen: {model.no_vision.reason}"
    if model.checkpoint.format == "gguf":
        return "not with this model, which has no mmproj file beside it"
    return "not with this model"


def _speculation(draft_model: DraftModel | None, settings: Settings) -> str:
    if settings.speculation == "off":
        return with_source("off", settings, "speculation")
    text = "guesses ahead from repeated text"
    if draft_model:
        text += f", and with {DRAFT_KINDS[draft_model.kind]} in {draft_model.checkpoint.path}"
        return with_source(text, settings, "draft")
    return with_source(text, settings, "speculation")


def _compression(scorer: Scorer | None, settings: Settings) -> str:
    if not scorer:
        return ""
    if settings.prefill_history:
        when = f"in old messages from {settings.prefill_history_threshold} tokens"
    elif settings.prefill_compression == "always":
        when = "always"
    else:
        when = f"from {settings.prefill_threshold} tokens"
    scorer_graph = scorer.model_graph
    text = (
        f"shortened {when}, which loses detail; "
        f"a share of {settings.prefill_curve or settings.prefill_keep_ratio} is kept, chosen "
        f"by {scorer_graph.layers} layers of {scorer_graph.checkpoint.path} "
        f"in {gigabytes(scorer.memory_bytes)} more"
    )
    return with_source(text, settings, "prefill_compression")


def _card(envelope: Envelope) -> str:
    has_card = envelope.source.endswith(".json")
    return f"recommended settings from {envelope.source}" if has_card else ""


def _replies(envelope: Envelope) -> str:
    limit = _chosen_by(
        f"up to {envelope.default_max_tokens} tokens", envelope.sources["default_max_tokens"]
    )
    return f"{limit}, unless a request sets its own limit"


def _sampling(sampling: Sampling, sources: dict[str, str]) -> str:
    """The fallbacks switch their samplers off, so of them only the temperature is shown."""
    shown = [name for name in sources if name == "temperature" or sources[name] != FALLBACK]
    text = ", ".join(
        _chosen_by(f"{name} {getattr(sampling, name):g}", sources[name]) for name in shown
    )
    return text if sampling.temperature else f"always the likeliest token: {text}"


def _thinking(chat_engine: ChatEngine, settings: Settings) -> str:
    if not chat_engine.prompt_builder.markers:
        return "not with this model"
    envelope = chat_engine.envelope
    effort = with_source(chat_engine.default_effort or "off", settings, "reasoning_default")
    most = _chosen_by(f"{envelope.think_max_tokens} tokens", envelope.sources["think_max_tokens"])
    left = _chosen_by(str(envelope.reply_budget), envelope.sources["hard_limit_reply_budget"])
    tiers = ", ".join(f"{tier} {tokens}" for tier, tokens in envelope.tiers.items())
    return (
        f"{effort} unless asked; up to {most}, leaving {left} for the answer\n"
        f"tokens by effort: {tiers}"
    )


def _tools(prompt_builder: PromptBuilder, settings: Settings) -> str:
    text = with_source(f"calls in the {prompt_builder.tool_format} format", settings, "tool_format")
    if not prompt_builder.tool_calls_readable:
        text += ", which do not match the template: calls may arrive as text"
    elif not prompt_builder.template_renders_tools:
        text += "; the model's template knows no tools, so lucebox describes them"
    return text
