"""Every setting, typed, in one place. Nothing else reads the environment."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lucebox.errors import LuceboxError, first_problem

# Other names that the environment may use for a setting. Its own LUCEBOX_ name wins.
ALIASES = {"DFLASH_MODEL_CARDS_DIR": "model_cards_dir"}


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Quant = Literal["auto", "none", "q8_0", "q4_k"]
Effort = Literal["low", "medium", "high", "x-high", "max"]
ToolFormat = Literal["json", "xml", "gemma", "llama", "lfm", "laguna"]
Source = Literal["flag", "environment", "default"]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_commas)]


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def _tokens(description: str, least: int = 0) -> Any:
    return _setting(None, description, ge=least, le=1 << 30)


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="LUCEBOX_", env_ignore_empty=True, frozen=True)


class Settings(_Environment):
    """A flag beats the environment, which beats the default. None means "work it out"."""

    home: UserPath = Path("~/.lucebox")

    model: str | None = _setting(
        None,
        "A Hugging Face id, id:QUANT for a GGUF repository, a folder or a file. "
        "By default SmolLM3-3B, or SmolLM2-360M-Instruct when memory is short.",
        min_length=1,
    )
    quant: Quant = _setting("auto", "Quantise safetensors at load.")
    max_ctx: int | None = _setting(
        None, "Tokens of prompt plus reply. By default, what fits.", ge=2, le=1 << 24
    )
    threads: int | None = _setting(None, "By default, the usable cores.", ge=1, le=1024)
    chunk: int = _setting(512, "Most prompt tokens in one step.", ge=1, le=8192)
    kernels: str | None = _setting(None, "Kernel set. By default, the fastest for this CPU.")

    host: str = _setting("127.0.0.1", "Address to listen on.", min_length=1)
    port: int = _setting(8080, "Port to listen on; 0 picks a free one.", ge=0, le=65535)
    model_name: str | None = _setting(None, "The id that clients see.", min_length=1)
    api_key: SecretStr | None = _setting(None, "Require this key of clients.", min_length=1)
    allow_origin: Words = _setting((), "Web origins that may call, comma-separated, or *.")

    model_cards_dir: UserPath | None = _setting(None, "Cards that beat the bundled ones.")
    default_max_tokens: int | None = _tokens("Output limit for requests that give none.", 1)
    think_max_tokens: int | None = _tokens("Ceiling on thinking, for every effort.")
    hard_limit_reply_budget: int | None = _tokens("Kept for the reply; 0 never cuts thinking.")
    reasoning_default: Literal["off", Effort] = _setting("off", "Effort if a request names none.")
    reasoning_effort_low: int | None = _tokens("Thinking tokens at low effort.")
    reasoning_effort_medium: int | None = _tokens("Thinking tokens at medium effort.")
    reasoning_effort_high: int | None = _tokens("Thinking tokens at high effort.")
    reasoning_effort_x_high: int | None = _tokens("Thinking tokens at x-high effort.")
    reasoning_effort_max: int | None = _tokens("Thinking tokens at max effort.")

    chat_template_file: UserPath | None = _setting(None, "A Jinja template to use instead.")
    tool_format: Literal["auto", ToolFormat] = _setting("auto", "How the model writes calls.")
    collapse_tool_bursts: bool = _setting(False, "Of a run of calls to one tool, keep the last.")

    _flags: frozenset[str] = PrivateAttr(frozenset())

    @model_validator(mode="before")
    @classmethod
    def _read_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {name: os.environ[key] for key, name in ALIASES.items() if os.getenv(key)} | values

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        given = {name: value for name, value in flags.items() if value is not None}
        try:
            settings = cls(**given)
        except ValidationError as error:
            field, complaint = first_problem(error)
            name = field.partition(".")[0]
            where = f"--{name.replace('_', '-')}" if name in given else f"LUCEBOX_{name.upper()}"
            raise LuceboxError(f"{where}: {complaint}") from None
        settings._flags = frozenset(given)
        return settings

    def source(self, name: str) -> Source:
        if name in self._flags:
            return "flag"
        return "environment" if name in self.model_fields_set else "default"


class EngineBuild(_Environment):
    """Apart from the rest, because the engine is loaded on import, before any flag is read."""

    engine_library: Path | None = None  # such as a build with sanitizers
