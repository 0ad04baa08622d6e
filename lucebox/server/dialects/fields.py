"""Every dialect shares these request fields. Their names are those on the wire."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    field_validator,
    model_validator,
)

from lucebox.chat.conversation import (
    ANY_OBJECT,
    Decoding,
    Schema,
    Thinking,
    check_length,
    check_message_count,
)
from lucebox.chat.tools.values import read_arguments
from lucebox.engine import Sampling
from lucebox.errors import RequestError
from lucebox.server.dialects import ignored
from lucebox.server.dialects.ignored import ignored_fields
from lucebox.server.dialects.leniency import OrBlank
from lucebox.server.dialects.structured_outputs import GrammarFields
from lucebox.settings import Effort
from lucebox.timeshare import claim_memory

MAX_CHOICES = 64
MAX_STOP_STRINGS = 64
MAX_TOOL_NAME_CHARACTERS = 256
MAX_JSON_INTEGER = 1 << 53  # Larger integers lose digits in JavaScript.
MAX_INT32 = (1 << 31) - 1
PARSED_VALUE_BYTES = 100  # Python takes about this much for one value of JSON.
MODEL_BYTES = 800  # And it takes about this much for one validated object, even an empty one.


def _none_if_negative(limit: int) -> int | None:
    """To llama.cpp, -1 means no limit and -2 the end of the context."""
    return limit if limit >= 0 else None


TokenCount = Annotated[int, Field(ge=0, le=MAX_JSON_INTEGER)]
TokenLimit = Annotated[int, Field(ge=-1, le=MAX_JSON_INTEGER), AfterValidator(_none_if_negative)]
PredictLimit = Annotated[int, Field(ge=-2, le=MAX_JSON_INTEGER), AfterValidator(_none_if_negative)]
StopString = Annotated[str, Field(max_length=1024)]
StopStrings = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)]
ToolName = Annotated[str, Field(min_length=1, max_length=MAX_TOOL_NAME_CHARACTERS)]

SAMPLING_FIELDS = tuple(field.name for field in dataclasses.fields(Sampling))

# This maps each vendor's name for an effort to our tier. Any other name counts as "high".
EFFORT_TIERS: dict[str, Effort | None] = {
    "none": None,
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "xhigh": "x-high",
    "x-high": "x-high",
    "max": "max",
}

T = TypeVar("T")


def _stop_at_first_error(schema: Any, handler: GetCoreSchemaHandler, seen: set[int]) -> None:
    """Otherwise pydantic holds the GIL while it makes an error for each of a million items."""
    if not isinstance(schema, dict | list | tuple) or id(schema) in seen:
        return
    seen.add(id(schema))
    parts = list(schema)
    if isinstance(schema, dict):
        parts = list(schema.values())
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        elif schema.get("type") == "definition-ref":
            with suppress(LookupError):  # A model that holds itself is not yet defined.
                parts.append(handler.resolve_ref_schema(schema))
    for part in parts:
        _stop_at_first_error(part, handler, seen)


class RequestModel(BaseModel):
    """Clients send nulls and fields of their own, and both count as absent."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _stop_at_first_error(schema, handler, set())
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        claim_memory(MODEL_BYTES)
        return {key: value for key, value in data.items() if value is not None}


class OpenRequestModel(RequestModel):
    """This model keeps the fields that it does not declare, in `model_extra`."""

    model_config = ConfigDict(extra="allow")


def arguments_of(given: str | dict[str, Any]) -> dict[str, Any]:
    """Reads a tool call's arguments, which clients send as JSON text or as an object."""
    if not isinstance(given, str):
        return given
    check_length(len(given))
    claim_memory(len(given) + PARSED_VALUE_BYTES * sum(map(given.count, "{[,")))
    return read_arguments(given)


class OutputFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: "OutputFormat | None" = None  # Chat nests here what the others keep flat.
    definition: Schema | None = Field(None, alias="schema")

    def reply_schema(self) -> Schema | None:
        if self.type == "text":
            return None
        schema = (self.json_schema or self).definition
        if schema is not None:
            return schema
        if self.type == "json_schema":
            raise RequestError("a json_schema format needs a schema", "response_format")
        return ANY_OBJECT


class ExtraBody(RequestModel):
    session_id: str | int = ""


class DecodingFields(OpenRequestModel, GrammarFields):
    """Every route that generates takes these fields."""

    model: str = ""
    stream: bool = False
    max_tokens: TokenLimit | None = None
    max_output_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: OrBlank[PredictLimit | None] = None
    stop: StopString | StopStrings = []
    stop_token_ids: OrBlank[list[int]] = []
    ignore_eos: bool = False
    prefill_keep_ratio: float | None = Field(None, gt=0, le=1)
    session_id: str | int = ""
    extra_body: ExtraBody = Field(default_factory=ExtraBody)

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=MAX_INT32)  # Both -1 and 0 turn it off.
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None

    def warnings(self) -> Iterator[str]:
        """Yields a sentence for each part of the request that is accepted but not served."""
        yield from ignored_fields(self, ignored.ON_EVERY_ROUTE)
        yield from self.grammar_warnings()
        if self.repetition_penalty not in (None, 1):
            yield from ignored_fields(self, ignored.PENALTY_WINDOWS)

    def decoding(self, *, logprobs: int | None = None, extra_stop: Iterable[str] = ()) -> Decoding:
        """The arguments are the options that the dialects spell differently."""
        sampling = {name: getattr(self, name, None) for name in SAMPLING_FIELDS}
        sampling["logprobs"] = logprobs
        if self.top_k == -1:
            sampling["top_k"] = 0
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        max_tokens = _first_given(
            self.max_tokens, self.max_output_tokens, self.max_completion_tokens, self.n_predict
        )
        return Decoding(
            max_tokens=max_tokens,
            sampling={name: value for name, value in sampling.items() if value is not None},
            stop=tuple(string for string in (*stop, *extra_stop) if string),
            stop_token_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            grammar=self.client_grammar(),
            keep_ratio=self.prefill_keep_ratio,
            session_id=str(self.extra_body.session_id or self.session_id),
        )


class ThinkingConfig(RequestModel):
    type: str | None = None
    budget_tokens: TokenCount | None = None
    max_thinking_tokens: TokenCount | None = None
    reply_budget: TokenCount | None = None


class ReasoningConfig(OpenRequestModel):
    effort: str | None = None
    summary: str | None = None
    enabled: bool = True


class OutputConfig(OpenRequestModel):
    effort: str | None = None
    format: OutputFormat | None = None


class TemplateVariables(OpenRequestModel):
    enable_thinking: bool | None = None


class CountedMessages(RequestModel):
    """Refuses too many `messages` before it pays for validating them."""

    @field_validator("messages", mode="before", check_fields=False)
    @classmethod
    def _count_before_validating(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            check_message_count(len(messages))
        return messages


class ConversationFields(DecodingFields, CountedMessages):
    """Every dialect that has messages takes every dialect's thinking controls."""

    chat_template_kwargs: TemplateVariables = Field(default_factory=TemplateVariables)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    reasoning: ReasoningConfig | None = None
    reasoning_effort: str | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    max_thinking_tokens: TokenCount | None = None

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        yield from ignored_fields(self, ignored.THINKING_OPTIONS)
        yield from ignored_fields(self.output_config, ignored.IN_OUTPUT_CONFIG, "output_config.")
        if self.reasoning:
            yield from ignored_fields(self.reasoning, ignored.IN_REASONING, "reasoning.")
        if self.thinking.type not in (None, "enabled", "adaptive", "disabled"):
            yield f"thinking.type '{self.thinking.type}' is not supported, and counts as disabled"

    def requested_thinking(self) -> Thinking:
        # Anthropic's effort picks a tier, but unlike OpenAI's it does not turn thinking on.
        effort = self._openai_effort() or self.output_config.effort or self._template_effort()
        budget = _first_given(
            self.thinking.budget_tokens, self.thinking.max_thinking_tokens, self.max_thinking_tokens
        )
        return Thinking(
            enabled=self._is_thinking_enabled(),
            effort=EFFORT_TIERS.get(effort.lower(), "high") if effort else None,
            budget=budget,
            reply_budget=self.thinking.reply_budget,
        )

    def template_variables(self) -> dict[str, Any]:
        return self.chat_template_kwargs.model_extra or {}

    def _openai_effort(self) -> str | None:
        if self.reasoning and self.reasoning.effort:
            return self.reasoning.effort
        return self.reasoning_effort

    def _template_effort(self) -> str | None:
        effort = self.template_variables().get("reasoning_effort")
        return effort if isinstance(effort, str) else None

    def _is_thinking_enabled(self) -> bool | None:
        """Returns what the first control that is present says, or None if there is none."""
        if self.chat_template_kwargs.enable_thinking is not None:
            return self.chat_template_kwargs.enable_thinking
        if self.thinking.type:
            return self.thinking.type in ("enabled", "adaptive")
        if effort := self._openai_effort():
            return effort.lower() != "none"
        if self.reasoning:
            return self.reasoning.enabled
        if isinstance(switch := self.template_variables().get("thinking"), bool):
            return switch
        effort = self._template_effort()
        return effort.lower() != "none" if effort else None


def _first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)
