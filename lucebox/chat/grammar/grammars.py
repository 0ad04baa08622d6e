"""Constrained output: the grammar that a request implies, and token masks from llguidance."""

import json
import math
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from lucebox.chat.conversation import ANY_OBJECT, ClientGrammar, Conversation, Schema, Tool
from lucebox.chat.grammar.client_grammar import as_lark
from lucebox.chat.grammar.lark import ANY_TEXT, Grammar, LarkBuilder, literal
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.checkpoint import Tokenizer
from lucebox.errors import EngineError, RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MASK_WORD_BITS = 32  # A token mask has one bit for each token, in whole words.


def callable_tools(conversation: Conversation) -> list[Tool]:
    """Returns the tools that the request's `tool_choice` lets the model call."""
    choice = conversation.tool_choice
    tools = list(conversation.tools)
    if choice.names is not None:
        offered = {tool.name for tool in tools}
        for name in choice.names:
            if name not in offered:
                message = f"tool_choice names '{name}', which is not in tools"
                raise RequestError(message, "tool_choice")
        tools = [tool for tool in tools if tool.name in choice.names]
    if choice.mode == "required" and not tools:
        raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
    return [] if choice.mode == "none" else tools


def needs_grammar(conversation: Conversation, tools: list[Tool]) -> bool:
    """Returns whether the reply is constrained, given the tools that may be called."""
    if conversation.has_reply_format:
        return True
    choice = conversation.tool_choice
    if tools and (choice.mode == "required" or choice.names is not None):
        return True
    return any(tool.strict for tool in tools)


def grammar_for(
    conversation: Conversation, tools: list[Tool], call_format: ToolCallFormat
) -> Grammar:
    lark = LarkBuilder()
    reply_schema = conversation.reply_schema
    client_grammar = conversation.decoding.grammar
    if not tools:
        if client_grammar:
            return as_lark(client_grammar)
        return lark.grammar(lark.json(reply_schema or {}))

    call = lark.any_of(call_format.grammar(tool, lark) for tool in tools)
    after_trigger = call
    if conversation.tool_choice.parallel and call_format.parallel:
        after_trigger += f" ({literal(call_format.separator + call_format.trigger)} {call})*"
    only_calls = f"{literal(call_format.trigger)} {after_trigger}"
    if conversation.tool_choice.mode == "required":
        return lark.grammar(only_calls)
    if client_grammar:
        return lark.grammar(f"{lark.nested(as_lark(client_grammar))} | {only_calls}")
    if reply_schema is not None:
        return lark.grammar(f"{lark.json(reply_schema)} | {only_calls}")
    return lark.grammar(f"{ANY_TEXT} | {lark.text_through(call_format.trigger)} {after_trigger}")


def conflict_warning(
    grammar: ClientGrammar | None, reply_schema: Schema | None, *, requires_call: bool = False
) -> str | None:
    """Returns a warning if a client's grammar must yield to the dialect's own fields.

    A client's schema may repeat the response format's, or narrow a request for any object.
    """
    if grammar is None:
        return None
    if requires_call:
        return f"{grammar.field} is ignored, since tool_choice requires a call"
    if reply_schema is None:
        return None
    if grammar.notation == "json" and reply_schema in (ANY_OBJECT, json.loads(grammar.text)):
        return None
    return f"{grammar.field} is ignored, since it differs from the response format"


def relaxation_warnings(grammar: Grammar | None) -> list[str]:
    if not grammar or not grammar.unenforced:
        return []
    return [f"a schema is enforced without these keywords: {', '.join(sorted(grammar.unenforced))}"]


def mask_without(tokens: Iterable[int], vocab_size: int) -> bytes:
    """Returns the token mask that allows all but these tokens."""
    allowed = np.ones(math.ceil(vocab_size / MASK_WORD_BITS) * MASK_WORD_BITS, bool)
    allowed[[token for token in tokens if 0 <= token < vocab_size]] = False
    return np.packbits(allowed, bitorder="little").tobytes()


def intersect_masks(first: bytes, second: bytes) -> bytes:
    size = min(len(first), len(second))  # llguidance adds a spare bit, and so sometimes a word.
    return (np.frombuffer(first, np.uint8, size) & np.frombuffer(second, np.uint8, size)).tobytes()


class GrammarMatcher:
    """A matcher tracks one generation's progress through a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy())

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise EngineError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return mask

    def forced_tokens(self) -> list[int]:
        """Returns the next tokens that the grammar leaves no choice about, for jump-forward."""
        return self._matcher.compute_ff_tokens()

    def accept_token(self, token: int) -> None:
        self._matcher.consume_token(token)


class GrammarCompiler:
    """Compiles grammars for one vocabulary, which is indexed when it is first needed."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, hidden_tokens: frozenset[int]
    ) -> None:
        """No text in a grammar matches `hidden_tokens`, which the client would never see."""
        self._adapter = _TokenizerAdapter(tokenizer, vocab_size, hidden_tokens)
        self._indexed: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: str, field: str | None = None) -> GrammarMatcher:
        """`field` names the part of the request that holds the grammar, if the client wrote it."""
        import llguidance

        with self._lock:
            if self._indexed is None:
                self._indexed = self._adapter.index()
        matcher = llguidance.LLMatcher(self._indexed, grammar, log_level=0)
        if field and not matcher.is_error():
            matcher.compute_bitmask()  # Only this shows that a grammar has no way to begin.
        if matcher.is_error():
            reason = _reason(matcher.get_error())
            raise RequestError(
                f"{field or 'the output format'} cannot be enforced: {reason}", field
            )
        return GrammarMatcher(matcher)


def _reason(error: str) -> str:
    """Returns the cause that one of llguidance's errors gives, without its excerpts."""
    first, *others = error.splitlines()
    if first.startswith("NoExtension"):
        return "no text matches it"
    # A faulty regular expression is quoted first, and its fault comes on a later line.
    faults = [line.removeprefix("error: ") for line in others if line.startswith("error: ")]
    return f"invalid regex: {faults[0]}" if faults else first


class _TokenizerAdapter:
    """Presents a tokenizer as llguidance expects it. To a grammar, call markers are plain text."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, hidden_tokens: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._hidden_tokens = hidden_tokens

    def index(self) -> "LLTokenizer":
        import llguidance

        stop_tokens = self._in_vocabulary(self._tokenizer.stop_tokens)
        if not stop_tokens:
            raise RequestError("constrained output needs a model that has an end token")
        self.eos_token_id = stop_tokens[0]
        self.special_token_ids = self._in_vocabulary({*self._hidden_tokens, *stop_tokens})
        self.tokens = [self._tokenizer.token_bytes(token) for token in range(self._vocab_size)]
        indexed = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=stop_tokens)
        del self.tokens
        return indexed

    def __call__(self, data: bytes) -> list[int]:
        text = data.decode()
        tokens = self._tokenizer.encode(text)
        if self._hidden_tokens.isdisjoint(tokens):
            return tokens
        return self._tokenizer.encode_plain(text)

    def _in_vocabulary(self, tokens: Iterable[int]) -> list[int]:
        return sorted(token for token in tokens if 0 <= token < self._vocab_size)
