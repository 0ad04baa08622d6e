"""The expert cache's rule on real routing."""

import pytest
from expert_cache import GRANITE, RESIDENT_SHARES, hit_rates
from routing import record

pytestmark = pytest.mark.slow


def test_it_is_within_two_points_of_lru_and_of_hindsight(monkeypatch):
    monkeypatch.setenv("LUCEBOX_MODEL", GRANITE)
    for traffic, turns in record().items():
        assert sum(len(turn.decode) for turn in turns) > 1000
        for share in RESIDENT_SHARES:
            rates = hit_rates(turns, share)
            print(traffic, share, rates)
            assert rates.ours >= max(rates.lru, rates.hindsight) - 0.02
            assert rates.hindsight > share + 0.1, "real routing has favourites"
