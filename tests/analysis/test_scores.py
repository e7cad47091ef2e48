import itertools

import numpy as np
import pytest

from verl_brorl.analysis.scores import pair_up
from verl_brorl.run_log import ProblemCount


def counts(source, samples, **correct):
    return [ProblemCount(source, problem, samples, right) for problem, right in correct.items()]


def test_pairs_by_id_and_counts_what_is_left_out():
    pairing = pair_up(counts("s", 4, a=0, b=1, c=0, d=2, old=1), counts("s", 4, new=4, d=1, c=1, b=0, a=3))["s"]
    assert pairing.only_after_and_before() == (2, 1)
    assert pairing.unpaired == 2


def test_more_samples_alone_gain_nothing():
    pairing = pair_up(counts("s", 2, a=0, b=1), counts("s", 6, a=1, b=2))["s"]
    a, b = ([any(draw) for draw in itertools.combinations(np.arange(6) < right, 2)] for right in (1, 2))
    assert pairing.ks == [1, 2]
    assert pairing.only_after_and_before() == pytest.approx((np.mean(a), 1 - np.mean(b)))


def test_k_goes_up_to_the_number_of_samples():
    assert pair_up([], counts("s", 6, a=1))["s"].ks == [1, 2, 4, 6]


def test_sources_are_pooled_only_where_several_are_comparable():
    x, y, z = (counts(source, 2, same_id=1) for source in "xyz")
    assert list(pair_up(x + y, x + z)) == ["x", "y", "z"]
    assert pair_up(x + y, z + y + x)[None].after == y + x
    assert pair_up([], x + y)[None].after == x + y
