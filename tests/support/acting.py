"""A scripted model that follows a real client's lead, and a record of what the client sent."""

from lucebox.server.http import body as request_body
from support.scripted import ScriptedProgram

API_KEY = "open-sesame"
THOUGHT = "<think>Let me see.</think>"


class Actor(ScriptedProgram):
    """Chooses its lines from the prompt, as a client sends side requests when it likes."""

    def __init__(self, model, line_for):
        super().__init__(model)
        self.line_for = line_for

    def script_for(self, sequence):
        prompt = b"".join(map(self.tokenizer.token_bytes, sequence.tokens)).decode()
        thought = "" if prompt.endswith("</think>") else THOUGHT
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
        text = b"".join(map(self.tokenizer.token_bytes, request.sequence.tokens))
        return {
            "text": text.decode(errors="replace"),
            "prompt": request.sequence.prompt_length,
            "cached": request.stats.cached_tokens,
        }
