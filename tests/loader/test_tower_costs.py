"""A tower that nobody named must not make text worse. The plans are dry runs of real shapes."""

import pytest

from lucebox.checkpoint.locate import Location
from lucebox.loader.tower_choice import Planned, add_tower
from lucebox.models import build_graph, open_checkpoint
from lucebox.settings import Settings
from support import vision
from support.fitting import plan_for, qwen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.write_smolvlm(tmp_path_factory.mktemp("costs"))


@pytest.mark.parametrize(
    ("card", "left", "settings", "cost"),
    [
        (24, 23, {}, None),
        (24, 21, {}, "a context of only"),
        (24, 23, {"max_ctx": 65536}, "a coarser KV cache"),
        (21.5, 20.5, {}, "state slots"),
        pytest.param(14, 13, {}, "from the GPU to the CPU", marks=pytest.mark.slow),
    ],
)
def test_what_a_tower_may_cost(folder, card, left, settings, cost):
    """A smaller card stands for what the tower leaves."""
    plain, seeing = (plan_for(qwen("27b"), [size], **settings) for size in (card, left))
    text_only = Planned(build_graph(open_checkpoint(folder)), plain)
    found = add_tower(text_only, Location(folder), Settings(**settings), lambda _: seeing)
    if cost:
        assert found.plan is plain and cost in found.no_vision.reason
        assert found.no_vision.reason.endswith(f"--mmproj {folder}")
    else:
        assert found.plan is seeing and found.model_graph.tower
