"""Fits tools to a chat template, so that the model sees every parameter and all that is said of it.

To learn whether a template shows a tool whole, each part of a copy gets a number, and the template
renders that. A tool that loses a number is rewritten, in ever plainer forms, until none is lost.
"""

import hashlib
import json
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from cachetools import LRUCache, cached

from lucebox.chat.conversation import Schema, Tool
from lucebox.chat.encoder import secret_digits
from lucebox.chat.schema import map_subschemas
from lucebox.chat.templates.schema_rewrite import (
    Rewritten,
    SchemaRewriter,
    TooLargeError,
    inline_references,
)
from lucebox.chat.templates.template import ChatTemplate, message_dict, tool_dict
from lucebox.chat.templates.template_caps import USER
from lucebox.errors import RequestError
from lucebox.timeshare import cooperate

CACHE_BYTES = 4 << 20
ENTRY_OVERHEAD_BYTES = 400  # An entry's key and Python's objects take about this much.
FIRST_MARK = 9_731_000_000  # Digits pass through JSON, repr and case filters unchanged.
MARK = re.compile(r"(?=(9731\d{6}))")  # This finds a mark even right after other digits.

# A template that expects a single type makes this of a list: ['STRING', 'NULL'].
GARBLED_TYPES = re.compile(r"\['(STRING|INTEGER|NUMBER|BOOLEAN|ARRAY|OBJECT|NULL)'[,\]]")

# A template may take a property with one of these names for the keyword, and leave it out.
KEYWORDS = (
    *("description", "type", "properties", "required", "nullable", "items", "enum", "const"),
    *("name", "title", "default", "format", "parameters", "additionalProperties"),
)

# A template that shows this schema whole writes schemas as they are, and needs no more trials.
HARDEST_SCHEMA: Schema = {
    "properties": {
        "reference": {"$ref": "#/$defs/mode"},
        "union": {"anyOf": [{"const": 1}, {"type": "null"}], "allOf": [{"oneOf": [{}]}]},
        "rows": {"type": ["array", "null"], "items": {"properties": {"anything": True}}},
        "map": {"type": "object", "additionalProperties": {"type": "array"}},
        "level": {"type": "integer", "enum": [1], "default": 1, "description": "A number"},
    },
    "oneOf": [{"required": ["level"]}],
    "description": "All parameters",
    "$defs": {"mode": {"type": "string", "enum": ["on"]}},
}


class ToolAdapter:
    """An adapter may be used by several threads."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # A name with this suffix passes the template's tests, and `restore_names` removes it.
        self._suffix = secret_digits()
        self._hidden_names = self._find_hidden_names()
        self._shows_any_tool = (
            not self._hidden_names
            and self._shows_whole(Tool("f", "A tool", HARDEST_SCHEMA))
            and self._shows_whole(Tool("f"))
        )
        aliases = {name: name + self._suffix for name in self._hidden_names}
        self._rewriter = SchemaRewriter(aliases, shows_nullable=self._shows_nullable())
        # An agent sends the same tools in every turn.
        cache: LRUCache[bytes, str] = LRUCache(
            CACHE_BYTES, getsizeof=lambda text: len(text) + ENTRY_OVERHEAD_BYTES
        )
        self._fitted_json = cached(cache, key=_digest, lock=threading.Lock())(self._fit_as_json)

    def fit(self, tool: Tool) -> dict[str, Any]:
        """Returns the tool as the template is given it."""
        cooperate()
        if self._shows_any_tool:
            return tool_dict(tool)
        return dict(json.loads(self._fitted_json(tool)))

    def restore_names(self, prompt: str) -> str:
        return prompt.replace(self._suffix, "") if self._hidden_names else prompt

    def _fit_as_json(self, tool: Tool) -> str:
        for form in self._forms(tool):
            if self._shows_whole(form):
                break
        return json.dumps(tool_dict(form))

    def _forms(self, tool: Tool) -> Iterator[Tool]:
        """Yields the tool, and then ever plainer forms of it."""
        parameters = tool_dict(tool)["function"].get("parameters")
        # Some templates close the parameters' braces only after a type.
        yield Tool(tool.name, tool.description, parameters and parameters | {"type": "object"})
        for rewritten in self._rewritings(tool.description or "", parameters or {}):
            yield Tool(tool.name, rewritten.description, rewritten.parameters)

    def _rewritings(self, description: str, parameters: Schema) -> Iterator[Rewritten]:
        with suppress(TooLargeError):
            inlined = inline_references(parameters)
            yield self._rewriter.basic(description, inlined, nested=True)
            yield self._rewriter.basic(description, inlined, nested=False)
        yield self._rewriter.described(description, parameters, outline=True)
        yield self._rewriter.described(description, parameters, outline=False)

    def _shows_whole(self, tool: Tool) -> bool:
        marker = _Marker(self._hidden_names)
        description = tool.description and marker.new_mark()
        prompt = self._render(Tool(tool.name, description, marker.marked(tool.parameters)))
        has_marks = marker.marks <= set(MARK.findall(prompt))
        # The marks add descriptions, without which the template may still refuse the tool.
        return has_marks and not GARBLED_TYPES.search(prompt) and bool(self._render(tool))

    def _find_hidden_names(self) -> set[str]:
        marks = {name: str(FIRST_MARK + index) for index, name in enumerate(KEYWORDS)}
        properties = {name: {"type": "string", "description": mark} for name, mark in marks.items()}
        prompt = self._render_properties(properties)
        return {name for name, mark in marks.items() if mark not in prompt}

    def _shows_nullable(self) -> bool:
        number = {"type": "integer", "description": "A number"}
        nullable = number | {"nullable": True}
        return self._render_properties({"n": number}) != self._render_properties({"n": nullable})

    def _render_properties(self, properties: Schema) -> str:
        parameters = {"type": "object", "properties": properties, "required": []}
        return self._render(Tool("f", "A tool", parameters))

    def _render(self, tool: Tool) -> str:
        """Returns a prompt that offers the tool, which is empty if the template refuses."""
        try:
            return self._template.render([message_dict(USER)], [tool_dict(tool)], {})
        except RequestError:
            return ""


class _Marker:
    """Puts a mark on each part of a schema that the model must see.

    Bounds, formats and defaults get none. Some templates leave them out by design, and a simple
    schema must look as it did in the model's training.
    """

    def __init__(self, hidden_names: Collection[str]) -> None:
        self._hidden_names = hidden_names
        self.marks: set[str] = set()

    def new_mark(self) -> str:
        mark = str(FIRST_MARK + len(self.marks))
        self.marks.add(mark)
        return mark

    def marked(self, schema: Any, *, needs_mark: bool = False) -> Any:
        """With `needs_mark`, the schema gets a description, which shows whether it is shown."""
        if not isinstance(schema, dict):
            return schema
        cooperate()

        def mark_part(part: Any, keyword: str, name: str) -> Any:
            if keyword == "properties":
                return self.marked(part)
            is_usual = keyword == "items" and schema.get("type") == "array"
            return self.marked(part, needs_mark=not (is_usual and part is schema["items"]))

        marked = map_subschemas(schema, mark_part)
        if needs_mark or schema.get("description"):
            marked["description"] = self.new_mark()
        for keyword in schema.keys() & {"const", "$ref"}:
            marked[keyword] = self.new_mark()
        if isinstance(schema.get("enum"), list):
            marked["enum"] = [*schema["enum"], self.new_mark()]
        if isinstance(schema.get("properties"), dict):
            properties = marked["properties"].items()
            marked["properties"] = {self._marked_name(name): part for name, part in properties}
        elif isinstance(schema.get("additionalProperties"), dict):
            # Without this keyword, some templates list an object's other keywords as properties.
            marked["properties"] = {}
        return marked

    def _marked_name(self, name: str) -> str:
        mark = self.new_mark()
        # With a mark, a hidden name would be shown. Without, its mark is missed, as it should be.
        return name if name in self._hidden_names else name + mark


def _digest(tool: Tool) -> bytes:
    text = json.dumps([tool.name, tool.description, tool.parameters])
    return hashlib.sha256(text.encode()).digest()
