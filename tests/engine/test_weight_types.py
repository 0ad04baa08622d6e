"""The table of weight types is complete, and a type that some code does not handle is refused."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest

from lucebox.engine import WeightType
from lucebox.engine.native import lib

SOURCES = Path(__file__).parents[2] / "engine_c"
CPU_FILES = ("core/dequantize.c", "cpu/kernels/portable.c")
LAST_ROW = r"(?m)^    X\(.*\)$"  # Every other row ends in a backslash.

needs_gcc = pytest.mark.skipif(
    not (shutil.which("gcc") and shutil.which("g++")), reason="reads the messages of gcc and g++"
)


class EngineCopy:
    """A copy of the engine's sources, to which a test adds a type."""

    def __init__(self, folder):
        self.folder = shutil.copytree(SOURCES, folder, ignore=shutil.ignore_patterns("build"))

    def edit(self, name, pattern, replacement):
        path = self.folder / name
        text, count = re.subn(pattern, replacement, path.read_text())
        assert count == 1
        path.write_text(text)

    def add_weight_type(self):
        self.edit("include/lucebox.h", r"(?m)^ +LB_TYPE_COUNT", r"LB_NEW, \g<0>")

    def add_row(self, code="CODE_UINT", scales="SCALES_F16"):
        row = f"X(NEW, 32, 18, {code}, 4, 8, {scales}, 32, false, 0, 2, 2, false, 0)"
        self.edit("core/formats.h", LAST_ROW, rf"\g<0> {row}")

    def add_code_and_scale_kinds(self):
        self.edit("core/formats.h", r"} code_kind;", r"CODE_NEW \g<0>")
        self.edit("core/formats.h", r"} scale_kind;", r"SCALES_NEW \g<0>")

    def add_kv_type(self):
        self.edit("include/lucebox.h", r"LB_KV_TYPE_COUNT", r"LB_KV_NEW, \g<0>")

    def add_kv_row(self):
        self.edit("core/kv_formats.h", r"#define QUANTIZED_KV_TYPES.*", r"\g<0> X(NEW, 2)")

    def errors(self, *files, compiler=("gcc",)):
        """Returns the compiler's complaints. No warning is asked for, as in a user's build."""
        includes = ["-I.", "-Iinclude", "-Icuda", "-Icuda/emulator"]
        result = subprocess.run(
            [*compiler, "-fsyntax-only", *includes, *files],
            cwd=self.folder,
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
            text=True,
        )
        assert result.returncode != 0
        return result.stderr


@pytest.fixture
def engine(tmp_path):
    return EngineCopy(tmp_path / "engine_c")


def functions_that_miss(value, errors):
    """Returns the functions in which a switch has no case for an enum's value."""
    _, *sections = errors.split("In function '")
    complaint = f"error: enumeration value '{value}' not handled"
    return {section.split("'")[0] for section in sections if complaint in section}


def test_python_names_every_type_of_the_engine():
    assert sorted(kind.code for kind in WeightType) == list(range(lib.LB_TYPE_COUNT))


def test_block_layouts_are_ggufs():
    unknown_to_the_package = {WeightType.FP8, WeightType.FP8_BLOCK, WeightType.Q2_0}
    for kind in set(WeightType) - {WeightType.NVFP4, *unknown_to_the_package}:
        expected = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.name]]
        assert (kind.block_size, kind.block_bytes, kind.header_bytes) == (*expected, 0)


def test_fp8_and_nvfp4_rows_start_with_a_scale():
    assert WeightType.FP8.row_bytes(128) == 4 + 128
    assert WeightType.NVFP4.row_bytes(128) == 4 + 128 // 2 + 128 // 16


@needs_gcc
def test_a_type_needs_a_row_in_its_table(engine):
    engine.add_weight_type()
    engine.add_kv_type()
    errors = engine.errors("core/kv_formats.c")
    assert "each weight type needs a row" in errors
    assert "each KV type needs a row" in errors


@needs_gcc
def test_rows_must_follow_the_order_of_the_enum(engine):
    engine.edit("include/lucebox.h", r"LB_Q4_0,\s+LB_Q4_1,", "LB_Q4_1, LB_Q4_0,")
    assert "Q4_0 is in the wrong row" in engine.errors("core/formats.c")


@needs_gcc
def test_a_weight_type_needs_a_case_in_each_decoder(engine):
    engine.add_weight_type()
    engine.add_row()
    missing = functions_that_miss("LB_NEW", engine.errors(*CPU_FILES))
    assert missing == {"code_of", "decode_weight", "decode_quad"}


@needs_gcc
def test_a_weight_type_does_not_borrow_the_kernel_of_nvfp4(engine):
    engine.add_weight_type()
    engine.add_row(scales="SCALES_E4M3")
    assert "no tile fits NEW" in engine.errors("cpu/kernels/portable.c")


@needs_gcc
def test_new_kinds_of_codes_scales_and_caches_need_cases_on_the_cpu(engine):
    engine.add_code_and_scale_kinds()
    engine.add_kv_type()
    engine.add_kv_row()
    errors = engine.errors(*CPU_FILES)
    assert functions_that_miss("CODE_NEW", errors) == {
        "float_weight",
        "float_weights",
        "operand_of",
    }
    assert functions_that_miss("SCALES_NEW", errors) == {"group_scale", "group_min"}
    assert functions_that_miss("LB_KV_NEW", errors) == {
        "kv_level",
        "kv_levels",
        "nearest_kv_code",
        "kv_quantize",
    }


@needs_gcc
def test_new_kinds_of_codes_scales_and_caches_need_cases_in_cuda(engine):
    """The host's compiler reads the kernels with the emulator's headers, so nvcc is not needed."""
    engine.add_code_and_scale_kinds()
    engine.add_weight_type()
    engine.add_row("CODE_NEW", "SCALES_NEW")
    engine.add_kv_type()
    engine.add_kv_row()
    included = ("-include", "cuda/matmul/gemv.cu", "-include", "cuda/attention/heads.cu")
    together = (*included, "cuda/attention/attend.cu")
    errors = engine.errors(*together, compiler=("g++", "-std=c++17", "-x", "c++"))
    for complaint in ("unhandled integer code", "unhandled scales", "unhandled KV type"):
        assert f"static assertion failed: {complaint}" in errors
    assert re.search(r"heads\.cu:\d+:\d+: error: enumeration value 'LB_KV_NEW'", errors)
