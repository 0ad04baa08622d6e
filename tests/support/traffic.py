"""Mixed traffic from a number: the same number is always the same request."""

import json
import random
import re

WORDS = ["tide ", "port ", "é🌊 ", "<|im_end|>", "def f():\n", "0.25, ", "\n\n"]
SCHEMA = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}}
PATHS = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions")
JUNK = (None, -1, 1e308, "", "\0", [], [[]], {}, {"type": 7}, 2**70)
# What may differ between two servings: ids, clocks, and how the work was done.
VOLATILE = re.compile(
    r'"(id|item_id|call_id)":"\w[\w-]+"|"(created(_at)?|sequence_number|\w*input_tokens)":\d+'
    r'|"cached_tokens":\d+|"timings":\{[^}]*\}'
)
KEEP_ALIVES = (": keep-alive", "event: ping", "event: response.in_progress")


def request(number):
    dice = random.Random(number)

    def text(dice, most):
        return "".join(dice.choices(WORDS, k=dice.randint(1, most)))

    # A few system prompts are shared by many, so that the prefix cache is both hit and evicted.
    system = text(random.Random(dice.randrange(8)), 80)
    turns = ["system", *["user", "assistant"] * dice.randrange(3), "user"]
    messages = [{"role": r, "content": system if r == "system" else text(dice, 20)} for r in turns]
    body = {
        "stream": dice.random() < 0.7,
        "max_tokens": dice.choice([1, 8, 30, 100]),
        "temperature": dice.choice([0, 0, 1]),
        "seed": number,
        "reasoning_effort": dice.choice(["none", "none", "low"]),
        "stop": dice.choice([[], ["e"]]),
        "logprobs": 1,
    }
    if dice.random() < 0.2:
        tool = {"name": "tide", "parameters": SCHEMA, "input_schema": SCHEMA, "strict": True}
        body["tools"] = [tool | {"type": "function", "function": tool}]
    prompt = "".join(message["content"] for message in messages)
    return dice.choice(PATHS), body | {"messages": messages, "input": messages, "prompt": prompt}


def malformed(body, dice):
    data = json.dumps(body).encode()
    if dice.random() < 0.3:
        return data[: dice.randrange(len(data))]
    return json.dumps(body | {dice.choice(list(body)): dice.choice(JUNK)}).encode()


def essence(text):
    frames = (frame for frame in text.split("\n\n") if not frame.startswith(KEEP_ALIVES))
    return hash(VOLATILE.sub("", "".join(frames)))
