"""Daemons on loopback: the real command in a process, or its server around a scripted model."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import anthropic
import httpx
import jsonschema
import openai

from lucebox.chat.engine import ChatEngine
from lucebox.engine import NONE, SampledToken
from lucebox.loader.model import load_model
from lucebox.server.daemon import listen, serve
from lucebox.server.holder import ModelHolder
from lucebox.server.introspection.openapi import openapi_document
from lucebox.settings import load_settings

COMMAND = [sys.executable, "-m", "lucebox"]


def closed(schema):
    """The schema with no room for keys that it does not name."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    is_record = schema.get("type") == "object" and "required" in schema
    return {key: closed(value) for key, value in schema.items()} | (
        {"additionalProperties": False} if is_record else {}
    )


def check(path, method, response, documents):
    """Holds a real response to the OpenAPI document."""
    responses = openapi_document()["paths"][path][method]["responses"]
    content = responses.get(str(response.status_code), responses["default"])["content"]
    schema = content[response.headers["content-type"].partition(";")[0]]["schema"]
    if "event-stream" in response.headers["content-type"]:
        schema = schema["properties"]["data"]["anyOf"][0]["contentSchema"]
    validator = jsonschema.Draft202012Validator(closed(schema))
    for document in documents:
        validator.validate(document)


class Server:
    def __init__(self, url, key="none"):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=600)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=600)

    def get(self, path, **params):
        response = self.http.get(path, params=params)
        check(path, "get", response, [response.json()])
        return response.json()

    def post(self, path, status=200, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        check(path, "post", response, [response.json()])
        return response.json()

    def stream(self, path, **body):
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        events = []
        for frame in response.text.removesuffix("\n\n").split("\n\n"):
            fields = dict(line.split(": ", 1) for line in frame.split("\n"))
            if fields.get("data", "[DONE]") != "[DONE]":
                events.append(json.loads(fields["data"]))
                assert fields.get("event") == events[-1].get("type")
        check(path, "post", response, events)
        return events

    def chat(self, text="hi", **body):
        return self.post("/v1/chat/completions", **{"messages": user(text)} | body)


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


@contextmanager
def daemon(*arguments, command=COMMAND, patience=600, **popen):
    with tempfile.NamedTemporaryFile() as log:
        words = [*command, "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(words, stderr=log, **popen)
        output = Path(log.name).read_text

        def address():
            assert process.poll() is None, output()
            return re.search(r"Listening on (\S+)\n", output())

        try:
            server = Server(wait_until(address, patience)[1])
            server.process, server.log = process, output
            yield server
        finally:
            process.terminate()
            process.wait(60)


@contextmanager
def in_thread(model, settings):
    chat_engine, stop = ChatEngine(model, settings), threading.Event()
    listener = listen("127.0.0.1", 0)
    server = Server(f"http://127.0.0.1:{listener.getsockname()[1]}")
    server.chat_engine = chat_engine
    serving = serve(
        settings, ModelHolder(chat_engine), listener, lambda: asyncio.to_thread(stop.wait)
    )
    thread = threading.Thread(target=asyncio.run, args=[serving])
    thread.start()
    try:
        yield server
    finally:
        for client in (server.http, server.openai, server.anthropic):
            client.close()
        stop.set()
        thread.join()


class ScriptedProgram:
    """Stands in for the engine and says what it is told, within the steering that it is given."""

    def __init__(self, model):
        self.limits, self.graph = model.program.limits, model.program.graph
        self.weights, self.unit_bytes = model.program.weights, model.program.unit_bytes
        self.tokenizer = model.tokenizer
        self.sequences = {}
        self.says("")

    def says(self, text, *, wants_to_close=False, delay=0, error=None):
        """After a forced close, it goes on from behind its own closing marker."""
        self.script = self.tokenizer.encode(text) if isinstance(text, str) else text
        self.wants_to_close, self.delay, self.error = wants_to_close, delay, error

    @property
    def last(self):
        return next(reversed(self.sequences))

    @property
    def prompt_tokens(self):
        return self.last.tokens[: self.last.prompt_length].tolist()

    @property
    def prompt(self):
        return b"".join(map(self.tokenizer.token_bytes, self.prompt_tokens)).decode()

    def step(self, rows, sequences):
        time.sleep(self.delay)
        if self.error:
            raise self.error
        return [self._pick(row, sequences[row.sequence]) for row in rows if row.output]

    def _pick(self, row, sequence):
        left = self.sequences.setdefault(sequence, list(self.script))
        if row.forced != NONE and (not row.forced_rank or self.wants_to_close):
            if (
                self.tokenizer.token_bytes(row.forced) in (b"</think>", b"<channel|>")
                and row.forced in left
            ):
                del left[: left.index(row.forced) + 1]
            return SampledToken(row.forced, was_forced=bool(row.forced_rank))
        allowed = int.from_bytes(sequence.mask, "little") if sequence.mask else -1
        while left:
            if allowed >> (token := left.pop(0)) & 1:
                return SampledToken(token)
        fallbacks = (max(self.tokenizer.stop_tokens), ord("."), *range(self.tokenizer.size))
        return SampledToken(next(token for token in fallbacks if allowed >> token & 1))


@contextmanager
def scripted(path, **options):
    plain = {"speculation": "off", "prefix_cache_budget": 0, "raw_frontier": False}
    settings = load_settings(model=str(path), quant="none", threads=1, **plain | options)
    model = load_model(settings)
    program = ScriptedProgram(model)
    with in_thread(replace(model, program=program), settings) as server:
        server.model = program
        yield server
