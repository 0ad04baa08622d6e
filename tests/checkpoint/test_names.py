"""Which file a tag means, and what a model is called. The names follow published ones."""

from pathlib import Path

import pytest

from lucebox.checkpoint.file_names import choose_gguf, gguf_candidates, shortest_tag
from lucebox.checkpoint.model_name import folder_name, gguf_name
from lucebox.errors import CheckpointError
from support import sparse

GGML_ORG = [
    "Qwen3.6-27B-Q4_K_M.gguf",
    "Qwen3.6-27B-Q8_0.gguf",
    "mtp-Qwen3.6-27B-Q4_0.gguf",
    "mtp-Qwen3.6-27B-Q8_0.gguf",
    "dflash-Qwen3.6-27B-Q8_0.gguf",
    "eagle3-Q8_0.gguf",
]
UNSLOTH = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-Q6_K.gguf",
    "m-UD-Q6_K_XL.gguf",
    "m-IQ4_XS.gguf",
    "m-MXFP4_MOE.gguf",
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "MTP/m-BF16.gguf",
    "mmproj-F16.gguf",
    "m.mmproj-Q8_0.gguf",
    "imatrix_unsloth.gguf",
    "m-Q8_0-imatrix.gguf",
    "._m-Q6_K.gguf",
]


@pytest.mark.parametrize(
    ("names", "tag", "expected"),
    [
        (GGML_ORG, None, "Qwen3.6-27B-Q4_K_M.gguf"),
        (GGML_ORG, "Q8_0", "Qwen3.6-27B-Q8_0.gguf"),
        (UNSLOTH, "q4_k_m", "m-Q4_K_M.gguf"),
        (UNSLOTH, "UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (UNSLOTH, "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (UNSLOTH, "Q6_K", "m-Q6_K.gguf"),
        (UNSLOTH, "MXFP4", "m-MXFP4_MOE.gguf"),
        (UNSLOTH, "BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        (UNSLOTH, "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"),
        (UNSLOTH, "m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002.gguf"),
        (["gemma-4-26B_q4_0-it.gguf", "mmproj.gguf"], "Q4_0", "gemma-4-26B_q4_0-it.gguf"),
        (["m_q4_0_it.gguf", "m_q4_0_4_4.gguf"], "Q4_0", "m_q4_0_it.gguf"),
        (["a-long-name.Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"], "Q4_K_M", "a-long-name.Q4_K_M.gguf"),
        (["m-MTP-Q4_0.gguf", "mtp-m-Q4_0.gguf"], "Q4_0", "m-MTP-Q4_0.gguf"),
        (["m-Q4_0-imatrix.gguf", "Q6_K-imatrix.gguf", "m-F16.gguf"], "Q6_K", "Q6_K-imatrix.gguf"),
        (["m-Q4_0-imatrix.gguf", "m-F16.gguf"], "Q4_0-imatrix", "m-Q4_0-imatrix.gguf"),
        (["m-mtp-Q8_0.gguf", "m-Q8_0-00001-of-00001.gguf"], "Q8_0", "m-Q8_0-00001-of-00001.gguf"),
        (["my-assistant-Q8_0.gguf"], "Q8_0", "my-assistant-Q8_0.gguf"),
        (["m-Q4_K_M-f16-emb.gguf", "m-F16.gguf"], "Q4_K_M", "m-Q4_K_M-f16-emb.gguf"),
        (["m-UD-Q4_K_XL.gguf", "MTP/mtp-m-Q4_0.gguf", "m.imatrix.gguf"], None, "m-UD-Q4_K_XL.gguf"),
    ],
)
def test_a_tag_chooses_a_model(names, tag, expected):
    assert choose_gguf(names, tag, "repo") == expected


@pytest.mark.parametrize(
    ("names", "tag"),
    [
        (GGML_ORG, "Q4_0"),
        (GGML_ORG, "mtp"),
        (UNSLOTH, "Q4_K"),
        (UNSLOTH, "Q4_XS"),
        (UNSLOTH, "F16"),
        (UNSLOTH, "Q8_0"),
        (["m-qat-q4_0-Q8_0.gguf"], "Q4_0"),
        (["gemma-4-31B-it-Q4_0.gguf", "gemma-4-31B-it-assistant-Q8_0.gguf"], "Q8_0"),
    ],
)
def test_a_tag_never_chooses_something_else(names, tag):
    with pytest.raises(CheckpointError, match=f"repo has no {tag} file; it has") as refusal:
        choose_gguf(names, tag, "repo")
    listed = str(refusal.value).partition(";")[2].lower()
    assert not any(word in listed for word in ("mtp", "dflash", "mmproj", "imatrix"))


@pytest.mark.parametrize(
    ("names", "tag", "expected"),
    [
        (GGML_ORG, None, "dflash-Qwen3.6-27B-Q8_0.gguf"),
        (GGML_ORG, "Q8_0", "dflash-Qwen3.6-27B-Q8_0.gguf"),
        (GGML_ORG, "Q4_0", "mtp-Qwen3.6-27B-Q4_0.gguf"),
        (GGML_ORG, "mtp", "mtp-Qwen3.6-27B-Q8_0.gguf"),
        (GGML_ORG, "MTP-q4_0", "mtp-Qwen3.6-27B-Q4_0.gguf"),
        (GGML_ORG, "Qwen3.6-27B-Q8_0.gguf", "Qwen3.6-27B-Q8_0.gguf"),
        (UNSLOTH, "BF16", "MTP/m-BF16.gguf"),
        (["gemma-4-31B-it-DFlash-q8_0.gguf"], None, "gemma-4-31B-it-DFlash-q8_0.gguf"),
        (["small-Q4_K_M.gguf", "small-Q8_0.gguf"], "Q8_0", "small-Q8_0.gguf"),
    ],
)
def test_a_tag_chooses_a_drafter(names, tag, expected):
    assert choose_gguf(names, tag, "repo", for_draft=True) == expected


def test_a_repository_of_drafters_says_so():
    with pytest.raises(CheckpointError, match="only drafters: name it with --draft"):
        choose_gguf(["m-DFlash-Q8_0.gguf"], None, "repo")


@pytest.mark.parametrize("for_draft", [False, True])
@pytest.mark.parametrize("names", [GGML_ORG, UNSLOTH, ["a-Q8_0.gguf", "bb-Q8_0.gguf", "c.gguf"]])
def test_every_file_has_a_tag_that_leads_back_to_it(names, for_draft):
    for name in gguf_candidates(names, for_draft=for_draft):
        tag = shortest_tag(name, names, for_draft=for_draft)
        assert choose_gguf(names, tag, "repo", for_draft=for_draft) == name


@sparse.needs_real_files
def test_published_repositories_give_their_model_and_their_drafter():
    for repository, files in sparse.described("repository-files").items():
        if repository.endswith("GGUF"):
            names = list(files)
            assert not choose_gguf(names, None, repository).startswith(("mtp", "MTP", "dflash"))
            draft = choose_gguf(names, None, repository, for_draft=True)
            assert draft.startswith(("mtp", "MTP", "dflash")) == any("mtp-" in n for n in names)


@pytest.mark.parametrize(
    "name", ["Qwen3.6-27B", "Tiny Model", "Gemma-4-26B-A4B-It", "gpt-oss-20b", "Phi 4", "通义千问"]
)
def test_a_name_that_names_a_model_is_kept(name):
    assert gguf_name(name, Path("/models/other-Q4_0.gguf"), "Other-GGUF") == name


@pytest.mark.parametrize(
    "junk",
    [
        *(None, "", ".", 7, "a\nb", "hf", "Model", "Merged_Model", "checkpoint-500", "tmpk3j_x9ab"),
        *("2afce91e7cdb129f891d65a18f54d4a63f8e3215", "2Afce91E7Cdb129F", "Unsloth_Gguf_X7Kq2Zab"),
        "123e4567-e89b-12d3-a456-426614174000",
    ],
)
def test_a_junk_name_gives_way_to_the_files(junk):
    path = Path("/models/Laguna-XS-2.1-Q4_K_M-00001-of-00002.gguf")
    assert gguf_name(junk, path, "Other-GGUF") == "Laguna-XS-2.1-Q4_K_M"


def test_a_junk_file_name_gives_way_to_the_repositorys():
    snapshot = Path("/hub/models--poolside--Laguna-XS/snapshots/2afce91e7cdb129f")
    assert gguf_name("hf", Path("/m/ggml-model-f16.gguf"), "Laguna-GGUF") == "Laguna-GGUF"
    assert gguf_name("hf", snapshot / "model-q4_0.gguf", None) == "Laguna-XS"
    assert gguf_name("hf", Path("/models/Laguna/Q4_0.gguf"), None) == "Laguna"
    assert (folder_name(snapshot), folder_name(Path("/m/model"))) == ("Laguna-XS", "model")
