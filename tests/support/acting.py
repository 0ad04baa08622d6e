"""A scripted model that follows a real client's lead, and a record of what the client sent."""

from lucebox.server.http import body as request_body
from support.scripted import ScriptedProgram

API_KEY = "open-sesame"
THOUGHT = "<think>Let me see.</think>"


def spelled(tokenizer, tokens):
    """Leaves out the keys of pictures."""
    text = b"".join(tokenizer.token_bytes(token) for token in tokens if token >= 0)
    return text.decode(errors="replace")


class Actor(ScriptedProgram):
    """Chooses its lines from the prompt, as a client sends side requests when it likes."""

    def __init__(self, model, line_for, *, thinks=True):
        super().__init__(model)
        self.thinks = thinks
        self.line_for = line_for

    def script_for(self, sequence):
        prompt = spelled(self.tokenizer, sequence.tokens)
        thought = THOUGHT if self.thinks and not prompt.endswith("</think>") else ""
        return self.tokenizer.encode(thought + self.line_for(prompt))


class Recorder:
    """Keeps the bodies that arrive, and the generations that they start."""

    def __init__(self, chat_engine, tokenizer):
        self.tokenizer = tokenizer
        self.bodies = []
        self.requests = []
        engine = chat_engine.instance.engine
        parse = request_body.parse_json
        submit = engine.submit

        def parsed(data):
            self.bodies.append(parse(data))
            return self.bodies[-1]

        def submitted(requests, reservation=None):
            self.requests += requests
            submit(requests, reservation)

        request_body.parse_json = parsed
        engine.submit = submitted

    def report(self):
        return {"bodies": self.bodies, "generations": list(map(self._describe, self.requests))}

    def _describe(self, request):
        return {
            "text": spelled(self.tokenizer, request.sequence.tokens),
            "prompt": request.sequence.prompt_length,
            "cached": request.stats.cached_tokens,
        }
