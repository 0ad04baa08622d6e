"""Token masks from a grammar, which a worker computes."""

import itertools
import logging
import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from functools import partial

import numpy as np

from lucebox.chat.grammar.protocol import Budget, Call, NextTokens, Vocabulary
from lucebox.chat.grammar.sandbox import FULL, ForkServer, Session, Worker, WorkerDiedError
from lucebox.chat.grammar.trials import digest
from lucebox.checkpoint import Tokenizer
from lucebox.errors import RequestError

MASK_WORD_BITS = 32  # A token mask has one bit for each token, in whole words.

# llguidance's fuel ends a mask long before this. The memory is for all matchers of one grammar.
MASK_BUDGET = Budget(cpu_seconds=1, memory_bytes=2 << 30)

log = logging.getLogger(__name__)


def mask_without(tokens: Iterable[int], vocab_size: int) -> bytes:
    """Returns the token mask that allows all but these tokens."""
    allowed = np.ones(math.ceil(vocab_size / MASK_WORD_BITS) * MASK_WORD_BITS, bool)
    allowed[_in_vocabulary(tokens, vocab_size)] = False
    return np.packbits(allowed, bitorder="little").tobytes()


def intersect_masks(first: bytes, second: bytes) -> bytes:
    size = min(len(first), len(second))  # llguidance adds a spare bit, and so sometimes a word.
    return (np.frombuffer(first, np.uint8, size) & np.frombuffer(second, np.uint8, size)).tobytes()


def _mask_of(tokens: Iterable[int], size: int) -> bytes:
    """Returns the token mask of `size` bytes that allows only these tokens."""
    mask = bytearray(size)
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return bytes(mask)


class _CompiledGrammar:
    """A worker holds one grammar, and the state of each of its matchers under a number."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.numbers = itertools.count()
        self.released: deque[int] = deque()  # Any thread may add to this.
        self._lock = threading.Lock()

    def advance(self, number: int, tokens: list[int]) -> NextTokens:
        with self._lock:
            released = [self.released.popleft() for _ in range(len(self.released))]
            call = Call("advance", (number, tokens, released), MASK_BUDGET)
            try:
                next_tokens: NextTokens = self.worker.call(call).value
            except WorkerDiedError as error:
                return NextTokens(b"", [], str(error))
            return next_tokens


class _Lease:
    """One request's use of a grammar, whose worker exits when the last lease has ended."""

    def __init__(self, grammar: _CompiledGrammar, end_mask: bytes) -> None:
        self._grammar: _CompiledGrammar | None = grammar
        self._all_numbers = grammar.numbers
        self._numbers: list[int] = []
        self._ending = NextTokens(end_mask, [], "the reply is over")
        self._release = weakref.finalize(self, grammar.released.extend, self._numbers)

    def new_number(self) -> int:
        number = next(self._all_numbers)
        self._numbers.append(number)
        return number

    def advance(self, number: int, tokens: list[int]) -> NextTokens:
        if not (grammar := self._grammar):
            return self._ending
        next_tokens = grammar.advance(number, tokens)
        if not next_tokens.failure:
            return next_tokens
        log.warning("a reply is cut short, since its grammar failed: %s", next_tokens.failure)
        return self._ending

    def end(self) -> None:
        self._grammar = None
        self._release()


class GrammarMatcher:
    """A matcher tracks one generation's progress through a grammar."""

    def __init__(self, lease: _Lease, tokens: Iterable[int] = ()) -> None:
        self.has_failed = False  # From then on its mask allows only the end tokens.
        self._lease = lease
        self._number = lease.new_number()
        self._tokens = list(tokens)
        self._sent = 0
        self._next: NextTokens | None = None

    def copy(self) -> "GrammarMatcher":
        """Returns at once: the worker hears of a matcher only when that needs a mask."""
        return GrammarMatcher(self._lease, self._tokens)

    def close(self) -> None:
        """Frees it and its copies ahead of the garbage collector. Any thread may call this."""
        self._lease.end()

    def mask(self) -> bytes:
        return self._next_tokens().mask

    def forced_tokens(self) -> list[int]:
        """Returns the next tokens that the grammar leaves no choice about, for jump-forward."""
        return self._next_tokens().forced

    def accept_token(self, token: int) -> None:
        if self.has_failed:
            return
        self._tokens.append(token)
        known = self._next
        self._next = None
        if known and len(known.forced) > 1 and token == known.forced[0]:
            # Within a run of forced tokens there is nothing to ask the worker.
            rest = known.forced[1:]
            self._next = NextTokens(_mask_of(rest[:1], len(known.mask)), rest)

    def _next_tokens(self) -> NextTokens:
        if self._next is None:
            self._next = self._lease.advance(self._number, self._tokens[self._sent :])
            self._sent = len(self._tokens)
            self.has_failed = bool(self._next.failure)
        return self._next


class GrammarCompiler:
    """Compiles grammars for one vocabulary, which is indexed when it is first needed."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, hidden_tokens: frozenset[int]
    ) -> None:
        """No text in a grammar matches `hidden_tokens`, which the client would never see."""
        self._server = ForkServer(
            partial(_vocabulary, tokenizer, vocab_size, hidden_tokens),
            partial(_encode, tokenizer, hidden_tokens),
        )
        end_tokens = _in_vocabulary(tokenizer.stop_tokens, vocab_size)
        self._end_mask = _mask_of(end_tokens, len(mask_without((), vocab_size)))
        # Requests in flight that have the same grammar share its worker.
        self._in_use = weakref.WeakValueDictionary[bytes, _CompiledGrammar]()

    def compile(self, grammar: str, field: str | None = None) -> GrammarMatcher:
        """`field` names the part of the request that holds the grammar, if the client wrote it."""
        key = digest(grammar)
        compiled = self._in_use.get(key)
        if not compiled or not compiled.worker.is_ready:
            compiled = _CompiledGrammar(self._worker_with(grammar, field))
            self._in_use[key] = compiled
        return GrammarMatcher(_Lease(compiled, self._end_mask))

    def _worker_with(self, grammar: str, field: str | None) -> Worker:
        session = Session(self._server)
        try:
            reason = session.run("compile", grammar)
        except WorkerDiedError:
            reason = (
                f"it nests too deeply, or takes over {FULL.cpu_seconds} s of CPU"
                f" or {FULL.memory_bytes >> 20} MiB to compile"
            )
        if reason:
            subject = field or "the output format"
            raise RequestError(f"{subject} cannot be enforced: {reason}", field)
        return session.worker


def _vocabulary(tokenizer: Tokenizer, vocab_size: int, hidden_tokens: frozenset[int]) -> Vocabulary:
    end_tokens = _in_vocabulary(tokenizer.stop_tokens, vocab_size)
    if not end_tokens:
        raise RequestError("constrained output needs a model that has an end token")
    tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
    return Vocabulary(tokens, _in_vocabulary({*hidden_tokens, *end_tokens}, vocab_size), end_tokens)


def _encode(tokenizer: Tokenizer, hidden_tokens: frozenset[int], text: str) -> list[int]:
    """To a grammar, call markers are plain text, and so is the spelling of a hidden token."""
    tokens = tokenizer.encode_fragment(text)
    if hidden_tokens.isdisjoint(tokens):
        return tokens
    return tokenizer.encode_fragment(text, plain=True)


def _in_vocabulary(tokens: Iterable[int], vocab_size: int) -> list[int]:
    return sorted(token for token in tokens if 0 <= token < vocab_size)
