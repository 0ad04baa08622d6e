"""`make gpu-check`: proves the CUDA back end on a card, with no network. See docs/gpu-check.md.

It starts in the host's own Python with nothing installed. Only card.py and layers.py import
lucebox, and they run in the environment that the first stage makes.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KIT = ROOT / "build/kit"
WORK = ROOT / "build/gpu-check"
