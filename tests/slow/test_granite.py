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
    actual = log_softmax(logits_at(load(GRANITE, max_ctx=4096).program, tokens, range(len(tokens))))
    errors = np.abs(np.take_along_axis(actual, expected["ids"], 1) - expected["logprobs"])
    print(f"top five: mean {errors.mean():.5f}, largest {errors.max():.5f}")
    assert errors.max() < 0.01
