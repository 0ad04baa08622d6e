"""Daemons on loopback: the real command in a process, or its server around a scripted model."""

import asyncio
import json
import re
import socket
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
from lucebox.loader.instance import ModelInstance
from lucebox.loader.model import load_model
from lucebox.server.daemon import listen, serve
from lucebox.server.fleet import Fleet, Startup
from lucebox.server.introspection.openapi import openapi_document
from lucebox.settings import load_settings
from support.scripted import ScriptedProgram

COMMAND = [sys.executable, "-m", "lucebox"]
CHAT = "/v1/chat/completions"


def closed(schema):
    """Returns the schema with no room for keys that it does not name."""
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

    @property
    def load(self):
        """The requests that run and that wait, for a server in this process."""
        stats = self.chat_engine.stats
        return stats.running, stats.waiting

    def chat(self, text="hi", **body):
        return self.post(CHAT, **{"messages": user(text)} | body)


def user(text):
    return [{"role": "user", "content": text}]


@contextmanager
def raw_request(server, length, body=""):
    """Announces a body of this length, sends `body`, and yields the socket."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.settimeout(30)
        client.connect(("127.0.0.1", httpx.URL(server.url).port))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        client.sendall((head + body).encode())
        yield client


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


@contextmanager
def daemon(*arguments, command=COMMAND, port=0, timeout=600, **popen):
    with tempfile.NamedTemporaryFile() as log:
        argv = [*command, "serve", *map(str, arguments), "--port", str(port)]
        process = subprocess.Popen(argv, stderr=log, **popen)
        output = Path(log.name).read_text

        def address():
            assert process.poll() is None, output()
            return re.search(r"Listening on (\S+)\n", output())

        try:
            server = Server(wait_until(address, timeout)[1])
            server.process = process
            server.log = output
            yield server
        finally:
            process.terminate()
            process.wait(60)


@contextmanager
def in_thread(model, settings):
    chat_engine = ChatEngine(ModelInstance(model, settings))
    with around(chat_engine, settings) as server:
        server.chat_engine = chat_engine
        yield server


@contextmanager
def around(served, settings):
    """Serves a loaded model from a thread, and closes it at the end."""
    stop = threading.Event()
    has_fleet = threading.Event()
    listener = listen("127.0.0.1", 0)
    server = Server(f"http://127.0.0.1:{listener.getsockname()[1]}")
    server.served = served

    async def run():
        server.loop = asyncio.get_running_loop()
        server.fleet = Fleet(settings, server.served)
        has_fleet.set()
        await serve(settings, Startup(server.fleet), listener, lambda: asyncio.to_thread(stop.wait))

    thread = threading.Thread(target=asyncio.run, args=[run()])
    thread.start()
    try:
        assert has_fleet.wait(60)
        yield server
    finally:
        for client in (server.http, server.openai, server.anthropic):
            client.close()
        stop.set()
        thread.join()


@contextmanager
def scripted(path, **options):
    """Speculation and the caches are off, unless the options say otherwise."""
    plain = {"speculation": "off", "prefix_cache_budget": 0, "raw_frontier": False}
    settings = load_settings(model=str(path), quant="none", threads=1, **plain | options)
    model = load_model(settings)
    program = ScriptedProgram(model)
    with in_thread(replace(model, program=program), settings) as server:
        server.model = program
        yield server
