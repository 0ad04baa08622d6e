"""Ends a JSON number that has grown too long, since a small model can write digits for ever.

llguidance's `%json` has no such option, and makes numbers in places that no schema names. So the
limit is put on the token mask, which also shows whether digits are a number or part of a string.
"""

import math
import re

from llguidance import LLMatcher

from lucebox.chat.grammar.protocol import Vocabulary

EXTRA_FRACTION_DIGITS = 4  # A fraction may start with zeros.
EXPONENT_DIGITS = 3
SHORT_NUMBER_BYTES = 10  # No token takes a shorter number to its limit.
TAIL_BYTES = 1024

NUMBER = re.compile(rb"-?(\d+)\.?(\d*)(?:[eE][+-]?(\d*))?")
DIGITS = re.compile(rb"\d+")
# In some call format, one of these bytes comes before a number, in it, or after it.
BEFORE_NUMBER = b" :[,=>\n"
IN_NUMBER = b"0123456789.eE+-"
AFTER_NUMBER = b",]})<\n"


class NumberTokens:
    """Sorts a vocabulary by the part that each token can play at the end of a number."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.digits: dict[int, bytes] = {}  # These tokens start with these digits.
        self.endings = list(vocabulary.end_tokens)
        others = bytearray(len(vocabulary.tokens) // 8 + 1)
        special = set(vocabulary.special_tokens)
        for token, text in enumerate(vocabulary.tokens):
            if token in special or not text:
                continue
            if digits := DIGITS.match(text):
                self.digits[token] = digits[0]
            elif len(text) == 1 and text in AFTER_NUMBER:
                self.endings.append(token)
            elif text[0] not in IN_NUMBER + AFTER_NUMBER:
                others[token // 8] |= 1 << token % 8
        self.others = int.from_bytes(others, "little")  # None of these can follow a number.


class DigitLimit:
    """Follows the text of one generation."""

    def __init__(self, tokens: NumberTokens, max_digits: int) -> None:
        self._tokens = tokens
        self._max_digits = max_digits
        self._tail = b" "

    def feed(self, text: bytes) -> None:
        self._tail = (self._tail + text)[-TAIL_BYTES:]

    def narrow(self, mask: bytes, matcher: LLMatcher) -> bytes:
        """Returns the mask without the digits that would make a number too long, or infinite."""
        number = self._long_number()
        if not number or int.from_bytes(mask, "little") & self._tokens.others:
            return mask
        excess = {
            token
            for token, digits in self._tokens.digits.items()
            if not self._fits(number + digits)
        }
        narrowed = _without(mask, excess)
        if any(narrowed):
            return narrowed
        # The schema demands more digits. If some of them let the number end, it is those.
        last_digits = {token for token in excess if self._can_end_after(token, matcher)}
        narrowed = _without(mask, excess - last_digits)
        return narrowed if any(narrowed) else mask

    def _long_number(self) -> bytes:
        """Returns what looks like a number at the end of the text, if it may be near a limit."""
        before = self._tail.rstrip(IN_NUMBER)
        text = self._tail[len(before) :]
        is_number = before and before[-1] in BEFORE_NUMBER and NUMBER.fullmatch(text)
        is_long = len(text) >= SHORT_NUMBER_BYTES or b"e" in text.lower()
        return text if is_number and is_long else b""

    def _fits(self, number: bytes) -> bool:
        match = NUMBER.fullmatch(number)
        assert match  # Digits may follow any start of a number.
        whole, fraction, exponent = match.groups(b"")
        if exponent:
            return len(exponent) <= EXPONENT_DIGITS and math.isfinite(float(number))
        if fraction:
            return len(fraction) <= self._max_digits + EXTRA_FRACTION_DIGITS
        return len(whole) <= self._max_digits

    def _can_end_after(self, token: int, matcher: LLMatcher) -> bool:
        pairs = ([token, ending] for ending in self._tokens.endings)
        return any(matcher.validate_tokens(pair) == len(pair) for pair in pairs)


def _without(mask: bytes, tokens: set[int]) -> bytes:
    narrowed = bytearray(mask)
    for token in tokens:
        narrowed[token // 8] &= ~(1 << token % 8)
    return bytes(narrowed)
