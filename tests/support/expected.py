"""Compares a model with the logits that transformers gives for its family's small checkpoint."""

from functools import cache

import numpy as np

from support import tiny
from support.stepping import load, log_softmax, logits_at


@cache
def expected_logits():
    return dict(np.load(tiny.DATA / "family_logits.npz"))


def logprobs(path, **settings):
    return log_softmax(
        logits_at(load(path, **settings).program, tiny.PROMPT, tiny.STORED_POSITIONS)
    )


def logprob_error(path, family, **settings):
    return np.abs(logprobs(path, **settings) - log_softmax(expected_logits()[family])).max()
