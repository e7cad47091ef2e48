"""Conditions that a pair must meet besides math-verify's, for the ways in which it is known to be too generous."""

from fractions import Fraction
from itertools import combinations
from typing import Any

import sympy
from sympy.core.evalf import PrecisionExhausted
from sympy.core.function import AppliedUndef


def confirms(gold: Any, answer: Any) -> bool:
    if _is_relation(gold) and _is_relation(answer):
        return _relations_agree(gold, answer)
    if _is_equation(answer):
        return _names_a_value(answer) and confirms(gold, _sides(answer)[-1])
    if _is_equation(gold):
        return not isinstance(_sides(gold)[0], sympy.Add) and confirms(_sides(gold)[-1], answer)
    gold_parts, parts = _parts(gold), _parts(answer)
    if gold_parts is None and parts is None:
        return not _differ(gold, answer)
    gold_parts, parts = gold_parts or [gold], parts or [answer]
    if len(gold_parts) == len(parts) and _order_matters(gold, answer):
        return all(map(confirms, gold_parts, parts))
    if isinstance(answer, sympy.Interval) and isinstance(gold, sympy.FiniteSet):
        return False
    return all(any(confirms(g, a) for g in gold_parts) for a in parts)


def _order_matters(gold: Any, answer: Any) -> bool:
    """`x = 1, y = 2` is not answered by `2, 1`, nor the point (1, 2) by the list `2, 1`."""
    if not isinstance(gold, sympy.FiniteSet):
        return not isinstance(gold, sympy.Union)
    if isinstance(answer, sympy.Tuple):
        return True
    named = [len({part.lhs for part in _parts(side) or [] if isinstance(part, sympy.Eq)}) for side in (gold, answer)]
    return named[0] > 1 and named[1] == 0


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, sympy.MatrixBase):
        return list(value)
    if isinstance(value, sympy.Interval):
        return [value.start, value.end]
    if isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.Union):
        return list(getattr(value, "_unsorted_args", value.args))
    return None


def _differ(first: Any, second: Any) -> bool:
    """Whether two expressions are certainly unequal, by however little. math-verify drops what is below 1e-15."""
    if first == second or not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (first, second)):
        return False
    if any(side.is_Symbol and len(side.name) > 1 for side in (first, second)):
        return _letters(first) != _letters(second)
    difference = first.doit() - second.doit()
    return _is_nonzero(difference.subs(_point(difference.free_symbols, 0)))


def _point(symbols: Any, index: int) -> dict[Any, Any]:
    """Arbitrary values for the symbols; another set for each index."""
    return {
        symbol: sympy.Rational(17 + (6 + index) * i, 11 + 2 * index) for i, symbol in enumerate(sympy.ordered(symbols))
    }


def _is_nonzero(number: Any) -> bool:
    try:
        size = abs(number.evalf(5, strict=True, maxn=1000))
    except PrecisionExhausted:
        return False
    return bool(size.is_Float and size != 0)


def _are_proportional(gold: Any, answer: Any) -> bool:
    """Whether two relations are one up to a factor. math-verify equates any two for which it finds no solution."""
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (*gold.args, *answer.args)):
        return confirms(gold.rhs, answer.rhs)
    first, second = ((relation.lhs - relation.rhs).doit().as_numer_denom()[0] for relation in (gold, answer))
    if first.free_symbols != second.free_symbols:
        return False
    here, there = (_point(first.free_symbols, index) for index in (0, 1))
    return not _is_nonzero(first.subs(here) * second.subs(there) - first.subs(there) * second.subs(here))


def _letters(value: Any) -> list[str]:
    return sorted(str(value).lower().replace("*", ""))


def is_within(gold: Any, answer: Any, tolerance: Fraction) -> bool:
    if _is_equation(answer) and not _names_a_value(answer):
        return False
    values = [_sides(side)[-1] if _is_equation(side) else side for side in (gold, answer)]
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in values):
        return False
    return bool(abs(values[0].doit() - values[1].doit()) < sympy.Rational(tolerance))


def _links(value: Any) -> list[Any]:
    return list(getattr(value, "_unsorted_args", value.args)) if isinstance(value, sympy.And) else [value]


def _is_relation(value: Any) -> bool:
    return all(isinstance(link, sympy.Rel) for link in _links(value))


def _is_equation(value: Any) -> bool:
    return all(isinstance(link, sympy.Eq) for link in _links(value))


def _sides(relation: Any) -> list[Any]:
    links = _links(relation)
    return [links[0].lhs, *(link.rhs for link in links)]


def _names_a_value(equation: Any) -> bool:
    """`x = 5`, `a + b = 5` and `2 + 3 = 5` state 5. `2x = 5` and `4 = 5` do not."""
    *leading, value = _sides(equation)
    return all(_is_name(side) or not _differ(side, value) for side in leading)


def _is_name(side: Any) -> bool:
    if isinstance(side, sympy.Add | sympy.Mul):
        return all(term == -1 or _is_name(term) for term in side.args) and bool(side.free_symbols)
    if isinstance(side, sympy.Pow):
        return side.exp == -1 and _is_name(side.base)
    return isinstance(side, sympy.Symbol | AppliedUndef | sympy.Tuple) or side in (sympy.E, sympy.I)


def _is_solved(relation: Any) -> bool:
    """Whether it sets one bare variable against constants."""
    if not _is_relation(relation):
        return False
    unknown = [side for side in _sides(relation) if side.free_symbols]
    return len(unknown) == 1 and bool(unknown[0].is_Symbol)


def _relations_agree(gold: Any, answer: Any) -> bool:
    if not _is_solved(gold):
        links = _links(gold), _links(answer)
        return len(links[0]) != 1 or len(links[1]) != 1 or _are_proportional(gold, answer)
    if not _is_solved(answer):  # `2x = 10` has the solution 5, but may be the question copied
        return False
    bounds = [[side for side in _sides(relation) if not side.free_symbols] for relation in (gold, answer)]
    return all(any(confirms(g, a) for g in bounds[0]) for a in bounds[1])


def as_solution_set(value: Any, other: Any) -> Any:
    """Solved inequalities as the set that they describe, so that `x < 1 or x > 3` can meet a union of intervals."""
    parts = (_parts(value) or []) if isinstance(value, sympy.FiniteSet) else [value]
    if not parts or not all(_is_solved(part) and not _is_equation(part) for part in parts):
        return value
    if len(value.free_symbols) > 1 or (other.free_symbols and other.free_symbols != value.free_symbols):
        return value
    sets = [sympy.Intersection(*(link.doit().as_set() for link in _links(part))) for part in parts]
    # Parts that overlap could be joined by "and" or by "or", and the text no longer says which.
    return sympy.Union(*sets) if all(a.is_disjoint(b) for a, b in combinations(sets, 2)) else value
