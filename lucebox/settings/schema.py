"""The settings. Each is at once a flag, a LUCEBOX_ variable and a key in config.toml."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SecretStr

from lucebox.settings.environment import read_environment
from lucebox.settings.provenance import Provenance, Source
from lucebox.settings.values import (
    AnyCase,
    Curve,
    DeviceList,
    Duration,
    HumanBytes,
    HumanInt,
    LayerCounts,
    SizeOrAuto,
    UserPath,
    Words,
    curve_points,
)

Quant = Literal["auto", "none", "q8_0", "q4_k"]
Effort = Literal["low", "medium", "high", "x-high", "max"]
ToolFormat = Literal[
    "json",
    "xml",
    "gemma",
    "llama",
    "lfm",
    "laguna",
    "glm",
    "granite",
    "harmony",
    "mistral",
    "mistral-list",
]
KvTypeName = Annotated[Literal["auto", "f32", "f16", "q8_0", "q4_0", "tq3_0"], AnyCase]
DeviceName = Annotated[str, Field(pattern=r"^(auto(:0)?|cpu|cuda:\d{1,3})$"), AnyCase]


def _setting(section: str, default: Any, description: str, **limits: Any) -> Any:
    """Declares a setting. `description` is its help text, and `section` its table in the file."""
    value = {"default_factory" if callable(default) else "default": default}
    return Field(description=description, json_schema_extra={"section": section}, **value, **limits)


_model = partial(_setting, "model")
_engine = partial(_setting, "engine")
_cache = partial(_setting, "cache")
_speculation = partial(_setting, "speculation")
_compression = partial(_setting, "compression")
_server = partial(_setting, "server")
_thinking = partial(_setting, "thinking")
_tools = partial(_setting, "tools")
_service = partial(_setting, "service")


def _token_budget(description: str, minimum: int = 0) -> Any:
    return _thinking(None, description, ge=minimum, le=1 << 30)


class Settings(BaseModel):
    """A value of None was not given, so lucebox works it out or leaves the feature off."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str | None = _model(
        None,
        "A Hugging Face id, id:QUANT for a GGUF repository, a folder, a file or an Ollama name. "
        "By default SmolLM3-3B, or SmolLM2-360M-Instruct when memory is short.",
        min_length=1,
    )
    quant: Annotated[Quant, AnyCase] = _model("auto", "Quantise safetensors at load.")
    mmproj: str = _model(
        "auto",
        "The vision tower: auto for the model's own, none, or an mmproj file, named as a model is.",
        min_length=1,
    )
    image_max_tokens: HumanInt | None = _model(
        None, "The most tokens for one image. By default, the tower's own.", ge=1, le=16384
    )
    models: UserPath = _model(
        lambda: read_environment().data_home / "lucebox" / "models",
        "The folder that downloads go to.",
    )
    cache_dir: UserPath = _model(
        lambda: read_environment().home / "cache",
        "The folder for weights that were quantised at load.",
    )

    rope_attention_factor: float | None = _model(
        None, "Overrides YaRN's scale of cosines and sines.", gt=0, le=100
    )

    device: DeviceList = _engine(
        "auto", "auto, cpu, cuda:N, or a list to split the layers over, such as cuda:0,cuda:1."
    )
    target_device: DeviceList | None = _engine(None, "The model's device, in place of --device.")
    split: LayerCounts | None = _engine(
        None, "The layers on each listed device, such as 40,24. By default, by free memory."
    )
    expert_cache: SizeOrAuto = _engine(
        "auto",
        "Keep the experts in RAM, with this much of the GPU's memory as their cache. auto does so "
        "only if the model would not fit, and takes all that is spare.",
    )
    draft_device: DeviceName | None = _engine(
        None, "The draft model's device. By default, the model's."
    )
    max_ctx: HumanInt | None = _engine(
        None,
        "Context length: prompt plus reply, in tokens. By default, what fits.",
        ge=2,
        le=1 << 24,
    )
    threads: HumanInt | None = _engine(
        None, "CPU threads. By default, one for each usable core.", ge=1, le=1024
    )
    chunk: HumanInt = _engine(
        512,
        "Prefill chunk size: the most prompt tokens in one step. A split or experts in RAM raise "
        "the default.",
        ge=1,
        le=8192,
    )
    kernels: Annotated[str, AnyCase] | None = _engine(
        None, "The CPU's kernel set. By default, the fastest that it runs."
    )

    cache_type_k: KvTypeName = _cache(
        "auto", "Type of the KV cache's keys. auto is f16 unless memory is short."
    )
    cache_type_v: KvTypeName = _cache("auto", "Type of the KV cache's values, chosen likewise.")
    prefix_cache_budget: HumanBytes | None = _cache(
        None, "Memory for the prefix cache, such as 2GB; 0 is off. By default, a share."
    )
    raw_frontier: bool = _cache(
        True, "Token history: continue a conversation from the token ids that were generated."
    )
    kv_cache_dir: UserPath | None = _cache(None, "Also keep the prefix cache in this folder.")
    kv_cache_budget: HumanBytes = _cache(8_000_000_000, "The most disk space for --kv-cache-dir.")

    speculation: Annotated[Literal["auto", "off"], AnyCase] = _speculation(
        "auto", "Speculative decoding, which auto uses whenever it is faster."
    )
    draft: str | None = _speculation(
        None,
        "The draft model: a smaller model, a DFlash (block diffusion) drafter, a multi-token "
        "prediction (MTP) head such as Gemma's assistant, or none. By default, the model's own "
        "MTP head.",
        min_length=1,
    )
    ddtree: bool = _speculation(
        True, "Let a DFlash drafter propose a tree of tokens, not just a chain."
    )
    ddtree_budget: HumanInt = _speculation(
        22, "The most draft tokens for a request in a step, from any drafter.", ge=1, le=63
    )
    draft_swa: HumanInt | None = _speculation(
        None, "The sliding window of a DFlash drafter whose file names none.", ge=1, le=1 << 24
    )
    draft_residency: Annotated[Literal["auto", "persistent", "request-scoped"], AnyCase] = (
        _speculation("auto", "request-scoped unloads the draft model while idle.")
    )
    fa_window: HumanInt = _speculation(
        0, "Lossy: attend to only this many positions while verifying; 0 is all.", ge=0, le=1 << 24
    )

    prefill_compression: Annotated[Literal["off", "auto", "always"], AnyCase] = _compression(
        "off", "Lossy: prefill only the parts of a long prompt that a scorer ranks highest."
    )
    prefill_drafter: str | None = _compression(
        None, "The scorer: a small model that ranks the prompt's text.", min_length=1
    )
    prefill_threshold: HumanInt = _compression(
        32000, "Prompt tokens from which auto compresses.", ge=1, le=1 << 30
    )
    prefill_keep_ratio: float = _compression(0.1, "The share of a prompt to keep.", gt=0, le=1)
    prefill_curve: Curve | None = _compression(
        None, "The share to keep by prompt length, such as 10000:0.5,40000:0.2."
    )
    prefill_exit_layers: HumanInt = _compression(
        3, "How many of the scorer's layers run.", ge=1, le=1024
    )
    prefill_score_layers: HumanInt = _compression(
        7,
        "At most this many of the layers that run are scored, counting from the last.",
        ge=1,
        le=1024,
    )
    prefill_sparse_alpha: float = _compression(
        0.7,
        "The scorer's attention skips blocks below this share of the best; 0 skips none.",
        ge=0,
        le=1,
    )
    prefill_anchor_radius: HumanInt | None = _compression(
        None,
        "Chunks kept on each side of an anchor (a phrase from the question). "
        "By default, this depends on the length.",
        ge=0,
        le=1024,
    )
    prefill_anchor_hits: HumanInt | None = _compression(
        None,
        "A phrase with more matches is no anchor. By default, this depends on the length.",
        ge=1,
        le=1024,
    )
    prefill_cascade: bool = _compression(True, "Follow rare words from anchor to anchor.")
    prefill_router: bool = _compression(
        False, "Keep a quarter of an agent's prompt, and all of any other."
    )
    prefill_guard_tokens: HumanInt = _compression(
        8,
        "After a reply with fewer tokens, an agent's next turn is not compressed.",
        ge=0,
        le=1 << 24,
    )
    prefill_history: bool = _compression(False, "Compress only old messages, each once.")
    prefill_history_threshold: HumanInt = _compression(
        1024, "Tokens from which an old message is compressed.", ge=1, le=1 << 30
    )
    prefill_hot_messages: HumanInt = _compression(
        2, "How many of the latest messages never count as old.", ge=1, le=1 << 24
    )

    host: str = _server("127.0.0.1", "Address to listen on.", min_length=1)
    port: HumanInt = _server(8080, "Port to listen on; 0 picks a free one.", ge=0, le=65535)
    model_name: str | None = _server(None, "The id that clients see.", min_length=1)
    api_key: SecretStr | None = _server(None, "Require this key of clients.", min_length=1)
    allow_origin: Words = _server(
        (),
        "Web origins that may call, comma-separated, such as http://localhost:* or "
        "https://*.example.com. `apps` admits editors and desktop apps, and * all.",
    )
    on_demand: bool = _server(True, "Load another downloaded model when a request names it.")
    keep_alive: Duration | None = _server(
        None,
        "How long an idle model stays loaded, such as 30m; -1 is for ever. By default 5m, and "
        "the default model stays.",
    )
    max_models: HumanInt | None = _server(
        None, "The most models that are loaded at once. By default, what fits.", ge=1, le=1024
    )
    drain_delay: HumanInt = _server(
        0,
        "Seconds to go on serving after SIGTERM, while /health tells a router to move on.",
        ge=0,
        le=3600,
    )
    drain_timeout: HumanInt = _server(
        30, "Seconds that the requests in flight then get to finish.", ge=0, le=86400
    )

    model_cards_dir: UserPath | None = _thinking(
        None, "A folder of model cards that override the bundled ones."
    )
    default_max_tokens: HumanInt | None = _token_budget(
        "Output limit for requests that give none.", 1
    )
    think_max_tokens: HumanInt | None = _token_budget("Ceiling on thinking, for every effort.")
    hard_limit_reply_budget: HumanInt | None = _token_budget(
        "Tokens kept for the reply after thinking; 0 never cuts thinking."
    )
    reasoning_default: Annotated[Literal["off", Effort], AnyCase] = _thinking(
        "off", "Reasoning effort for requests that name none."
    )
    reasoning_effort_low: HumanInt | None = _token_budget("Thinking tokens at low effort.")
    reasoning_effort_medium: HumanInt | None = _token_budget("Thinking tokens at medium effort.")
    reasoning_effort_high: HumanInt | None = _token_budget("Thinking tokens at high effort.")
    reasoning_effort_x_high: HumanInt | None = _token_budget("Thinking tokens at x-high effort.")
    reasoning_effort_max: HumanInt | None = _token_budget("Thinking tokens at max effort.")

    chat_template_file: UserPath | None = _tools(
        None, "A Jinja chat template to use in place of the model's."
    )
    tool_format: Annotated[Literal["auto", ToolFormat], AnyCase] = _tools(
        "auto", "The format in which the model writes tool calls."
    )
    collapse_tool_bursts: bool = _tools(False, "Of a run of calls to one tool, keep the last.")
    stream_tool_calls: bool = _tools(False, "Stream a call's arguments as they are written.")

    # share/host reads these too, and models, host, port and drain_*, with the same defaults.
    runtime: Annotated[Literal["native", "docker"], AnyCase] = _service(
        "native", "Where the server runs."
    )
    image: str = _service("lucebox", "The Docker image, with its registry if any.", min_length=1)
    variant: Annotated[Literal["cpu", "cuda"], AnyCase] = _service(
        "cpu", "The image's tag and target."
    )
    container: str = _service("lucebox", "The container's name.", pattern=r"^\w[\w.-]+$")

    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    @property
    def placement(self) -> str:
        """The device that was requested for the model is auto, cpu, cuda:N or a list."""
        return (self.target_device or self.device).replace("auto:0", "auto")

    @property
    def devices(self) -> tuple[str, ...]:
        """These are the model's devices in the order of its layers. `auto` names none."""
        return () if self.placement == "auto" else tuple(self.placement.split(","))

    @property
    def is_vision_off(self) -> bool:
        return self.mmproj.lower() == "none"

    @property
    def named_tower(self) -> str | None:
        return None if self.mmproj.lower() in ("auto", "none") else self.mmproj

    @property
    def prefill_curve_points(self) -> dict[int, float]:
        return curve_points(self.prefill_curve) if self.prefill_curve else {}

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    def with_provenance(self, **changes: Any) -> Self:
        copy = self.model_copy()
        copy._provenance = replace(self._provenance, **changes)
        return copy

    def source(self, name: str) -> Source:
        return self._provenance.sources.get(name, "default")

    def is_fitted(self, name: str) -> bool:
        """Tells whether lucebox chose the value, so that it may change with the machine."""
        fitted = self._provenance.fitted
        return self.source(name) == "config" and fitted.get(name) == getattr(self, name)

    def plain(self, name: str) -> Any:
        """Returns the value as TOML or JSON would hold it."""
        value = getattr(self, name)
        if isinstance(value, SecretStr):
            return value.get_secret_value()
        return self.model_dump(mode="json", include={name})[name]


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _section(name: str) -> str:
    extra: Any = Settings.model_fields[name].json_schema_extra
    return str(extra["section"])


SECTIONS = {name: _section(name) for name in Settings.model_fields}
