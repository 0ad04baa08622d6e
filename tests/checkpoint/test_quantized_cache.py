"""Weights that were quantised at load are kept on disk for the next start."""

import pytest
import safetensors

from lucebox.errors import LuceboxError
from support import tiny
from support.stepping import load, logits_at


@pytest.fixture
def start(tmp_path):
    """Returns a function that loads the model afresh and returns some of its logits."""
    folder = tiny.write_safetensors(tmp_path / "model")

    def load_and_run():
        model = load(folder, quant="q8_0", cache_dir=tmp_path / "home/cache")
        return logits_at(model.program, [1, 2], [1])

    return load_and_run


def entry(tmp_path):
    (path,) = tmp_path.glob("home/cache/quantized/*.safetensors")
    return path


def test_the_second_start_reads_the_cache(tmp_path, start, capfd):
    cold = start()
    assert "Quantising" in capfd.readouterr().err
    assert (start() == cold).all()
    assert "Quantising" not in capfd.readouterr().err
    assert safetensors.safe_open(entry(tmp_path), "numpy").metadata()["lucebox_format"] == "1"


def test_a_damaged_entry_is_made_again(tmp_path, start):
    cold = start()
    whole = entry(tmp_path).read_bytes()
    entry(tmp_path).write_bytes(whole[:-9])
    assert (start() == cold).all()
    assert entry(tmp_path).read_bytes() == whole


def test_changed_weights_replace_the_entry(tmp_path, start):
    before = start()
    doubled = {name: 2 * value for name, value in tiny.weights(tiny.BASE).items()}
    tiny.write_safetensors(tmp_path / "model", tensors=doubled)
    assert (start() != before).any()
    assert entry(tmp_path)


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, start, capfd):
    (tmp_path / "home").write_text("a file where the folder should be")
    uncached = start()
    assert "every start will quantise again" in capfd.readouterr().err
    (tmp_path / "home").unlink()
    assert (start() == uncached).all()


def test_gguf_is_not_quantised_again(tmp_path):
    with pytest.raises(LuceboxError, match="GGUF runs as it is stored"):
        load(tiny.write_gguf(tmp_path / "m.gguf"), quant="q4_k")
