"""Constrained output: the grammar that a request implies, and token masks from llguidance."""

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from lucebox.chat.conversation import Conversation, Tool
from lucebox.chat.lark import ANY_TEXT, Lark, literal
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.checkpoint import Tokenizer
from lucebox.errors import EngineError, RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


def callable_tools(conversation: Conversation) -> list[Tool]:
    choice = conversation.tool_choice
    names = {tool.name for tool in conversation.tools}
    if unknown := [name for name in choice.names or () if name not in names]:
        raise RequestError(
            f"tool_choice names '{unknown[0]}', which is not in tools", "tool_choice"
        )
    tools = [t for t in conversation.tools if choice.names is None or t.name in choice.names]
    if choice.mode == "required" and not tools:
        raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
    return [] if choice.mode == "none" else tools


def constrains(conversation: Conversation, tools: list[Tool]) -> bool:
    choice = conversation.tool_choice
    is_limited = choice.mode == "required" or choice.names is not None
    return conversation.reply_schema is not None or any(is_limited or t.strict for t in tools)


def grammar_for(conversation: Conversation, tools: list[Tool], call_format: ToolCallFormat) -> str:
    choice, schema, lark = conversation.tool_choice, conversation.reply_schema, Lark()
    if not tools:
        return lark.grammar(lark.json(schema or {}))

    body = lark.any_of(call_format.rule(tool, lark) for tool in tools)
    more = f"({literal(call_format.separator + call_format.trigger)} {body})*"
    calls = f"{body} {more if choice.parallel and call_format.parallel else ''}"
    at_once = f"{literal(call_format.trigger)} {calls}"
    if choice.mode == "required":
        return lark.grammar(at_once)
    if schema is not None:
        return lark.grammar(f"{lark.json(schema)} | {at_once}")
    return lark.grammar(f"{ANY_TEXT} | {lark.text_through(call_format.trigger)} {calls}")


def mask_without(tokens: Iterable[int], vocabulary: int) -> bytes:
    allowed = np.ones(-(-vocabulary // 32) * 32, bool)
    allowed[[token for token in tokens if 0 <= token < vocabulary]] = False
    return np.packbits(allowed, bitorder="little").tobytes()


def both_masks(first: bytes, second: bytes) -> bytes:
    size = min(len(first), len(second))  # llguidance's has a bit to spare, which may add a word
    return (np.frombuffer(first, np.uint8, size) & np.frombuffer(second, np.uint8, size)).tobytes()


class GrammarMatcher:
    """One generation's progress through a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy())

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise EngineError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return mask

    def fixed_tokens(self) -> list[int]:
        """Those that the grammar leaves no choice about."""
        return self._matcher.compute_ff_tokens()

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)


class GrammarCompiler:
    """Compiles grammars for one vocabulary, which is indexed when it is first needed."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, hidden: frozenset[int]) -> None:
        self._source = _Vocabulary(tokenizer, vocabulary, hidden)
        self._indexed: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: str) -> GrammarMatcher:
        import llguidance

        with self._lock:
            self._indexed = self._indexed or self._source.index()
        matcher = llguidance.LLMatcher(self._indexed, grammar, log_level=0)
        if matcher.is_error():
            reason = matcher.get_error().splitlines()[0]
            raise RequestError(f"the output format cannot be enforced: {reason}")
        return GrammarMatcher(matcher)


class _Vocabulary:
    """The tokenizer as llguidance wants it. To a grammar, the markers of calls are plain text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, hidden: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._hidden = hidden

    def index(self) -> "LLTokenizer":
        import llguidance

        stops = sorted(token for token in self._tokenizer.stop_tokens if 0 <= token < self._size)
        if not stops:
            raise RequestError("constrained output needs a model that has an end token")
        self.eos_token_id = stops[0]
        self.tokens = [self._tokenizer.token_bytes(token) for token in range(self._size)]
        self.special_token_ids = sorted(t for t in {*self._hidden, *stops} if 0 <= t < self._size)
        indexed = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=stops)
        del self.tokens
        return indexed

    def __call__(self, data: bytes) -> list[int]:
        text = data.decode()
        tokens = self._tokenizer.encode(text)
        return tokens if self._hidden.isdisjoint(tokens) else self._tokenizer.encode_plain(text)
