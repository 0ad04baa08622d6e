"""llama.cpp, vLLM and SGLang constrain a reply with these fields. Every dialect takes them."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from lucebox.chat.conversation import ClientGrammar, Notation, Schema
from lucebox.errors import RequestError


def _parse_if_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return orjson.loads(value) if value else None


SchemaOrItsText = Annotated[Schema | None, BeforeValidator(_parse_if_text)]
Choices = Annotated[list[str], Field(min_length=1)]


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    json_schema: SchemaOrItsText = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class GrammarFields(BaseModel):
    model_config = ConfigDict(defer_build=True)

    grammar: str | None = None
    ebnf: str | None = None
    regex: str | None = None
    json_schema: SchemaOrItsText = None
    guided_json: SchemaOrItsText = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)

    def client_grammar(self) -> ClientGrammar | None:
        """A client that is written for several servers may send one grammar under each name."""
        grammars = list(self._grammars())
        for other in grammars[1:]:
            if (other.notation, other.text) != (grammars[0].notation, grammars[0].text):
                message = f"{other.field} conflicts with {grammars[0].field}: send only one"
                raise RequestError(message, other.field)
        return grammars[0] if grammars else None

    def _grammars(self) -> Iterator[ClientGrammar]:
        nested = self.structured_outputs
        any_object = {"type": "object"} if nested.json_object else None
        definitions: dict[Notation, dict[str, object]] = {
            "grammar": {
                "grammar": self.grammar,
                "ebnf": self.ebnf,
                "guided_grammar": self.guided_grammar,
                "structured_outputs.grammar": nested.grammar,
            },
            "json": {
                "json_schema": self.json_schema,
                "guided_json": self.guided_json,
                "structured_outputs.json": nested.json_schema,
                "structured_outputs.json_object": any_object,
            },
            "regex": {
                "regex": self.regex,
                "guided_regex": self.guided_regex,
                "structured_outputs.regex": nested.regex,
            },
            "choice": {
                "guided_choice": self.guided_choice,
                "structured_outputs.choice": nested.choice,
            },
        }
        for notation, by_field in definitions.items():
            for field, definition in by_field.items():
                if definition not in (None, ""):  # Front ends send their empty text boxes too.
                    text = definition if isinstance(definition, str) else json.dumps(definition)
                    yield ClientGrammar(field, notation, text)
