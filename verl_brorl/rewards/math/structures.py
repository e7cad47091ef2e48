"""Whole answers. Every part, relation and connective that either side states must find its match in the other."""

import re
from itertools import combinations
from typing import Any

import sympy

from verl_brorl.rewards.math.extraction import DOUBT
from verl_brorl.rewards.math.literals import compare_values, is_literal, is_words, same_text, without_labels
from verl_brorl.rewards.math.notation import APPROX, CONNECTIVE, MIRRORED, RELATION, Parts, enclosed, split
from verl_brorl.rewards.math.symbolic import equal, factor_between, parse, rounds_to, same_expression
from verl_brorl.rewards.math.units import split_unit

_INEQUALITY = r"[<>]|\\(?:le|ge|ne)(?![a-zA-Z])"
_INDEX_OR_ARGUMENT = re.compile(r"_\{(?:[^{}]|\{[^{}]*\})*\}|_\w|(?<=[A-Za-z'])\([^()]*\)|\|(?=\\|[A-Z]{2}|$)")
_NAME = re.compile(r"(?=.*[^\W\d])(?!-)(?:[^\W\d]|[ ,(){}/:+'-]|\\(?!pi|sqrt|infty|pm)[A-Za-z]++)++")
_OUTCOME = re.compile(r"(?i:yes|no|true|false)|[G-Z]")

_VARIABLE = re.compile(r"(?:[A-Za-z]|\\(?!pi|infty)[a-z]+)(?:_\{?\w\}?)?")
_BUILDER = re.compile(r"[a-z](?: ?\\in ?\\mathbb\{R\})? ?(?:\||\\mid|:)(.+)")
_OPERATORS = {"<": "<", ">": ">", r"\le": "<=", r"\ge": ">=", r"\ne": "!=", "=": "=="}
_REALS = sympy.Interval(-sympy.oo, sympy.oo)


def equivalent(gold: str, answer: str) -> bool:
    """Returns whether two normalised answers are mathematically the same, as values, lists, relations or sets."""
    gold, answer = without_labels(gold, answer)
    if same_text(gold, answer):
        return True
    if re.search(rf"{_INEQUALITY}|\\cup|\\mathbb", gold + " " + answer) and same_range(gold, answer):
        return True
    golds, answers = _split_list(gold), _split_list(answer)
    if len(golds.parts) > len(answers.parts):  # then 100,200 is a list too
        answers = _split_list(answer, thousands=False)
    if len(golds.parts) == len(answers.parts) == 1:
        unwrapped = golds.parts[0], answers.parts[0]
        return _same_relation(gold, answer) if unwrapped == (gold, answer) else equivalent(*unwrapped)
    if len(golds.parts) == 1:
        return _are_coordinates(answer, gold) or _are_spellings(answers, gold)
    if len(answers.parts) == 1:
        return _are_coordinates(gold, answer) or ("or" in golds.joins and _are_spellings(golds, answer))
    return _same_list(golds, answers)


def is_understood(text: str) -> bool:
    """Returns whether the gold can be parsed, so that other spellings of it can be recognised."""
    text = without_labels(text, "0")[0]
    if len(parts := split(text, f"{CONNECTIVE}|{RELATION}", thousands=True).parts) > 1:
        return all(_is_name(part) or is_understood(part) for part in parts)
    value = split_unit(re.sub(r"\\(?:pm|mp)", "+", text)).value
    if is_literal(value) or parse(value) is not None or same_range(text, text):
        return True
    return bool(inside := enclosed(text)[1]) and is_understood(inside)


def _split_list(text: str, thousands: bool = True) -> Parts:
    """Splits an answer into its items and the connectives between them. An item with a ± becomes two."""
    *name, value = split(text, "=").parts
    brackets, inside = enclosed(value)
    if brackets == "{}" and len(name) < 2 and all(map(_is_name, name)):
        parts, joins = _split_list(inside, thousands=False)
        return Parts(["=".join([*name, part]) for part in parts], joins)
    for join in (";", ",? or "):  # solutions that each have several parts stay together
        groups = split(text, join)
        if groups.joins and (join == ";" or any(len(split(part, RELATION).joins) > 1 for part in groups.parts)):
            return groups
    pieces, parts = split(text, CONNECTIVE, thousands), []
    for part in pieces.parts:
        both = (re.sub(r"\\mp(?![a-z])", mp, re.sub(r"\\pm(?![a-z])", pm, part)) for pm, mp in ("+-", "-+"))
        parts += dict.fromkeys(both)
    return Parts(parts, pieces.joins)


def _connectives(items: Parts) -> set[str]:
    """Returns the connectives, such as "and" and "or", that join the items.

    Between plain values a comma may mean either word. Between conditions it means "and".
    """
    names = {name.partition("_")[0] for part in items.parts for name in _leading_names(part) if "," not in name}
    conditions = len(names) > 1 or any(split(part, _INEQUALITY).joins for part in items.parts)
    return set(items.joins) - {",", ";"} or ({"and"} if conditions and ";" not in items.joins else set())


def _same_list(golds: Parts, answers: Parts) -> bool:
    """Returns whether two lists have equivalent items and connectives, in any order unless the order matters."""
    first, second = _connectives(golds), _connectives(answers)
    both_stated = (first and second) or r"\cup" in first | second
    if len(golds.parts) != len(answers.parts) or (both_stated and first != second):
        return False
    if _order_matters(golds, answers):
        return (len(first) < 2 or golds.joins == answers.joins) and all(map(equivalent, golds.parts, answers.parts))
    unmatched = list(answers.parts)
    for part in golds.parts:
        if (match := next((other for other in unmatched if equivalent(part, other)), None)) is None:
            return False
        unmatched.remove(match)
    return True


def _order_matters(golds: Parts, answers: Parts) -> bool:
    """Returns whether the items must be compared in order.

    `Yes, No` is not answered by `No, Yes`, nor `x = 1, y = 2` or `1 cat, 2 dogs` by `2, 1`.
    """
    tags, other_tags = (
        [" ".join(_leading_names(p)) or split_unit(p).unit for p in side.parts] for side in (golds, answers)
    )
    if len(kinds := set(tags) - {""}) > 1 and (len(kinds) < len(tags) or "" in other_tags):
        return True
    only_commas = not _connectives(golds)
    words = any(_OUTCOME.fullmatch(part) or (only_commas and len(part) > 1 and is_words(part)) for part in golds.parts)
    return words or len(_connectives(golds)) > 1


def _are_coordinates(text: str, point: str) -> bool:
    """Returns whether the text lists the point's coordinates.

    `x = 1, y = 2` is the point (1, 2). `y = 1, x = 2` and `1 or 2` are not.
    """
    *name, (brackets, inside) = map(enclosed, split(point, "=").parts)
    values, items = split(inside, ",").parts, split(text, CONNECTIVE)
    if brackets != "()" or len(values) != len(items.parts) or "or" in items.joins or len(name) > 1:
        return False
    given = [each for part in items.parts for each in _leading_names(part)]
    if name and given and len(names := split(name[0][1], ",").parts) == len(values):
        return _same_list(Parts(list(map("{}={}".format, names, values)), []), items)
    return len(values) > 1 and given == sorted(given) and all(map(equivalent, values, items.parts))


def _are_spellings(items: Parts, value: str) -> bool:
    """Returns whether the items are different ways of writing this one value, as in `1/2 or 0.5`."""
    distinct = len(set(items.parts)) == len(items.parts)
    return distinct and _connectives(items) <= {"or"} and all(equivalent(value, part) for part in items.parts)


def _same_relation(gold: str, answer: str) -> bool:
    """Returns whether two equations, inequalities or single items say the same, even if mirrored or scaled."""
    golds, answers = split(gold, RELATION), split(answer, RELATION)
    if not golds.joins and not answers.joins:
        return _same_item(gold, answer)
    mirrored = Parts(answers.parts[::-1], [MIRRORED.get(sign, sign) for sign in answers.joins[::-1]])
    alike = [other for other in (answers, mirrored) if other.joins == golds.joins]
    if any(all(map(equivalent, golds.parts, other.parts)) for other in alike):
        return True
    if {*golds.joins, *answers.joins} <= {"=", APPROX} and _same_named_value(gold, answer):
        return True
    # `2x = 10` has the solution 5, but may be the question copied.
    is_named = any(_is_name(side) and not re.search("[+-]", side) for side in golds.parts)
    is_solved = is_named and not all(re.search(r"(?<![\\a-z])[a-z]", side) for side in golds.parts)
    if len(golds.joins) != 1 or is_solved or any(len(side) > 1 and is_words(side) for side in golds.parts):
        return False
    is_equation = golds.joins[0] not in MIRRORED
    factors = (factor_between(golds.parts, other.parts, is_equation) for other in alike)
    return any(factor is not None and (is_equation or factor.is_positive) for factor in factors)


def _same_named_value(gold: str, answer: str) -> bool:
    """Returns whether both state the same value, whether or not they name it.

    `x = 5`, `a + b = 5`, `2 + 3 = 5` and `x \\approx 5` state 5. `2x = 5` and `4 = 5` do not.
    """
    gold_names, names = set(_leading_names(gold)), set(_leading_names(answer))
    is_curve = re.search("[+-]", "".join(gold_names))  # `x + y = 1` is not answered by 1
    if gold_names and gold_names != names and (names or is_curve):
        return False
    golds, answers = _stated_values(gold), _stated_values(answer)
    pairs = [(g, a) for g in golds for a in answers]
    return any(equivalent(*pair) for pair in (pairs if 1 in (len(golds), len(answers)) else pairs[:1]))


def _stated_values(text: str) -> list[str]:
    """Returns the sides of an equation that follow its names, or [] if they contradict each other."""
    (first, *others), signs = (each[len(_leading_names(text)) :] for each in split(text, RELATION))
    checks = (rounds_to if sign == APPROX else equivalent for sign in signs)
    return [first, *others] if all(check(first, value) for check, value in zip(checks, others, strict=True)) else []


def _leading_names(text: str) -> list[str]:
    """Returns the sides of an equation before its first value: x and y for `x = y = 5`."""
    sides = split(text, rf"=|\{APPROX}").parts
    count = next(i for i, side in enumerate(sides) if i == len(sides) - 1 or not _is_name(side))
    return [side.replace(" ", "") for side in sides[:count]]


def _is_name(side: str) -> bool:
    """Returns whether a side of an equation names a quantity, as `x` or `f(2)` does, and is no value."""
    return bool(_NAME.fullmatch(_INDEX_OR_ARGUMENT.sub("", side))) and not DOUBT.search(side)


def _same_item(gold: str, answer: str) -> bool:
    """Returns whether two single values, tuples or intervals are equal."""
    (gold_brackets, gold_inside), (brackets, inside) = enclosed(gold), enclosed(answer)
    golds, answers = split(gold_inside, "[,;]").parts, split(inside, "[,;]").parts
    if len(golds) == len(answers) == 1:
        return bool(compare_values(gold, answer, same_expression))
    alike = gold_brackets == brackets or (len(golds) > 2 and {gold_brackets, brackets} == {"()", "[]"})
    return alike and len(golds) == len(answers) and all(map(equivalent, golds, answers))


# Sets of real numbers, however they are written: `x < 1 or x = 3`, `(-\infty, 1) \cup \{3\}` or a set-builder.


class NoRange(Exception):
    """The text describes no set of real numbers."""


def same_range(gold: str, answer: str) -> bool:
    """Returns whether both describe the same set of real numbers. It is False if either describes none."""
    variables: set[str] = set()
    try:
        golds, answers = (_sorted_pieces(_parse_range(text, variables)) for text in (gold, answer))
    except NoRange:
        return False
    alike = len(golds) == len(answers) and len(variables) < 2
    return alike and all(map(_same_piece, golds, answers))


def _same_piece(first: Any, second: Any) -> bool:
    """Returns whether two intervals or points have the same ends, open or closed alike."""
    has_same_ends = equal(first.inf, second.inf) and equal(first.sup, second.sup)
    return has_same_ends and first.args[2:] == second.args[2:]  # which say whether the ends are open


def _sorted_pieces(numbers: Any) -> list[Any]:
    """Returns the intervals and single points of a set of real numbers, in ascending order."""
    pieces: list[Any] = []
    for part in sympy.Union.make_args(numbers):
        pieces += map(sympy.FiniteSet, part) if part.is_FiniteSet else [part]
    return sorted(pieces, key=lambda piece: piece.inf)


def _parse_range(text: str, variables: set[str]) -> Any:
    """Returns the set of real numbers that the text describes, or raises `NoRange`.

    It adds the variables that it meets to `variables`.
    """
    for join in (",? or ", r"\\cup", ",? and |,"):
        if (pieces := split(text, join)).joins:
            sets = [_parse_range(part, variables) for part in pieces.parts]
            # A comma means "or" between sets that share no number, and otherwise "and".
            apart = set(pieces.joins) == {","} and all(a.is_disjoint(b) for a, b in combinations(sets, 2))
            whole = sympy.Union(*sets) if apart or "and" not in join else sympy.Intersection(*sets)
            if whole in (sympy.EmptySet, _REALS):  # it would equal every other such slip
                raise NoRange
            return whole
    if len((chain := split(text, RELATION)).parts) > 1:
        return _solve_chain(*chain, variables)
    if text.startswith(r"\mathbb{R}"):
        excluded = re.sub(r"^\\mathbb\{R\} ?(?:\\setminus|\\backslash|-) ?", "", text)
        return (
            _REALS if text == r"\mathbb{R}" else _REALS - _parse_range(excluded if excluded != text else "", variables)
        )
    brackets, inside = enclosed(text)
    if brackets == "{}" and (builder := _BUILDER.fullmatch(inside)):
        bound_variables = {inside[0]}
        numbers = _parse_range(builder[1].strip(), bound_variables)
        if len(bound_variables) == 1:
            return numbers
    ends = [_parse_real(part) for part in split(inside, ",").parts]
    if brackets == "{}":
        return sympy.FiniteSet(*ends)
    if len(ends) != 2 or not ends[0] < ends[1] or set(brackets) & set("{}"):
        raise NoRange
    return sympy.Interval(*ends, brackets[0] == "(", brackets[1] == ")")


def _solve_chain(sides: list[str], signs: list[str], variables: set[str]) -> Any:
    """Returns the set of real numbers that satisfy a chain of relations in one variable, such as `1 < x < 3`."""
    at = next((i for i, side in enumerate(sides) if _VARIABLE.fullmatch(side)), None)
    if at is None or APPROX in signs or at > 1 or len(sides) > at + 2:
        raise NoRange
    variables.add(sides[at])
    if signs == ["="] and re.search(r",|\\\{|\\mathbb", sides[1]):
        return _parse_range(sides[1], variables)
    x, numbers = sympy.Symbol("x", real=True), _REALS
    for i, sign in enumerate(signs):
        bound, sign = (sides[i], MIRRORED.get(sign, sign)) if i < at else (sides[i + 1], sign)
        numbers &= sympy.Rel(x, _parse_real(bound), _OPERATORS[sign]).as_set()
    if numbers is sympy.EmptySet:
        raise NoRange
    return numbers


def _parse_real(text: str) -> Any:
    """Returns the text as a real or infinite sympy number, or raises `NoRange`."""
    value = parse(text) if text else None
    if value is None or value.is_Matrix or value.free_symbols or not (value := value.doit()).is_extended_real:
        raise NoRange
    return value
