"""Request fields that every dialect shares."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from lucebox.chat.conversation import Decoding, Schema, Thinking
from lucebox.engine import Sampling
from lucebox.errors import RequestError
from lucebox.settings import Effort

MAX_CHOICES = 64
MAX_STOP_STRINGS = 64

Count = Annotated[int, Field(ge=0, le=1 << 53)]
Limit = Annotated[int, Field(ge=1, le=1 << 53)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
StopString = Annotated[str, Field(max_length=1024)]
StopStrings = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]

EFFORTS: dict[str, Effort | None] = {
    **{"none": None, "minimal": "low", "low": "low", "medium": "medium"},
    **{"xhigh": "x-high", "x-high": "x-high", "max": "max"},
}


class Body(BaseModel):
    """Clients send nulls and fields of their own; both are as good as absent."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Part(Body):
    """A piece of a message's content."""

    type: str = "text"
    text: str = ""
    refusal: str = ""

    def as_text(self) -> str:
        if self.type in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            return self.text
        kind = self.type.removeprefix("input_").removesuffix("_url")
        return self.refusal or f"[{kind} omitted: this model reads only text]"


def text_of(content: str | Iterable[Part]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(filter(None, (part.as_text() for part in content)))


class OutputFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: "OutputFormat | None" = None  # Chat nests what the others keep flat
    definition: Schema | None = Field(None, alias="schema")

    def reply_schema(self) -> Schema | None:
        if self.type == "text":
            return None
        schema = (self.json_schema or self).definition
        if schema is None and self.type == "json_schema":
            raise RequestError("a json_schema format needs a schema", "response_format")
        return {"type": "object"} if schema is None else schema


class ExtraBody(Body):
    session_id: str | int = ""


class Generation(Body):
    model: str = ""
    stream: bool = False
    max_tokens: Limit | None = None
    max_output_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    stop: StopString | StopStrings = []
    ignore_eos: bool = False
    prefill_keep_ratio: float | None = Field(None, gt=0, le=1)
    session_id: str | int = ""
    extra_body: ExtraBody = Field(default_factory=ExtraBody)

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=(1 << 31) - 1)  # -1 and 0 are off
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None

    def decoding(self, *, logprobs: int | None = None, stop: Iterable[str] = ()) -> Decoding:
        sampling = {name: getattr(self, name, None) for name in vars(Sampling())}
        sampling |= {"logprobs": logprobs, "top_k": self.top_k and max(0, self.top_k)}
        limits = (self.max_tokens, self.max_output_tokens, self.max_completion_tokens)
        own_stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return Decoding(
            max_tokens=next((limit for limit in limits if limit is not None), None),
            sampling={name: value for name, value in sampling.items() if value is not None},
            stop=tuple(filter(None, (*own_stop, *stop))),
            ignore_eos=self.ignore_eos,
            keep_ratio=self.prefill_keep_ratio,
            session_id=str(self.extra_body.session_id or self.session_id),
        )


class ThinkingField(Body):
    type: str | None = None
    budget_tokens: Count | None = None
    max_thinking_tokens: Count | None = None
    reply_budget: Count | None = None


class ReasoningField(Body):
    effort: str | None = None
    summary: str | None = None
    enabled: bool = True


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class TemplateVariables(Body):
    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None


class Dialogue(Generation):
    """Every dialect takes every dialect's thinking controls."""

    chat_template_kwargs: TemplateVariables = Field(default_factory=TemplateVariables)
    thinking: ThinkingField = Field(default_factory=ThinkingField)
    reasoning: ReasoningField | None = None
    reasoning_effort: str | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    max_thinking_tokens: Count | None = None

    def thinking_wish(self) -> Thinking:
        thinking, reasoning = self.thinking, self.reasoning
        effort = (reasoning and reasoning.effort) or self.reasoning_effort
        tier = effort or self.output_config.effort
        budgets = (thinking.budget_tokens, thinking.max_thinking_tokens, self.max_thinking_tokens)
        switches = (
            self.chat_template_kwargs.enable_thinking,
            thinking.type in ("enabled", "adaptive") if thinking.type else None,
            effort.lower() != "none" if effort else None,
            reasoning.enabled if reasoning else None,
        )
        return Thinking(
            enabled=next((switch for switch in switches if switch is not None), None),
            effort=EFFORTS.get(tier.lower(), "high") if tier else None,
            budget=next((budget for budget in budgets if budget is not None), None),
            reply_budget=thinking.reply_budget,
        )

    def template_variables(self) -> dict[str, Any]:
        return self.chat_template_kwargs.model_extra or {}
