import numpy as np
import pytest

from verl_brorl import core


@pytest.mark.parametrize("seed", range(30))
def test_probabilities_are_proportional_to_size_up_to_the_cap(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(0, 2, 40) * (rng.random(40) < 0.7)
    count = int(rng.integers(1, 40))
    chances = core.inclusion_probabilities(sizes, count)
    assert chances.sum() == pytest.approx(count)
    assert 0 < chances.min() <= chances.max() <= 1
    floored = np.maximum(sizes, 0.1 * sizes.mean())
    assert chances == pytest.approx(np.minimum(1, floored * chances.min() / floored.min()))
    drawn = core.systematic_sample(chances, rng)
    assert len(set(drawn)) == len(drawn) == count


def test_rows_without_advantages_are_drawn_evenly():
    assert core.inclusion_probabilities(np.zeros(8), 2).tolist() == [0.25] * 8
    assert core.inclusion_probabilities(np.zeros(2), 8).tolist() == [1, 1]


def test_each_row_is_drawn_as_often_as_its_probability_says():
    rng, draws = np.random.default_rng(0), 20_000
    chances = core.inclusion_probabilities(np.array([0, 0.1, 0.2, 0.5, 1, 1, 9]), 3)
    frequency = np.bincount(np.concatenate([core.systematic_sample(chances, rng) for _ in range(draws)])) / draws
    assert (abs(frequency - chances) <= 4 * np.sqrt(chances * (1 - chances) / draws)).all()
