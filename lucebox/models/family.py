"""The record that holds all that is known of one model family."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lucebox.checkpoint import Layout
from lucebox.models.drafters import DraftModel
from lucebox.models.network import Network
from lucebox.settings import Effort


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
    default_effort: Effort | None = None  # With one, thinking is on by default.
    thinks_before_tool_calls: bool = False  # Thinking is on by default for a request with tools.
    empty_thinking_block: EmptyThinkingBlock | None = None


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]  # These are values of `Checkpoint.architecture`.
    network: type[Network[Any]]
    layout: Layout = field(default_factory=Layout)
    chat: ChatDefaults = ChatDefaults()
    # This takes the family's network, and returns its multi-token prediction head if the
    # checkpoint has one.
    mtp_head: Callable[[Any], DraftModel | None] | None = None
    # A KV cache of 16 bits moves its log-probabilities by over 0.01, so `--quant none` avoids one.
    prefers_f32_cache: bool = False
