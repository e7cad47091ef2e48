import itertools

import numpy as np
import pytest
from scipy import stats

from support.simulated import Trial
from verl_brorl.analysis.significance import over_problems, over_seeds, score_interval


def equal_weights(count):
    return np.full(count, 1 / count)


@pytest.mark.parametrize(("won", "lost", "p"), [(4, 0, 0.125), (0, 6, 1 / 32), (0, 0, 1), (8, 2, 112 / 1024)])
def test_with_one_sample_a_problem_the_test_is_mcnemars_exact_one(won, lost, p):
    difference = over_problems(np.repeat([1.0, -1, 0], [won, lost, 30 - won - lost]), equal_weights(30))
    assert (difference.mean, difference.p) == pytest.approx(((won - lost) / 30, p))
    assert difference.is_clear == (p < 0.05) == (not difference.low < 0 < difference.high)
    # Bonett and Price (2012) take the normal quantile, where we take Student's.
    first, second = (won + 1) / 32, (lost + 1) / 32
    margin = 1.96 * ((first + second - (first - second) ** 2) / 32) ** 0.5
    assert (difference.high - difference.low) / 2 == pytest.approx(margin, rel=0.07)


def test_graded_and_weighted_differences_are_tested_by_all_flips_of_their_signs():
    differences, weights = np.array([0.5, 0.25, -0.125, 1, 0, 0.25, 0.75]), np.array([3, 3, 2, 1, 1, 1, 1]) / 12
    flipped = [abs(signs @ (differences * weights)) for signs in np.array([*itertools.product([1, -1], repeat=7)])]
    difference = over_problems(differences, weights)
    assert difference.mean == pytest.approx(differences @ weights)
    assert difference.p == pytest.approx(np.mean(np.array(flipped) >= differences @ weights - 1e-12))


def test_many_problems_get_the_p_of_a_permutation_test():
    rng = np.random.default_rng(0)
    differences = rng.integers(-4, 5, 400) / 16 + 0.01
    flipped = np.abs(rng.choice([-1, 1], (10_000, 400)) @ differences)
    expected = np.mean(flipped >= abs(differences.sum()))
    assert over_problems(differences, equal_weights(400)).p == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("right", [0, 4, 30])
def test_a_scores_interval_is_the_exact_binomial_one_even_at_its_ends(right):
    exact = stats.binomtest(right, 30).proportion_ci()
    assert score_interval(np.arange(30) < right, equal_weights(30)) == pytest.approx((right / 30, *exact))


def test_seeds_get_welchs_test_if_they_can():
    # Student's sleep data, as R's t.test prints it: p = 0.07939, interval -0.2054832 to 3.3654832.
    control = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]) / 10
    treated = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]) / 10
    assert over_seeds(control, treated) == pytest.approx((0.158, -0.02054832, 0.33654832, 0.07939), rel=1e-4)
    assert over_seeds(control, treated[:1]) is over_seeds(np.zeros(3), np.ones(3)) is None


@pytest.mark.costly
@pytest.mark.parametrize(
    ("trial", "least", "most"),
    [
        (Trial(), 0, 0.08),
        (Trial(validations=1), 0, 0.08),
        (Trial(seeds=1, samples=1, validations=2), 0, 0.08),
        (Trial(gap=0.8), 0.8, 1),
    ],
)
def test_equal_methods_with_uneven_costs_are_seldom_called_different_and_a_gap_is_found(trial, least, most):
    verdicts, _ = trial.outcomes(100)
    assert least <= (verdicts.count("ahead") + verdicts.count("behind") * (not trial.gap)) / 100 <= most
