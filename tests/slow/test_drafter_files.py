"""The drafters' GGUF files: as llama.cpp reads them, and from a hub through the real daemon."""

from functools import partial

import pytest

from support import convert, drafts, hub
from support.serving import daemon

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "write",
    [
        *(partial(drafts.write_dflash_gguf, kind=kind) for kind in drafts.DFLASHES),
        drafts.write_assistant_gguf,
        drafts.write_mtp_gguf,
    ],
)
def test_llama_cpp_loads_what_the_tests_write(tmp_path, write):
    """It refuses a file with a tensor that is missing, misshapen or left over."""
    import llama_cpp

    path = write(tmp_path / "drafter.gguf")
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_default_params()
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    assert model
    llama_cpp.llama_model_free(model)


@pytest.mark.parametrize(
    ("family", "tag", "mode", "file"),
    [
        ("qwen35", "", "dflash", "dflash2-m-Q8_0.gguf"),
        ("qwen35", ":dflash", "dflash", "dflash-m-Q8_0.gguf"),
        ("qwen35", ":mtp", "mtp", "mtp-m-Q8_0.gguf"),
        ("gemma4", "", "mtp", "MTP/mtp-gemma-4-m-Q8_0.gguf"),
    ],
)
def test_a_repository_gives_the_model_and_its_drafter(host, monkeypatch, family, tag, mode, file):
    repository = host.folder / "hub/owner/m"
    (repository / "MTP").mkdir(parents=True)
    convert.write_gguf(repository / "m-Q8_0.gguf", family, kind="Q8_0")
    if family == "gemma4":
        drafts.write_assistant_gguf(repository / file)
    else:
        drafts.write_dflash_gguf(repository / "dflash-m-Q8_0.gguf")
        drafts.write_dflash_gguf(repository / "dflash2-m-Q8_0.gguf", "dflash2")
        drafts.write_mtp_gguf(repository / "mtp-m-Q8_0.gguf", kind="Q8_0")
    body = {"max_tokens": 80, "temperature": 0.8, "seed": 1, "logprobs": True}
    with hub.hub(host.folder / "hub") as remote:
        monkeypatch.setenv("HF_ENDPOINT", remote.url)
        with daemon("owner/m", "--draft", f"owner/m{tag}") as server:
            props = server.get("/props")
            reply = server.chat(**body)
        with daemon("owner/m", "--speculation", "off") as server:
            assert reply["choices"] == server.chat(**body)["choices"]
    assert props["speculative_mode"] == mode and props["model"]["draft_path"].endswith(file)
