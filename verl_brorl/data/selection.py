"""Which rows go to which file, decided from one fingerprint a row."""

import numpy as np

from verl_brorl.errors import UsageError


def first_of_each(problems: np.ndarray, has_expert: np.ndarray) -> np.ndarray:
    """A mask of one row for each problem: its first with an expert, or else its first."""
    order = np.argsort(~has_expert, kind="stable")
    _, first = np.unique(problems[order], return_index=True)
    mask = np.zeros(len(problems), dtype=bool)
    mask[order[first]] = True
    return mask


def validation_mask(problems: np.ndarray, size: float, seed: int) -> np.ndarray:
    """A mask of `size` problems, or that share of them if below 1. Copies of a problem stay together."""
    distinct = np.unique(problems)
    count = max(1, round(size * len(distinct))) if size < 1 else int(size)
    if count >= len(distinct):
        raise UsageError(f"--val-size {size:g} leaves none of the {len(distinct):,} distinct prompts for training")
    return np.isin(problems, np.random.default_rng(seed).choice(distinct, count, replace=False))
