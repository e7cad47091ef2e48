import sys
from pathlib import Path

import pytest

from verl_brorl.methods.prorl import KeepRate, groups_needed

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))


def test_a_running_group_is_not_overtaken_by_later_ones():
    assert groups_needed([None, True, False, True, True], 2) == 4
    assert groups_needed([None, True, False], 2) is None


def test_the_first_round_follows_the_running_share():
    rate = KeepRate()
    assert rate.groups_to_start([], 128) == 128
    rate.update([True, False] * 128)
    assert 256 <= rate.groups_to_start([], 128) <= 272


def test_groups_that_finish_early_do_not_sway_the_estimate():
    assert KeepRate(kept=100, judged=200).groups_to_start([None] * 270 + [False] * 100, 128) == 0


@pytest.mark.costly
def test_128_groups_at_62_percent_take_few_groups_and_rounds():
    from sampling import simulate

    results = simulate(steps=25)
    stock_groups, _ = results.pop("stock")
    for groups, rounds in results.values():
        assert groups <= 226 < stock_groups
        assert rounds <= 3
