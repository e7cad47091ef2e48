"""What k samples of a problem would have shown, estimated without bias from n >= k samples of it."""

import numpy as np


def pass_at_k(n: int, correct: int, k: int) -> float:
    """Returns the chance that k of the n samples, drawn without replacement, hold a right one.

    pass@k = 1 - C(n - correct, k) / C(n, k)
    """
    _check_counts(n, correct, k)
    return 1.0 - _chance_to_miss(n, correct, k)


def mixed_share(n: int, correct: int, k: int) -> float:
    """Returns the chance that k of the n samples, drawn without replacement, hold both a right and a wrong one.

    mixed@k = 1 - [C(n - correct, k) + C(correct, k)] / C(n, k)
    """
    _check_counts(n, correct, k)
    if k == 1:  # Exactly 0, where the formula leaves a rounding error.
        return 0.0
    return 1.0 - _chance_to_miss(n, correct, k) - _chance_to_miss(n, n - correct, k)


def powers_of_two(n: int) -> list[int]:
    """Returns 1, 2, 4 ... up to and including n."""
    return [1 << exponent for exponent in range(int(max(n, 0)).bit_length())]


def _chance_to_miss(n: int, marked: int, k: int) -> float:
    """Returns the chance that k draws from n miss all `marked` items: C(n - marked, k) / C(n, k)."""
    # The chance is at most exp(-marked k / n), and float64 cannot tell 1 - exp(-40) from 1.
    if marked + k > n or marked * k > 40 * n:
        return 0.0
    fewer, more = sorted((marked, k))  # the formula is symmetric in the two, so the shorter product serves
    return float(np.prod(1.0 - more / (n - np.arange(fewer))))


def _check_counts(n: int, correct: int, k: int) -> None:
    """Raises a ValueError unless the counts are whole numbers from which pass@k can be estimated."""
    if not (0 <= correct <= n and 1 <= k <= n and all(count % 1 == 0 for count in (n, correct, k))):
        raise ValueError(f"need whole numbers with 0 <= correct <= n and 1 <= k <= n, not {n=}, {correct=}, {k=}")
