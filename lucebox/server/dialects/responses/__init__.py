"""This dialect is OpenAI's /v1/responses."""

from starlette.responses import Response

from lucebox.chat.conversation import Message
from lucebox.chat.engine import ChatEngine
from lucebox.errors import ContextOverflowError
from lucebox.server.dialects.responses.request import InputItem, ResponsesRequest
from lucebox.server.dialects.responses.store import ResponseStore
from lucebox.server.dialects.responses.writer import ResponsesWriter
from lucebox.server.http.streaming import GenerationResponse

__all__ = ["ResponseStore", "ResponsesRequest", "respond"]


def respond(store: ResponseStore, chat_engine: ChatEngine, body: ResponsesRequest) -> Response:
    previous = store.get(body.previous_response_id) if body.previous_response_id else ()
    history = (*previous, *body.messages(store.item))
    conversation = body.conversation(history)

    def store_reply(response_id: str, reply: Message) -> None:
        # Instructions belong to one request, so they are not stored for the next.
        if body.store:
            store.put(response_id, (*history, reply))
            inputs = [] if isinstance(body.input, str) else body.input
            outputs = map(InputItem.model_validate, writer.final_response()["output"])
            for item in (*inputs, *outputs):
                if item.id and not item.is_reference and (message := item.as_message()):
                    store.put_item(item.id, message)

    writer = ResponsesWriter(chat_engine.name, chat_engine.default_sampling, body, store_reply)
    try:
        generation = chat_engine.prepare(conversation)
    except ContextOverflowError as error:
        if not body.stream:
            raise
        # Codex takes a 400 for a plain bad request. Only a failed stream makes it compact.
        frames = writer.encode(writer.start()) + writer.encode(writer.fail(error))
        return Response(frames, media_type="text/event-stream")
    writer.prompt_tokens = generation.prompt_tokens
    return GenerationResponse(generation, writer, body.stream)
