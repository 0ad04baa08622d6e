"""These input items carry text: messages, reasoning and summaries."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from lucebox.chat.conversation import Message
from lucebox.errors import RequestError
from lucebox.server.dialects.content import OpenAIPart, content_warnings, join_lines, text_of
from lucebox.server.dialects.fields import OpenRequestModel
from lucebox.server.dialects.leniency import OrForeign

CIPHERTEXT_PREFIX = "gAAAA"  # OpenAI encrypts with Fernet, whose tokens all start so.
SUMMARY_PREFIX = "lucebox-summary:"  # This marks our own compaction items, which are plain text.
ENCRYPTED_PLACEHOLDER = "[content omitted: another server encrypted it]"


class Part(OpenAIPart):
    """The excluded fields are large and never reach the model, so they are not stored."""

    model_config = ConfigDict(extra="allow")

    encrypted_content: str = ""
    audio_url: Any = Field(None, exclude=True)
    input_audio: Any = Field(None, exclude=True)
    file_data: Any = Field(None, exclude=True)
    logprobs: Any = Field(None, exclude=True)

    def as_text(self) -> str:
        if self.type != "encrypted_content":
            return super().as_text()
        # Codex puts a model's task for a sub-agent here, and only OpenAI's models encrypt it.
        return ENCRYPTED_PLACEHOLDER if self._is_ciphertext else self.encrypted_content

    def warnings(self) -> Iterator[str]:
        if self.type != "encrypted_content":
            yield from super().warnings()
        elif self._is_ciphertext:
            yield "content that another server encrypted is replaced by a placeholder"

    @property
    def _is_ciphertext(self) -> bool:
        return self.encrypted_content.startswith(CIPHERTEXT_PREFIX)


Content = str | list[Part]


class Item(OpenRequestModel):
    """Each kind of input item has a subclass. Its undeclared fields are kept, to be listed."""

    type: str = "message"
    id: OrForeign[str] = ""
    status: OrForeign[str] = "completed"

    def messages(self) -> list[Message]:
        return []

    def warnings(self) -> Iterator[str]:
        yield from ()

    def as_json(self) -> dict[str, Any]:
        """Returns the item as it is stored and listed."""
        return {"type": self.type, "status": self.status, **self.model_dump(exclude_unset=True)}


class UnknownItem(Item):
    def warnings(self) -> Iterator[str]:
        yield f"input items of the type {self.type} are left out"


class ItemReference(Item):
    """The store replaces a reference by the item that has its id."""


class MessageItem(Item):
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""

    def messages(self) -> list[Message]:
        if not self.role:
            raise RequestError("a message needs a role", "input")
        if self.role == "developer":
            return [Message("system", text_of(self.content))]
        return [Message(self.role, text_of(self.content))]

    def warnings(self) -> Iterator[str]:
        return content_warnings(self.content)

    def as_json(self) -> dict[str, Any]:
        if not isinstance(self.content, str):
            return super().as_json()
        part: dict[str, Any] = {"type": "input_text", "text": self.content}
        if self.role == "assistant":
            part |= {"type": "output_text", "annotations": []}
        return super().as_json() | {"content": [part]}


class AgentMessage(Item):
    """Codex's agents send each other tasks and results in these."""

    author: OrForeign[str] = "another agent"
    recipient: OrForeign[str] = "you"
    content: Content = ""

    def messages(self) -> list[Message]:
        heading = f"Message from {self.author} to {self.recipient}:"
        return [Message("user", join_lines([heading, text_of(self.content)]))]

    def warnings(self) -> Iterator[str]:
        return content_warnings(self.content)


class TimeReminder(Item):
    current_time: str = ""

    def messages(self) -> list[Message]:
        return [Message("system", f"The time is now {self.current_time}.")]


class ReasoningItem(Item):
    content: Content = ""
    summary: list[Part] = []
    encrypted_content: OrForeign[str] = Field("", exclude=True)

    def messages(self) -> list[Message]:
        return [Message("assistant", reasoning=self._text)]

    def warnings(self) -> Iterator[str]:
        if self.encrypted_content and not self._text:
            yield "reasoning that another server encrypted is left out"

    @property
    def _text(self) -> str:
        return text_of(self.content) or text_of(self.summary)


class CompactionItem(Item):
    encrypted_content: str = ""

    def messages(self) -> list[Message]:
        if not self.encrypted_content:
            return []  # Codex also uses an empty item, to mark where it compacted by itself.
        summary = ENCRYPTED_PLACEHOLDER
        if self.encrypted_content.startswith(SUMMARY_PREFIX):
            summary = self.encrypted_content.removeprefix(SUMMARY_PREFIX)
        return [Message("user", f"This is a summary of the conversation so far:\n{summary}")]

    def warnings(self) -> Iterator[str]:
        if self.encrypted_content and not self.encrypted_content.startswith(SUMMARY_PREFIX):
            yield "a compaction item that another server encrypted is replaced by a placeholder"
