"""Other builds of the engine, and an aarch64 Python to load them under qemu-user."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
CROSS_COMPILER = "aarch64-linux-gnu-gcc"
PYTHON = "python{}.{}".format(*sys.version_info)
# The engine's tests import these packages with compiled code. All others are shared with the host.
NATIVE_PACKAGES = (
    "cffi|hypothesis|jiter|llguidance|ml.dtypes|numpy|orjson|pillow|psutil|pydantic.core|"
    "rpds.py|safetensors|tokenizers"
)


def run(*argv, **options):
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout


def build(folder, *options, source=ROOT):
    """Builds the engine as an install does, but with warnings as errors."""
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    strict = "-DCMAKE_BUILD_TYPE=Release", "-DLUCEBOX_WERROR=ON"
    run(cmake, "-S", source, "-B", folder, *strict, *options)
    run(cmake, "--build", folder, "-j", os.cpu_count())
    return folder / "liblucebox_engine.so"


def cross_build(folder):
    system = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    return build(folder, *system, f"-DCMAKE_C_COMPILER={CROSS_COMPILER}")


def simde_build(folder):
    """Builds the NEON kernels for an x86 CPU through SIMDe, which runs far faster than qemu."""
    engine = ROOT / "engine_c"
    library = folder / "liblucebox_engine.so"
    source = (engine / "cpu/kernels/neon.c").read_text()
    intrinsic = "(sum = vdotq_laneq_s32(sum, codes, x, lane))"
    (folder / "neon.c").write_text(re.sub(r"\(\{ __asm__.*\}\)", intrinsic, source))
    sources = *engine.glob("core/*.c"), *engine.glob("cpu/*.c"), engine / "cpu/kernels/portable.c"
    includes = (f"-I{path}" for path in (engine, engine / "include", ROOT / "tests/support/simde"))
    flags = "-O2 -shared -fPIC -mavx2 -mfma -mf16c -ffp-contract=off -flax-vector-conversions"
    defines = "-DWITH_NEON", "-Dhas_dotprod()=true"
    run(
        "cc", *flags.split(), *defines, *includes, *sources, folder / "neon.c", "-lm", "-o", library
    )
    return library


def unpack_python(root):
    """Unpacks Debian's arm64 Python and matching wheels in `root`, installing nothing."""
    state = root / "apt"
    for name in ("lists", "archives"):
        (state / name / "partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Debug::NoLocking": 1,
    }
    apt = "apt-get", *(f"-o{name}={value}" for name, value in options.items())
    run(*apt, "update")
    run(*apt, "install", "-y", "--download-only", "--no-install-recommends", PYTHON, "libstdc++6")
    for package in state.glob("archives/*.deb"):
        run("dpkg", "--extract", package, root)

    native = [package for package in distributions() if re.fullmatch(NATIVE_PACKAGES, package.name)]
    pins = [f"{package.name}=={package.version}" for package in native]
    tags = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_28", "_2_31", "_2_34")]
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"
    run(*pip, *tags, "--upgrade", "--target", root / "wheels", *pins)


def arm_python(root, cpu):
    """Returns the command that starts the unpacked Python on an emulated `cpu`."""
    site_packages = [folder for folder in sys.path if folder.endswith("site-packages")]
    path = os.pathsep.join(map(str, [root / "wheels", ROOT, *site_packages]))
    qemu = "qemu-aarch64", "-cpu", cpu, "-L", root, "-E", f"PYTHONPATH={path}"
    return [*qemu, root / "usr/bin" / PYTHON]
