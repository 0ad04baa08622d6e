"""OpenAI's /v1/responses."""

from dataclasses import replace

from starlette.responses import Response

from lucebox.chat.conversation import Message
from lucebox.chat.engine import ChatEngine
from lucebox.errors import ContextOverflowError
from lucebox.server.dialects.responses.request import ResponsesRequest
from lucebox.server.dialects.responses.store import Store
from lucebox.server.dialects.responses.writer import ResponsesWriter
from lucebox.server.http.streaming import GenerationResponse

__all__ = ["ResponsesRequest", "Store", "respond"]


def respond(store: Store, chat_engine: ChatEngine, body: ResponsesRequest) -> Response:
    earlier = store.get(body.previous_response_id) if body.previous_response_id else ()
    history = (*earlier, *body.messages())
    # Instructions belong to one request, and are not carried over to the next.
    opening = (Message("system", body.instructions),) if body.instructions else ()
    conversation = replace(body.conversation(), messages=(*opening, *history))

    def keep(response_id: str, reply: Message) -> None:
        if body.store:
            store.put(response_id, (*history, reply))

    writer = ResponsesWriter(chat_engine, body, keep)
    try:
        generation = chat_engine.prepare(conversation)
    except ContextOverflowError as error:
        if not body.stream:
            raise
        # Codex takes a 400 for a plain bad request; only this makes it compact.
        frames = writer.encode(writer.start()) + writer.encode(writer.fail(error))
        return Response(frames, media_type="text/event-stream")
    writer.prompt_tokens = generation.prompt_tokens
    return GenerationResponse(generation, writer, body.stream)
