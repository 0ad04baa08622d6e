"""The settings. Each is at once a flag, a LUCEBOX_ variable and a key in config.toml."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SecretStr

from lucebox.settings.environment import Process
from lucebox.settings.values import AnyCase, Count, Curve, Size, UserPath, Words, curve_points

Quant = Literal["auto", "none", "q8_0", "q4_k"]
Effort = Literal["low", "medium", "high", "x-high", "max"]
ToolFormat = Literal["json", "xml", "gemma", "llama", "lfm", "laguna"]
KvChoice = Annotated[Literal["auto", "f16", "q8_0", "q4_0", "tq3_0"], AnyCase]
Placement = Annotated[str, Field(pattern=r"^(auto(:0)?|cpu|cuda:\d{1,3})$"), AnyCase]
Source = Literal["flag", "environment", "config", "default"]


def _setting(section: str, default: Any, description: str, **limits: Any) -> Any:
    value = {"default_factory" if callable(default) else "default": default}
    return Field(description=description, json_schema_extra={"section": section}, **value, **limits)


_model, _engine, _cache, _speculation, _compression, _server, _thinking, _tools, _service = (
    partial(_setting, section)
    for section in (
        "model",
        "engine",
        "cache",
        "speculation",
        "compression",
        "server",
        "thinking",
        "tools",
        "service",
    )
)


def _tokens(description: str, least: int = 0) -> Any:
    return _thinking(None, description, ge=least, le=1 << 30)


class Settings(BaseModel):
    """None means "work it out"."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str | None = _model(
        None,
        "A Hugging Face id, id:QUANT for a GGUF repository, a folder or a file. "
        "By default SmolLM3-3B, or SmolLM2-360M-Instruct when memory is short.",
        min_length=1,
    )
    quant: Annotated[Quant, AnyCase] = _model("auto", "Quantise safetensors at load.")
    models: UserPath = _model(
        lambda: Process().data_home / "lucebox" / "models", "The folder that downloads go to."
    )
    cache_dir: UserPath = _model(
        lambda: Process().home / "cache", "The folder for weights that were quantised at load."
    )

    rope_attention_factor: float | None = _model(
        None, "Overrides YaRN's scale of cosines and sines.", gt=0, le=100
    )

    device: Placement = _engine("auto", "auto, cpu or cuda:N.")
    target_device: Placement | None = _engine(None, "The model's device. By default, --device.")
    draft_device: Placement | None = _engine(None, "The drafter's. By default, the model's.")
    max_ctx: Count | None = _engine(
        None, "Tokens of prompt plus reply. By default, what fits.", ge=2, le=1 << 24
    )
    threads: Count | None = _engine(None, "By default, the usable cores.", ge=1, le=1024)
    chunk: Count = _engine(512, "Most prompt tokens in one step.", ge=1, le=8192)
    kernels: Annotated[str, AnyCase] | None = _engine(
        None, "Kernel set. By default, the fastest for this CPU."
    )

    cache_type_k: KvChoice = _cache("auto", "Type of cached keys: f16 unless memory is short.")
    cache_type_v: KvChoice = _cache("auto", "Type of cached values.")
    prefix_cache_budget: Size | None = _cache(
        None, "Memory for finished conversations, such as 2GB; 0 is off. By default, a share."
    )
    raw_frontier: bool = _cache(True, "Continue a conversation from the tokens really generated.")
    kv_cache_dir: UserPath | None = _cache(None, "Also keep the prefix cache in this folder.")
    kv_cache_budget: Size = _cache(8_000_000_000, "Most disk space for that.")

    speculation: Annotated[Literal["auto", "off"], AnyCase] = _speculation(
        "auto", "Take several tokens a step when that is faster."
    )
    draft: str | None = _speculation(
        None,
        "A smaller model or a DFlash drafter, or none. By default, the model's MTP head.",
        min_length=1,
    )
    ddtree: bool = _speculation(True, "Let DFlash draft a tree, and not just a chain.")
    ddtree_budget: Count = _speculation(
        22, "Most drafted tokens for a request in a step.", ge=1, le=63
    )
    draft_swa: Count | None = _speculation(
        None, "The window of a DFlash drafter whose file names none.", ge=1, le=1 << 24
    )
    draft_residency: Annotated[Literal["auto", "persistent", "request-scoped"], AnyCase] = (
        _speculation("auto", "request-scoped unloads the drafter while idle.")
    )
    fa_window: Count = _speculation(
        0, "Lossy: attend to only this many positions while verifying; 0 is all.", ge=0, le=1 << 24
    )

    prefill_compression: Annotated[Literal["off", "auto", "always"], AnyCase] = _compression(
        "off", "Lossy: read only the parts of a long prompt that a small model picks."
    )
    prefill_drafter: str | None = _compression(None, "That small model.", min_length=1)
    prefill_threshold: Count = _compression(
        32000, "Prompt tokens from which auto compresses.", ge=1, le=1 << 30
    )
    prefill_keep_ratio: float = _compression(0.1, "The share to keep.", gt=0, le=1)
    prefill_curve: Curve | None = _compression(
        None, "That share by length, such as 10000:0.5,40000:0.2."
    )
    prefill_exit_layers: Count = _compression(3, "Layers of the small model to run.", ge=1, le=1024)
    prefill_score_layers: Count = _compression(7, "The last of those to score by.", ge=1, le=1024)
    prefill_sparse_alpha: float = _compression(
        0.7, "It skips blocks below this share of the best; 0 skips none.", ge=0, le=1
    )
    prefill_anchor_radius: Count | None = _compression(
        None, "Chunks kept on each side of an anchor. By default, by length.", ge=0, le=1024
    )
    prefill_anchor_hits: Count | None = _compression(
        None, "A more common phrase is no anchor. By default, by length.", ge=1, le=1024
    )
    prefill_cascade: bool = _compression(True, "Follow rare words from anchor to anchor.")
    prefill_router: bool = _compression(False, "Keep a quarter for agents, and all for others.")
    prefill_guard_tokens: Count = _compression(
        8, "A shorter reply to an agent spares its next turn.", ge=0, le=1 << 24
    )
    prefill_history: bool = _compression(False, "Compress only old messages, each once.")
    prefill_history_threshold: Count = _compression(
        1024, "Tokens from which an old message is compressed.", ge=1, le=1 << 30
    )
    prefill_hot_messages: Count = _compression(2, "The last ones, never old.", ge=1, le=1 << 24)

    host: str = _server("127.0.0.1", "Address to listen on.", min_length=1)
    port: Count = _server(8080, "Port to listen on; 0 picks a free one.", ge=0, le=65535)
    model_name: str | None = _server(None, "The id that clients see.", min_length=1)
    api_key: SecretStr | None = _server(None, "Require this key of clients.", min_length=1)
    allow_origin: Words = _server((), "Web origins that may call, comma-separated, or *.")

    model_cards_dir: UserPath | None = _thinking(None, "Cards that beat the bundled ones.")
    default_max_tokens: Count | None = _tokens("Output limit for requests that give none.", 1)
    think_max_tokens: Count | None = _tokens("Ceiling on thinking, for every effort.")
    hard_limit_reply_budget: Count | None = _tokens("Kept for the reply; 0 never cuts thinking.")
    reasoning_default: Annotated[Literal["off", Effort], AnyCase] = _thinking(
        "off", "Effort if a request names none."
    )
    reasoning_effort_low: Count | None = _tokens("Thinking tokens at low effort.")
    reasoning_effort_medium: Count | None = _tokens("Thinking tokens at medium effort.")
    reasoning_effort_high: Count | None = _tokens("Thinking tokens at high effort.")
    reasoning_effort_x_high: Count | None = _tokens("Thinking tokens at x-high effort.")
    reasoning_effort_max: Count | None = _tokens("Thinking tokens at max effort.")

    chat_template_file: UserPath | None = _tools(None, "A Jinja template to use instead.")
    tool_format: Annotated[Literal["auto", ToolFormat], AnyCase] = _tools(
        "auto", "How the model writes calls."
    )
    collapse_tool_bursts: bool = _tools(False, "Of a run of calls to one tool, keep the last.")

    # share/host reads these too, and models, host and port, with the same defaults.
    runtime: Annotated[Literal["native", "docker"], AnyCase] = _service(
        "native", "Where the server runs."
    )
    image: str = _service("lucebox", "The Docker image, with its registry if any.", min_length=1)
    variant: Annotated[Literal["cpu", "cuda"], AnyCase] = _service(
        "cpu", "The image's tag and target."
    )
    container: str = _service("lucebox", "The container's name.", pattern=r"^\w[\w.-]+$")

    _sources: dict[str, Source] = PrivateAttr({})
    _fitted: dict[str, Any] = PrivateAttr({})

    @property
    def placement(self) -> str:
        """Where the model is wanted: auto, cpu or cuda:N."""
        return (self.target_device or self.device).replace("auto:0", "auto")

    @property
    def prefill_curve_points(self) -> dict[int, float]:
        return curve_points(self.prefill_curve) if self.prefill_curve else {}

    def source(self, name: str) -> Source:
        return self._sources.get(name, "default")

    def is_fitted(self, name: str) -> bool:
        """Whether `configure` chose this value, so that it may give way if the machine changes."""
        return self.source(name) == "config" and self._fitted.get(name) == getattr(self, name)

    def plain(self, name: str) -> Any:
        """As TOML or JSON would hold it."""
        value = getattr(self, name)
        if isinstance(value, SecretStr):
            return value.get_secret_value()
        return self.model_dump(mode="json", include={name})[name]


def _section(name: str) -> str:
    extra: Any = Settings.model_fields[name].json_schema_extra
    return str(extra["section"])


SECTIONS = {name: _section(name) for name in Settings.model_fields}
