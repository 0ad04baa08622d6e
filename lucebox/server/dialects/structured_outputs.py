"""llama.cpp, vLLM and SGLang constrain a reply with these fields. Every dialect takes them."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from lucebox.chat.conversation import ANY_OBJECT, ClientGrammar, Notation, Schema
from lucebox.chat.grammar.relaxation import MAX_SCHEMA_CHARACTERS
from lucebox.server.dialects.ignored import IN_STRUCTURED_OUTPUTS, ignored_fields
from lucebox.server.dialects.leniency import OrBlank
from lucebox.server.http.json_body import MAX_DEPTH
from lucebox.timeshare import cooperate

WRAPPER_KEYS = {"name", "description", "strict", "schema"}


def _bare_schema(value: Any) -> Any:
    """A schema may come as its text, or wrapped as it is in Chat's `response_format`."""
    if isinstance(value, str):
        if len(value) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it has more than {MAX_SCHEMA_CHARACTERS} characters")
        value = orjson.loads(value)
        _check_depth(value)
    is_wrapped = isinstance(value, dict) and "schema" in value and value.keys() <= WRAPPER_KEYS
    return value["schema"] if is_wrapped else value


def _check_depth(value: Any) -> None:
    """The check of the body cannot see JSON inside a string."""
    level = [value]
    for _ in range(MAX_DEPTH):
        cooperate()
        members = [each.values() for each in level if isinstance(each, dict)]
        items = [each for each in level if isinstance(each, list)]
        level = list(chain(*members, *items))
    if level:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


SchemaOrItsText = OrBlank[Annotated[Schema | None, BeforeValidator(_bare_schema)]]
Text = OrBlank[str | None]
Choices = OrBlank[list[str] | None]


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    json_schema: SchemaOrItsText = Field(None, alias="json")
    json_object: OrBlank[bool | None] = None
    regex: Text = None
    choice: Choices = None
    grammar: Text = None


class GrammarFields(BaseModel):
    model_config = ConfigDict(defer_build=True)

    grammar: Text = None
    ebnf: Text = None
    regex: Text = None
    json_schema: SchemaOrItsText = None
    guided_json: SchemaOrItsText = None
    guided_regex: Text = None
    guided_choice: Choices = None
    guided_grammar: Text = None
    structured_outputs: OrBlank[StructuredOutputs] = Field(default_factory=StructuredOutputs)

    def client_grammar(self) -> ClientGrammar | None:
        """A client that is written for several servers may send one grammar under each name."""
        return next(self._grammars(), None)

    def grammar_warnings(self) -> Iterator[str]:
        nested = self.structured_outputs
        yield from ignored_fields(nested, IN_STRUCTURED_OUTPUTS, "structured_outputs.")
        if {} in (self.json_schema, self.guided_json, nested.json_schema):
            # To llama.cpp this means any JSON, but some front ends send it with every request.
            yield "an empty JSON schema is ignored: give it a type to ask for JSON"
        grammars = list(self._grammars())
        for other in grammars[1:]:
            if (other.notation, other.text) != (grammars[0].notation, grammars[0].text):
                yield f"{other.field} is ignored, since it differs from {grammars[0].field}"

    def _grammars(self) -> Iterator[ClientGrammar]:
        nested = self.structured_outputs
        any_object = ANY_OBJECT if nested.json_object else None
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
                if definition:
                    text = definition if isinstance(definition, str) else json.dumps(definition)
                    yield ClientGrammar(field, notation, text)
