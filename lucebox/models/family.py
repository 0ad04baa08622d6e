"""The record that holds all that is known of one model family."""

from dataclasses import dataclass
from typing import Any

from lucebox.models.network import Network


@dataclass(frozen=True)
class EmptyThinkingBlock:
    """A closed block that a family expects at the start of a reply when thinking is off.

    Some chat templates leave it out. The model then leaves its training distribution, and a draft
    model's tokens are all rejected.
    """

    header: str  # The block is added to a prompt that ends in this text.
    text: str
    needs_thinking_template: bool = False  # Some of the family's models never saw the block.


@dataclass(frozen=True)
class ChatDefaults:
    """How to chat with a family's models where neither a setting nor a model card says."""

    max_tokens: int | None = None
    thinks_before_tool_calls: bool = False  # Thinking is on by default for a request with tools.
    empty_thinking_block: EmptyThinkingBlock | None = None


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]  # The names are GGUF's, as in `Checkpoint.architecture`.
    network: type[Network[Any]]
    chat: ChatDefaults = ChatDefaults()
