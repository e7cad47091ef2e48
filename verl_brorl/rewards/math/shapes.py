"""What kind of thing a parsed answer is, and its parts."""

from itertools import combinations
from typing import Any

import sympy
from sympy.core.function import AppliedUndef


def parts_of(value: Any) -> list[Any] | None:
    if isinstance(value, sympy.MatrixBase):
        return list(value)
    if isinstance(value, sympy.Interval):
        return [value.start, value.end]
    if isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.Union):
        return list(getattr(value, "_unsorted_args", value.args))
    return None


def names_of(value: Any) -> list[str]:
    return [str(part.lhs) for part in parts_of(value) or [] if isinstance(part, sympy.Eq)]


def links_of(value: Any) -> list[Any]:
    return list(getattr(value, "_unsorted_args", value.args)) if isinstance(value, sympy.And) else [value]


def sides_of(relation: Any) -> list[Any]:
    links = links_of(relation)
    return [links[0].lhs, *(link.rhs for link in links)]


def is_relation(value: Any) -> bool:
    return all(isinstance(link, sympy.Rel) for link in links_of(value))


def is_equation(value: Any) -> bool:
    return all(isinstance(link, sympy.Eq) for link in links_of(value))


def is_solved(relation: Any) -> bool:
    """Whether it sets one bare variable against constants."""
    if not is_relation(relation):
        return False
    unknown = [side for side in sides_of(relation) if side.free_symbols]
    return len(unknown) == 1 and bool(unknown[0].is_Symbol)


def is_name(side: Any) -> bool:
    if isinstance(side, sympy.Add | sympy.Mul):
        return all(term == -1 or is_name(term) for term in side.args) and bool(side.free_symbols)
    if isinstance(side, sympy.Pow):
        return side.exp == -1 and is_name(side.base)
    return isinstance(side, sympy.Symbol | AppliedUndef | sympy.Tuple) or side in (sympy.E, sympy.I)


def as_solution_set(value: Any, other: Any) -> Any:
    """Solved inequalities as the set that they describe, so that `x < 1 or x > 3` can meet a union of intervals."""
    parts = (parts_of(value) or []) if isinstance(value, sympy.FiniteSet) else [value]
    if not parts or not all(is_solved(part) and not is_equation(part) for part in parts):
        return value
    if len(value.free_symbols) > 1 or (other.free_symbols and other.free_symbols != value.free_symbols):
        return value
    sets = [sympy.Intersection(*(link.doit().as_set() for link in links_of(part))) for part in parts]
    # Parts that overlap could be joined by "and" or by "or", and the text no longer says which.
    return sympy.Union(*sets) if all(a.is_disjoint(b) for a, b in combinations(sets, 2)) else value
