"""Whole models against transformers, whose logits data/regenerate.py stores."""

import numpy as np
import pytest

from support import tiny
from support.stepping import load, log_softmax, logits_at

EXPECTED = np.load(tiny.DATA / "tiny_logits.npz")


def logprob_error(path, family, **settings):
    actual = logits_at(load(path, **settings).program, tiny.PROMPT, tiny.STORED_POSITIONS)
    return np.abs(log_softmax(actual) - log_softmax(EXPECTED[family])).max()


@pytest.fixture
def tolerance(family, pytestconfig):
    """A GPU rounds activations to 16 bits, and this model is too narrow to average that out."""
    return 0.015 if family == "odd" and pytestconfig.getoption("--gpu") else 0.01


@pytest.mark.parametrize("family", ["llama", "llama3", "smollm3", "odd"])
class TestEveryFamily:
    def test_safetensors(self, tmp_path, family, kernels, tolerance):
        folder = tiny.write_safetensors(tmp_path, tiny.FAMILIES[family])
        assert logprob_error(folder, family, kernels=kernels) < tolerance

    def test_gguf(self, tmp_path, family, tolerance):
        path = tiny.write_gguf(tmp_path / "m.gguf", tiny.FAMILIES[family])
        assert logprob_error(path, family) < tolerance


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_sharded_safetensors_and_split_gguf(tmp_path, dtype):
    folder = tiny.write_safetensors(tmp_path / "s", dtype=dtype, shards=3)
    assert logprob_error(folder, "llama") < 0.01
    first = tiny.write_gguf(tmp_path / "m.gguf", kind=dtype, split=8)
    error = logprob_error(first, "llama")
    assert error < 0.01
    assert logprob_error(tmp_path / "m-00002-of-00003.gguf", "llama") == error


def test_the_config_of_transformers_5(tmp_path):
    config = dict(tiny.FAMILIES["llama3"])
    config["rope_parameters"] = config.pop("rope_scaling")
    config["rope_parameters"]["rope_theta"] = config.pop("rope_theta")
    assert logprob_error(tiny.write_safetensors(tmp_path, config), "llama3") < 0.01


@pytest.mark.parametrize(
    ("quant", "types", "bound"), [("q8_0", ["q8_0"], 0.2), ("q4_k", ["q4_k", "q6_k"], 2)]
)
def test_quantising_at_load(tmp_path, quant, types, bound):
    folder = tiny.write_safetensors(tmp_path, tiny.FAMILIES["wide"])
    assert load(folder, quant=quant).weight_types == types
    assert 0.01 < logprob_error(folder, "wide", quant=quant) < bound


def test_smollm2(smollm2):
    expected = np.load(tiny.DATA / "smollm2_logprobs.npz")
    tokens = expected["tokens"].tolist()
    actual = log_softmax(logits_at(load(smollm2).program, tokens, range(len(tokens))))
    errors = np.abs(np.take_along_axis(actual, expected["ids"], 1) - expected["logprobs"])
    assert errors.max() < 0.05 and errors.mean() < 0.003
