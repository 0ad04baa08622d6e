"""The build that a GPU's first start makes, with a driver that is only described."""

import ctypes

import pytest

from lucebox.engine import cuda
from lucebox.errors import EngineError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not cuda.find_nvcc(), reason="needs nvcc")]


def test_it_is_built_once_for_the_card_that_is_there(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cuda, "cards", lambda: [cuda.Card(61, 8 << 30), cuda.Card(89, 24 << 30)])
    (cache := tmp_path / "my cache").mkdir()
    (cache / "sm_89-outdated.so").touch()
    library = cuda.library_for(1, cache)
    assert ctypes.CDLL(library).lb_cuda_entry and list(cache.iterdir()) == [library]
    assert cuda.library_for(1, cache) == library and capsys.readouterr().err.count("Building") == 1
    with pytest.raises(EngineError, match="sm_61 is older than Turing"):
        cuda.library_for(0, cache)
