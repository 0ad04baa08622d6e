"""Which of a folder's mmproj files is a model's, going by names as publishers give them."""

import pytest

from lucebox.checkpoint.projector_names import projectors_for

QWEN = "Qwen3-VL-8B-Instruct"


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        (
            f"{QWEN}-UD-Q4_K_XL.gguf",
            [f"{QWEN}-Q8_0.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf", "._mmproj-F16.gguf"],
            ["mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf"],
        ),
        (f"{QWEN}-Q4_K_M.gguf", [], [f"mmproj-{QWEN}-Q8_0.gguf", f"mmproj-{QWEN}-f16.gguf"]),
        (f"{QWEN}.i1-Q4_K_M.gguf", [], [f"{QWEN}.mmproj-f16.gguf"]),
        ("gemma-4-31B_q4_0-it.gguf", [], ["gemma-4-31B-it-mmproj.gguf"]),
        (f"BF16/{QWEN}-BF16-00001-of-00002.gguf", [], ["mmproj-model-f16.gguf"]),
        (f"{QWEN}-Q8_0.gguf", [], ["mmproj/F16.gguf"]),
        # A fine-tune keeps its base's.
        ("Dolphin-Q4_K_M.gguf", [], [f"mmproj-{QWEN}-F16.gguf"]),
        (f"{QWEN}-heretic-Q4_K_M.gguf", [], [f"mmproj-{QWEN}-F16.gguf"]),
        # Several models share a folder.
        (
            f"{QWEN}-Q4_K_M.gguf",
            ["gemma-4-E2B-it-Q8_0.gguf", "mmproj-gemma-4-E2B-it-Q8_0.gguf"],
            [f"mmproj-{QWEN}-F32.gguf", "mmproj-F16.gguf"],
        ),
        ("Llama-3.2-1B-Q8_0.gguf", [f"{QWEN}-Q8_0.gguf", f"mmproj-{QWEN}-F16.gguf"], []),
        ("Qwen3.6-27B-Q4_K_M.gguf", ["mmproj-Qwen3.5-27B-F16.gguf"], []),
        ("Qwen3-VL-8B-Thinking-Q8_0.gguf", [f"mmproj-{QWEN}-F16.gguf"], []),
        (
            "8B/model-Q8_0.gguf",
            ["4B/model-Q8_0.gguf", "4B/mmproj-Q8_0.gguf"],
            ["8B/mmproj-F32.gguf", "mmproj-F16.gguf"],
        ),
        ("model-Q8_0.gguf", ["other/mmproj-F16.gguf", "mmproj-F16.gguf.0.partial"], []),
    ],
)
def test_a_models_projectors_come_likeliest_first(model, others, expected):
    names = sorted({model, *others, *expected})
    assert projectors_for(model, names) == projectors_for(model, names[::-1]) == expected
