"""Writes random replies under large schemas, from a fixed seed. FUZZ_SEED chooses another."""

import json
import os
import random

import jsonschema
import psutil
import pytest

from lucebox.chat.conversation import Conversation, Tool, ToolChoice
from lucebox.chat.grammar.grammars import grammar_for
from lucebox.chat.grammar.matcher import GrammarCompiler
from lucebox.chat.schema import map_schemas
from lucebox.chat.schema_document import without
from lucebox.chat.tools import CALL_FORMATS
from lucebox.chat.tools.scanner import CallScanner, calls_in
from lucebox.models import open_checkpoint
from support import serving
from support.schemas import HARD, PATTERNS, UNENFORCEABLE_PATTERNS, closed, random_schema

pytestmark = pytest.mark.slow

VOCAB_SIZE = 300
# In these formats a string is any text up to this, which chance alone would never write.
STRING_ENDS = {"xml": "\n</parameter>\n", "laguna": "</arg_value>\n", "gemma": '<|"|>'}


@pytest.fixture
def rng():
    return random.Random(os.getenv("FUZZ_SEED", "0"))


@pytest.fixture(scope="module")
def daemon(tiny_model):
    with serving.daemon(tiny_model, "--threads", 1) as server:
        yield server
        assert "Traceback" not in server.log()
        assert "grammar failed" not in server.log()


@pytest.fixture(scope="module")
def write_calls(tiny_model):
    """Gives a function that returns the calls of random replies, and the unenforced keywords."""
    tokenizer = open_checkpoint(tiny_model).load_tokenizer()
    compiler = GrammarCompiler(tokenizer, VOCAB_SIZE, tokenizer.special_tokens)

    def write(matcher, string_end, rng):
        text = b""
        for _ in range(1000):
            mask = int.from_bytes(matcher.mask(), "little")
            assert not matcher.has_failed, text
            tokens = [rng.choice([token for token in range(VOCAB_SIZE) if mask >> token & 1])]
            if string_end and mask >> ord("\t") & 1 and mask >> ord("x") & 1:
                tokens = tokenizer.encode("tide" + string_end)
            if tokens[0] in tokenizer.stop_tokens:
                return text.decode()
            for token in tokens:
                matcher.accept_token(token)
                text += tokenizer.token_bytes(token)
        return None

    def write_calls(name, tools, rng, replies):
        conversation = Conversation((), tuple(tools), ToolChoice("required", parallel=False))
        grammar = grammar_for(conversation, tools, CALL_FORMATS[name])
        start = compiler.compile(grammar.text)
        texts = [write(start.copy(), STRING_ENDS.get(name), rng) for _ in range(replies)]
        calls = []
        for text in filter(None, texts):
            scanner = CallScanner(CALL_FORMATS[name], {tool.name: tool for tool in tools})
            calls += calls_in(scanner.feed(text) + scanner.flush(cut_short=False))
        return calls, grammar.unenforced

    return write_calls


def replies_to(daemon, schema, **options):
    """Returns the values of the finished replies, and whether the schema was relaxed."""
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = {"messages": serving.user("hi"), "response_format": response_format, "temperature": 2}
    response = daemon.http.post("/v1/chat/completions", json=body | {"seed": 0} | options)
    assert response.status_code == 200, response.text
    finished = [each for each in response.json()["choices"] if each["finish_reason"] == "stop"]
    values = [json.loads(choice["message"]["content"]) for choice in finished]
    return values, "lucebox-warning" in response.headers


def test_random_response_formats(daemon, rng):
    checked = 0
    for _ in range(60):
        patterns = rng.choice([PATTERNS, PATTERNS, PATTERNS + UNENFORCEABLE_PATTERNS])
        schema = random_schema(rng, rng.choice([5, 50, 500]), patterns)
        values, is_relaxed = replies_to(daemon, schema, n=4, max_tokens=600)
        assert patterns is not PATTERNS or not is_relaxed
        for value in [] if is_relaxed else values:
            jsonschema.Draft202012Validator(schema).validate(value)
            checked += 1
    assert checked > 60


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_random_tools(write_calls, name, rng):
    for n_tools, definitions in [(300, 3), (20, 50), (1, 500)]:
        schemas = {f"f{n}": random_schema(rng, definitions) for n in range(n_tools)}
        tools = [Tool(key, parameters=schema) for key, schema in schemas.items()]
        calls, unenforced = write_calls(name, tools, rng, replies=20)
        assert calls
        assert unenforced <= (
            {"pattern", "maxLength", "maxItems"} if name in STRING_ENDS else set()
        )
        for call in calls:
            schema = map_schemas(
                schemas[call.name], lambda part, lost=unenforced: without(part, *lost)
            )
            jsonschema.Draft202012Validator(schema).validate(call.arguments)


@pytest.mark.parametrize("case", HARD)
def test_a_hard_response_format(daemon, case):
    replies_to(daemon, HARD[case](), max_tokens=200)


@pytest.mark.parametrize("name", ["json", "xml", "gemma"])  # The others are built on these.
@pytest.mark.parametrize("case", HARD)
def test_a_hard_tool(write_calls, name, case, rng):
    write_calls(name, [Tool("f", parameters=HARD[case]())], rng, replies=2)


def test_the_daemon_keeps_no_schema_and_never_loads_llguidance(daemon):
    process = psutil.Process(daemon.process.pid)

    def memory_after(numbers):
        for number in numbers:
            value = {"type": "null", "description": f"{number} tide " * 40_000}
            replies_to(daemon, closed({f"p{number}": value}), max_tokens=1)
        return process.memory_info().rss

    before = memory_after(range(50))
    assert memory_after(range(50, 350)) - before < 30 << 20
    assert not any("llguidance" in region.path for region in process.memory_maps())
