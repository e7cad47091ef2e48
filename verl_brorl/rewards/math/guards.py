"""Conditions that a pair must meet besides math-verify's, for the ways in which it is known to be too generous."""

from fractions import Fraction
from typing import Any

import sympy

from verl_brorl.rewards.math.exact import differ, is_nonzero, point
from verl_brorl.rewards.math.shapes import (
    is_equation,
    is_name,
    is_relation,
    is_solved,
    links_of,
    names_of,
    parts_of,
    sides_of,
)


def confirms(gold: Any, answer: Any) -> bool:
    """False if the two certainly differ. True only lets math-verify decide."""
    if is_relation(gold) and is_relation(answer):
        return _relations_agree(gold, answer)
    if is_equation(answer):
        return _names_a_value(answer) and confirms(gold, sides_of(answer)[-1])
    if is_equation(gold):
        return not isinstance(sides_of(gold)[0], sympy.Add) and confirms(sides_of(gold)[-1], answer)
    gold_parts, parts = parts_of(gold), parts_of(answer)
    if gold_parts is None and parts is None:
        return not differ(gold, answer)
    gold_parts, parts = gold_parts or [gold], parts or [answer]
    if (names := names_of(answer)) != sorted(names) and len(set(names)) > 1 and not names_of(gold):
        return isinstance(gold, sympy.FiniteSet) and _each_has_a_match(gold_parts, parts)  # y = 2, x = 3 is not (2, 3)
    if len(gold_parts) == len(parts) and _order_matters(gold, answer):
        return all(map(confirms, gold_parts, parts))
    if isinstance(answer, sympy.Interval) and isinstance(gold, sympy.FiniteSet):
        return False
    return _each_has_a_match(gold_parts, parts)


def _each_has_a_match(gold_parts: list[Any], parts: list[Any]) -> bool:
    return all(any(confirms(gold_part, part) for gold_part in gold_parts) for part in parts)


def _order_matters(gold: Any, answer: Any) -> bool:
    """`x = 1, y = 2` is not answered by `2, 1`, nor the point (1, 2) by the list `2, 1`."""
    if not isinstance(gold, sympy.FiniteSet):
        return not isinstance(gold, sympy.Union)
    if isinstance(answer, sympy.Tuple):
        return True
    return len(set(names_of(gold))) > 1 and not names_of(answer)


def _are_proportional(gold: Any, answer: Any) -> bool:
    """Whether two relations are one up to a factor. math-verify equates any two for which it finds no solution."""
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (*gold.args, *answer.args)):
        return confirms(gold.rhs, answer.rhs)
    first, second = ((relation.lhs - relation.rhs).doit().as_numer_denom()[0] for relation in (gold, answer))
    if first.free_symbols != second.free_symbols:
        return False
    here, there = (point(first.free_symbols, index) for index in (0, 1))
    return not is_nonzero(first.subs(here) * second.subs(there) - first.subs(there) * second.subs(here))


def is_within(gold: Any, answer: Any, tolerance: Fraction) -> bool:
    if is_equation(answer) and not _names_a_value(answer):
        return False
    values = [sides_of(side)[-1] if is_equation(side) else side for side in (gold, answer)]
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in values):
        return False
    return bool(abs(values[0].doit() - values[1].doit()) < sympy.Rational(tolerance))


def _names_a_value(equation: Any) -> bool:
    """`x = 5`, `a + b = 5` and `2 + 3 = 5` state 5. `2x = 5` and `4 = 5` do not."""
    *leading, value = sides_of(equation)
    return all(is_name(side) or not differ(side, value) for side in leading)


def _relations_agree(gold: Any, answer: Any) -> bool:
    if not is_solved(gold):
        links = links_of(gold), links_of(answer)
        return len(links[0]) != 1 or len(links[1]) != 1 or _are_proportional(gold, answer)
    if not is_solved(answer):  # `2x = 10` has the solution 5, but may be the question copied
        return False
    bounds = [[side for side in sides_of(relation) if not side.free_symbols] for relation in (gold, answer)]
    return _each_has_a_match(*bounds)
