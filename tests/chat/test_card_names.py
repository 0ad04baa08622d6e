"""A card fits the names under which its model is published, and no other model's."""

import json
from pathlib import Path

import pytest

from lucebox.chat.cards import card_for, find_card
from lucebox.models import open_checkpoint
from support import tiny

NAMES = {
    "qwen3.8-27b": ["Qwen/Qwen3.8-27B-FP8", "Qwen3.8-27B-UD-Q4_K_M.gguf", "qwen3.8:27b"],
    "qwen3.6-27b": ["Qwen_Qwen3.6 27B", "nvidia/Qwen3.6-27B-NVFP4", "qwen3.6:27b"],
    "qwen3.6-35b-a3b": ["Qwen3.6 35B A3B", "Qwen3.6-35B-A3B-AWQ-4bit", "qwen3.6:35b"],
    "qwen3-coder": ["Qwen3-Coder-30B-A3B-Instruct.i1-Q4_K_M.gguf", "qwen3-coder:30b"],
    "qwen3-coder-next": ["Qwen3 Coder Next", "Qwen/Qwen3-Coder-Next-FP8"],
    "qwen3-next-80b-a3b-thinking": ["Qwen3-Next-80B-A3B-Thinking-IQ2_S.gguf"],
    "gemma-4-26b-a4b-it": ["nvidia/Gemma-4-26B-A4B-NVFP4", "gemma-4-26B_q4_0-it.gguf"],
    "gemma-4-31b-it": ["unsloth/gemma-4-31B-it-qat-GGUF", "Gemma-4-31B-IT-NVFP4"],
    "gemma-4-e2b-it": ["google_gemma-4-E2B-it-Q8_0.gguf", "Gemma 4 E2B It", "gemma4:e2b"],
    "gemma-4-12b-it": ["google/gemma-4-12B-it-qat-q4_0-gguf"],
    "gpt-oss": ["Openai_Gpt Oss 20b", "gpt-oss-120b-mxfp4-00001-of-00003.gguf", "gpt-oss:20b"],
    "glm-4.7-flash": ["zai-org_GLM-4.7-Flash-Q4_K_M.gguf", "Glm 4.7 Flash"],
    "granite-3.1": ["Granite 3.1 1b A400M Instruct", "granite3.1-moe:1b"],
    "granite-4.0": ["ibm-granite/granite-4.0-micro", "granite4:micro"],
    "mistral-small-3.2": ["Mistral-Small-24B-Instruct-2501", "mistral-small3.2:24b"],
    "ministral-3-14b-reasoning": ["mistralai/Ministral-3-14B-Reasoning-2512"],
    "devstral-small-2": ["Devstral-Small-2-24B-Instruct-2512-UD-Q4_K_XL.gguf"],
    "lfm2": ["LiquidAI_LFM2-1.2B-Q4_K_M.gguf", "LFM2 8B A1B", "lfm2:1.2b"],
    "laguna-xs-2.1": ["poolside/Laguna-XS-2.1-NVFP4", "Laguna-XS-2.1-Q4_K_M.gguf"],
    "laguna-xs.2": ["Laguna XS.2", "laguna-xs2-Q4_K_M.gguf"],
    "smollm2": ["SmolLM2-1.7B-Instruct", "Smollm2 135M 8k Lc100K Mix1 Ep2", "MySmolLM2"],
    "smollm3-3b": ["SmolLM3-3B", "SmolLM3-3B-Base"],
}
OTHER_MODELS = [
    *("Qwen3-8B", "Qwen3.5-35B-A3B", "Qwen3.8-Flash-Next", "Qwen3.6-35B-A3B-Base"),
    *("google/gemma-4-E2B", "gemma-3n-E2B-it", "gemma-3-12b-it", "gemma-4-26B-A4B"),
    *("GLM-4.7", "GLM-4.7-FlashX", "gpt-oss-safeguard-20b", "granite-3.1-1b-a400m-base"),
    *("Ministral-8B-Instruct-2410", "Ministral-3-8B-Instruct-2512", "Mistral-Small-4-119B-2603"),
    *("Devstral-Small-2507", "LFM2.5-1.2B-Thinking", "LFM2-1.2B-Tool", "LFM2-VL-450M"),
    *("Laguna-S-2.1", "Laguna-XS-2.2", "granite4.1:8b", ""),
]


def card_name(sidecar):
    return sidecar and Path(sidecar.origin).stem


@pytest.mark.parametrize("card", NAMES)
def test_a_card_fits_its_models_names(card):
    for name in NAMES[card]:
        assert card_name(find_card(name, None)) == card, name


def test_no_card_fits_a_different_model():
    assert {name for name in OTHER_MODELS if find_card(name, None)} == set()


def test_a_gguf_files_own_name_counts_if_its_headers_has_no_card(tmp_path):
    path = tiny.write_gguf(tmp_path / "Laguna-XS-2.1-Q4_K_M.gguf")
    assert card_name(card_for(open_checkpoint(path), None)) == "laguna-xs-2.1"
    (tmp_path / "tiny.json").write_text("{}")
    assert card_name(card_for(open_checkpoint(path), tmp_path)) == "tiny"


def test_a_users_card_has_aliases_and_exclusions_and_only_a_chosen_one_warns(tmp_path, capfd):
    names = {"aliases": ["Other 7B"], "excludes": ["tool"]}
    (tmp_path / "mine.json").write_text(json.dumps(names), "utf-8-sig")
    (tmp_path / "broken.json").write_text("{")
    assert find_card("mine-tool", tmp_path) is None
    assert not capfd.readouterr().err
    for name in ("other_7b-base", "Undermined"):
        assert card_name(find_card(name, tmp_path)) == "mine"


def test_a_bad_alias_is_reported_and_the_card_still_applies(tmp_path, capfd):
    (tmp_path / "mine.json").write_text(json.dumps({"aliases": ["a", 7, ""], "max_tokens": 9}))
    card = find_card("mine", tmp_path).card
    assert (card.aliases, card.max_tokens) == (["a"], 9)
    assert "aliases.1 is ignored" in capfd.readouterr().err


def test_a_card_that_was_bundled_later_does_not_displace_a_users(tmp_path):
    (tmp_path / "qwen3.json").write_text("{}")
    assert card_name(find_card("Qwen3.6-35B-A3B", tmp_path)) == "qwen3"
    assert card_name(find_card("Qwen3.6-27B", tmp_path)) == "qwen3.6-27b"
