"""The calls that the daemon can make to a worker."""

from typing import NamedTuple

from llguidance import LLMatcher, regex_to_lark

from lucebox.chat.grammar.protocol import DIGITS_COMMENT, NextTokens, Verdict
from lucebox.chat.grammar.worker.digit_limit import DigitLimit
from lucebox.chat.grammar.worker.index import Index, failure_of
from lucebox.chat.grammar.worker.trial import run_trial

# One mask takes some tens of milliseconds at these limits.
LEXER_FUEL = 1_000_000
ITEMS = 500_000
ROW_ITEMS = 20_000


class _Progress(NamedTuple):
    matcher: LLMatcher
    digit_limit: DigitLimit | None


class Service:
    """A worker either runs trials, or compiles one grammar and then advances its matchers."""

    _start: LLMatcher

    def __init__(self, index: Index) -> None:
        self._index = index
        self._digits = 0
        self._progress: dict[int, _Progress] = {}

    def try_grammar(self, grammar: str) -> Verdict:
        return run_trial(self._index, grammar)

    def regex_to_lark(self, regex: str) -> str:
        return regex_to_lark(regex, use_ascii="d")  # Nobody means other digits.

    def compile(self, grammar: str) -> str:
        """Returns why the grammar cannot be enforced, or the empty string."""
        first_line, _, _ = grammar.partition("\n")
        digits = first_line.removeprefix(DIGITS_COMMENT)
        if digits.isdecimal():
            self._digits = int(digits)
        self._start = self._index.compile(
            grammar, lexer_fuel=LEXER_FUEL, items=ITEMS, row_items=ROW_ITEMS
        )
        self._start.compute_bitmask()  # Only this shows that a grammar has no way to begin.
        return failure_of(self._start)

    def advance(self, number: int, tokens: list[int], released: list[int]) -> NextTokens:
        """Gives a matcher its new tokens. A number that is new starts from the beginning."""
        if number not in self._progress:
            limit = DigitLimit(self._index.number_tokens, self._digits) if self._digits else None
            self._progress[number] = _Progress(self._start.deep_copy(), limit)
        matcher, digit_limit = self._progress[number]
        for other in released:
            self._progress.pop(other, None)

        for token in tokens:
            matcher.consume_token(token)
            if digit_limit:
                digit_limit.feed(self._index.tokens[token])
        forced = matcher.compute_ff_tokens()
        mask = matcher.compute_bitmask()
        if digit_limit:
            mask = digit_limit.narrow(mask, matcher)
        return NextTokens(mask, forced, failure_of(matcher))
