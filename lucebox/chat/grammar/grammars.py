"""Constrained output: the grammar that a request implies."""

import hashlib
import json
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from cachetools import LRUCache, cached

from lucebox.chat.conversation import ANY_OBJECT, ClientGrammar, Conversation, Schema, Tool
from lucebox.chat.framing import ONE_MESSAGE, Framing
from lucebox.chat.grammar.client_grammar import as_lark
from lucebox.chat.grammar.lark import (
    ANY_TEXT,
    PARAMETER_BITS,
    Grammar,
    GrammarTooLargeError,
    LarkBuilder,
    any_literal,
)
from lucebox.chat.grammar.protocol import Outcome
from lucebox.chat.grammar.relaxation import CONSTRAINTS
from lucebox.chat.grammar.trials import Trials
from lucebox.chat.schema import SchemaNode
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.errors import RequestError
from lucebox.timeshare import cooperate

CACHE_BYTES = 16 << 20
ENTRY_OVERHEAD_BYTES = 2000  # An entry's key and its set of keywords take less than this.
OPENING_GROWTH = 4  # Each attempt gives up the schemas of this many times more tools.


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


def _cache_key(
    conversation: Conversation,
    tools: list[Tool],
    call_format: ToolCallFormat,
    framing: Framing = ONE_MESSAGE,
) -> bytes:
    reply_format = conversation.reply_schema, conversation.decoding.grammar
    key = hashlib.sha256()
    for part in (type(call_format), type(framing), conversation.tool_choice, reply_format, *tools):
        cooperate()
        key.update(repr(part).encode())
    return key.digest()


# An agent sends the same tools in every turn.
@cached(
    LRUCache(CACHE_BYTES, lambda grammar: sys.getsizeof(grammar.text) + ENTRY_OVERHEAD_BYTES),
    key=_cache_key,
    lock=threading.Lock(),
)
def grammar_for(
    conversation: Conversation,
    tools: list[Tool],
    call_format: ToolCallFormat,
    framing: Framing = ONE_MESSAGE,
) -> Grammar:
    trials = Trials()
    client_grammar = conversation.decoding.grammar
    if not tools:
        if client_grammar and framing is ONE_MESSAGE:
            return as_lark(client_grammar)
        lark = LarkBuilder(trials)
        return lark.grammar(framing.answer_grammar(_formatted_answer(conversation, lark)))

    for opened in _tools_to_open(tools):
        lark = LarkBuilder(trials)
        with suppress(GrammarTooLargeError):
            call = lark.any_of(
                call_format.grammar(_opened(tool, lark) if index in opened else tool, lark)
                for index, tool in enumerate(tools)
            )
            verdict = trials.verdict(lark.grammar(call).text)
            # A dead end in one corner of one call is no reason to give up a whole schema.
            if verdict.outcome in (Outcome.PASSED, Outcome.DEAD_END):
                reply = _reply_with_calls(conversation, call, call_format, framing, lark)
                return lark.grammar(reply)
    raise RequestError("tools cannot be enforced, even without their schemas", "tools")


def _tools_to_open(tools: list[Tool]) -> Iterator[set[int]]:
    """Yields the indices of no tool, of the largest, and so on until it is all of them."""
    yield set()

    def size(index: int) -> int:
        cooperate()
        return len(repr(tools[index].parameters))

    largest_first = sorted(range(len(tools)), key=size, reverse=True)
    count = 1
    while count < len(tools):
        yield set(largest_first[:count])
        count *= OPENING_GROWTH
    yield set(largest_first)


def _opened(tool: Tool, lark: LarkBuilder) -> Tool:
    """Returns a tool that takes any arguments, as long as the required ones are among them."""
    lark.note_unenforced_within(tool.parameters or {}, CONSTRAINTS)
    required = SchemaNode.root(tool.parameters).required_names()[:PARAMETER_BITS]
    return replace(tool, parameters={"required": required, "additionalProperties": True})


def _reply_with_calls(
    conversation: Conversation,
    call: str,
    call_format: ToolCallFormat,
    framing: Framing,
    lark: LarkBuilder,
) -> str:
    parallel = conversation.tool_choice.parallel and call_format.parallel
    after_trigger = call_format.calls_grammar(call, parallel=parallel)
    triggers = (call_format.trigger, *call_format.other_openers)
    only_calls = f"{any_literal(*triggers)} {after_trigger}"
    if conversation.tool_choice.mode == "required":
        return only_calls
    if conversation.has_reply_format:
        return f"{framing.answer_grammar(_formatted_answer(conversation, lark))} | {only_calls}"
    answer = f"{ANY_TEXT} | {lark.text_through(*triggers)} {after_trigger}"
    return framing.free_grammar(answer, only_calls, lark)


def _formatted_answer(conversation: Conversation, lark: LarkBuilder) -> str:
    if client_grammar := conversation.decoding.grammar:
        return lark.nested(as_lark(client_grammar))
    return lark.json(conversation.reply_schema or {})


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
