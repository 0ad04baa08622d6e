"""Finds out whether llguidance can enforce a grammar, before a reply depends on it."""

import hashlib
import threading

from cachetools import LRUCache, cached

from lucebox.chat.grammar.protocol import Outcome, Verdict
from lucebox.chat.grammar.sandbox import ForkServer, Session, WorkerDiedError

# A key is a hash and a reason is cut short, so an entry takes about a kilobyte at most.
MAX_VERDICTS = 8192

# Trials use a made-up vocabulary, so that a schema is relaxed in the same way for every model.
_server = ForkServer()


def digest(grammar: str) -> bytes:
    return hashlib.sha256(grammar.encode(errors="replace")).digest()


class Trials:
    """The trials for one request share a worker, which starts only if a grammar is new."""

    def __init__(self) -> None:
        self.session = Session(_server)

    @cached(LRUCache(MAX_VERDICTS), key=lambda _, grammar: digest(grammar), lock=threading.Lock())
    def verdict(self, grammar: str) -> Verdict:
        try:
            verdict: Verdict = self.session.run("try_grammar", grammar)
        except WorkerDiedError:
            return Verdict(Outcome.TOO_COMPLEX)
        return verdict
