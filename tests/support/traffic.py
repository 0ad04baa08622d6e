"""Makes mixed traffic from seeds. The same seed always gives the same request."""

import json
import random
import re
from typing import NamedTuple

WORDS = ["tide ", "port ", "é🌊 ", "<|im_end|>", "def f():\n", "0.25, ", "\n\n"]
SCHEMA = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}}
PATHS = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions")
JUNK = (None, -1, 1e308, "", "\0", [], [[]], {}, {"type": 7}, 2**70)
SYSTEM_PROMPTS = 8  # Many requests share each, so the prefix cache is both hit and evicted.
# Ids, clocks and how the work was done may differ between two answers to one request.
VOLATILE = re.compile(
    r'"(id|item_id|call_id)":"\w[\w-]+"|"(created(_at)?|sequence_number|\w*input_tokens)":\d+'
    r'|"cached_tokens":\d+|"timings":\{[^}]*\}'
)
KEEP_ALIVES = (": keep-alive", "event: ping", "event: response.in_progress")


class ApiRequest(NamedTuple):
    path: str
    body: dict


def random_text(rng, max_words):
    return "".join(rng.choices(WORDS, k=rng.randint(1, max_words)))


def request(seed):
    """The body has the fields of every dialect, so it is valid on any of the paths."""
    rng = random.Random(seed)
    system_prompt = random_text(random.Random(rng.randrange(SYSTEM_PROMPTS)), 80)
    messages = [{"role": "system", "content": system_prompt}]
    for role in ["user", "assistant"] * rng.randrange(3) + ["user"]:
        messages.append({"role": role, "content": random_text(rng, 20)})
    body = {
        "stream": rng.random() < 0.7,
        "max_tokens": rng.choice([1, 8, 30, 100]),
        "temperature": rng.choice([0, 0, 1]),
        "seed": seed,
        "reasoning_effort": rng.choice(["none", "none", "low"]),
        "stop": rng.choice([[], ["e"]]),
        "logprobs": 1,
    }
    if rng.random() < 0.2:
        tool = {"name": "tide", "parameters": SCHEMA, "input_schema": SCHEMA, "strict": True}
        body["tools"] = [tool | {"type": "function", "function": tool}]
    prompt = "".join(message["content"] for message in messages)
    body |= {"messages": messages, "input": messages, "prompt": prompt}
    return ApiRequest(rng.choice(PATHS), body)


def malformed(body, rng):
    """Returns the body as JSON that is cut short, or that has junk in one field."""
    data = json.dumps(body).encode()
    if rng.random() < 0.3:
        return data[: rng.randrange(len(data))]
    return json.dumps(body | {rng.choice(list(body)): rng.choice(JUNK)}).encode()


def fingerprint(text):
    """Hashes the part of a response that must be the same whenever its request is sent."""
    frames = (frame for frame in text.split("\n\n") if not frame.startswith(KEEP_ALIVES))
    return hash(VOLATILE.sub("", "".join(frames)))
