"""Tests tool calls: single ones in Chat Completions, and a session of them in Messages."""

import json
import random
from http import HTTPStatus
from typing import NamedTuple

from lucebox.bench.client import Client, TimedReply
from lucebox.bench.connection import Json, ServerError
from lucebox.bench.measure import Measurement
from lucebox.bench.prose import sentences, with_unique_prefix
from lucebox.bench.suites.base import Measurements, SuiteConfig, pass_rate

SYSTEM = "You are a coding agent. Use the tools to do what the user asks."
MAX_TOKENS = 96
TOOL_RESULT_SENTENCES = 8


def _tool(name: str, description: str, **types: str) -> Json:
    properties = {key: {"type": kind} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    return {"name": name, "description": description, "parameters": schema}


TOOLS = [
    _tool("read_file", "Read a file from disk", path="string"),
    _tool("get_weather", "Get the current weather in a city", city="string"),
    _tool("set_timer", "Start a countdown timer", minutes="integer"),
]
CHAT_TOOLS = [{"type": "function", "function": tool} for tool in TOOLS]
MESSAGES_TOOLS = [
    {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
    for tool in TOOLS
]


class ToolCase(NamedTuple):
    """A prompt, and the tool call that it should produce."""

    prompt: str
    name: str
    arguments: Json


def tool_case(seed: int) -> ToolCase:
    rng = random.Random(seed)
    path = f"src/part{rng.randrange(100)}.py"
    minutes = rng.randrange(2, 60)
    city = rng.choice(("Brest", "Oslo", "Lima", "Perth", "Cairo"))
    cases = [
        ToolCase(f"Read the file {path}", "read_file", {"path": path}),
        ToolCase(f"What is the weather in {city} right now?", "get_weather", {"city": city}),
        ToolCase(f"Set a timer for {minutes} minutes.", "set_timer", {"minutes": minutes}),
    ]
    return cases[seed % len(cases)]


def tools(config: SuiteConfig) -> Measurements:
    correct = []
    for seed in range(len(TOOLS) * config.runs):
        case = tool_case(seed)
        reply = config.client.ask(case.prompt, MAX_TOKENS, tools=CHAT_TOOLS)
        correct.append(reply.is_call(case.name, case.arguments))
    yield pass_rate("right calls", "single", correct)


def session(config: SuiteConfig) -> Measurements:
    """The history gets the right call whatever the model said, so all servers see one workload."""
    correct = []
    ttfts_by_turn: list[list[float]] = [[] for _ in range(config.turns)]
    for run in range(config.runs):
        agent = _AgentSession(config.client)
        for turn, ttfts in enumerate(ttfts_by_turn):
            case = tool_case(run * config.turns + turn)
            reply = agent.ask(case.prompt)
            correct.append(reply.is_call(case.name, case.arguments))
            ttfts.append(reply.ttft)
            result = " ".join(sentences(TOOL_RESULT_SENTENCES, turn))
            agent.add_tool_exchange(f"call{turn}", case, result)
    yield pass_rate("right calls", "in a session", correct)
    for turn, ttfts in enumerate(ttfts_by_turn, 1):
        yield Measurement(metric="wait in a session", case=f"turn {turn}", unit="s", samples=ttfts)


class _AgentSession:
    """Keeps one conversation in both APIs, as a server without Messages is asked in Chat."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._system = with_unique_prefix(SYSTEM)
        self._messages_history: list[Json] = []
        self._chat_history: list[Json] = [{"role": "system", "content": self._system}]

    def ask(self, prompt: str) -> TimedReply:
        self._add_to_both({"role": "user", "content": prompt})
        try:
            return self._client.message(
                self._messages_history, MAX_TOKENS, system=self._system, tools=MESSAGES_TOOLS
            )
        except ServerError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
                raise
        return self._client.chat(self._chat_history, MAX_TOKENS, tools=CHAT_TOOLS)

    def add_tool_exchange(self, call_id: str, case: ToolCase, result: str) -> None:
        tool_use = {"type": "tool_use", "id": call_id, "name": case.name, "input": case.arguments}
        tool_result = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        self._messages_history.append({"role": "assistant", "content": [tool_use]})
        self._messages_history.append({"role": "user", "content": [tool_result]})

        function = {"name": case.name, "arguments": json.dumps(case.arguments)}
        tool_calls = [{"id": call_id, "type": "function", "function": function}]
        self._chat_history.append({"role": "assistant", "content": "", "tool_calls": tool_calls})
        self._chat_history.append({"role": "tool", "tool_call_id": call_id, "content": result})

        self._add_to_both({"role": "assistant", "content": "Done."})

    def _add_to_both(self, message: Json) -> None:
        self._messages_history.append(message)
        self._chat_history.append(message)
