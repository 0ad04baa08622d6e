"""This dialect is Anthropic's /v1/messages, with its token counter."""

from starlette.responses import Response

from lucebox.chat.engine import ChatEngine
from lucebox.server.dialects.images import read_images
from lucebox.server.dialects.messages.request import MessagesRequest
from lucebox.server.dialects.messages.response import MessageTokensCount
from lucebox.server.dialects.messages.writer import MessagesWriter
from lucebox.server.http.streaming import GenerationResponse
from lucebox.server.http.writer import json_response

__all__ = ["MessagesRequest", "count_tokens", "respond"]


def respond(chat_engine: ChatEngine, body: MessagesRequest) -> Response:
    attachments = read_images(chat_engine.model.vision, body)
    conversation = body.conversation(chat_engine.settings.stream_tool_calls, attachments)
    generation = chat_engine.prepare(conversation)
    writer = MessagesWriter(chat_engine.name, generation.prompt_tokens)
    return GenerationResponse(generation, writer, body.stream)


def count_tokens(chat_engine: ChatEngine, body: MessagesRequest) -> Response:
    conversation = body.conversation(attachments=read_images(chat_engine.model.vision, body))
    count: MessageTokensCount = {"input_tokens": chat_engine.count_tokens(conversation)}
    return json_response(count)
