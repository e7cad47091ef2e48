import itertools
import math
import random
from fractions import Fraction

import numpy as np
import pytest

from verl_brorl.core.coverage import mixed_share, pass_at_k, powers_of_two


def counts_up_to_4096():
    rng = random.Random(0)
    for n in [4096, 4095, 512, *(rng.randint(3, 4096) for _ in range(40))]:
        for correct in {0, 1, 2, n - 1, n, rng.randint(0, n), rng.randint(0, min(n, 64))}:
            for k in {1, 2, n // 2, n - 1, n, rng.randint(1, n), rng.randint(1, min(n, 64))}:
                yield n, correct, k


def test_agrees_with_exact_integer_arithmetic():
    for n, correct, k in counts_up_to_4096():
        draws, all_wrong, all_right = math.comb(n, k), math.comb(n - correct, k), math.comb(correct, k)
        assert abs(pass_at_k(n, correct, k) - Fraction(draws - all_wrong, draws)) < 1e-12
        assert abs(mixed_share(n, correct, k) - Fraction(draws - all_wrong - all_right, draws)) < 1e-12


@pytest.mark.parametrize("n", [1, 2, 7])
def test_agrees_with_listing_every_draw(n):
    for correct, k in itertools.product(range(n + 1), range(1, n + 1)):
        draws = list(itertools.combinations([True] * correct + [False] * (n - correct), k))
        assert pass_at_k(n, correct, k) == pytest.approx(np.mean([any(draw) for draw in draws]))
        assert mixed_share(n, correct, k) == pytest.approx(np.mean([len(set(draw)) == 2 for draw in draws]))


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_is_unbiased(rate):
    n, k = 32, 8
    chances = [math.comb(n, c) * rate**c * (1 - rate) ** (n - c) for c in range(n + 1)]
    assert sum(p * pass_at_k(n, c, k) for c, p in enumerate(chances)) == pytest.approx(1 - (1 - rate) ** k)


def test_the_ends_are_exact():
    assert pass_at_k(512, 1, 512) == 1.0
    assert pass_at_k(512, 0, 512) == 0.0
    assert {mixed_share(10, correct, 1) for correct in range(11)} == {0.0}


def test_takes_numpy_counts():
    assert type(pass_at_k(np.int64(8), np.float32(2), np.int32(1))) is float


@pytest.mark.parametrize("function", [pass_at_k, mixed_share])
@pytest.mark.parametrize(
    "counts", [(0, 0, 1), (4, 5, 1), (4, -1, 1), (4, 2, 0), (4, 2, 5), (4, 1.5, 2), (4, np.nan, 1)]
)
def test_refuses_impossible_counts(function, counts):
    with pytest.raises(ValueError, match="0 <= correct <= n"):
        function(*counts)


def test_powers_of_two():
    assert [powers_of_two(n) for n in (0, 1, 7, 8)] == [[], [1], [1, 2, 4], [1, 2, 4, 8]]
