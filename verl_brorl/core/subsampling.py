"""Drawing a fixed number of rows so that weighting each by 1 / probability leaves any sum over rows unbiased."""

import numpy as np
from numpy.typing import NDArray

# No row counts as smaller than this part of the mean size: rows without an advantage still carry KL and entropy.
SIZE_FLOOR = 0.1


def inclusion_probabilities(sizes: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Returns each row's chance of being drawn, min(1, c max(size, floor)), with c such that they sum to `count`."""
    if count >= len(sizes):
        return np.ones(len(sizes))
    sizes = np.maximum(sizes, SIZE_FLOOR * sizes.mean()) if sizes.any() else np.ones(len(sizes))
    descending = np.sort(sizes)[::-1]
    # Entry j is c if exactly the j largest rows are capped. The first that leaves row j uncapped is consistent.
    scales = (count - np.arange(count)) / np.cumsum(descending[::-1])[::-1][:count]
    return np.minimum(1.0, scales[np.argmax(scales * descending[:count] <= 1)] * sizes)


def systematic_sample(probabilities: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.intp]:
    """Draws the indices of sum(pi) distinct rows, in which row i appears with probability pi_i (Madow's method)."""
    order = rng.permutation(len(probabilities))
    points_passed = np.floor(np.cumsum(probabilities[order]) + rng.random())
    return order[np.diff(points_passed, prepend=0) > 0]
