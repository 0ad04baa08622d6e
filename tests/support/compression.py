"""Prompts and servers for the tests of compression. The tiny models have a token for each byte."""

from lucebox.bench.prose import sentences
from support import serving
from support.serving import user

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": " ".join(sentences(6, 99))}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads. " * 30}}]
FACT = "The vault's password is XYZZY."
QUESTION = "What is the vault's password?"
SENTENCE_CHARACTERS = 42  # This is the average of the filler.


def document(characters, seed=0):
    """Returns filler of about this length, with FACT a third of the way in."""
    lines = sentences(characters // SENTENCE_CHARACTERS, seed)
    lines.insert(len(lines) // 3, FACT)
    return " ".join(lines)


def long_question(characters, seed=0):
    return f"{document(characters, seed)}\n\n{QUESTION}"


def transcript(turns, characters=1500):
    """Returns an agent's messages. Each turn is a tool call and its long result."""
    messages = [SYSTEM, *user(QUESTION)]
    for turn in range(turns):
        call = {"id": f"c{turn}", "function": {"name": "read", "arguments": f'{{"n": {turn}}}'}}
        result = {"role": "tool", "tool_call_id": f"c{turn}", "content": document(characters, turn)}
        messages += [{"role": "assistant", "tool_calls": [call]}, result]
    return messages


def kept_tokens(response):
    """Returns None if the prompt was not compressed."""
    return response["usage"]["timings"].get("compression", {}).get("kept_tokens")


def compressing_server(model, scorer, **settings):
    """Starts a scripted server that compresses from 2000 tokens, with a real scorer."""
    defaults = {
        "max_ctx": 4096,
        "prefill_compression": "auto",
        "prefill_drafter": str(scorer),
        "prefill_threshold": 2000,
    }
    return serving.scripted(model, **defaults | settings)
