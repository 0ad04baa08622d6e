"""What must be decided between two tokens: the next one's constraint, and whether to go on.

The device waits for this, so it only searches the text for the markers that bear on the next
token. Parsing is left to output.py, which runs while the device works.
"""

from functools import reduce

from lucebox.chat.bans import BanWatch
from lucebox.chat.events import CloseKind, FinishReason
from lucebox.chat.grammar.matcher import intersect_masks
from lucebox.chat.loops import ends_in_loop
from lucebox.chat.output_form import OutputForm
from lucebox.chat.request import GenerationRequest
from lucebox.chat.thinking import THINK_TAGS, Phase, ReasoningParser
from lucebox.chat.thinking_closer import ThinkingCloser
from lucebox.chat.thought import Thought, read_thought
from lucebox.checkpoint import Tokenizer
from lucebox.engine import SampledToken
from lucebox.runtime.request import TokenConstraint, TokenController

BLANK_REPLY_GRACE = 16  # tokens after thinking in which the model may not stop with nothing said


class _ThinkingWatch:
    """Follows the text until the thinking block is over and the reply has begun."""

    def __init__(self, form: OutputForm, tokenizer: Tokenizer) -> None:
        self._markers = form.markers or THINK_TAGS
        self.parser = ReasoningParser(self._markers, form.phase)
        self._form = form
        self._detokenizer = form.detokenizer(tokenizer.added_tokens)
        self._reasoning: list[str] = []
        self._has_answered = False

    @property
    def is_replying(self) -> bool:
        return self.parser.phase is Phase.REPLY

    @property
    def owes_answer(self) -> bool:
        """Whether a block has closed, and neither text nor a call has come of it yet."""
        return self.parser.opened and self.is_replying and not self._has_answered

    def thought(self) -> Thought:
        return read_thought(self._form, "".join(self._reasoning))

    def feed(self, data: bytes) -> None:
        was_thinking = self.parser.is_thinking
        reasoning, reply = self.parser.feed(self._detokenizer.feed(data))
        self._reasoning.append(reasoning)
        if not self.is_replying:
            return
        if was_thinking:
            self._has_answered = bool(self.thought().calls)
            if self._form.constrained:
                return  # the rest of the closing token is dropped, since no grammar saw it
        markers = self._markers
        for marker in (markers.opener, markers.closer, *markers.reply_tags):  # these are dropped
            reply = reply.replace(marker, "")
        if reply.strip():
            self._has_answered = True


class _EndingWatch:
    """Spots the texts after which the output processor may end a request."""

    def __init__(self, request: GenerationRequest) -> None:
        endings = list(request.form.stop)
        if request.single_call and (call_format := request.form.call_format):
            endings += call_format.delimiters  # either may close a call
        self.endings = [ending.encode() for ending in endings]
        self._last_bytes = {ending[-1] for ending in self.endings if ending}
        self._text = bytearray()

    def feed(self, data: bytes) -> bool:
        """Returns whether these bytes complete one of the endings."""
        self._text += data
        # Few tokens hold even the last byte of an ending.
        if self._last_bytes.isdisjoint(data):
            return False
        start = len(self._text) - len(data)
        return any(self._text.find(e, max(0, start - len(e) + 1)) >= 0 for e in self.endings)


class ReplyController(TokenController):
    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer) -> None:
        super().__init__(request.max_tokens)
        self.finish_reason: FinishReason | None = None
        self.is_degenerate = False
        self._request = request
        self._token_bytes = tokenizer.token_bytes
        self._textless_tokens = request.stop_tokens | request.hidden_tokens
        self._watch = _ThinkingWatch(request.form, tokenizer)
        self._ending_watch = _EndingWatch(request)
        self._bans = BanWatch(request.bans, request.prompt)
        self._reply_bans = BanWatch(request.reply_bans, request.prompt)
        self._closer = ThinkingCloser(request.close_plan)
        self._grammar = request.grammar.copy() if request.grammar else None
        self._since_close: list[int] = []
        # The indices of reply tokens that bypassed the grammar, such as the tail of a forced close.
        self._outside_grammar: set[int] = set()
        # Most of a reply is free: it is under way, and no later token can change its constraint.
        self._is_free = False
        self._free_constraint = TokenConstraint(mask=request.mask or None)

    @property
    def close_kind(self) -> CloseKind:
        return self._closer.kind

    def is_text(self, index: int, token: int) -> bool:
        """Returns whether a generated token, which it has accepted, is part of the text."""
        return token not in self._textless_tokens and index not in self._outside_grammar

    def constraint(self) -> TokenConstraint:
        if self._is_free:
            return self._free_constraint
        forcing = self._closer.constraint(self.generated, self._watch.parser.is_thinking)
        request = self._request
        masks = [request.mask] if request.mask else []
        if request.bans:
            masks += self._bans.masks()
        if request.reply_bans and self._watch.is_replying:
            masks += self._reply_bans.masks()
        if self._grammar:
            # A reply that is owed in a certain form cannot be skipped by stopping mid-thought.
            masks.append(self._grammar.mask() if self._grammar_applies else request.no_stop_mask)
        elif len(self._since_close) < BLANK_REPLY_GRACE and self._watch.owes_answer:
            masks.append(request.no_stop_mask)
        return forcing._replace(mask=reduce(intersect_masks, masks)) if masks else forcing

    def forced_tokens(self) -> list[int]:
        if self._is_free:
            return []
        if self._grammar and self._grammar_applies:
            return self._grammar.forced_tokens()
        return list(self._closer.queued)

    def overrule(self, sampled: SampledToken) -> TokenConstraint | None:
        """A stop in mid-thought closes the block instead, unless the thought ends in a call."""
        if sampled.token not in self._request.stop_tokens or not self._watch.parser.is_thinking:
            return None
        if sampled.token in self._request.client_stop_tokens:
            return None
        if self._watch.thought().ends_in_calls or not self._closer.close_now():
            return None
        return self.constraint()

    def accept(self, sampled: SampledToken) -> bool:
        if not self.max_tokens:  # an echo may ask for no tokens at all
            self.finish_reason = self._limit_reason
            return False
        token = sampled.token
        if not self._is_free:
            self._steer(sampled)
        if self._ending_watch.endings:
            is_text = self.is_text(self.generated, token)
            self.sink_may_stop = is_text and self._ending_watch.feed(self._token_bytes(token))
        self.generated += 1

        if self._grammar and self._grammar.has_failed:
            self.finish_reason = "length"  # every client takes this to mean an unfinished reply
        elif token in self._request.stop_tokens:
            self.finish_reason = "stop"
        elif self._closer.kind != "natural" and ends_in_loop(self._since_close):
            # A model that was cut off in mid-thought sometimes repeats itself until the limit.
            self.finish_reason = "length"
            self.is_degenerate = True
        elif self.generated >= self.max_tokens:
            self.finish_reason = self._limit_reason
        return self.finish_reason is None

    @property
    def _limit_reason(self) -> FinishReason:
        return "context" if self._request.fills_context else "length"

    @property
    def _grammar_applies(self) -> bool:
        return self._watch.is_replying and not self._closer.queued

    def _steer(self, sampled: SampledToken) -> None:
        """Follows all that bears on the next token's constraint."""
        token = sampled.token
        watch = self._watch
        if self._grammar and self._grammar_applies:
            self._grammar.accept_token(token)
        elif self._grammar and watch.is_replying:
            self._outside_grammar.add(self.generated)
        self._closer.accept(sampled)
        has_bans = bool(self._request.bans or self._request.reply_bans)
        if has_bans:
            self._bans.accept(token)
            self._reply_bans.accept(token)

        is_replying = watch.is_replying
        if is_replying and watch.parser.opened:
            self._since_close.append(token)
        if is_replying and not watch.owes_answer:
            self._is_free = not self._grammar and not has_bans and self._closer.kind == "natural"
        elif self.is_text(self.generated, token):
            watch.feed(self._token_bytes(token))
