"""Tells expressions apart by evaluating their difference, with no threshold below which it counts as zero."""

from typing import Any

import sympy
from sympy.core.evalf import PrecisionExhausted


def differ(first: Any, second: Any) -> bool:
    """Whether two expressions are certainly unequal, by however little. math-verify drops what is below 1e-15."""
    if first == second or not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (first, second)):
        return False
    if any(side.is_Symbol and len(side.name) > 1 for side in (first, second)):
        return _letters(first) != _letters(second)
    difference = first.doit() - second.doit()
    return is_nonzero(difference.subs(point(difference.free_symbols, 0)))


def _letters(value: Any) -> list[str]:
    return sorted(str(value).lower().replace("*", ""))


def point(symbols: Any, index: int) -> dict[Any, Any]:
    """Arbitrary values for the symbols; another set for each index."""
    return {
        symbol: sympy.Rational(17 + (6 + index) * i, 11 + 2 * index) for i, symbol in enumerate(sympy.ordered(symbols))
    }


def is_nonzero(number: Any) -> bool:
    try:
        size = abs(number.evalf(5, strict=True, maxn=1000))
    except PrecisionExhausted:
        return False
    return bool(size.is_Float and size != 0)
