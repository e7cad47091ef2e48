"""BroRL's mass balance: how one gradient step on a single softmax moves the probability of its correct tokens.

It is exact, to first order, for plain gradient descent on the logits. For sequences, Adam or clipping it is a proxy.
"""

from typing import NamedTuple

import numpy as np


class MassBalance(NamedTuple):
    """The three terms. The first two are never negative; the third has either sign."""

    sampled_correct: float
    sampled_wrong: float
    unsampled_coupling: float


def mass_balance(
    p: np.ndarray, correct: np.ndarray, sampled: np.ndarray, *, reward_correct: float = 1.0, reward_wrong: float = -1.0
) -> MassBalance:
    """Returns the three terms of the change in the correct mass, for a step of size eta on -(1/N) sum R_i p_i.

        dQpos = (eta/N) [ (Rc - S) Qneg A2 + (S - Rw) Qpos B2 + S (Qpos Uneg2 - Qneg Upos2) ]

    `correct` and `sampled` are boolean masks over the vocabulary. R is Rc >= 0 on the sampled correct tokens A,
    Rw <= 0 on the sampled wrong ones B, and 0 on the unsampled ones U. S = sum R_i p_i. Qpos and Qneg are the correct
    and the wrong mass. A2, B2, Upos2 and Uneg2 are sums of p^2 over A, B, and the correct and the wrong part of U.
    """
    if not reward_wrong <= 0 <= reward_correct:
        raise ValueError(f"need reward_wrong <= 0 <= reward_correct, not {reward_wrong} and {reward_correct}")
    a, b = p[correct & sampled], p[~correct & sampled]
    u_pos, u_neg = p[correct & ~sampled], p[~correct & ~sampled]
    q_pos, q_neg = a.sum() + u_pos.sum(), b.sum() + u_neg.sum()
    s = reward_correct * a.sum() + reward_wrong * b.sum()
    a2, b2, u_pos2, u_neg2 = (np.square(part).sum() for part in (a, b, u_pos, u_neg))
    return MassBalance(
        sampled_correct=float((reward_correct - s) * q_neg * a2),
        sampled_wrong=float((s - reward_wrong) * q_pos * b2),
        unsampled_coupling=float(s * (q_pos * u_neg2 - q_neg * u_pos2)),
    )


def expected_unsampled_square(p: np.ndarray, draws: int) -> np.ndarray:
    """Returns each token's expected part in Upos2 or Uneg2 after N draws. It is why a larger N shrinks the coupling.

    E[p^2 1(unsampled)] = p^2 (1 - p)^N
    """
    return p**2 * (1 - p) ** draws
