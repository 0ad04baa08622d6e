"""`make gpu-check`: tests and times the CUDA back end with no network. See docs/gpu-check.md.

It starts in the host's own Python with nothing installed. Only host_gpu.py, layers.py and
encoders.py import lucebox, and they run in the environment that the first stage makes.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KIT = ROOT / "build/kit"
WORK = ROOT / "build/gpu-check"
