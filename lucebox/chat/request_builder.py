"""Turns a conversation or a bare prompt into a request, with budgets and defaults applied."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from lucebox.chat.attachments import Attachments, blaming_field
from lucebox.chat.bans import token_bans
from lucebox.chat.conversation import Conversation, Decoding
from lucebox.chat.envelope import Envelope
from lucebox.chat.fim import branch_points
from lucebox.chat.framing import ONE_MESSAGE
from lucebox.chat.grammar.client_grammar import as_lark
from lucebox.chat.grammar.grammars import (
    callable_tools,
    conflict_warning,
    grammar_for,
    needs_grammar,
    relaxation_warnings,
)
from lucebox.chat.grammar.lark import Grammar
from lucebox.chat.grammar.matcher import GrammarCompiler, GrammarMatcher, mask_without
from lucebox.chat.output_form import OutputForm
from lucebox.chat.prompt import PromptBuilder
from lucebox.chat.prompt_budget import PromptBudgeter
from lucebox.chat.request import GenerationRequest
from lucebox.chat.thinking import Phase, framing_of
from lucebox.chat.thinking_policy import ThinkingPolicy
from lucebox.checkpoint.tokenizer import take_tokens
from lucebox.engine import Sampling
from lucebox.errors import RequestError
from lucebox.loader.model import Model
from lucebox.models import family_of
from lucebox.runtime.images import PromptImage
from lucebox.settings import Settings
from lucebox.timeshare import cooperate

SEED_BITS = 63  # so that adding a choice's number cannot overflow


class RequestBuilder:
    """Several threads may call it at once."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        prompt_builder: PromptBuilder,
        envelope: Envelope,
        default_sampling: Sampling,
    ) -> None:
        tokenizer = model.tokenizer
        markers = prompt_builder.markers
        call_format = prompt_builder.call_format
        self._tokenizer = tokenizer
        self._context = model.context
        self._vision = model.vision
        self._vocab_size = model.config.vocab_size
        self._settings = settings
        self._prompt_builder = prompt_builder
        self._envelope = envelope
        self._default_sampling = default_sampling
        self._thinking = ThinkingPolicy(
            markers, tokenizer, envelope, family_of(model.checkpoint).chat, settings
        )
        self.prompts = PromptBudgeter(
            tokenizer, model.context, prompt_builder, envelope, self._thinking
        )

        self._hidden_tokens = tokenizer.special_tokens | tokenizer.stop_tokens
        self._framing = framing = framing_of(markers)
        empty_block = markers.opener + markers.closer if markers else ""
        block_tokens = tokenizer.special_tokens.intersection(tokenizer.encode(empty_block))
        self._thinking_tokens = block_tokens | self._ids(*framing.markers)
        self._call_tokens = self._ids(*call_format.markers, *framing.markers)
        self._turn_tokens = tokenizer.special_tokens - block_tokens
        self._bans_on_calls = token_bans(framing.bans_on_calls, tokenizer, self._vocab_size)
        self._bans_on_thinking = token_bans(framing.bans_on_thinking, tokenizer, self._vocab_size)
        self._no_stop_mask = mask_without(tokenizer.stop_tokens, self._vocab_size)
        self._no_call_mask = mask_without(self._ids(call_format.opener), self._vocab_size)
        self._grammars = GrammarCompiler(
            tokenizer, self._vocab_size, self._hidden_tokens - self._call_tokens
        )

    def for_chat(self, conversation: Conversation) -> GenerationRequest:
        conflict = conflict_warning(
            conversation.decoding.grammar,
            conversation.reply_schema,
            requires_call=conversation.tool_choice.mode == "required",
        )
        if conflict:
            decoding = replace(conversation.decoding, grammar=None)
            request = self.for_chat(replace(conversation, decoding=decoding))
            return replace(request, warnings=(conflict, *request.warnings))

        call_format = self._prompt_builder.call_format
        tools = callable_tools(conversation)
        has_grammar = needs_grammar(conversation, tools)
        prompt, budget, is_thinking_on = self.prompts.for_request(conversation, has_grammar)
        decoding = conversation.decoding
        max_tokens = 0 if decoding.max_tokens == 0 else budget.total
        request = self._request(
            prompt.tokens, decoding, max_tokens, has_keys=bool(prompt.attachments)
        )
        # A reply that the client has begun has its header already.
        framing = ONE_MESSAGE if prompt.phase is Phase.REPLY else self._framing
        grammar = grammar_for(conversation, tools, call_format, framing) if has_grammar else None

        # A grammar applies from the first token unless a thinking block is known to be open.
        phase = Phase.REPLY if grammar and prompt.phase is Phase.UNDECIDED else prompt.phase
        starts_text = not conversation.continues_reply and not prompt.text[-1:].isspace()
        writes_space = self._tokenizer.prefixes_text or self._prompt_builder.spaces_replies
        form = OutputForm(
            stop=conversation.decoding.stop,
            markers=self._prompt_builder.markers,
            phase=phase,
            # Newlines that a client's grammar asks for are part of the reply.
            follows_thinking=prompt.follows_thinking and not conversation.decoding.grammar,
            call_format=call_format if tools else None,
            tools={tool.name: tool for tool in tools},
            constrained=has_grammar,
            strips_space=writes_space and starts_text,
        )
        parsed_tokens = self._thinking_tokens
        if tools or grammar:
            parsed_tokens |= self._call_tokens
        forbids_calls = bool(conversation.tools) and not tools and not grammar
        may_think = is_thinking_on or conversation.thinking.enabled is None
        return replace(
            request,
            images=self._checked_images(prompt.tokens, prompt.attachments),
            form=form,
            hidden_tokens=self._hidden_tokens - parsed_tokens,
            mask=self._no_call_mask if forbids_calls else None,
            bans=() if tools or grammar else self._bans_on_calls,
            reply_bans=() if grammar else self._bans_on_thinking,
            grammar=self._compile(grammar, decoding) if grammar else None,
            thinking=is_thinking_on,
            close_plan=self._thinking.close_plan(budget, may_think) if max_tokens else None,
            single_call=not conversation.tool_choice.parallel,
            collapse_bursts=self._settings.collapse_tool_bursts,
            remember=partial(self._prompt_builder.remember, prompt),
            warnings=(*request.warnings, *relaxation_warnings(grammar)),
        )

    def for_completion(
        self, prompt: str | Sequence[int], decoding: Decoding, echo: bool
    ) -> GenerationRequest:
        tokens: Sequence[int]
        if isinstance(prompt, str):
            pieces = self._tokenizer.encode_lazily(prompt, add_bos=True)
            tokens = take_tokens(pieces, self.prompts.most_counted)
        else:
            tokens = prompt
        max_tokens = self._envelope.total(decoding.max_tokens, self._context - len(tokens))
        request = self._request(tokens, decoding, max_tokens)
        points = branch_points(tokens, self._tokenizer.fim_markers)
        request = replace(request, echo=echo, branch_points=points)
        if not decoding.grammar:
            return request
        grammar = as_lark(decoding.grammar)
        return replace(
            request,
            form=replace(request.form, constrained=True),
            hidden_tokens=self._hidden_tokens - self._call_tokens,  # a grammar takes them for text
            grammar=self._compile(grammar, decoding),
            warnings=(*request.warnings, *relaxation_warnings(grammar)),
        )

    def _checked_images(self, tokens: Sequence[int], attachments: Attachments) -> list[PromptImage]:
        """Only a prompt that fits has its pictures decoded, and only those that it has kept."""
        if not self._vision or not attachments:
            return []
        fields = {attachment.picture: attachment.field for attachment in attachments.values()}
        images = self._vision.tokens.locate(tokens, fields)
        for image in images:
            cooperate()
            with blaming_field(fields[image.picture]):
                image.picture.check()
        return images

    def _compile(self, grammar: Grammar, decoding: Decoding) -> GrammarMatcher:
        field = decoding.grammar.field if decoding.grammar else None
        return self._grammars.compile(grammar.text, field)

    def _request(
        self, prompt: Sequence[int], decoding: Decoding, max_tokens: int, *, has_keys: bool = False
    ) -> GenerationRequest:
        if not prompt:
            raise RequestError("the prompt is empty", "prompt")
        if len(prompt) >= self._context:
            raise self.prompts.overflow_error(prompt)
        overrides = {"seed": secrets.randbits(SEED_BITS), **decoding.sampling}
        sampling = replace(self._default_sampling, **overrides)
        token_ids: dict[str, Collection[int]] = {
            "prompt": [max(prompt)] if has_keys else prompt,  # A picture's keys are negative.
            "logit_bias": sampling.logit_bias,
        }
        for name, tokens in token_ids.items():
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
                raise RequestError(f"{name}: token ids must be 0 to {self._vocab_size - 1}", name)

        warnings = []
        if any(not 0 <= token < self._vocab_size for token in decoding.stop_token_ids):
            warnings.append("stop_token_ids has ids that this model lacks, which are ignored")

        reaches_context = len(prompt) + max_tokens >= self._context
        end_tokens = frozenset() if decoding.ignore_eos else self._tokenizer.stop_tokens
        return GenerationRequest(
            prompt=prompt,
            sampling=sampling,
            max_tokens=max_tokens,
            fills_context=reaches_context and max_tokens != decoding.max_tokens,
            form=OutputForm(stop=decoding.stop),
            stop_tokens=end_tokens | decoding.stop_token_ids,
            client_stop_tokens=decoding.stop_token_ids,
            hidden_tokens=self._hidden_tokens,
            turn_tokens=self._turn_tokens,
            no_stop_mask=self._no_stop_mask,
            warnings=tuple(warnings),
        )

    def _ids(self, *markers: str) -> frozenset[int]:
        """Returns the ids of those markers that are tokens of their own."""
        added = self._tokenizer.added_tokens
        return frozenset(added[marker] for marker in markers if marker in added)
