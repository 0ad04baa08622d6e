"""Reads a request to /api/generate: one turn of a chat, a bare prompt, or a middle to fill in."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated

from pydantic import Field

from lucebox.chat.attachments import Attachments
from lucebox.chat.conversation import ClientGrammar, Conversation, Decoding, Message
from lucebox.server.dialects.fields import MAX_INT32
from lucebox.server.dialects.leniency import OrBlank
from lucebox.server.dialects.ollama.context import unpack_context
from lucebox.server.dialects.ollama.fields import GeneratingFields, ImageFields

PROMPT_ALONE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")  # Editors send this template to mean raw.


class OllamaGenerateRequest(GeneratingFields, ImageFields):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    context: OrBlank[list[Annotated[int, Field(ge=0, le=MAX_INT32)]]] = []

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def is_raw(self) -> bool:
        return self.raw or PROMPT_ALONE.fullmatch(self.template) is not None

    @property
    def is_chat(self) -> bool:
        return not (self.is_raw or self.suffix)

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if self.template and not PROMPT_ALONE.fullmatch(self.template):
            yield "template is ignored: send the whole prompt with raw, or see --chat-template-file"
        if self.is_chat:
            yield from self.image_warnings()
            if self.context and self._history is None:
                yield "context is ignored, since it is not one that this server has sent"
            return
        for name in ("system", "context", "think"):
            if getattr(self, name):
                yield f"{name} is ignored with a raw prompt or a suffix"
        if self.is_raw and self.suffix:
            yield "suffix is ignored with a raw prompt"

    def conversation(self, attachments: Attachments) -> Conversation:
        messages = self._history or []
        if self.system:
            turns = [message for message in messages if message.role != "system"]
            messages = [Message("system", self.system), *turns]
        return Conversation(
            messages=(*messages, Message("user", self.after_images(self.prompt))),
            reply_schema=self.reply_schema(),
            thinking=self.requested_thinking(),
            decoding=self.decoding(),
            attachments=attachments,
        )

    def bare_decoding(self) -> Decoding:
        """Without a conversation to hold the format, it becomes a grammar."""
        schema = self.reply_schema()
        if schema is None:
            return self.decoding()
        return replace(self.decoding(), grammar=ClientGrammar("format", "json", json.dumps(schema)))

    @cached_property
    def _history(self) -> list[Message] | None:
        return unpack_context(self.context)
