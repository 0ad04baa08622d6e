"""A schema is enforced or relaxed, whatever it does to llguidance or to the code that reads it."""

import json
import random
import threading
import tracemalloc

import jsonschema
import psutil
import pytest

from lucebox.chat.conversation import ClientGrammar, Conversation, Decoding, Tool, ToolCall
from lucebox.chat.grammar import grammars, sandbox
from lucebox.chat.grammar.lark import Grammar
from lucebox.chat.grammar.matcher import GrammarCompiler
from lucebox.chat.grammar.relaxation import relax
from lucebox.chat.grammar.trials import Trials
from lucebox.chat.schema import SchemaNode
from lucebox.chat.tools import CALL_FORMATS
from lucebox.chat.tools.scanner import CallScanner, calls_in
from lucebox.chat.tools.values import conforms
from lucebox.errors import RequestError
from lucebox.models import open_checkpoint
from lucebox.settings import Settings
from lucebox.timeshare import Job, Lane
from support import serving
from support.grammars import grammar_accepts
from support.schemas import HARD, INTEGER, chain, closed, random_schema
from support.stepping import load

RELAXED = "a schema is enforced without these keywords: "


@pytest.fixture(scope="module")
def random_model(tiny_model):
    with serving.in_thread(load(tiny_model), Settings()) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return open_checkpoint(tiny_model).load_tokenizer()


@pytest.fixture
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, 300, tokenizer.special_tokens)


def reply_to(server, schema, max_tokens):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = {"messages": serving.user("hi"), "response_format": response_format}
    sampling = {"temperature": 1, "seed": 0, "max_tokens": max_tokens}
    response = server.http.post("/v1/chat/completions", json=body | sampling)
    assert response.status_code == 200, response.text
    unenforced = response.headers.get("lucebox-warning", "").removeprefix(RELAXED)
    return response.json()["choices"][0], unenforced


def worker_process(session):
    return psutil.Process(session.worker._pid)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("a chain of references", ""),
        ("a chain of objects", ""),
        ("520 optional properties", ""),
        ("a wide object inside", "additionalProperties, properties"),
        ("an ambiguous pattern", "pattern"),
        ("a reference to itself", "$ref"),
        ("a property that is itself", "$ref"),
    ],
)
def test_a_hard_schema_is_enforced_or_relaxed(random_model, case, expected):
    choice, unenforced = reply_to(random_model, HARD[case](), max_tokens=40)
    assert unenforced == expected
    assert choice["message"]["content"]


def test_hundreds_of_definitions_are_enforced(random_model):
    schema = random_schema(random.Random(0), definitions=300)
    choice, unenforced = reply_to(random_model, schema, max_tokens=1500)
    assert (choice["finish_reason"], unenforced) == ("stop", "")
    jsonschema.Draft202012Validator(schema).validate(json.loads(choice["message"]["content"]))


def test_a_hard_pattern_does_not_cost_the_others():
    schema = HARD["an ambiguous pattern"]()
    schema["properties"]["b"] = {"type": "string", "pattern": "^tide$", "description": "SECRET"}
    relaxed = relax(schema, Trials())
    assert relaxed.unenforced == {"pattern"}
    assert "^tide$" in relaxed.json
    assert "SECRET" not in relaxed.json


def test_a_known_schema_needs_no_worker(monkeypatch):
    first = relax(chain(3), Trials())
    monkeypatch.delattr(sandbox.ForkServer, "fork")
    assert relax(chain(3) | {"description": "Another"}, Trials()) == first


def test_the_cache_of_grammars_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(grammars, "as_lark", lambda grammar: Grammar(grammar.text * (1 << 20)))
    for emoji in "🌊🌧🌬🌪🌈":
        decoding = Decoding(grammar=ClientGrammar("grammar", "grammar", emoji))
        grammars.grammar_for(Conversation((), decoding=decoding), [], CALL_FORMATS["json"])
    kept = sum(len(grammar.text.encode()) for grammar in grammars.grammar_for.cache.values())
    assert 0 < kept <= grammars.CACHE_BYTES


def test_a_grammar_that_overruns_its_memory_is_refused(compiler, tokenizer, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("QUICK", "FULL"):
            patch.setattr(sandbox, name, sandbox.Budget(cpu_seconds=60, memory_bytes=1))
        with pytest.raises(RequestError, match="MiB to compile"):
            compiler.compile(f"start: %json {json.dumps(chain(1000))}")
    assert grammar_accepts(compiler.compile('start: "a"'), tokenizer, "a")


def test_a_dead_end_ends_the_reply_by_length(random_model):
    grammar = 'start: /[ab]/ /[cd]/ never\nnever: never "x"'
    (choice,) = random_model.chat(grammar=grammar, max_tokens=9)["choices"]
    assert (len(choice["message"]["content"]), choice["finish_reason"]) == (2, "length")


def test_the_death_of_its_processes_costs_only_the_matchers_in_them(compiler, tokenizer):
    others = set(psutil.Process().children(recursive=True))
    matcher = compiler.compile("start: /a+/")
    own = set(psutil.Process().children(recursive=True)) - others
    assert len(own) == 2
    for process in own:
        process.kill()
    assert int.from_bytes(matcher.mask(), "little") == sum(1 << t for t in tokenizer.stop_tokens)
    assert matcher.has_failed
    assert grammar_accepts(compiler.compile("start: /a+/"), tokenizer, "aa")


def test_equal_grammars_share_a_worker_until_both_are_closed(compiler, tokenizer):
    others = set(psutil.Process().children())
    first = compiler.compile("start: /a+/")
    second = compiler.compile("start: /a+/")
    (fork_server,) = set(psutil.Process().children()) - others
    assert len(fork_server.children()) == 1
    first.close()
    assert grammar_accepts(second, tokenizer, "aa")
    second.close()
    serving.wait_until(lambda: not fork_server.children())


def test_a_cancelled_request_kills_its_worker():
    session = Trials().session
    worker = worker_process(session)
    worker.suspend()  # This stands for a compile that never ends.
    # Its other threads run on until one has taken the signal.
    serving.wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    job = Job(Lane())
    threading.Timer(0.1, job.cancel).start()
    with pytest.raises(RequestError, match="cancelled"):
        job.run(lambda: session.worker.call(sandbox.Call("compile", ("",), sandbox.QUICK)))
    serving.wait_until(lambda: not worker.is_running())


@pytest.mark.parametrize("case", ["a chain of references", "diamonds of anyOf", "many anchors"])
def test_calls_to_a_hard_tool_are_parsed(case):
    call_format = CALL_FORMATS["xml"]
    scanner = CallScanner(call_format, {"f": Tool("f", parameters=HARD[case](), streamed=True)})
    call = ToolCall("f", {"a": 1})
    pieces = [piece for character in call_format.write(call) for piece in scanner.feed(character)]
    assert calls_in(pieces + scanner.flush(cut_short=False)) == [call]


def test_a_search_for_a_thousand_long_tool_names_takes_little_memory():
    call_format = CALL_FORMATS["laguna"]
    names = [f"{number:x}".ljust(256, "n") for number in range(1024)]
    call = ToolCall(names[-1], {"a": "b"})
    text = call_format.write(call).removeprefix(call_format.opener)
    tracemalloc.start()
    scanner = CallScanner(call_format, {name: Tool(name) for name in names})
    pieces = [piece for character in text for piece in scanner.feed(character)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert calls_in(pieces + scanner.flush(cut_short=False)) == [call]
    assert peak < 3e6


def test_a_deep_value_is_checked_against_a_recursive_union():
    branches = [closed({"a": {"$ref": "#"}}) | {"title": title} for title in "xy"]
    node = SchemaNode.root({"anyOf": [*branches, INTEGER]})
    for innermost in (1, "x"):
        value = innermost
        for _ in range(100):
            value = {"a": value}
        assert conforms(value, node) == (innermost == 1)
