"""Writes random text under a grammar, to see whether llguidance keeps up with it."""

import random
import re
from collections.abc import Iterator

from llguidance import LLMatcher

from lucebox.chat.grammar.protocol import Outcome, Verdict, Vocabulary
from lucebox.chat.grammar.worker.index import NO_TEXT_MATCHES, Index, failure_of

WALKS = 3
TOKENS_IN_WALK = 80
ALLOWED = 200  # This is the byte that `compute_logit_bias` gives an allowed token.

# A real vocabulary takes about three times the fuel, and a reply goes where no walk went. So these
# are well below the limits of a generation.
LEXER_FUEL = 100_000
ITEMS = 200_000
ROW_ITEMS = 10_000

LETTERS = "aaeeiioottnnsrhldcumfpgwybvkxjqz"
SIGNS = '".,:{}[]-_/\\ \n0123456789'


def trial_vocabulary() -> Vocabulary:
    """Returns a token for each byte, followed by some that are shaped like real ones."""
    rng = random.Random(0)
    texts = {"é", "日本", "🌊", *(sign * 32 for sign in " -=.*")}
    for _ in range(400):
        word = "".join(rng.choices(LETTERS, k=rng.randint(2, 12)))
        texts.add(rng.choice(["", "", " ", " ", "_"]) + rng.choice([word, word, word.title()]))
    for _ in range(150):
        texts.add("".join(rng.choices(SIGNS, k=rng.randint(2, 3))))
    tokens = [bytes([byte]) for byte in range(0xFF)]  # llguidance reserves the last byte.
    tokens += sorted(text.encode() for text in texts)
    return Vocabulary([*tokens, b"<end>"], [len(tokens)], [len(tokens)])


def run_trial(index: Index, grammar: str) -> Verdict:
    start = index.compile(grammar, lexer_fuel=LEXER_FUEL, items=ITEMS, row_items=ROW_ITEMS)
    if reason := failure_of(start):
        return Verdict(Outcome.REFUSED, reason)
    rng = random.Random(0)
    outcome = Outcome.PASSED
    for _ in range(WALKS):
        reason = _walk(start.deep_copy(), rng)
        if reason == NO_TEXT_MATCHES:
            outcome = Outcome.DEAD_END
        elif reason:
            return Verdict(Outcome.TOO_COMPLEX, reason)
    return Verdict(outcome, "", frozenset(_skipped_keywords(start.get_grammar_warnings())))


def _walk(matcher: LLMatcher, rng: random.Random) -> str:
    """Returns the cause of the failure, if there is one."""
    for _ in range(TOKENS_IN_WALK):
        matcher.consume_tokens(matcher.compute_ff_tokens())
        if matcher.is_stopped():
            break
        bias = matcher.compute_logit_bias()
        # The end token is last, and is drawn only where nothing else is allowed.
        allowed = [token for token, byte in enumerate(bias[:-1]) if byte == ALLOWED]
        if not allowed:
            break
        matcher.consume_token(rng.choice(allowed))
    return failure_of(matcher)


def _skipped_keywords(notes: list[str]) -> Iterator[str]:
    """llguidance skips what it does not implement, and says so only in its notes."""
    for note in notes:
        if note.startswith("Unimplemented keys"):
            yield from re.findall(r'"(\w+)"', note)
        elif note.startswith("Unknown format"):
            yield "format"
