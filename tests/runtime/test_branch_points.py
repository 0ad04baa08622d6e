"""An editor's keystrokes against the state checkpoints of a recurrent model."""

import pytest

from lucebox.engine import CacheUnit
from support import families

FILES = [1] * 100


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return families.write(tmp_path_factory.mktemp("hybrid"), "qwen35")


def cached_when_typing(on, prefix):
    before = FILES + prefix
    points = (len(FILES), len(before))
    return on.ask([*before, 3, 4], 2, branch_points=points).stats.cached_tokens


def test_typing_does_not_age_the_state_after_the_extra_files(rig, hybrid):
    unit_bytes = rig(hybrid).model.program.unit_bytes
    budget = 5 * unit_bytes(CacheUnit.SLOT) + 8 * unit_bytes(CacheUnit.PAGE)
    on = rig(hybrid, prefix_cache_budget=budget)
    for count in range(1, 20):
        cached_when_typing(on, [2] * count)
    assert cached_when_typing(on, [5]) == len(FILES)


@pytest.mark.parametrize("slots", [2, 4])
def test_typing_needs_only_two_state_slots(rig, hybrid, slots):
    on = rig(hybrid, limits={"slots": slots})
    cached = [cached_when_typing(on, [2] * count) for count in (1, 1, 2, 150, 151, 152)]
    assert cached[-2:] == [len(FILES) + 150, len(FILES) + 151]
