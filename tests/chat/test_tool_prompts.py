"""The model sees the whole of a tool, whatever its template makes of schemas."""

import json
import random
from functools import cache

import pytest

from lucebox.chat.conversation import Message, Tool
from lucebox.chat.templates.template import ChatTemplate, tool_dict
from support import prompts, vendors

USER = Message("user", "ASK")
STRING = {"type": "string"}
NULL = {"type": "null"}
KEYWORD_NAMES = ["description", "type", "properties", "required", "items", "nullable", "enum"]
REWRITING = ["gemma-4", "gemma-4-2026-04", "gpt-oss"]  # The others write schemas as JSON.


def an_object(**properties):
    return {"type": "object", "properties": properties}


def prompt_for(name, parameters, description="About"):
    prompt = prompts.of_vendor(name).text([USER], [Tool("f", description, parameters)])
    return prompt.replace('<|"|>', "'")


@cache
def compiled_template(name):
    return ChatTemplate(vendors.template(name), prompts.of_vendor(name).tokenizer.named_tokens)


def unfitted_prompt(name, tool):
    messages = [{"role": "user", "content": USER.content}]
    return compiled_template(name).render(messages, [tool_dict(tool)], {"enable_thinking": True})


class RandomTool:
    """`texts` are the names, descriptions and values in a tool that the model must see."""

    def __init__(self, rng):
        self.rng = rng
        self.texts = []
        self.definitions = {}
        root = rng.choice([self.object, self.object, self.object, self.union, self.reference])
        parameters = root(2, self.object) if root != self.object else root(3)
        parameters = self.described(parameters) | {"$defs": self.definitions}
        self.tool = Tool("f", self.text() if rng.random() < 0.8 else None, parameters)

    def text(self):
        self.texts.append(f"text{len(self.texts)}x")
        return self.texts[-1]

    def number(self):
        self.texts.append(str(52000 + len(self.texts)))
        return int(self.texts[-1])

    def described(self, schema):
        return schema | {"description": self.text()} if self.rng.random() < 0.5 else schema

    def value(self, depth):
        kinds = [self.leaf, self.object, self.array, self.union, self.reference, self.other]
        schema = self.rng.choice(kinds)(depth - 1) if depth > 0 else self.leaf(0)
        if "type" in schema and self.rng.random() < 0.2:
            schema["type"] = [schema["type"], "null"]
        elif self.rng.random() < 0.1:
            schema.pop("type", None)
        return self.described(schema)

    def leaf(self, _):
        match self.rng.randrange(7):
            case 0:
                return {"type": "string", "enum": [self.text(), self.text()], "default": None}
            case 1:
                return {"type": "integer", "enum": [self.number()], "default": 1}
            case 2:
                return {"const": self.text()}
            case 3:
                return {"$ref": "#"}
        return {"type": self.rng.choice(["string", "number", "boolean", "array", "object"])}

    def object(self, depth):
        properties = {self.text(): self.value(depth) for _ in range(self.rng.randint(0, 2))}
        if self.rng.random() < 0.2:
            properties[self.text()] = True
        if self.rng.random() < 0.3:
            properties[self.rng.choice(KEYWORD_NAMES)] = STRING | {"description": self.text()}
        return {"type": "object", "properties": properties, "required": list(properties)[:1]}

    def array(self, depth):
        return {"type": "array", "items": self.value(depth)}

    def union(self, depth, member=None):
        keyword = self.rng.choice(["anyOf", "oneOf", "allOf"])
        if keyword == "allOf":
            return {keyword: [self.described(self.object(depth)) for _ in range(2)]}
        members = [(member or self.value)(depth) for _ in range(self.rng.randint(1, 2))]
        return {keyword: members + [NULL] * self.rng.randint(0, 1)}

    def reference(self, depth, target=None):
        schema = (target or self.value)(depth)
        name = f"d{len(self.definitions)}"
        self.definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def other(self, depth):
        if self.rng.random() < 0.5:
            return {"type": "object", "additionalProperties": self.value(depth)}
        return {"type": "array", "prefixItems": [self.value(depth)]}


@pytest.mark.parametrize("name", vendors.ALL)
def test_every_name_description_and_value_of_any_schema_reaches_the_prompt(name):
    rng = random.Random(0)
    for _ in range(80 if name in REWRITING else 10):
        sample = RandomTool(rng)
        prompt = prompts.of_vendor(name).text([USER], [sample.tool])
        assert [text for text in sample.texts if text not in prompt] == [], sample.tool
        if name not in (*REWRITING, "r1-distill-qwen"):  # That one is told of tools by lucebox.
            assert prompt == unfitted_prompt(name, sample.tool)


@pytest.mark.parametrize("name", REWRITING)
def test_a_simple_schema_is_rendered_as_the_template_has_it(name):
    parameters = an_object(
        name={"type": "string", "description": "A name", "enum": ["a", "b"], "default": "a"},
        days={"type": "integer", "minimum": 1, "title": "Days"},
        tags={"type": "array", "items": STRING},
        at=an_object(x={"type": "number"}),
        extra={"type": "object"},
    )
    tool = Tool("f", "About", parameters | {"required": ["name"], "additionalProperties": False})
    assert prompts.of_vendor(name).text([USER], [tool]) == unfitted_prompt(name, tool)


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("gpt-oss", {"type": ["string", "null"]}),
        ("gpt-oss", {"oneOf": [STRING, {"type": "integer"}]}),
        ("gemma-4", {"type": "array", "items": {"anyOf": [STRING, {"enum": [1]}]}}),
        ("gemma-4", an_object(type=STRING)),
    ],
)
def test_what_a_template_can_show_is_left_to_it(name, schema):
    tool = Tool("f", "About", an_object(x=schema))
    assert prompts.of_vendor(name).text([USER], [tool]) == unfitted_prompt(name, tool)


@pytest.mark.parametrize("name", ["gemma-4", "gemma-4-2026-04"])
@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (
            {"anyOf": [{"type": "string", "enum": ["fast"]}, NULL], "default": None},
            "{enum:['fast'],nullable:true,type:'STRING'}",
        ),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, "{enum:['a','b'],type:'STRING'}"),
        ({"type": ["integer", "null"]}, "{nullable:true,type:'INTEGER'}"),
        (
            {"type": ["array", "null"], "items": {"properties": {"inner": True}}},
            "{items:{properties:{inner:{type:'ANY'}},required:[],type:'OBJECT'},"
            "nullable:true,type:'ARRAY'}",
        ),
        (
            {"$ref": "#/$defs/tree", "description": "Mine."},
            "{description:'Mine. A tree.',properties:{left:{description:'A tree. Has the same "
            "schema as x.',properties:{},type:'OBJECT'}},type:'OBJECT'}",
        ),
        (
            {"type": "integer", "enum": [1, 2], "description": "Level."},
            """{description:'Level. JSON Schema: {"enum": [1, 2]}',type:'INTEGER'}""",
        ),
        (
            {"type": "object", "additionalProperties": STRING},
            """{description:'JSON Schema: {"additionalProperties": {"type": "string"}}',"""
            "properties:{},type:'OBJECT'}",
        ),
    ],
)
def test_gemma_gets_its_own_keywords_where_it_has_them(name, schema, expected):
    tree = an_object(left={"$ref": "#/$defs/tree"}) | {"description": "A tree."}
    prompt = prompt_for(name, an_object(x=schema) | {"$defs": {"tree": tree}})
    assert f"parameters:{{properties:{{x:{expected}}},type:'OBJECT'}}" in prompt


def test_parameters_that_are_named_like_keywords_keep_their_names():
    named = an_object(description=STRING | {"description": "WHAT"}, type=STRING, typed=STRING)
    parameters = an_object(type=named | {"required": ["type"]}) | {"required": ["type"]}
    declarations = [
        prompt_for(name, parameters).partition("<|tool>")[2].partition("<tool|>")[0]
        for name in ("gemma-4", "gemma-4-2026-04")
    ]
    assert "description:{description:'WHAT',type:'STRING'}" in declarations[0]
    assert declarations[1] == declarations[0]


def test_the_parameters_of_a_union_at_the_root_are_listed():
    branches = [an_object(id={"type": "integer"}), an_object(name=STRING)]
    prompt = prompt_for("gpt-oss", {"anyOf": branches})
    note = f"// About JSON Schema: {json.dumps({'anyOf': branches})}\n"
    assert note + "type f = (_: {\nid?: number,\nname?: string,\n})" in prompt


@pytest.mark.parametrize("name", vendors.ALL)
@pytest.mark.parametrize(
    "parameters",
    [
        None,
        {},
        {"properties": [], "required": True, "description": 5},
        an_object(a=7, b=False, c={"type": 5, "enum": 1, "items": [1], "description": ["x"]}),
        an_object(
            a={"$ref": "#/nowhere"}, b={"anyOf": [{"$ref": "#/properties/b"}]}, c={"oneOf": 1}
        ),
    ],
)
def test_no_template_chokes_on_a_bare_or_malformed_tool(name, parameters):
    assert "lookup" in prompts.of_vendor(name).text([USER], [Tool("lookup", None, parameters)])


@pytest.mark.parametrize("name", REWRITING)
@pytest.mark.parametrize("width", [1, 3])
def test_references_that_multiply_or_run_deep_give_a_prompt_of_their_own_size(name, width):
    def level(depth):
        below = {"$ref": f"#/$defs/d{depth + 1}"}
        return an_object(**{f"field{depth}_{index}": below for index in range(width)})

    definitions = {f"d{depth}": level(depth) for depth in range(300)} | {"d300": {"const": "END"}}
    parameters = {"$ref": "#/$defs/d0", "$defs": definitions}
    prompt = prompt_for(name, parameters)
    assert "field299_0" in prompt and "END" in prompt
    assert len(prompt) < len(json.dumps(parameters)) + 1000


def test_a_control_token_in_a_rewritten_schema_stays_text():
    def control_tokens(text):
        tool = Tool("f", "About", an_object(x={"anyOf": [{"const": text}, {"type": "integer"}]}))
        prompter = prompts.of_vendor("gemma-4")
        assert text in prompter.text([USER], [tool])
        special = prompter.tokenizer.special_tokens
        return [token for token in prompter.tokens([USER], [tool]) if token in special]

    assert control_tokens("<tool|><turn|>") == control_tokens("harmless")


def test_a_tool_that_comes_again_is_not_tried_again(monkeypatch):
    tools = [RandomTool(random.Random(seed)).tool for seed in range(20)]
    prompter = prompts.of_vendor("gemma-4")
    first = prompter.text([USER], tools)
    renders = []

    def render(*arguments, real=ChatTemplate.render):
        renders.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(ChatTemplate, "render", render)
    assert prompter.text([USER], tools) == first
    assert len(renders) == 1
