"""Ollama's requests share these fields. Their names are those on the wire."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, Field, field_validator, model_validator

from lucebox.chat.attachments import is_mark
from lucebox.chat.conversation import ANY_OBJECT, Decoding, Schema, Thinking
from lucebox.engine import MAX_TOP
from lucebox.server.dialects import ignored
from lucebox.server.dialects.content import join_lines, placeholder, placeholder_warning
from lucebox.server.dialects.fields import (
    EFFORT_TIERS,
    MAX_JSON_INTEGER,
    DecodingFields,
    OpenRequestModel,
    RequestModel,
)
from lucebox.server.dialects.ignored import ignored_fields
from lucebox.server.dialects.images import ImageReader, WithImages
from lucebox.server.dialects.leniency import OrBlank
from lucebox.settings.values import Duration
from lucebox.timeshare import cooperate

RANDOM_SEED = -1
INPUT_FIELDS = ("messages", "prompt", "input")  # Each route reads one, and users mix them up.

ThinkLevel = Literal["low", "medium", "high", "max"]
# To Ollama, a limit that is not positive is no limit.
NumPredict = Annotated[
    int, Field(le=MAX_JSON_INTEGER), AfterValidator(lambda limit: limit if limit > 0 else None)
]


class OllamaName(RequestModel):
    model: str = Field("", validation_alias=AliasChoices("model", "name"))

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_model(cls, data: Any) -> Any:
        """Ollama's Go client sends both keys, and may leave either one empty."""
        if isinstance(data, dict) and data.get("model") == "":
            return data | {"model": data.get("name") or ""}
        return data


class ModelFields(OpenRequestModel):
    """Every request that needs its model loaded has these."""

    model: str = ""
    keep_alive: OrBlank[Duration | None] = None

    @property
    def is_empty(self) -> bool:
        """A request with no input only loads its model, or with a keep-alive of 0 unloads it."""
        raise NotImplementedError

    def warnings(self) -> Iterator[str]:
        for name in INPUT_FIELDS:
            if self.is_empty and (self.model_extra or {}).get(name):
                yield f"{name} belongs to another route, so this request has no input"


class OllamaOptions(DecodingFields):
    """Options for loading, such as num_ctx and num_gpu, are accepted and have no effect."""

    num_predict: NumPredict | None = None

    @model_validator(mode="after")
    def _apply_conventions(self) -> Self:
        self.n_predict = self.num_predict or self.n_predict
        if self.seed == RANDOM_SEED:
            self.seed = None
        if (self.model_extra or {}).get("repeat_last_n") == 0:  # The penalties see no token.
            self.repetition_penalty = 1
            self.presence_penalty = 0
            self.frequency_penalty = 0
        return self

    @field_validator("repetition_penalty", mode="before")
    @classmethod
    def _one_if_zero(cls, penalty: Any) -> Any:
        """The sliders of some front ends start at 0, by which they mean no penalty."""
        return 1 if penalty == 0 else penalty


class GeneratingFields(ModelFields):
    stream: bool = True
    format: OrBlank[Literal["json"] | Schema | None] = None
    think: OrBlank[ThinkLevel | bool | None] = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP)
    options: OrBlank[OllamaOptions] = Field(default_factory=OllamaOptions)

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        yield from (f"options: {warning}" for warning in self.options.warnings())
        yield from ignored_fields(self, ignored.IN_OLLAMA)
        for name in OllamaOptions.model_fields:
            if name in (self.model_extra or {}):
                yield f"{name} is ignored outside options"
        if self.top_logprobs and not self.logprobs:
            yield "top_logprobs is ignored unless logprobs is true"

    def decoding(self) -> Decoding:
        return self.options.decoding(logprobs=self.top_logprobs if self.logprobs else None)

    def reply_schema(self) -> Schema | None:
        if isinstance(self.format, str) or self.format == {}:
            return ANY_OBJECT
        return self.format

    def requested_thinking(self) -> Thinking:
        if isinstance(self.think, str):
            return Thinking(enabled=True, effort=EFFORT_TIERS.get(self.think, "high"))
        return Thinking(enabled=self.think)


class ImageFields(RequestModel, WithImages):
    images: list[str] = Field([], description="Each is a PNG, JPEG, WebP or GIF in base64.")

    def read_images(self, reader: ImageReader, field: str) -> None:
        prefix = f"{field}.images" if field else "images"
        for index, image in enumerate(self.images):
            self.images[index] = reader.from_base64(image, f"{prefix}.{index}")

    def after_images(self, text: str) -> str:
        """Ollama shows the model a message's images before its text."""
        return join_lines([*map(_mark_or_placeholder, self.images), text])

    def image_warnings(self) -> Iterator[str]:
        if self.images and not is_mark(self.images[0]):
            yield placeholder_warning("image content", has_vision=False)


def _mark_or_placeholder(image: str) -> str:
    cooperate()
    return image if is_mark(image) else placeholder("image", has_vision=False)
