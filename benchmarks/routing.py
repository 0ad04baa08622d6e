"""Records which experts a real model chooses while it answers code, prose and agent traffic."""

import json
from collections.abc import Iterator
from contextlib import closing
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from probes import START_TIMEOUT_SECONDS
from speculation import PACKAGE, WORKLOADS

from lucebox import machine
from lucebox.bench.client import Client
from lucebox.bench.connection import Json
from lucebox.bench.suites.agent import CHAT_TOOLS, SYSTEM
from lucebox.checkpoint.quantize import quantized
from lucebox.engine import NONE, Cpu, Limits, Program, Row, Sampling, Sequence, Weights, pages_for
from lucebox.engine.native import lib
from lucebox.host.trial import fresh_daemon
from lucebox.loader.find import find_model
from lucebox.models import open_checkpoint
from lucebox.models.architectures import network_for
from lucebox.settings import load_settings

REPLY_TOKENS = 320
SAMPLING = {"temperature": 0.7, "seed": 1}  # A greedy reply may loop, which would flatter a cache.
CONTEXT = 8192
CHUNK = 512

CODE_PROMPTS = [
    *WORKLOADS["new code"],
    WORKLOADS["copying code"][0],
    "Write a C function that parses a CSV line with quoted fields, and a test for it.",
    "Write a React component in TypeScript for a to-do list with filters.",
]
PROSE_PROMPTS = [
    *WORKLOADS["prose"],
    "Write a letter to a friend about a week of walking in the mountains.",
    "Explain to a child how vaccines work.",
    "Erkläre ausführlich, wie ein Gewitter entsteht.",
]
AGENT_TASKS = {
    "machine.py": "Explain what it does, and name a weakness.",
    "files.py": "Write pytest tests for it.",
    "console.py": "Add a function that prints a table, and show the diff.",
    "errors.py": "Write a commit message for adding this file, and a plan for what comes next.",
    "runtime/prefill_budget.py": "Translate it to Go.",
}
FILE_CHARACTERS = 1800


class Exchange(NamedTuple):
    prompt: list[int]
    reply: list[int]


class Turn(NamedTuple):
    """These are the experts of each token that a request computes, as [token][layer][choice]."""

    prefill: NDArray[np.int16]  # of the part of the prompt that the prefix cache lacks
    decode: NDArray[np.int16]


def record() -> dict[str, list[Turn]]:
    """Has the configured model answer the traffic, and then reads the routing of all its tokens."""
    settings = load_settings()
    with fresh_daemon(settings, {"quant": "q8_0"}, START_TIMEOUT_SECONDS) as client:
        traffic = {
            "code": [_answer(client, [_user(prompt)]) for prompt in CODE_PROMPTS],
            "prose": [_answer(client, [_user(prompt)]) for prompt in PROSE_PROMPTS],
            "agent": list(_agent_session(client)),
        }
    with closing(Cpu(machine.usable_cores())) as cpu:
        router = Router(find_model(settings).path, cpu)
        return {name: list(map(router.turn_of, exchanges)) for name, exchanges in traffic.items()}


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _answer(client: Client, messages: list[Json], **fields: object) -> Exchange:
    prompt = client.post("/tokenize", {"messages": messages, **fields})["tokens"]
    request = {"prompt": prompt, "max_tokens": REPLY_TOKENS, **SAMPLING}
    text = client.post("/v1/completions", request)["choices"][0]["text"]
    return Exchange(prompt, client.post("/tokenize", {"content": text})["tokens"])


def _agent_session(client: Client) -> Iterator[Exchange]:
    """The history gets the right call whatever the model said, so each task has its file."""
    history: list[Json] = [{"role": "system", "content": SYSTEM}]
    for path, task in AGENT_TASKS.items():
        history.append(_user(f"Read the file {path}"))
        yield _answer(client, history, tools=CHAT_TOOLS)
        function = {"name": "read_file", "arguments": json.dumps({"path": path})}
        content = (PACKAGE / path).read_text()[:FILE_CHARACTERS]
        history += [
            {"role": "assistant", "tool_calls": [{"id": path, "function": function}]},
            {"role": "tool", "tool_call_id": path, "content": content},
            _user(task),
        ]
        exchange = _answer(client, history, tools=CHAT_TOOLS)
        yield exchange
        reply = client.post("/detokenize", {"tokens": exchange.reply})["content"]
        history.append({"role": "assistant", "content": reply})


class Router:
    """Runs a model's layers, and returns their routes in place of logits."""

    def __init__(self, path: Path, cpu: Cpu) -> None:
        network = network_for(open_checkpoint(path))
        network.backbone()
        graph = network.graph
        routes = [op.outputs[0] for op in graph.ops if op.kind == lib.LB_ROUTE]
        graph.output(reduce(graph.concat, routes))
        weights = Weights(cpu, quantized(graph.tensors.values(), "q8_0"))
        self._program = Program(graph, [weights], Limits(CHUNK, CHUNK, CONTEXT, pages_for(CONTEXT)))
        self._layers = len(routes)
        self._sequence = Sequence([], Sampling())
        self._sequence.pages.extend(range(pages_for(CONTEXT)))
        self._cached: list[int] = []

    def turn_of(self, exchange: Exchange) -> Turn:
        tokens = exchange.prompt + exchange.reply
        pairs = enumerate(zip(self._cached, exchange.prompt, strict=False))
        cached = next((i for i, (old, new) in pairs if old != new), len(self._cached))
        self._cached = tokens
        chunks = [self._route(tokens, start) for start in range(cached, len(tokens), CHUNK)]
        return Turn(*np.split(np.concatenate(chunks), [len(exchange.prompt) - cached]))

    def _route(self, tokens: list[int], start: int) -> NDArray[np.int16]:
        rows = [
            Row(token, start + i, parent=i - 1 if i else NONE, output=True)
            for i, token in enumerate(tokens[start : start + CHUNK])
        ]
        routes = self._program.forward(rows, [self._sequence]).reshape(len(rows), self._layers, -1)
        experts, _weights = np.split(routes, 2, axis=-1)
        return experts.astype(np.int16)
