"""Tool calls: one at a time in Chat, and turn after turn in Messages."""

import json
import random

from lucebox.bench.client import Answer, Client, Json, ServerError
from lucebox.bench.measure import Measure
from lucebox.bench.prose import fresh, sentences
from lucebox.bench.suites.base import Measures, Setup, passed

SYSTEM = "You are a coding agent. Use the tools to do what the user asks."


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
    {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
    for t in TOOLS
]


def errand(seed: int) -> tuple[str, str, Json]:
    """A request, and the call that serves it."""
    dice = random.Random(seed)
    path, minutes = f"src/part{dice.randrange(100)}.py", dice.randrange(2, 60)
    city = dice.choice(("Brest", "Oslo", "Lima", "Perth", "Cairo"))
    errands: list[tuple[str, str, Json]] = [
        (f"Read the file {path}", "read_file", {"path": path}),
        (f"What is the weather in {city} right now?", "get_weather", {"city": city}),
        (f"Set a timer for {minutes} minutes.", "set_timer", {"minutes": minutes}),
    ]
    return errands[seed % len(errands)]


def tools(setup: Setup) -> Measures:
    right = [
        setup.client.ask(request, 96, tools=CHAT_TOOLS).is_call(name, arguments)
        for request, name, arguments in map(errand, range(len(TOOLS) * setup.runs))
    ]
    yield passed("right calls", "single", right)


def session(setup: Setup) -> Measures:
    """The history gets the right call whatever the model said, so all servers see one workload."""
    right: list[bool] = []
    waits: list[list[float]] = [[] for _ in range(setup.turns)]
    for run in range(setup.runs):
        talk = _Talk(setup.client)
        for turn, samples in enumerate(waits):
            request, name, arguments = errand(run * setup.turns + turn)
            answer = talk.ask(request)
            right.append(answer.is_call(name, arguments))
            samples.append(answer.first_seconds)
            talk.record(f"call{turn}", name, arguments, " ".join(sentences(8, turn)))
    yield passed("right calls", "in a session", right)
    for turn, samples in enumerate(waits, 1):
        yield Measure(metric="wait in a session", case=f"turn {turn}", unit="s", samples=samples)


class _Talk:
    """One conversation, kept in both dialects: a server without Messages gets it in Chat."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._system = fresh(SYSTEM)
        self._messages: list[Json] = []
        self._chat: list[Json] = [{"role": "system", "content": self._system}]

    def ask(self, request: str) -> Answer:
        self._add({"role": "user", "content": request})
        try:
            return self._client.message(
                self._messages, 96, system=self._system, tools=MESSAGES_TOOLS
            )
        except ServerError as error:
            if error.status not in (404, 405):
                raise
        return self._client.chat(self._chat, 96, tools=CHAT_TOOLS)

    def record(self, call: str, name: str, arguments: Json, result: str) -> None:
        use = {"type": "tool_use", "id": call, "name": name, "input": arguments}
        outcome = {"type": "tool_result", "tool_use_id": call, "content": result}
        self._messages.append({"role": "assistant", "content": [use]})
        self._messages.append({"role": "user", "content": [outcome]})
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls = [{"id": call, "type": "function", "function": function}]
        self._chat.append({"role": "assistant", "content": "", "tool_calls": calls})
        self._chat.append({"role": "tool", "tool_call_id": call, "content": result})
        self._add({"role": "assistant", "content": "Done."})

    def _add(self, message: Json) -> None:
        self._messages.append(message)
        self._chat.append(message)
