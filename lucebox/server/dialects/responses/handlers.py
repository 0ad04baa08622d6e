"""Serves the routes that take a Responses request."""

from typing import NamedTuple

from starlette.responses import Response

from lucebox.chat.attachments import Attachments
from lucebox.chat.conversation import Conversation
from lucebox.chat.engine import ChatEngine
from lucebox.errors import ContextOverflowError, RequestError
from lucebox.server.dialects.content import placeholder_warning
from lucebox.server.dialects.images import ImageReader
from lucebox.server.dialects.responses import response as api
from lucebox.server.dialects.responses.compaction import (
    CompactionWriter,
    CompactRouteWriter,
    retained_items,
    summary_conversation,
)
from lucebox.server.dialects.responses.history import read_item, without_images
from lucebox.server.dialects.responses.items import Item
from lucebox.server.dialects.responses.request import ResponsesRequest
from lucebox.server.dialects.responses.store import (
    ResponseStore,
    StoredResponse,
    stored_items,
    stored_json,
)
from lucebox.server.dialects.responses.truncation import truncate
from lucebox.server.dialects.responses.writer import OnFinish, ResponsesWriter, new_response
from lucebox.server.http.streaming import GenerationResponse
from lucebox.server.http.writer import json_response

# A router learns from this which replica has stored the response, without reading the body.
RESPONSE_ID_HEADER = "lucebox-response-id"


class _Input(NamedTuple):
    history: list[Item]  # These are the stored items, and then the request's own.
    attachments: Attachments
    has_vision: bool

    @property
    def hides_images(self) -> bool:
        """Another model has stored them. They are stored again, for one that can see them."""
        return bool(self.attachments) and not self.has_vision

    def conversation(self, body: ResponsesRequest, streams_calls: bool = False) -> Conversation:
        if self.hides_images:
            return body.conversation([without_images(each) for each in self.history], streams_calls)
        return body.conversation(self.history, streams_calls, self.attachments)


def respond(store: ResponseStore, chat_engine: ChatEngine, body: ResponsesRequest) -> Response:
    given = _read_input(store, chat_engine, body)
    streams_calls = body.stream and chat_engine.settings.stream_tool_calls
    conversation = given.conversation(body, streams_calls)
    response = new_response(chat_engine.name, chat_engine.default_sampling, body)
    writer: ResponsesWriter
    if body.triggers_compaction:
        conversation = summary_conversation(conversation)
        saver = _saver(store, body, given, retained_items(given.history))
        writer = CompactionWriter(response, saver)
    else:
        tools = body.client_tools(given.history)
        writer = ResponsesWriter(response, _saver(store, body, given), tools, body.shows_reasoning)
    return _generate(chat_engine, body, given, conversation, writer, response["id"])


def compact(store: ResponseStore, chat_engine: ChatEngine, body: ResponsesRequest) -> Response:
    if body.stream:
        message = "this route cannot stream: end the input of /v1/responses with compaction_trigger"
        raise RequestError(message, "stream")
    given = _read_input(store, chat_engine, body)
    conversation = summary_conversation(given.conversation(body))
    retained = retained_items(given.history)
    response = new_response(chat_engine.name, chat_engine.default_sampling, body)
    saver = _saver(store, body, given, retained)
    writer = CompactRouteWriter(response, saver, stored_items(retained, given.attachments))
    return _generate(chat_engine, body, given, conversation, writer, response["id"])


def count_tokens(store: ResponseStore, chat_engine: ChatEngine, body: ResponsesRequest) -> Response:
    conversation = _read_input(store, chat_engine, body).conversation(body)
    if body.truncation == "auto":
        conversation = truncate(chat_engine, conversation)
    count = chat_engine.count_tokens(conversation)
    return json_response(api.InputTokenCount(object="response.input_tokens", input_tokens=count))


def _read_input(store: ResponseStore, chat_engine: ChatEngine, body: ResponsesRequest) -> _Input:
    images = ImageReader(chat_engine.model.vision)
    images.read(body)
    history = store.history(body.previous_response_id, body.input_items(), images)
    return _Input(history, images.attachments, has_vision=chat_engine.model.vision is not None)


def _generate(
    chat_engine: ChatEngine,
    body: ResponsesRequest,
    given: _Input,
    conversation: Conversation,
    writer: ResponsesWriter,
    response_id: str,
) -> Response:
    if body.truncation == "auto":
        conversation = truncate(chat_engine, conversation)
    try:
        generation = chat_engine.prepare(conversation)
    except ContextOverflowError as error:
        if not body.stream:
            raise
        # Codex takes a 400 for a plain bad request. Only a failed stream makes it compact.
        frames = writer.encode(writer.start()) + writer.encode(writer.fail(error))
        return Response(frames, media_type="text/event-stream")
    if given.hides_images:
        warning = placeholder_warning("image content", has_vision=False)
        generation.warnings = [*generation.warnings, warning]
    writer.prompt_tokens = generation.prompt_tokens
    response = GenerationResponse(generation, writer, body.stream)
    if body.store:
        response.headers[RESPONSE_ID_HEADER] = response_id
    return response


def _saver(
    store: ResponseStore,
    body: ResponsesRequest,
    given: _Input,
    retained: list[Item] | None = None,
) -> OnFinish | None:
    """After a compaction, only `retained` and the reply go on to the next response.

    The input is encoded now, since the event loop calls the result. Instructions belong to one
    request, so they are not stored for the next.
    """
    if not body.store:
        return None
    attachments = given.attachments
    input_items = stored_items(given.history, attachments)
    carried_over = input_items if retained is None else stored_items(retained, attachments)
    pictures = frozenset(attachment.picture for attachment in attachments.values())

    def save(response: api.ResponseObject, reply: list[api.OutputItem]) -> None:
        next_history = carried_over + stored_items(map(read_item, reply))
        stored = StoredResponse(stored_json(response), input_items, next_history, pictures)
        for picture in pictures:
            picture.drop_pixels()
        store.put(response["id"], stored)

    return save
