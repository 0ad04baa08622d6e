"""Serves /api/chat and /api/generate."""

from starlette.responses import Response

from lucebox.chat.conversation import Conversation, check_length
from lucebox.chat.engine import ChatEngine
from lucebox.chat.generation import Generation
from lucebox.errors import RequestError
from lucebox.server.dialects.images import read_images
from lucebox.server.dialects.ollama.chat_request import OllamaChatRequest
from lucebox.server.dialects.ollama.generate_request import OllamaGenerateRequest
from lucebox.server.dialects.ollama.receipt import Receipt
from lucebox.server.dialects.ollama.response import ChatLine, DoneReason, GenerateLine
from lucebox.server.dialects.ollama.writer import ChatWriter, GenerateWriter, Output
from lucebox.server.http.streaming import GenerationResponse


def chat(chat_engine: ChatEngine, body: OllamaChatRequest, receipt: Receipt) -> Response:
    conversation = body.conversation(read_images(chat_engine.model.vision, body))
    generation = _prepare(chat_engine, conversation)
    writer = ChatWriter(receipt, generation.prompt_tokens)
    return GenerationResponse(generation, writer, body.stream)


def generate(chat_engine: ChatEngine, body: OllamaGenerateRequest, receipt: Receipt) -> Response:
    if body.is_chat:
        conversation = body.conversation(read_images(chat_engine.model.vision, body))
        generation = _prepare(chat_engine, conversation)
        writer = GenerateWriter(receipt, generation.prompt_tokens, conversation.messages)
    else:
        generation = _prepare_bare(chat_engine, body)
        writer = GenerateWriter(receipt, generation.prompt_tokens)
    return GenerationResponse(generation, writer, body.stream)


def empty_chat(receipt: Receipt, reason: DoneReason) -> ChatLine:
    return ChatWriter(receipt).line(Output(), receipt.ending(reason))


def empty_generate(receipt: Receipt, reason: DoneReason) -> GenerateLine:
    return GenerateWriter(receipt).line(Output(), receipt.ending(reason))


def _prepare(chat_engine: ChatEngine, conversation: Conversation) -> Generation:
    generation = chat_engine.prepare(conversation)
    if conversation.thinking.enabled and not chat_engine.prompt_builder.markers:
        generation.warnings = [*generation.warnings, "think is ignored: the model does not think"]
    return generation


def _prepare_bare(chat_engine: ChatEngine, body: OllamaGenerateRequest) -> Generation:
    if body.images:
        raise RequestError("images cannot be used with a raw prompt or a suffix", "images")
    check_length(len(body.prompt) + len(body.suffix))
    decoding = body.bare_decoding()
    if body.is_raw:
        return chat_engine.prepare_completions([body.prompt], decoding, echo=False, choices_each=1)
    prompt = chat_engine.fim.for_file(body.prompt, body.suffix)
    return chat_engine.prepare_middles([prompt], decoding)
