"""A real mixture of experts against transformers, whose log-probabilities are stored."""

import numpy as np
import pytest

from support import tiny
from support.stepping import load, log_softmax, logits_at

pytestmark = pytest.mark.slow
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_the_original_weights_agree_with_transformers():
    expected = np.load(tiny.DATA / "granite_logprobs.npz")
    tokens = expected["tokens"].tolist()
    actual = log_softmax(logits_at(load(GRANITE).program, tokens, range(len(tokens))))
    errors = np.abs(np.take_along_axis(actual, expected["ids"], 1) - expected["logprobs"])
    best = errors[:, 0]
    print(f"top five: mean {errors.mean():.4f}, largest {errors.max():.4f}")
    print(f"top one: mean {best.mean():.4f}, largest {best.max():.4f}")
    # The largest errors are not bounded, since a 16-bit KV cache tips near ties between experts.
    # transformers differs from itself as much when its keys and values are rounded likewise.
    assert errors.mean() < 0.01
    assert np.quantile(best, 0.99) < 0.01
    assert (actual.argmax(1) == expected["ids"][:, 0]).all()
