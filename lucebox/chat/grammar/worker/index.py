"""A vocabulary as llguidance indexes it, and the matchers that are compiled for it."""

from collections.abc import Callable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from lucebox.chat.grammar.protocol import Vocabulary
from lucebox.chat.grammar.worker.digit_limit import NumberTokens

MAX_REASON_CHARACTERS = 300
# Forced text is encoded again for every token, of which only the first few matter.
MAX_FORCED_CHARACTERS = 512
NO_TEXT_MATCHES = "no text matches it"


class Index:
    bos_token_id = None  # This and the other token attributes are what `TokenizerWrapper` reads.

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = vocabulary.tokens
        self.special_token_ids = vocabulary.special_tokens
        self.eos_token_id = vocabulary.end_tokens[0]
        self.encode: Callable[[str], list[int]] = lambda text: list(text.encode())
        self.number_tokens = NumberTokens(vocabulary)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=vocabulary.end_tokens)

    def __call__(self, data: bytes) -> list[int]:
        return self.encode(data.decode()[:MAX_FORCED_CHARACTERS])

    def compile(self, grammar: str, *, lexer_fuel: int, items: int, row_items: int) -> LLMatcher:
        """The limits are for each mask. Unlike a clock, they give the same outcome in every run."""
        limits = LLParserLimits(
            step_lexer_fuel=lexer_fuel,
            step_max_items=items,
            max_items_in_row=row_items,
            initial_lexer_fuel=10_000_000,
            max_lexer_states=1_000_000,  # A string with `maxLength` takes five for a character.
            max_grammar_size=2_000_000,
            verbose_errors=False,
        )
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)


def failure_of(matcher: LLMatcher) -> str:
    """Returns the cause of a matcher's error, without its excerpts, or the empty string."""
    if not matcher.is_error():
        return ""
    first, *others = matcher.get_error().splitlines()
    if first.startswith("NoExtension"):
        return NO_TEXT_MATCHES
    # A faulty regular expression is quoted first, and its fault comes on a later line.
    faults = [line.removeprefix("error: ") for line in others if line.startswith("error: ")]
    reason = f"invalid regex: {faults[0]}" if faults else first
    return reason[:MAX_REASON_CHARACTERS]
