"""The engine's suites on CPUs that this machine lacks.

Needs Debian on x86-64, with qemu-user, gcc-aarch64-linux-gnu and libsimde-dev.
"""

import os
import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

from lucebox.engine import kernel_sets
from support import foreign
from support.foreign import CROSS_COMPILER, ROOT, arm_python, build, run
from support.pool import build_probe, run_probe

TOOLS = "apt-get", "qemu-aarch64", "qemu-x86_64", CROSS_COMPILER
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.machine() != "x86_64" or not all(map(shutil.which, TOOLS)),
        reason=f"needs x86-64, with {', '.join(TOOLS)}",
    ),
]
OPS = "tests/engine/test_ops.py", "tests/engine/test_matmul.py"
SAME_BITS = "tests/engine/test_same_bits.py"
SAMPLING = "tests/engine/test_sampling.py"
SUITES = *OPS, SAME_BITS, SAMPLING
# That test takes most of the time under qemu, and runs no kernel that the others miss.
BRIEF = "not scattered_pages"
FALLBACKS = ["portable", "reference"]


def run_python(python, library, *argv):
    variables = {"LUCEBOX_ENGINE_LIBRARY": str(library), "OPENBLAS_NUM_THREADS": "1"}
    return run(*python, *argv, cwd=ROOT, env=os.environ | variables)


def kernel_sets_of(python, library):
    script = "from lucebox.engine import kernel_sets; print(*kernel_sets())"
    return run_python(python, library, "-c", script).split()


def assert_passes(python, library, selection, *suites):
    """Runs the selected tests with this library. pytest also fails if it selects none."""
    options = "-q", "-p", "no:schemathesis"  # That plugin is compiled for this CPU.
    print(run_python(python, library, "-m", "pytest", *options, "-k", selection, *suites))


def edited_build(folder, *edits):
    """Builds a copy of the engine. Each edit is a file under cpu/, a text and its replacement."""
    shutil.copytree(ROOT / "engine_c", folder / "engine_c")
    shutil.copy(ROOT / "CMakeLists.txt", folder)
    for name, old, new in edits:
        path = folder / "engine_c/cpu" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    return build(folder / "build", "-DCMAKE_C_FLAGS=-Wno-psabi", source=folder)


@pytest.fixture(scope="module")
def x86_library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("x86"))


@pytest.fixture(scope="module")
def arm_library(tmp_path_factory):
    return foreign.cross_build(tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="module")
def arm_root(pytestconfig):
    """Returns a folder with Python for arm64, which is kept between runs."""
    root = pytestconfig.cache.mkdir("arm64")
    if not (root / "wheels").exists():
        foreign.unpack_python(root)
    return root


@pytest.fixture(scope="module")
def old_numpy(tmp_path_factory):
    """From 2.4 on, NumPy needs a newer CPU than the engine does."""
    folder = tmp_path_factory.mktemp("numpy")
    run(sys.executable, "-m", "pip", "install", "--target", folder, "numpy<2.4")
    return folder


def test_neon(arm_root, arm_library):
    python = arm_python(arm_root, "neoverse-n1")
    assert kernel_sets_of(python, arm_library) == ["neon", *FALLBACKS]
    # test_neon_through_simde runs the other models.
    of_two_models = "not same_bits or llama3-q8_0 or wide"
    assert_passes(python, arm_library, f"neon and ({of_two_models})", *SUITES)


def test_neon_through_simde(tmp_path):
    if "avx2" not in kernel_sets() or not Path("/usr/include/simde").exists():
        pytest.skip("needs AVX2 and libsimde-dev")
    assert_passes([sys.executable], foreign.simde_build(tmp_path), "neon", *SUITES)


def test_arm_without_dot_products(arm_root, arm_library):
    python = arm_python(arm_root, "cortex-a53")
    assert kernel_sets_of(python, arm_library) == FALLBACKS
    assert_passes(python, arm_library, f"portable and {BRIEF}", *OPS, SAMPLING)


@pytest.mark.parametrize(
    ("cpu", "sets"), [("core2duo", []), ("SandyBridge", []), ("Haswell", ["avx2"])]
)
def test_one_build_runs_on_older_x86(x86_library, old_numpy, cpu, sets):
    # The host may name BLAS kernels for NumPy that this CPU cannot run.
    variables = "-E", f"PYTHONPATH={old_numpy}", "-U", "OPENBLAS_CORETYPE"
    python = "qemu-x86_64", "-cpu", cpu, *variables, sys.executable
    assert kernel_sets_of(python, x86_library) == [*sets, *FALLBACKS]
    fastest = sets[0] if sets else "portable"
    assert_passes(python, x86_library, f"{fastest} and {BRIEF}", *OPS, SAMPLING)


def test_avxvnni(x86_library, tmp_path):
    """qemu lacks AVX-VNNI. AVX-512 has the same two instructions under another encoding."""
    library = x86_library
    if "avxvnni" not in kernel_sets():
        if "avx512" not in kernel_sets():
            pytest.skip("needs a CPU with VNNI of either kind")
        encoding = "kernels/avxvnni.c", "%{vex%}", "%{evex%}"
        library = edited_build(tmp_path, encoding, ("backend.c", "has_avx_vnni", "has_avx512_vnni"))
    assert_passes([sys.executable], library, "avxvnni", *SUITES)


def test_the_tiles_of_avx512_on_plain_vectors(tmp_path):
    """qemu lacks AVX-512. This gives the portable set its lanes, heights and unsigned codes."""
    edits = {
        "LANES 4": "LANES 16",
        "QUANT_ROWS = 2": "QUANT_ROWS = 6",
        "FLOAT_ROWS = 4": "FLOAT_ROWS = 12",
        "BYTE_BIAS = 0": "BYTE_BIAS = 128",
        "table[bytes[i]]": "(int8_t)(table[bytes[i]] + BYTE_BIAS)",
        "return fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3]))": (
            "float x = v[0]; EACH_LANE x = fmaxf(x, v[i]); return x"
        ),
        "return (v[0] + v[2]) + (v[1] + v[3])": "float x = 0; EACH_LANE x += v[i]; return x",
        "(shorts)vi_shift_left(codes, 8) >> 8": "(shorts)codes & 255",
        "(shorts)codes >> 8": "(shorts)codes >> 8 & 255",
        "sum, (vi)(even + odd),": "vi_dot_pairs(sum, (vi)even, vi_splat(0x10001)), (vi)odd,",
        "INLINE vi vi_dot(": "static __attribute__((noinline)) vi vi_dot(",  # compiles faster
    }
    library = edited_build(tmp_path, *(("kernels/portable.c", *edit) for edit in edits.items()))
    assert_passes([sys.executable], library, "portable", *OPS, SAME_BITS)


def test_avxvnni_holds_no_instruction_of_avx512(x86_library):
    (path,) = x86_library.parent.rglob("avxvnni.c.o")
    code = run("objdump", "-d", "--insn-width=15", path)
    assert "{vex} vpdpbusd" in code
    assert not re.search(r":\t62 ", code)  # the first byte of every EVEX instruction


def test_an_assembler_without_avxvnni_still_builds(tmp_path):
    library = build(tmp_path, "-DCMAKE_C_FLAGS=-O0 -Wa,-march=+noavx_vnni")
    assert not list(tmp_path.rglob("avxvnni.c.o"))
    assert kernel_sets_of([sys.executable], library) == [s for s in kernel_sets() if s != "avxvnni"]


def test_the_pool_orders_memory_as_a_weaker_cpu_needs(tmp_path):
    """qemu keeps the host's strong order. ThreadSanitizer assumes only what C promises."""
    probe = build_probe(tmp_path, "-fsanitize=thread", "-g")
    counts, _ = run_probe(["setarch", "-R", probe], "every-length", 5, 2000)
    assert counts == list(range(2000, 0, -1))
    assert run_probe(["setarch", "-R", probe], "stalled", 5, 200)[0] == [1] * 200
