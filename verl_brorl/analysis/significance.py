"""Intervals and tests that hold on few problems, and at scores of 0% and 100%."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.05
_RESAMPLES = 4096
_MANY_PROBLEMS = 50  # that differ. From here on, the t-test is as good as the permutation test


class Difference(NamedTuple):
    """A difference of scores, with its two-sided `p` and its interval, of 95% unless another was asked for."""

    mean: float
    low: float
    high: float
    p: float

    @property
    def is_clear(self) -> bool:
        """Returns whether the difference is significant: p is below 0.05, and the interval excludes 0."""
        return self.p < LEVEL and not self.low <= 0 <= self.high


def score_interval(rates: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """Returns the weighted mean of the problems' pass rates, and its Clopper-Pearson interval.

    A problem counts as one trial however many samples it has. Unequal weights lower the count, by Kish's formula.
    """
    mean, trials = float(np.clip(rates @ weights, 0, 1)), 1 / (weights @ weights)
    right, wrong = mean * trials, (1 - mean) * trials
    low = stats.beta.ppf(LEVEL / 2, right, wrong + 1) if right > 1e-9 else 0.0
    return mean, low, stats.beta.isf(LEVEL / 2, right + 1, wrong) if wrong > 1e-9 else 1.0


def over_problems(differences: np.ndarray, weights: np.ndarray, confidence: float = 1 - LEVEL) -> Difference:
    """Tests two models' differences on the same problems, by flipping their signs.

    With one sample a problem, that is McNemar's exact test. The interval is Bonett and Price's: it adds a problem that
    each model wins, so that it is never empty.
    """
    terms = np.round(differences, 12) * weights * len(weights)
    won = np.abs(terms).max() or 1.0
    low, high = stats.ttest_1samp(np.append(terms, [won, -won]), 0).confidence_interval(confidence)
    mean = float(terms.mean())
    return Difference(mean, max(-1.0, min(low, mean)), min(1.0, max(high, mean)), _sign_flip_p(terms[terms != 0]))


def _sign_flip_p(terms: np.ndarray) -> float:
    """Returns the two-sided p-value of a paired permutation test, or of a binomial test or t-test that is as good."""
    if not len(terms):
        return 1.0
    if np.allclose(np.abs(terms), abs(terms[0])):
        return stats.binomtest(int((terms > 0).sum()), len(terms)).pvalue
    if (terms**2).sum() ** 2 / (terms**4).sum() >= _MANY_PROBLEMS:
        return stats.ttest_1samp(terms, 0).pvalue
    options = {"permutation_type": "samples", "n_resamples": _RESAMPLES, "batch": 1 + 10**6 // len(terms)}
    return stats.permutation_test([terms], np.sum, rng=0, **options).pvalue


def over_seeds(control: np.ndarray, treated: np.ndarray) -> Difference | None:
    """Applies Welch's t-test to the seeds' scores. Returns None where a side has one seed, or neither varies."""
    if min(len(control), len(treated)) < 2 or max(np.ptp(control), np.ptp(treated)) < 1e-12:
        return None
    with warnings.catch_warnings(action="ignore"):  # where one side does not vary, as when every seed reaches 100%
        test = stats.ttest_ind(treated, control, equal_var=False)
    low, high = np.clip(test.confidence_interval(1 - LEVEL), -1, 1)
    return Difference(treated.mean() - control.mean(), low, high, test.pvalue)


def most_conservative(mean: float, cases: Sequence[Difference]) -> Difference:
    """Returns what holds whichever of the cases is true: their widest interval, and their largest p."""
    have_one_sign = len({np.sign(case.mean) for case in cases}) == 1
    p = max(case.p for case in cases) if have_one_sign else 1.0
    return Difference(mean, min(case.low for case in cases), max(case.high for case in cases), p)
