import shutil
import subprocess
import sys

import pytest

from support.host import use_hub_cache
from support.page_fixtures import blank_page, driver, page, proxy  # noqa: F401
from support.vendors import FOLDER

TOOLS = FOLDER.parent / "tools"


@pytest.fixture(scope="module", autouse=True)
def _kept_downloads(models, pytestconfig):
    """These tests name real models by their ids, and would download them in every run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUCEBOX_MODELS", str(models))
        use_hub_cache(pytestconfig.cache.mkdir("hub"), patch)
        yield


@pytest.fixture(scope="session")
def gguf_of(tmp_path_factory):
    """Gives a function that makes a GGUF of SmolLM2 with tools that are independent of lucebox."""
    if not TOOLS.exists() or not shutil.which("llama-quantize"):
        pytest.skip("needs the GGUF converter beside the checkout, and llama-quantize on the PATH")
    folder = tmp_path_factory.mktemp("gguf")

    def make(size, quant):
        source = folder / f"{size}-F16.gguf"
        path = folder / f"{size}-{quant}.gguf"
        if not source.exists():
            repository = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
            subprocess.run(
                [sys.executable, TOOLS / "smollm_to_gguf.py", repository, source], check=True
            )
        if not path.exists():
            subprocess.run(["llama-quantize", source, path, quant], check=True, capture_output=True)
        return path

    yield make
    shutil.rmtree(folder)
