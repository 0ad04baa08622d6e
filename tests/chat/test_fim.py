"""Which markers a vocabulary has, and the prompt that each format gets."""

import pytest

from lucebox.chat.fim import EditorView, ExtraFile, FimBuilder, branch_points
from lucebox.checkpoint.tokenizer import NO_LIMIT
from lucebox.runtime.cache.radix_tree import common_length
from support import vocabularies

PIECES = ["▁", "a", "b", "x", "▁a", "▁b"]


def spelled(tokenizer, tokens):
    return b"".join(map(tokenizer.token_bytes, tokens)).decode()


def with_markers(markers, pieces=PIECES, **keys):
    """`keys` name each marker that the GGUF file declares."""
    fields = vocabularies.sentencepiece_fields(pieces, markers.split())
    ids = {key: fields["tokens"].index(text) for key, text in keys.items()}
    return vocabularies.from_fields(**fields, **ids)


def builder(tokenizer):
    return FimBuilder(tokenizer, 4096, NO_LIMIT)


@pytest.mark.parametrize(
    "prompt",
    [
        "<|fim_prefix|> a <|fim_suffix|> b <|fim_middle|>",
        "<fim_prefix> a <fim_suffix> b <fim_middle>",
        "<fim-prefix> a <fim-suffix> b <fim-middle>",
        "<｜fim▁begin｜> a <｜fim▁hole｜> b <｜fim▁end｜>",
        "<|code_prefix|> a <|code_suffix|> b <|code_middle|>",
        "<|fim_pre|> a <|fim_suf|> b <|fim_mid|>",
        "〈|FIM_START|〉 a 〈|FIM_SUFFIX|〉 b 〈|FIM_MIDDLE|〉",
        "<PRE> a <SUF> b <MID>",
        "[SUFFIX] b [PREFIX] a",
        "<[fim-suffix]> b <[fim-prefix]> a <[fim-middle]>",
    ],
)
def test_each_format_has_its_order_and_only_the_prefix_gets_a_space(prompt):
    tokenizer = with_markers(" ".join(prompt.split()[::2]) + " [MIDDLE]")
    expected = "<s>" + prompt.replace(" a ", " a").replace(" b ", "b")
    tokens = builder(tokenizer).for_file("a", "b")
    assert spelled(tokenizer, tokens) == expected


def test_code_llamas_markers_are_ordinary_pieces():
    tokenizer = with_markers("", [*PIECES, "▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"])
    view = EditorView("a", "x", "b <MID>", [ExtraFile("name", "b")])
    tokens = builder(tokenizer).for_editor(view).tokens
    assert spelled(tokenizer, tokens) == "<s>\n\n--- snippet ---\n\nb <PRE> ax <SUF>b <MID> <MID>"
    assert tokens.count(tokenizer.fim_markers.middle) == 1
    assert tokenizer.size - 1 in tokenizer.fim_markers.tokens


@pytest.mark.parametrize(
    "keys",
    [
        ("fim_pre_token_id", "fim_suf_token_id", "fim_mid_token_id"),
        ("prefix_token_id", "suffix_token_id", "middle_token_id"),
    ],
)
def test_a_gguf_file_may_declare_its_markers(keys):
    def prompt(markers, declared, **more):
        tokenizer = with_markers(markers, **dict(zip(keys, declared.split(), strict=True)), **more)
        return spelled(
            tokenizer, builder(tokenizer).for_editor(EditorView("a", "", "b", [])).tokens
        )

    more = {"fim_rep_token_id": "<R>", "fim_sep_token_id": "<F>"}
    expected = "<s><R>myproject\n<F>filename\n<1> a<2>b<3>"
    assert prompt("<1> <2> <3> <R> <F>", "<1> <2> <3>", **more) == expected
    codestral = "[PREFIX] [SUFFIX] [MIDDLE]"
    assert prompt(codestral, codestral) == "<s>[SUFFIX]b[PREFIX] a"
    assert prompt(codestral, "a b x") == "<s>[SUFFIX]b[PREFIX] a"  # These ids cannot be markers.


@pytest.mark.parametrize("token", [-1, 1 << 20, "3", [3]])
def test_a_bad_key_costs_only_the_ability(token):
    keys = dict.fromkeys(("fim_pre_token_id", "fim_suf_token_id", "fim_mid_token_id"), token)
    fields = vocabularies.sentencepiece_fields(PIECES, ["<fim_prefix>", "<fim_suffix>"])
    assert vocabularies.from_fields(**fields, **keys).fim_markers is None


@pytest.mark.parametrize("name", ["starcoder", "deepseek-coder"])
def test_a_keystroke_changes_no_token_before_the_branch_point(name):
    tokenizer = vocabularies.real_tokenizer(name)
    code = "class Tide:\n    def level(self, hours=12.5):\n\n        return self.amplitude  # m\n"
    fim = builder(tokenizer)
    for cursor in range(len(code)):
        before = fim.for_file(code[:cursor], "\n")
        after = fim.for_file(code[: cursor + 1], "\n")
        shared = common_length(before.tobytes(), after.tobytes())
        assert shared - 3 <= branch_points(before, tokenizer.fim_markers)[-1] <= shared
