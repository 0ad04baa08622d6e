"""Fill in the middle against llama.cpp's server, and on real weights."""

from functools import partial

import pytest
import tokenizers

from support import serving, tiny, vocabularies
from support.llama_server import llama_server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QWEN = ["fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "repo_name", "file_sep"]
PREFIX = "import math\n\n\ndef area(radius):\n"
SUFFIX = "\n\n\nprint(area(2))\n"
FILES = [{"filename": "潮.py", "text": "HIGH = 4.25  # <think>\r\n"}, {"text": "\tx = [1]"}]
BODIES = [
    {"input_prefix": PREFIX, "input_suffix": SUFFIX},
    {"input_prefix": PREFIX, "input_suffix": SUFFIX, "prompt": "    return ma"},
    {"input_prefix": "", "input_suffix": "", "input_extra": FILES},
    {"input_prefix": "<|endoftext|> 🌊", "input_suffix": " <fim_prefix>", "input_extra": FILES},
]
# A sampled token of these weights may be no valid UTF-8, which llama.cpp answers with an error.
PEER_FLAGS = ("--ctx-size", "4096", "--parallel", "1", "--temp", "0")


def write_gguf(path, name):
    """Gives seeded weights a real vocabulary. Qwen's and Granite's markers join StarCoder's."""
    source = vocabularies.metadata_of("starcoder" if name in ("qwen", "granite") else name)
    tokens = list(source["tokenizer.ggml.tokens"])
    types = list(source["tokenizer.ggml.token_type"])
    if name == "qwen":
        tokens[1:7] = [f"<|{marker}|>" for marker in QWEN]
    elif name == "granite":
        tokens[5] = "<reponame>"

    def edit(writer):
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        writer.add_token_merges(list(source["tokenizer.ggml.merges"]))
        writer.add_bos_token_id(source["tokenizer.ggml.bos_token_id"])
        writer.add_eos_token_id(source["tokenizer.ggml.eos_token_id"])
        writer.add_add_bos_token(name == "deepseek-coder")

    pre = "deepseek-coder" if name == "deepseek-coder" else "starcoder"
    return tiny.write_gguf(path, tiny.BASE | {"vocab_size": len(tokens)}, pre=pre, edit=edit)


@pytest.mark.parametrize("name", ["qwen", "granite", "starcoder", "deepseek-coder"])
def test_llama_cpp_builds_the_same_prompt(tmp_path, name):
    """Its cache shows the ids: once it has computed ours, it finds all of its own there."""
    path = write_gguf(tmp_path / "coder.gguf", name)
    with serving.scripted(path) as server, llama_server(path, *PEER_FLAGS) as peer:
        for body in BODIES:
            if name == "deepseek-coder" and "input_extra" in body:
                continue  # llama.cpp puts the BOS token after the extra files.
            server.model.says("x")
            ours = server.post("/infill", **body, n_predict=1)
            tokens = server.model.prompt_tokens
            peer.post("/completion", json={"prompt": tokens, "n_predict": 1}).raise_for_status()
            theirs = peer.post("/infill", json=body | {"n_predict": 1}).json()
            assert theirs["timings"]["cache_n"] == len(tokens) - 1  # The last is computed again.
            for key in ("prompt", "tokens_evaluated", "tokens_cached", "stop_type", "truncated"):
                assert ours[key] == theirs[key], key
            assert ours.keys() <= theirs.keys()
            assert ours["timings"].keys() <= theirs["timings"].keys()


def test_llama_cpp_stops_at_the_same_indentation(tmp_path):
    """A grammar makes both write the same text, a byte for each token."""
    markers = [f"<|{marker}|>" for marker in QWEN]
    tokenizer = tiny.byte_tokenizer(added=[*markers, "zz"])
    config = tiny.BASE | {"vocab_size": tokenizer.get_vocab_size()}
    path = tiny.write_gguf(
        tmp_path / "coder.gguf",
        config,
        tokenizer=tokenizer,
        edit=lambda writer: writer.add_token_merges(["z z"]),  # llama.cpp needs one.
    )
    body = {"input_prefix": "a", "input_suffix": "b", "n_predict": 50, "temperature": 0}
    body["grammar"] = r'root ::= "a\n\t\t\tb\n  c\n d\n\ne"'
    with serving.daemon(path, "--quant", "none") as server, llama_server(path, *PEER_FLAGS) as peer:
        for n_indent in range(5):
            ours = server.post("/infill", **body, n_indent=n_indent)
            theirs = peer.post("/infill", json=body | {"n_indent": n_indent}).json()
            assert (ours["content"], ours["stop_type"]) == (theirs["content"], theirs["stop_type"])


def test_granite_gets_the_ids_of_its_own_tokenizer(models):
    """It has the markers but fills in no middle well, so the text is only compared."""
    with serving.daemon(GRANITE, "--max-ctx", 2048, "--quant", "none") as server:
        original = tokenizers.Tokenizer.from_file(str(models / GRANITE / "tokenizer.json"))
        ask = {"model": "any", "max_tokens": 6, "temperature": 0, "logprobs": 1}
        complete = partial(server.openai.completions.create, **ask)
        prefix = f"{PREFIX}    return"
        complete(prompt=prefix, suffix=SUFFIX)
        typed = complete(prompt=f"{prefix} m", suffix=SUFFIX)
        cached = typed.usage.prompt_tokens_details.cached_tokens
        assert cached == len(original.encode(f"<fim_prefix>{prefix}"))

        ids = original.encode(f"<fim_prefix>{prefix} m<fim_suffix>{SUFFIX}<fim_middle>").ids
        by_ids = complete(prompt=ids)
        assert by_ids.usage.prompt_tokens_details.cached_tokens == len(ids) - 1
        assert typed.choices[0].text and typed.choices == by_ids.choices
