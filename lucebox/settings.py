"""Every setting, typed, in one place. Nothing else reads the environment."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from lucebox.errors import LuceboxError, first_problem

Quant = Literal["auto", "none", "q8_0", "q4_k"]
Source = Literal["flag", "environment", "default"]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="LUCEBOX_", env_ignore_empty=True, frozen=True)


class Settings(_Environment):
    """A flag beats the environment, which beats the default. None means "work it out"."""

    home: UserPath = Path("~/.lucebox")

    model: str | None = Field(None, min_length=1)
    quant: Quant = "auto"
    max_ctx: int | None = Field(None, ge=2, le=1 << 24)
    threads: int | None = Field(None, ge=1, le=1024)
    chunk: int = Field(512, ge=1, le=8192)
    kernels: str | None = None

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8080, ge=0, le=65535)
    model_name: str | None = Field(None, min_length=1)
    api_key: SecretStr | None = Field(None, min_length=1)

    _flags: frozenset[str] = PrivateAttr(frozenset())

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
