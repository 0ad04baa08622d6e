"""From a conversation to token ids, and the state in which they leave the model."""

from array import array
from dataclasses import dataclass, replace
from typing import Any

from lucebox.chat.cards import Card
from lucebox.chat.conversation import Conversation, Message, ToolCall
from lucebox.chat.encoder import Encoder
from lucebox.chat.history import History, tool_dict
from lucebox.chat.template import Template
from lucebox.chat.thinking import Markers, Phase, Splitter, markers_for
from lucebox.chat.tools import format_of, syntax_named
from lucebox.checkpoint import Tokenizer
from lucebox.errors import LuceboxError, RequestError
from lucebox.settings import Settings


@dataclass(frozen=True)
class Prompt:
    text: str  # shielded
    tokens: "array[int]"
    phase: Phase
    follows_thinking: bool  # it ends in a closed block, so newlines come before the reply


class Prompter:
    def __init__(self, tokenizer: Tokenizer, settings: Settings, card: Card) -> None:
        plain, with_tools = _sources(tokenizer, settings)
        self.has_template = bool(plain)
        self.tool_format: str = settings.tool_format
        if self.tool_format == "auto":
            self.tool_format = format_of(with_tools)
        self.syntax = syntax_named(self.tool_format)
        self.markers: Markers | None = markers_for(plain, card.thinking_marker)

        histories = {
            source: History(Template(source, tokenizer.named_tokens), self.syntax)
            for source in (plain, with_tools)
        }
        self._plain, self._with_tools = histories[plain], histories[with_tools]
        self.knows_tools = self._with_tools.can.tools
        thinking = (self.markers.opener, self.markers.closer) if self.markers else ()
        self.encoder = Encoder(tokenizer, "".join((*histories, *self.syntax.markers, *thinking)))
        self._reserved = {"messages", "tools", "add_generation_prompt", *tokenizer.named_tokens}

    def build(self, conversation: Conversation, *, thinking: bool) -> Prompt:
        if not self.has_template:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or --chat-template-file"
            )
        messages = [self._shielded(message) for message in conversation.messages]
        start = messages.pop().content if continues_reply(conversation) else ""
        tools = self.encoder.shield([tool_dict(tool) for tool in conversation.tools])
        variables: dict[str, Any] = {
            key: self.encoder.shield(value)
            for key, value in conversation.template_variables.items()
            if value is not None and key not in self._reserved
        }
        variables["enable_thinking"] = thinking
        history = self._with_tools if tools else self._plain
        text = history.render(messages, tools, variables)

        if not self.markers:
            return self._prompt(text + start, Phase.REPLY)
        phase = self.markers.phase_after(text)
        if phase is Phase.THINKING and not thinking:  # a template that has no switch
            text, phase = f"{text}{self.markers.closer}\n\n", Phase.UNDECIDED
        return self._prompt(text + start, Phase.REPLY if start else phase)

    def inside_block(self, prompt: Prompt, preamble: str = "") -> Prompt:
        """The prompt with its thinking block open, and `preamble` at the block's start."""
        if not self.markers or prompt.follows_thinking:
            return prompt
        opening = "" if prompt.phase is Phase.THINKING else self.markers.opening
        return self._prompt(prompt.text + opening + preamble, Phase.THINKING)

    def _prompt(self, text: str, phase: Phase) -> Prompt:
        closed = bool(self.markers and text[-200:].rstrip().endswith(self.markers.closer))
        return Prompt(text, self.encoder.encode(text), phase, closed)

    def _shielded(self, message: Message) -> Message:
        shield = self.encoder.shield
        if message.role == "assistant" and self.markers:
            # Some clients send reasoning back inline, and a shielded template cannot see that.
            splitter = Splitter(self.markers, Phase.UNDECIDED)
            inline, reply = splitter.feed(message.content)
            if splitter.opened and not splitter.is_thinking:
                reasoning = message.reasoning or inline.strip("\n")
                message = replace(message, content=reply.lstrip("\n"), reasoning=reasoning)
        calls = (ToolCall(shield(c.name), shield(c.arguments), shield(c.id)) for c in message.calls)
        content, reasoning = shield(message.content), shield(message.reasoning)
        return Message(message.role, content, reasoning, tuple(calls), shield(message.call_id))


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
