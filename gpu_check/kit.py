"""Gathers the wheels that the check needs on a host with no network.

python -m gpu_check.kit 3.12
"""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_check import KIT, ROOT

VERSION_FILE = KIT / "python-version"
OWN_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
MIN_PYTHON_MINOR = 11
# pip takes only the platform tags that are named. llguidance needs glibc 2.31, as Ubuntu 20.04 has.
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 32)] + ["manylinux2014_x86_64"]
# These serve only downloads and OpenAI's token ids, and a kit should be small enough to send.
UNUSED_PACKAGES = ("hf_xet", "tiktoken", "regex")


def requirements() -> list[str]:
    """Lists the packages that are needed to build, run and test lucebox."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    return [
        *project["build-system"]["requires"],
        *project["project"]["dependencies"],
        *project["dependency-groups"]["test"],
    ]


def python_version() -> str | None:
    """Returns the version of Python that the kit is for, or None if there is no kit."""
    return VERSION_FILE.read_text() if VERSION_FILE.exists() else None


def offline_advice() -> str:
    if version := python_version():
        return (
            f"build/kit is for Python {version}, and this is {OWN_VERSION}: "
            f"add PYTHON={version}, or bring the kit of make gpu-kit PYTHON={OWN_VERSION}"
        )
    return f"with no network, bring build/kit (make gpu-kit PYTHON={OWN_VERSION})"


def gather(python: str) -> None:
    """The kit appears whole, so that a broken download leaves the last one as it was."""
    KIT.parent.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=KIT.parent) as scratch:
        environment = Path(scratch, "venv")
        wheels = Path(scratch, "wheels")
        venv.create(environment, with_pip=True, symlinks=True)
        download = [str(environment / "bin/python"), "-m", "pip", "download", "--quiet"]
        target = ["--only-binary=:all:", f"--python-version={python}", "--implementation=cp"]
        target += [f"--platform={platform}" for platform in PLATFORMS]
        # The kit includes pip, which a host's Python may lack.
        subprocess.run([*download, *target, "--dest", wheels, "pip", *requirements()], check=True)
        for wheel in wheels.iterdir():
            if wheel.name.partition("-")[0] in UNUSED_PACKAGES:
                wheel.unlink()
        (wheels / VERSION_FILE.name).write_text(python)
        shutil.rmtree(KIT, ignore_errors=True)
        wheels.rename(KIT)
    sizes = [wheel.stat().st_size for wheel in KIT.glob("*.whl")]
    print(f"build/kit has {len(sizes)} wheels for Python {python}, {sum(sizes) / 1e6:.1f} MB")


def _parse_version(text: str) -> str:
    match = re.fullmatch(r"(?:python)?3\.(\d+)(\.\d+)?", text)
    if not match or int(match[1]) < MIN_PYTHON_MINOR:
        raise argparse.ArgumentTypeError(f"'{text}' is not a version from 3.11 on, such as 3.12")
    return f"3.{match[1]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make gpu-kit")
    parser.add_argument("PYTHON", nargs="?", default=OWN_VERSION, type=_parse_version)
    try:
        gather(parser.parse_args().PYTHON)
    except subprocess.CalledProcessError:
        sys.exit("gpu-kit: the wheels could not be gathered; the reason stands above")
