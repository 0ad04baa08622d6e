"""Fill in the middle, on /infill and /v1/completions, as editors ask for it."""

import openai
import pytest
from pydantic import TypeAdapter

from lucebox.loader.model import load_model
from lucebox.server.dialects.infill import Infill
from lucebox.settings import load_settings
from support import families, serving, tiny

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, about a route
INFILL = "/infill"
COMPLETIONS = "/v1/completions"
# As in Qwen's vocabulary, these are added tokens but not special ones.
PRE, SUF, MID = MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
PAD, REPO, FILE = OTHERS = ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
HEAD = f"{REPO}myproject\n"
CONTEXT = 1024
GAP = {"input_prefix": "a", "input_suffix": "b"}
EXTRA = [{"filename": "tide.py", "text": "HIGH = 4\n" * 12, "time": [1, 2]}]
LLAMA_VIM = {
    "id_slot": 0,
    "n_predict": 128,
    "stop": [],
    "n_indent": -1,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_n", "truncated"],
}


def write_coder(folder, family="llama"):
    return families.write(folder, family, tokenizer=tiny.byte_tokenizer(added=MARKERS + OTHERS))


def real_server(path, **options):
    settings = load_settings(model=str(path), quant="none", threads=1, max_ctx=CONTEXT, **options)
    return serving.in_thread(load_model(settings), settings)


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    with serving.scripted(write_coder(tmp_path_factory.mktemp("coder")), max_ctx=CONTEXT) as server:
        yield server


def test_a_suffix_asks_for_the_middle(coder):
    coder.model.says(f"a + b{PAD}never")
    ask = {"model": "any", "prompt": "return ", "suffix": "\nprint(x)"}
    [choice] = coder.openai.completions.create(**ask).choices
    assert (choice.text, choice.finish_reason) == ("a + b", "stop")
    assert coder.model.prompt == f"{PRE}return {SUF}\nprint(x){MID}"
    chunks = coder.openai.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "a + b"

    reply = coder.post(COMPLETIONS, prompt=["x", ""], suffix="y", n=2)
    assert [choice["text"] for choice in reply["choices"]] == ["a + b"] * 4
    assert coder.model.prompt == f"{PRE}{SUF}y{MID}"


@pytest.mark.parametrize("suffix", ["", None])
def test_an_empty_suffix_is_a_plain_completion(coder, server, suffix):
    for each in (coder, server):
        each.model.says("b")
        assert each.post(COMPLETIONS, prompt="a", suffix=suffix)["choices"][0]["text"] == "b"
        assert each.model.prompt == "a"


def test_a_model_without_markers_refuses(server):
    with pytest.raises(openai.BadRequestError, match="cannot fill in the middle"):
        server.openai.completions.create(model="any", prompt="a", suffix="b")
    error = server.post(INFILL, status=400, **GAP, stream=True)["error"]
    assert error["code"] == "infill_not_supported"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, {"prompt": "a", "suffix": "b", "echo": True}, "echo"),
        (COMPLETIONS, {"prompt": [5], "suffix": "b"}, "not token ids"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b" * CONTEXT}, "maximum context length"),
        (INFILL, {"input_suffix": "b"}, "input_prefix"),
        (INFILL, GAP | {"input_extra": [{"filename": "a"}]}, "input_extra.0.text"),
        (INFILL, GAP | {"input_extra": [{"text": ""}] * 1025}, "at most 1024"),
        (INFILL, GAP | {"prefill_keep_ratio": 0.5}, "never compressed"),
    ],
)
def test_a_refusal_names_its_cause(coder, path, body, cause):
    assert cause in coder.post(path, status=400, **body)["error"]["message"]


def test_llama_vim_gets_the_fields_that_it_reads(coder):
    coder.model.says(f"HIGH{FILE}never")
    body = {"input_prefix": "def f():\n", "prompt": "  return ", "input_suffix": "\n"}
    response = coder.http.post(INFILL, json=LLAMA_VIM | body | {"input_extra": EXTRA})
    assert coder.model.prompt == (
        f"{HEAD}{FILE}tide.py\n{EXTRA[0]['text']}{FILE}filename\n"
        f"{PRE}def f():\n  return {SUF}\n{MID}"
    )
    assert response.json() == {
        "content": "HIGH",
        "timings/prompt_n": len(coder.model.prompt_tokens),
        "timings/predicted_n": 5,
        "truncated": False,
    }
    assert response.headers["lucebox-warning"] == "samplers is not supported, and is ignored"
    assert coder.post(INFILL, **GAP, input_extra={}, response_fields=["", "content/x"]) == {}


def test_a_stream_ends_in_the_whole_response(coder):
    coder.model.says("é\nb;c")
    whole = coder.post(INFILL, **GAP, stop=[";"])
    *chunks, last = coder.stream(INFILL, **GAP, stop=[";"])
    assert TypeAdapter(Infill).validate_python(whole) == whole
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"] == "é\nb"
    assert not any(chunk["stop"] for chunk in chunks)
    assert last | {"timings": 0} == whole | {"timings": 0, "content": ""}
    assert (whole["stop_type"], whole["stopping_word"]) == ("word", ";")
    assert whole["prompt"] == coder.model.prompt
    assert whole["generation_settings"]["n_ctx"] == CONTEXT


@pytest.mark.parametrize("marker", [*MARKERS, *OTHERS, *tiny.SPECIAL])
def test_a_control_token_is_neither_read_from_a_client_nor_shown(coder, marker):
    coder.model.says(f"a{marker}b")
    fields = dict.fromkeys(("input_prefix", "input_suffix", "prompt"), marker)
    reply = coder.post(INFILL, **fields, input_extra=[{"filename": marker, "text": marker}])
    assert (reply["content"], reply["stop_type"]) == ("a", "eos")
    tokenizer = coder.model.tokenizer
    added = [token for token in coder.model.prompt_tokens if token > 255]
    assert added == tokenizer.encode(REPO + FILE + FILE + PRE + SUF + MID)
    assert coder.model.prompt.count(marker) >= 5
    assert coder.post(INFILL, **GAP, ignore_eos=True, n_predict=3)["content"] == "ab"


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({"n_indent": 1}, "a\n\t\tb\n   c\n d\n", "limit"),
        ({"n_indent": 2}, "a\n\t\tb\n   c\n ", "limit"),
        ({"n_indent": 3}, "a\n\t\t", "limit"),
        ({"n_indent": 3, "stop": ["\t\tx"]}, "a\n\t\t", "limit"),
        ({"n_indent": 0, "t_max_predict_ms": -1}, "a\n\t\tb\n   c\n d\ne", "eos"),
        ({"t_max_predict_ms": 1e-6}, "a\n", "limit"),
        ({"n_predict": 1}, "a", "limit"),
        ({"n_predict": 0}, "", "limit"),
    ],
)
def test_a_suggestion_keeps_within_its_limits(coder, fields, content, stop_type):
    coder.model.says("a\n\t\tb\n   c\n d\ne")
    reply = coder.post(INFILL, **GAP, **fields)
    assert (reply["content"], reply["stop_type"]) == (content, stop_type)


def test_long_input_loses_what_lies_furthest_from_the_cursor(coder):
    coder.model.says("x")
    files = [{"filename": name, "text": name * 300} for name in "ABC"]
    body = {"input_prefix": "p" * 200, "input_suffix": "near" + "s" * 5000, "input_extra": files}
    response = coder.http.post(INFILL, json=body)
    assert response.json()["truncated"]
    assert response.headers["lucebox-warning"] == "the input is cut to fit the context"
    kept = f"{HEAD}{FILE}C\n{'C' * 300}{FILE}filename\n{PRE}{'p' * 200}{SUF}nearsss"
    assert coder.model.prompt.startswith(kept)


def test_the_start_of_a_cut_prompt_seldom_moves(coder):
    text = "".join(f"line {number}\n" for number in range(1000))
    starts = set()
    for cursor in range(5000, 5100, 5):
        reply = coder.post(INFILL, input_prefix=text[:cursor], input_suffix="\n", n_predict=0)
        prefix = reply["prompt"].partition(PRE)[2].partition(SUF)[0]
        assert prefix.startswith("line ") and text[:cursor].endswith(prefix)
        assert 0.7 * CONTEXT < reply["tokens_evaluated"] <= CONTEXT * 7 / 8
        starts.add(cursor - len(prefix))
    assert len(starts) <= 2


@pytest.mark.parametrize("family", families.CACHE_KINDS)
def test_typing_prefills_only_what_follows_the_cursor(tmp_path, family):
    """A model with state slots resumes a few tokens early, since those could have merged."""
    path = write_coder(tmp_path, family)
    early = 0 if family == "llama" else 3
    prefix = "def level(t):\n    pass\n" * 4
    suffix = "\nprint(level(0))\n"
    greedy = {"n_predict": 3, "temperature": 0, "ignore_eos": True}

    def infill(server, typed, prefix=prefix, extra=EXTRA):
        texts = {"input_prefix": prefix, "prompt": typed, "input_suffix": suffix}
        return server.post(INFILL, **texts, input_extra=extra, **greedy)

    def complete(server, **body):
        usage = server.post(COMPLETIONS, **body, **greedy)["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    after_cursor = len(suffix) + 2  # Its two markers count too.
    with real_server(path) as server:
        server.post(INFILL, input_prefix="", input_suffix="", input_extra=EXTRA, n_predict=0)
        assert infill(server, "")["timings"]["prompt_n"] == len(prefix) + after_cursor
        for count in range(1, 6):
            typed = infill(server, "x = 10"[:count])
            assert typed["timings"]["prompt_n"] == early + 1 + after_cursor
        assert infill(server, "x =")["timings"]["prompt_n"] <= early + after_cursor
        # The editor's window has moved down a line, and only the other files are still there.
        first_file = 1 + len("myproject\n") + 1 + len("tide.py\n") + len(EXTRA[0]["text"])
        assert infill(server, "", prefix[14:])["timings"]["cache_n"] >= first_file
        added = infill(server, "", extra=[*EXTRA, {"text": "LOW = 1"}])
        assert added["timings"]["cache_n"] >= first_file

        complete(server, prompt=prefix, suffix=suffix)
        assert complete(server, prompt=prefix + "x", suffix=suffix) == early + 1 + after_cursor
        # Continue writes the markers itself.
        complete(server, prompt=f"{PRE}#{prefix}{SUF}{suffix}{MID}")
        computed = complete(server, prompt=f"{PRE}#{prefix}x{SUF}{suffix}{MID}")
        assert computed == early + 1 + after_cursor
    with real_server(path, prefix_cache_budget=0) as server:
        assert infill(server, "x = 1")["content"] == typed["content"]
