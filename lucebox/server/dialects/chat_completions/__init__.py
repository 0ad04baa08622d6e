"""This dialect is OpenAI's /v1/chat/completions."""

from starlette.responses import Response

from lucebox.chat.engine import ChatEngine
from lucebox.server.dialects.chat_completions.request import ChatRequest
from lucebox.server.dialects.chat_completions.writer import ChatWriter
from lucebox.server.dialects.images import read_images
from lucebox.server.http.streaming import GenerationResponse

__all__ = ["ChatRequest", "respond"]


def respond(chat_engine: ChatEngine, body: ChatRequest) -> Response:
    attachments = read_images(chat_engine.model.vision, body)
    conversation = body.conversation(chat_engine.settings.stream_tool_calls, attachments)
    generation = chat_engine.prepare(conversation, body.n)
    writer = ChatWriter(chat_engine.name, generation.prompt_tokens, body)
    return GenerationResponse(generation, writer, body.stream)
