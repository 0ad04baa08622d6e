"""Builds a conversation's prompt: its token ids, and the state in which they leave the model."""

from array import array
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

from lucebox.chat.attachments import MARK, Attachments, expand_marks, without_marks
from lucebox.chat.cards import ModelCard
from lucebox.chat.conversation import Conversation, Message, Tool, ToolCall
from lucebox.chat.encoder import PromptEncoder
from lucebox.chat.prompt_ending import PromptEnding
from lucebox.chat.sent_replies import with_reasoning_apart
from lucebox.chat.templates.format_detection import choose_call_format
from lucebox.chat.templates.loading import load_templates
from lucebox.chat.templates.template import tool_dict
from lucebox.chat.templates.template_adapter import TemplateAdapter
from lucebox.chat.templates.thinking_variables import ThinkingVariables
from lucebox.chat.thinking import Phase, ThinkingMarkers, framing_of, markers_for
from lucebox.chat.token_history import ConversationHash, TokenHistory, TurnBoundary
from lucebox.chat.tools import call_format_named
from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.tokenizer import NO_LIMIT, take_tokens
from lucebox.console import warn
from lucebox.errors import RequestError
from lucebox.models import ChatDefaults
from lucebox.runtime.cache.disk_store import DiskStore
from lucebox.runtime.images import ImageTokens
from lucebox.settings import Effort, Settings


@dataclass(frozen=True)
class Prompt:
    tokens: "array[int]"
    history_tokens: "array[int]"  # The token history supplied this start of `tokens`, if any.
    text: str  # This escaped text gave the rest of `tokens`.
    attachments: Attachments
    conversation_hash: ConversationHash | None  # Without one, the reply is not remembered.
    phase: Phase
    follows_thinking: bool  # The prompt ends in a closed block, so newlines precede the reply.


class PromptBuilder:
    """A builder may be used by several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Settings,
        card: ModelCard,
        defaults: ChatDefaults,
        identity: str = "",
        *,
        disk_io: Executor | None = None,
        image_tokens: ImageTokens | None = None,
    ) -> None:
        """`identity` names the model on disk, where `disk_io` writes the token history."""
        plain_template, tools_template, self._chat_error = load_templates(
            tokenizer, settings.chat_template_file
        )
        self.has_template = not self._chat_error
        self.markers: ThinkingMarkers | None = markers_for(
            plain_template.source, card.thinking_marker
        )
        framing = framing_of(self.markers)
        self._thinking_variables = ThinkingVariables(plain_template)
        distinct_sources = list(dict.fromkeys([plain_template.source, tools_template.source]))

        choice = choose_call_format(
            tools_template, tokenizer.added_tokens, framing, settings.tool_format
        )
        if not choice.is_readable:
            warn(choice.warning())
        self.tool_format = choice.name
        self.tool_calls_readable = choice.is_readable
        self.call_format = call_format_named(choice.name)

        self._image_tokens = image_tokens
        image_marker = image_tokens.tower.marker if image_tokens else ""
        adapter = partial(TemplateAdapter, call_format=self.call_format, image_marker=image_marker)
        self._plain_adapter = adapter(plain_template, with_tools=False)
        self._tools_adapter = adapter(tools_template, with_tools=True)
        self.template_renders_tools = self._tools_adapter.caps.tools
        # As in "Assistant: Hello". Where the tokenizer adds that space itself, it needs no help.
        self.spaces_replies = self._plain_adapter.caps.spaced_reply and not tokenizer.prefixes_text
        self._ending = PromptEnding(self.markers, defaults, spaces_replies=self.spaces_replies)
        self._reserved_variables = {"messages", "tools", "add_generation_prompt"}
        self._reserved_variables.update(tokenizer.named_tokens)

        markup = [*distinct_sources, *self.call_format.markers, *framing.markers, image_marker]
        if self.markers:
            markup += [self.markers.opener, self.markers.closer]
        self.encoder = PromptEncoder(tokenizer, "".join(markup))

        self._turn_boundary = TurnBoundary(tokenizer, framing.message_ends)
        self.token_history: TokenHistory | None = None
        if settings.raw_frontier:
            disk = None
            if settings.kv_cache_dir:
                history_identity = repr((identity, *distinct_sources, self.tool_format))
                disk = DiskStore.for_history(
                    settings.kv_cache_dir, settings.kv_cache_budget, history_identity
                )
            self.token_history = TokenHistory(disk, disk_io)

    def build(
        self,
        conversation: Conversation,
        *,
        thinking: bool,
        effort: Effort | None = None,
        room: int = NO_LIMIT,
        limit: int = NO_LIMIT,
    ) -> Prompt:
        """Returns the conversation's prompt.

        The token history keeps old reasoning and so makes a prompt longer. It is used only if the
        prompt then has at most `room` tokens. A prompt of more than `limit` tokens may be cut.
        """
        if self._chat_error:
            raise RequestError(self._chat_error)
        messages = [with_reasoning_apart(each, self.markers) for each in conversation.messages]
        reply_start = ""
        if conversation.continues_reply:
            begun = messages.pop().content
            reply_start = self.encoder.escape_special_tokens(without_marks(begun))
            if marks := MARK.findall(begun):  # No template sees the start of a reply.
                messages.append(Message("user", "\n".join(marks)))
        variables = self._template_variables(conversation, thinking, effort)

        first_new = _index_after_last_reply(messages)
        history_tokens = None
        conversation_hash = None
        if self.token_history:
            tools = [tool_dict(tool) for tool in conversation.tools]
            image_identity = self._image_tokens.identity if self._image_tokens else ""
            start = ConversationHash.start(tools, variables, image_identity=image_identity)
            answered = start.extended(messages[:first_new])
            if first_new:
                history_tokens = self.token_history.get(answered)
            if not reply_start:
                conversation_hash = answered.extended(messages[first_new:])

        messages = [self._escape_message(message) for message in messages]
        if history_tokens:
            messages = self._turn_boundary.marked(messages, first_new)
        text = self._render(messages, conversation.tools, variables)

        def finish(known_tokens: "array[int]", text: str) -> Prompt:
            text, phase = self._ending.added_to(text, reply_start, thinking=thinking)
            attachments = conversation.attachments
            return self._prompt(known_tokens, text, attachments, conversation_hash, phase, limit)

        if history_tokens and (new_text := self._turn_boundary.text_after_reply(text)):
            prompt = finish(history_tokens, new_text)
            if len(prompt.tokens) <= min(room, limit):
                return prompt
        return finish(array("i"), self._turn_boundary.unmark(text))

    def open_thinking_block(self, prompt: Prompt, preamble: str = "") -> Prompt:
        """Returns the prompt with its thinking block open, and `preamble` at the block's start."""
        if not self.markers or prompt.follows_thinking:
            return prompt
        opening = "" if prompt.phase is Phase.THINKING else self.markers.opening
        text = prompt.text + opening + preamble
        return self._prompt(
            prompt.history_tokens,
            text,
            prompt.attachments,
            prompt.conversation_hash,
            Phase.THINKING,
        )

    def encode(self, text: str, attachments: Attachments, limit: int = NO_LIMIT) -> "array[int]":
        """Returns the tokens of escaped text, or only their start once that passes `limit`."""
        if not self._image_tokens or not attachments:
            return self.encoder.encode(text, limit)
        pieces = expand_marks(text, attachments, self._image_tokens)
        encode = partial(self.encoder.encode, limit=limit)
        return take_tokens((encode(p) if isinstance(p, str) else p for p in pieces), limit)

    def remember(self, prompt: Prompt, reply: Message, generated: Iterable[int]) -> None:
        """Adds a reply's ids to the token history. With `disk_io`, this waits for no disk."""
        if not self.token_history or not prompt.conversation_hash:
            return
        caps = self._tools_adapter.caps
        if len(reply.calls) > 1 and caps.calls and not caps.parallel_calls:
            return  # The adapter will split this reply into turns, which its ids do not match.
        if reply.calls and caps.shows_call_ids:
            return  # The results will name ids that the model did not write.
        answered = prompt.conversation_hash.extended([with_reasoning_apart(reply, self.markers)])
        self.token_history.put(answered, prompt.tokens + array("i", generated))

    def _template_variables(
        self, conversation: Conversation, thinking: bool, effort: Effort | None
    ) -> dict[str, Any]:
        variables = {
            name: value
            for name, value in conversation.template_variables.items()
            if value is not None and name not in self._reserved_variables
        }
        if not self.markers:  # Its thinking is not known, so only the client can ask for it.
            return variables | {"enable_thinking": thinking}
        return self._thinking_variables.added_to(variables, thinking, effort)

    def _render(
        self,
        escaped_messages: list[Message],
        tools: Sequence[Tool],
        variables: dict[str, Any],
    ) -> str:
        escape = self.encoder.escape_special_tokens
        escaped_variables = {name: escape(value) for name, value in variables.items()}
        if not tools:
            return self._plain_adapter.render(escaped_messages, [], escaped_variables)
        escaped_tools = escape(self._tools_adapter.fit_tools(tools))
        return self._tools_adapter.render(escaped_messages, escaped_tools, escaped_variables)

    def _prompt(
        self,
        history_tokens: "array[int]",
        text: str,
        attachments: Attachments,
        conversation_hash: ConversationHash | None,
        phase: Phase,
        limit: int = NO_LIMIT,
    ) -> Prompt:
        return Prompt(
            tokens=history_tokens + self.encode(text, attachments, limit),
            history_tokens=history_tokens,
            text=text,
            attachments=attachments,
            conversation_hash=conversation_hash,
            phase=phase,
            follows_thinking=self._ending.follows_thinking(text),
        )

    def _escape_message(self, message: Message) -> Message:
        escape = self.encoder.escape_special_tokens
        calls = tuple(
            ToolCall(escape(call.name), escape(call.arguments), escape(call.id))
            for call in message.calls
        )
        return Message(
            role=message.role,
            content=escape(message.content),
            reasoning=escape(message.reasoning),
            calls=calls,
            call_id=escape(message.call_id),
        )


def _index_after_last_reply(messages: Sequence[Message]) -> int:
    for index in reversed(range(len(messages))):
        if messages[index].role == "assistant":
            return index + 1
    return 0
