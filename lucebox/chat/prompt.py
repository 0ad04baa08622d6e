"""From a conversation to token ids, and the state in which they leave the model."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from lucebox.chat.cards import ModelCard
from lucebox.chat.conversation import Conversation, Message, ToolCall
from lucebox.chat.encoder import Encoder
from lucebox.chat.template import Template
from lucebox.chat.template_adapter import TemplateAdapter, tool_dict
from lucebox.chat.thinking import Phase, ReasoningParser, ThinkingMarkers, markers_for
from lucebox.chat.token_history import MAX_BYTES, ConversationHash, TokenHistory, TurnBoundary
from lucebox.chat.tools import call_format_named, format_of
from lucebox.checkpoint import Tokenizer
from lucebox.errors import LuceboxError, RequestError
from lucebox.runtime.cache.disk_store import DiskStore
from lucebox.settings import Settings

QWEN_HEADER, QWEN_NO_THOUGHT = "<|im_start|>assistant", "\n<think>\n\n</think>\n\n"


@dataclass(frozen=True)
class Prompt:
    raw: "array[int]"  # from the frontier, if it knew the history
    text: str  # shielded; what follows those
    trail: ConversationHash | None  # to remember its reply by
    tokens: "array[int]"
    phase: Phase
    follows_thinking: bool  # it ends in a closed block, so newlines come before the reply


class PromptBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Settings,
        card: ModelCard,
        architecture: str = "",
        identity: str = "",
    ) -> None:
        plain, with_tools = _sources(tokenizer, settings)
        self.has_template = bool(plain)
        self.tool_format: str = settings.tool_format
        if self.tool_format == "auto":
            self.tool_format = format_of(with_tools)
        self.call_format = call_format_named(self.tool_format)
        self.markers: ThinkingMarkers | None = markers_for(plain, card.thinking_marker)

        histories = {
            source: TemplateAdapter(Template(source, tokenizer.named_tokens), self.call_format)
            for source in (plain, with_tools)
        }
        self._plain, self._with_tools = histories[plain], histories[with_tools]
        self.knows_tools = self._with_tools.can.tools
        thinking = (self.markers.opener, self.markers.closer) if self.markers else ()
        self.encoder = Encoder(
            tokenizer, "".join((*histories, *self.call_format.markers, *thinking))
        )
        self._reserved = {"messages", "tools", "add_generation_prompt", *tokenizer.named_tokens}
        # Qwen3's plain instruct and coder models were never trained with the block.
        self._needs_block = architecture.startswith("qwen3" if self.markers else "qwen35")
        self.token_history: TokenHistory | None = None
        if settings.raw_frontier:
            folder, key = settings.kv_cache_dir, repr((identity, *histories, self.tool_format))
            self.token_history = TokenHistory(
                DiskStore(folder / "frontier", MAX_BYTES, key) if folder else None
            )
        self._seam = TurnBoundary(tokenizer)

    def build(self, conversation: Conversation, *, thinking: bool, room: int = 1 << 30) -> Prompt:
        """Raw ids, which keep old reasoning, are used only for a prompt of up to `room` tokens."""
        if not self.has_template:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or --chat-template-file"
            )
        given = list(map(self._separated, conversation.messages))
        start = (
            self.encoder.escape_special_tokens(given.pop().content)
            if continues_reply(conversation)
            else ""
        )
        tools = [tool_dict(tool) for tool in conversation.tools]
        variables: dict[str, Any] = {
            key: value
            for key, value in conversation.template_variables.items()
            if value is not None and key not in self._reserved
        }
        variables["enable_thinking"] = thinking
        after = max((i + 1 for i, m in enumerate(given) if m.role == "assistant"), default=0)
        raw, trail = None, None
        if self.token_history:
            answered = reduce(
                ConversationHash.then, given[:after], ConversationHash.opened_by(tools, variables)
            )
            raw = self.token_history.get(answered) if after else None
            trail = None if start else reduce(ConversationHash.then, given[after:], answered)

        messages, tools = (
            list(map(self._shielded, given)),
            self.encoder.escape_special_tokens(tools),
        )
        variables = {
            key: self.encoder.escape_special_tokens(value) for key, value in variables.items()
        }
        history = self._with_tools if tools else self._plain
        if raw:
            messages[after:] = map(self._seam.flagged, messages[after:])
        text = history.render(messages, tools, variables)

        if raw and (rest := self._seam.from_end_of_turn(text)):
            prompt = self._ended(raw, rest, trail, start, thinking)
            if len(prompt.tokens) <= room:
                return prompt
        return self._ended(array("i"), self._seam.unflagged(text), trail, start, thinking)

    def inside_block(self, prompt: Prompt, preamble: str = "") -> Prompt:
        """The prompt with its thinking block open, and `preamble` at the block's start."""
        if not self.markers or prompt.follows_thinking:
            return prompt
        opening = "" if prompt.phase is Phase.THINKING else self.markers.opening
        return self._prompt(
            prompt.raw, prompt.text + opening + preamble, prompt.trail, Phase.THINKING
        )

    def remember(self, prompt: Prompt, reply: Message, generated: Iterable[int]) -> None:
        can = self._with_tools.can
        is_split = len(reply.calls) > 1 and can.calls and not can.parallel_calls
        if self.token_history and prompt.trail and not is_split:
            self.token_history.put(
                prompt.trail.then(self._separated(reply)), prompt.tokens + array("i", generated)
            )

    def _ended(
        self,
        raw: "array[int]",
        text: str,
        trail: ConversationHash | None,
        start: str,
        thinking: bool,
    ) -> Prompt:
        if self._needs_block and not thinking and text[-200:].rstrip().endswith(QWEN_HEADER):
            text = text.rstrip() + QWEN_NO_THOUGHT  # or a drafter's guesses all fail
        if not self.markers:
            return self._prompt(raw, text + start, trail, Phase.REPLY)
        phase = self.markers.phase_after(text)
        if phase is Phase.THINKING and not thinking:  # a template that has no switch
            text, phase = f"{text}{self.markers.closer}\n\n", Phase.UNDECIDED
        return self._prompt(raw, text + start, trail, Phase.REPLY if start else phase)

    def _prompt(
        self, raw: "array[int]", text: str, trail: ConversationHash | None, phase: Phase
    ) -> Prompt:
        closed = bool(self.markers and text[-200:].rstrip().endswith(self.markers.closer))
        return Prompt(raw, text, trail, raw + self.encoder.encode(text), phase, closed)

    def _separated(self, message: Message) -> Message:
        """Some clients send reasoning back inline, and a shielded template cannot see that."""
        if message.role == "assistant" and self.markers:
            reasoning_parser = ReasoningParser(self.markers, Phase.UNDECIDED)
            inline, reply = reasoning_parser.feed(message.content)
            if reasoning_parser.opened and not reasoning_parser.is_thinking:
                reasoning = message.reasoning or inline.strip("\n")
                return replace(message, content=reply.lstrip("\n"), reasoning=reasoning)
        return message

    def _shielded(self, message: Message) -> Message:
        escape_special_tokens = self.encoder.escape_special_tokens
        calls = (
            ToolCall(
                escape_special_tokens(c.name),
                escape_special_tokens(c.arguments),
                escape_special_tokens(c.id),
            )
            for c in message.calls
        )
        content, reasoning = (
            escape_special_tokens(message.content),
            escape_special_tokens(message.reasoning),
        )
        return Message(
            message.role, content, reasoning, tuple(calls), escape_special_tokens(message.call_id)
        )


def continues_reply(conversation: Conversation) -> bool:
    *earlier, last = conversation.messages
    return conversation.continues and bool(earlier) and last.role == "assistant" and not last.calls


def _sources(tokenizer: Tokenizer, settings: Settings) -> tuple[str, str]:
    """The templates for conversations without tools and with them."""
    if path := settings.chat_template_file:
        try:
            source = path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise LuceboxError(f"cannot read the chat template: {error}") from None
        if not source.strip():
            raise LuceboxError(f"the chat template {path} is empty")
        return source, source
    plain = tokenizer.templates.get("default", "")
    return plain, tokenizer.templates.get("tool_use", plain)
