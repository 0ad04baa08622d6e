"""A conversation with one of a server's models, and the answer to a single question."""

import json
import sys
from dataclasses import dataclass, field

from lucebox.bench.connection import Json, ServerApi
from lucebox.clients.loading import load
from lucebox.clients.reply import Reply
from lucebox.clients.served_models import ListedModel, require_chat, require_model
from lucebox.errors import LuceboxError


@dataclass
class Chat:
    server: ServerApi
    model: ListedModel
    effort: str | None
    messages: list[Json] = field(default_factory=list)

    def switch_to(self, name: str) -> None:
        """The model stays as it was unless the new one loads."""
        model = require_model(self.server, name)
        require_chat(self.server, model)
        load(self.server, model)
        self.model = model

    def ask(self, text: str) -> None:
        """Prints the reply. A turn that fails is left out, and one that the user stops is kept."""
        messages = [*self.messages, {"role": "user", "content": _encodable(text)}]
        body: Json = {"model": self.model.id, "messages": messages}
        if self.effort:
            body["reasoning_effort"] = "none" if self.effort == "off" else self.effort
        reply = Reply()
        try:
            reply.print_from(self.server, body)
        except KeyboardInterrupt:
            if reply.text:
                self.messages = [*messages, {"role": "assistant", "content": reply.text}]
            raise
        self.messages = [*messages, {"role": "assistant", "content": reply.text}]


def read_question(words: list[str] | None) -> str | None:
    """Returns the words with any piped input, or None if the user is there to type."""
    text = " ".join(words or ())
    piped = ""
    if sys.stdin and not sys.stdin.isatty():
        piped = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace").strip()
    if question := "\n\n".join(part for part in (text, piped) if part):
        return question
    if sys.stdin and sys.stdin.isatty():
        return None
    raise LuceboxError("there is nothing to ask: give a question, or use a terminal")


def print_embedding(server: ServerApi, model: ListedModel, text: str | None) -> None:
    """Prints the vector as a JSON array."""
    if text is None:
        raise LuceboxError(
            f"{model.name} is an embedding model, which does not chat: give it a text, "
            "and it prints the vector"
        )
    load(server, model)
    with server.translate_errors():
        reply = server.post("/v1/embeddings", {"model": model.id, "input": _encodable(text)})
        print(json.dumps(reply["data"][0]["embedding"]))


def _encodable(text: str) -> str:
    """Undecodable input arrives as lone surrogates, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
